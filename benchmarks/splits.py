"""Samples, split the same way in every run. No test sample is ever trained on."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Samples(NamedTuple):
    x: np.ndarray
    y: np.ndarray

    def take(self, rows: np.ndarray) -> "Samples":
        return Samples(self.x[rows], self.y[rows])


class Splits(NamedTuple):
    train: Samples
    validation: Samples
    test: Samples

    @property
    def num_classes(self) -> int:
        return int(self.train.y.max()) + 1

    def map(self, change: Callable[[np.ndarray], np.ndarray]) -> "Splits":
        """Returns the splits with `change` applied to their inputs."""
        return Splits(*(Samples(change(x), y) for x, y in self))


def labelled(x: np.ndarray, names: np.ndarray) -> Samples:
    """Numbers the classes, and drops repeated inputs, which could land in two splits."""
    x, rows = np.unique(x, axis=0, return_index=True)
    return Samples(x, np.unique(names[rows], return_inverse=True)[1].astype("int32"))


def deal(samples: Samples, *sizes: int, per_class: bool = False) -> list[Samples]:
    """Returns disjoint random parts. The last one is smaller where samples run out."""
    order = np.random.default_rng(0).permutation(len(samples.y))
    groups = [order[samples.y[order] == c] for c in np.unique(samples.y)] if per_class else [order]
    parts = zip(*(np.split(group, np.cumsum(sizes))[:-1] for group in groups), strict=True)
    return [samples.take(np.concatenate(rows)) for rows in parts]


def largest_classes(samples: Samples, count: int) -> Samples:
    kept = np.argsort(-np.bincount(samples.y), kind="stable")[:count]
    return labelled(*samples.take(np.isin(samples.y, kept)))


def thinned(samples: Samples, ratio: float) -> Samples:
    """Keeps one in `ratio` of the samples of every second class."""
    lucky = np.random.default_rng(1).random(len(samples.y)) < 1 / ratio
    return samples.take(lucky | (samples.y % 2 == 0))


def mislabelled(samples: Samples, share: float) -> Samples:
    """Moves about `share` of the samples to another class, drawn at random."""
    rng, count, classes = np.random.default_rng(2), len(samples.y), samples.y.max() + 1
    moves = rng.integers(1, classes, count) * (rng.random(count) < share)
    return Samples(samples.x, ((samples.y + moves) % classes).astype("int32"))
