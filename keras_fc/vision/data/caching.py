"""Keeps decoded images, or what a frozen network makes of them, on disk."""

import dataclasses
import hashlib
import math
import os
from pathlib import Path

import keras
import numpy as np

from keras_fc.vision.data.batches import Source, outputs
from keras_fc.vision.data.walking import CACHE_SUFFIX


def fingerprint(frozen: keras.Model | None, description: str) -> str:
    """Returns a name that changes with a model's weights, or with how its inputs are made."""
    digest = hashlib.sha256(description.encode())
    if frozen is not None:
        digest.update(f"{frozen.name} {frozen.output_shape} {frozen.output.dtype}".encode())
        for weight in frozen.weights:
            digest.update(keras.ops.convert_to_numpy(weight).tobytes())
    return digest.hexdigest()[:16]


def cached(frozen: keras.Model | None, source: Source, folder: Path, title: str) -> Source:
    """Returns the output of `frozen` for each view, computed once and then read from `folder`.

    Each view of each image has a file, so that only new images are computed. With no model it
    keeps the source's own values, so that they are decoded only once.
    """
    key = fingerprint(frozen, source.key)
    if frozen is None:
        first = source.load(0, 0)
        shape, dtype = first.shape, first.dtype
    else:
        shape, dtype = frozen.output_shape[1:], np.dtype(frozen.output.dtype)

    def path(index: int, view: int) -> Path:
        return folder / f"{key}-{source.digests[index][:32]}-{view}{CACHE_SUFFIX}"

    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / f"partial-{os.getpid()}{CACHE_SUFFIX}"
    for view in range(source.views):
        if new := [index for index in range(len(source)) if not path(index, view).exists()]:
            name = f"{title}, view {view + 1} of {source.views}" if view else title
            rows = (row for x in outputs(frozen, source.subset(new), view, name) for row in x)
            for index, row in zip(new, rows, strict=True):
                partial.write_bytes(row.astype(dtype).tobytes())
                partial.replace(path(index, view))

    def load(index: int, view: int) -> np.ndarray:
        # Pages of a memory map would stay in the process, and make it grow with the data.
        values = np.fromfile(path(index, view), "uint8").view(dtype)
        return values.reshape(shape).astype(dtype if frozen is None else "float32", copy=False)

    return dataclasses.replace(source, load=load, key=key)


def bytes_of(tensor: keras.KerasTensor) -> int:
    """Returns the room that one view of one sample takes in a cache."""
    return math.prod(tensor.shape[1:]) * np.dtype(tensor.dtype).itemsize


def clear(folder: Path) -> None:
    """Removes the cached files, and the folder if they were all that it held."""
    for path in folder.glob(f"*{CACHE_SUFFIX}"):
        path.unlink()
    if folder.is_dir() and not any(folder.iterdir()):
        folder.rmdir()
