"""Keeps decoded images, or what a frozen network makes of them, on disk."""

import hashlib
import math
import os
from pathlib import Path

import keras
import numpy as np

from keras_fc.vision.data.batches import Source, outputs
from keras_fc.vision.data.walking import CACHE_SUFFIX


def cached(frozen: keras.Model | None, source: Source, folder: Path, title: str) -> Source:
    """Returns the output of `frozen` for each view, computed once and then read from `folder`.

    With no model it keeps the source's own values, so that they are decoded only once.
    """
    digest = hashlib.sha256(source.key.encode())
    if frozen is None:
        first = source.load(0, 0)
        shape, dtype = first.shape, first.dtype
    else:
        shape, dtype = frozen.output_shape[1:], np.dtype(frozen.output.dtype)
        digest.update(f"{frozen.name} {shape} {dtype}".encode())
        for weight in frozen.weights:
            digest.update(keras.ops.convert_to_numpy(weight).tobytes())
    key = digest.hexdigest()[:32]
    paths = [folder / f"{key}-{view}{CACHE_SUFFIX}" for view in range(source.views)]
    for view, path in enumerate(paths):
        if not path.exists():
            folder.mkdir(parents=True, exist_ok=True)
            partial = path.with_name(f"{path.stem}.{os.getpid()}.partial{CACHE_SUFFIX}")
            name = f"{title}, view {view + 1} of {source.views}" if view else title
            try:
                with partial.open("wb") as file:
                    for batch in outputs(frozen, source, view, name):
                        file.write(batch.astype(dtype).tobytes())
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
    size = math.prod(shape) * dtype.itemsize

    def load(index: int, view: int) -> np.ndarray:
        # Pages of a memory map would stay in the process, and make it grow with the data.
        values = np.fromfile(paths[view], "uint8", size, offset=index * size).view(dtype)
        return values.reshape(shape).astype(dtype if frozen is None else "float32", copy=False)

    return Source(load, source.labels, key, source.views)


def bytes_of(tensor: keras.KerasTensor) -> int:
    """Returns the room that one view of one sample takes in a cache."""
    return math.prod(tensor.shape[1:]) * np.dtype(tensor.dtype).itemsize


def clear(folder: Path) -> None:
    """Removes the cached files, and the folder if they were all that it held."""
    for path in folder.glob(f"*{CACHE_SUFFIX}"):
        path.unlink()
    if folder.is_dir() and not any(folder.iterdir()):
        folder.rmdir()
