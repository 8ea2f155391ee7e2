"""Streams batches of images, or of a frozen network's cached output, from disk."""

import dataclasses
import hashlib
import math
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import keras
import numpy as np

from keras_fc.vision.image_sources import Sample, read_image


@dataclasses.dataclass
class Source:
    """Inputs that load one at a time. `key` changes whenever their values would."""

    load: Callable[[int, int], np.ndarray]  # From a sample's index and a view's.
    labels: np.ndarray
    key: str
    views: int = 1


def images(samples: Sequence[Sample], size: int, mirrored: bool = False) -> Source:
    """Returns the padded images. With `mirrored`, each has its mirror image as a second view."""

    def load(index: int, view: int) -> np.ndarray:
        image = read_image(samples[index].path, size)
        return image[:, ::-1] if view else image

    key = f"{size} {mirrored} " + " ".join(sample.digest for sample in samples)
    return Source(load, np.array([sample.label for sample in samples]), key, 1 + mirrored)


class Batches(keras.utils.PyDataset):
    """Batches of one view in order or, with a seed, of random views in random order."""

    def __init__(
        self, source: Source, batch_size: int, seed: Sequence[int] | None = None, view: int = 0
    ) -> None:
        # Pillow and NumPy release the GIL, so threads keep ahead of training.
        super().__init__(workers=min(8, os.cpu_count() or 1), max_queue_size=8)
        self.source, self.batch_size = source, batch_size
        self.order = np.arange(len(source.labels))
        self.views = np.full_like(self.order, view)
        if seed is not None:
            rng = np.random.default_rng(seed)
            self.order = rng.permutation(self.order)
            self.views = rng.integers(source.views, size=len(self.order))

    def __len__(self) -> int:
        return math.ceil(len(self.order) / self.batch_size)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        rows = self.order[index * self.batch_size : (index + 1) * self.batch_size]
        inputs = [self.source.load(row, self.views[row]) for row in rows]
        return np.stack(inputs), self.source.labels[rows]

    def images_per_second(self, most_batches: int = 16) -> float:
        """Times loading alone, in one thread."""
        start = time.perf_counter()
        count = sum(len(self[index][1]) for index in range(min(most_batches, len(self))))
        return count / (time.perf_counter() - start)


def cached(frozen: keras.Model, source: Source, folder: Path, batch_size: int) -> Source:
    """Returns the output of `frozen` for each view, computed once and read from `folder`."""
    digest = hashlib.sha256(f"{source.key} {frozen.output_shape} {frozen.compute_dtype}".encode())
    for weight in frozen.weights:
        digest.update(keras.ops.convert_to_numpy(weight).tobytes())
    path = folder / f"{digest.hexdigest()[:32]}.npy"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.partial")
        shape = (source.views, len(source.labels), *frozen.output_shape[1:])
        outputs = np.lib.format.open_memmap(partial, "w+", "float32", shape)
        print(f"Caching {frozen.name} on {len(source.labels):,} images")
        progress = keras.utils.Progbar(source.views * len(source.labels), unit_name="image")
        for view in range(source.views):
            batches = Batches(source, batch_size, view=view)
            for index in range(len(batches)):
                batch = frozen.predict_on_batch(batches[index][0])
                outputs[view, index * batch_size : (index + 1) * batch_size] = batch
                progress.add(len(batch))
        outputs.flush()
        del outputs
        partial.replace(path)
    stored = np.load(path, mmap_mode="r")
    return Source(lambda index, view: stored[view, index], source.labels, path.stem, source.views)
