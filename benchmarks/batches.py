"""Training batches, and what changes their inputs."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from benchmarks.splits import Samples

Augment = Callable[[np.ndarray, np.random.Generator], np.ndarray]


class Batches(keras.utils.PyDataset):
    """One pass over the samples. A batch depends on nothing but the seed, epoch and index."""

    def __init__(
        self, samples: Samples, size: int, whole: bool, augments: Sequence[Augment], seed: int
    ) -> None:
        super().__init__()
        self.samples, self.size, self.augments, self.seed = samples, size, augments, seed
        self.count = max(1, (math.floor if whole else math.ceil)(len(samples.y) / size))
        one_hot = np.eye(samples.y.max() + 1, dtype="float32")
        self.targets = one_hot[:, 1:] if len(one_hot) == 2 else one_hot
        self.shuffle(0)

    def shuffle(self, epoch: int) -> None:
        self.epoch = epoch
        self.order = np.random.default_rng([self.seed, epoch]).permutation(len(self.samples.y))

    def on_epoch_end(self) -> None:
        self.shuffle(self.epoch + 1)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        x, y = self.samples.take(self.order[index * self.size : (index + 1) * self.size])
        if self.augments:
            rng = np.random.default_rng([self.seed, self.epoch, index + 1])
            for augment in self.augments:
                x = augment(x, rng)
        return x, self.targets[y]


def shift(images: np.ndarray, rng: np.random.Generator, most: int, **padding: Any) -> np.ndarray:
    """Moves each image by up to `most` pixels each way. `padding` goes to `np.pad`."""
    size = images.shape[1]
    padded = np.pad(images, ((0, 0), (most, most), (most, most), (0, 0)), **padding)
    corners = rng.integers(2 * most + 1, size=(len(images), 2))
    return np.stack([padded[n, y : y + size, x : x + size] for n, (y, x) in enumerate(corners)])


def flip_and_shift(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Mirrors half of the images, and moves each by up to three pixels each way."""
    images = np.where(rng.random((len(images), 1, 1, 1)) < 0.5, images[:, :, ::-1], images)
    return shift(images, rng, 3, constant_values=128)


def random_view(views: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return views[np.arange(len(views)), rng.integers(views.shape[1], size=len(views))]
