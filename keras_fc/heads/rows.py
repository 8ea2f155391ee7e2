"""Samples as arrays: checking them, merging copies, and sorting them by class."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_BLOCK_VALUES = 2**22


class Rows(NamedTuple):
    """Features `(n, d)`, targets `(n, k)`, and weights `(n,)` above zero."""

    features: np.ndarray
    targets: np.ndarray
    weights: np.ndarray

    def take(self, index: np.ndarray | slice) -> "Rows":
        return Rows(*(array[index] for array in self))


def blocks(length: int, breadth: int) -> Iterator[slice]:
    """Cuts one axis of an array so that a float64 copy of each piece is small."""
    step = max(_BLOCK_VALUES // breadth, 1)
    return (slice(start, start + step) for start in range(0, length, step))


def checked(batch: Rows, exclusive: bool) -> Rows:
    """Returns a copy of the rows that carry weight, or raises if one can't be learned from."""
    features, targets, weights = batch
    _require(np.isfinite(weights) & (weights >= 0), weights, "weights must be finite, zero or more")
    weights = weights.astype("float64")
    features, targets, weights = Rows(features, targets, weights).take(weights > 0)
    with np.errstate(over="ignore"):
        features = features.astype("float32", copy=False)
    _require(np.isfinite(features), features, "features must be finite")
    _require((targets >= 0) & (targets <= 1 + 1e-5), targets, "targets must be from 0 to 1")
    rows = Rows(features, targets.astype("float32"), weights)
    if not exclusive:
        return rows
    # To cross-entropy, the sum of a row of targets is one more weight.
    sums = rows.targets.sum(axis=1)
    rows = Rows(rows.features, rows.targets / np.where(sums > 0, sums, 1)[:, None], weights * sums)
    return rows if sums.all() else rows.take(sums > 0)


def _require(is_valid: np.ndarray, values: np.ndarray, expectation: str) -> None:
    if not is_valid.all():
        raise ValueError(f"To solve a head, its {expectation}. Received: {values[~is_valid][0]}")


def merge_copies(rows: Rows) -> Rows:
    """Returns the rows with each set of copies as one, which has the sum of their weights.

    A sample that is held out while its copy stays in is answered too well. Equal features with
    unequal targets are no copies but separate draws, and all of them stay.
    """
    groups = _equal_features(rows.features)
    _, first = np.unique(groups, return_index=True)
    if len(first) == len(groups):
        return rows
    differs = (rows.targets != rows.targets[first[groups]]).any(axis=1)
    is_mixed = np.bincount(groups, differs)[groups] > 0
    leaders = np.where(is_mixed, np.arange(len(groups)), first[groups])
    kept = np.unique(leaders)
    return rows.take(kept)._replace(weights=np.bincount(leaders, rows.weights)[kept])


def _equal_features(features: np.ndarray) -> np.ndarray:
    """Numbers the rows, with one number for those that differ by no more than rounding."""
    count, width = features.shape
    directions = np.random.default_rng(0).normal(size=(width, 6)) / width**0.5
    shadows = np.zeros((count, 6))
    for columns in blocks(width, count):
        block = features[:, columns].astype("float64")
        block -= block.mean(axis=0)
        spread = np.abs(block).max(axis=0)
        shadows += block @ (directions[columns] / np.where(spread > 0, spread, 1)[:, None])
    return np.unique(np.rint(shadows * 2000).astype(int), axis=0, return_inverse=True)[1].ravel()


def strata(targets: np.ndarray, exclusive: bool) -> np.ndarray:
    """Returns each row's class. Among sigmoids that is its rarest label, or `k` for none."""
    if exclusive:
        return targets.argmax(axis=1)
    is_set = targets >= 0.5
    rarest = (is_set / (1 + is_set.sum(axis=0, dtype="float32"))).argmax(axis=1)
    return np.where(is_set.any(axis=1), rarest, targets.shape[1])
