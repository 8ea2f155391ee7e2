"""Reads data of any length into a sample that fits in memory."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

Batches = Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]]

_MAX_ROWS, _MAX_VALUES = 2**15, 2**26
# Wide features may take more memory, so that enough rows are kept.
_WIDE_ROWS, _MAX_WIDE_VALUES = 2**13, 2**28


class UnsolvableError(ValueError):
    """The model or its data allow no solved head."""


class Rows(NamedTuple):
    """Features `(n, d)`, targets `(n, k)`, and weights `(n,)` above zero."""

    features: np.ndarray
    targets: np.ndarray
    weights: np.ndarray

    def take(self, index: np.ndarray | slice) -> "Rows":
        return Rows(*(array[index] for array in self))


def draw_sample(batches: Batches, exclusive: bool) -> tuple[Rows, int]:
    """Reads `batches` once, and returns a copy of the rows that have weight, and their number.

    Of too many rows it draws equal numbers from the classes that have so many, and raises their
    weights so that each class keeps its total.
    """
    rng = np.random.default_rng(0)
    pieces: list[tuple[np.ndarray, ...]] = []
    totals, count, held = np.zeros(1), 0, 0

    def thinned() -> tuple[np.ndarray, ...]:
        features, targets, weights, classes, lots = map(np.concatenate, zip(*pieces, strict=True))
        pieces.clear()
        # A row keeps its lot, so late rows are no likelier to stay than early ones.
        order = np.lexsort((lots, rank_within(classes, lots)))
        kept = np.sort(order[: _capacity(features, targets)])
        return tuple(array[kept] for array in (features, targets, weights, classes, lots))

    for rows in _checked(batches, exclusive):
        classes = class_ids(rows.targets, exclusive)
        pieces.append((*rows, classes, rng.random(len(classes))))
        totals = totals + np.bincount(classes, rows.weights, rows.targets.shape[1] + 1)
        count, held = count + len(classes), held + len(classes)
        if held > 1.5 * (capacity := _capacity(rows.features, rows.targets)):
            pieces.append(thinned())
            held = capacity
    if not count:
        raise UnsolvableError(
            "A head is solved on samples with a weight above zero. Received: none"
        )
    features, targets, weights, classes, _ = thinned()
    weights *= totals[classes] / np.bincount(classes, weights)[classes]
    return Rows(features, targets, weights), count


def class_ids(targets: np.ndarray, exclusive: bool) -> np.ndarray:
    """Returns each row's class. Among sigmoids that is its rarest label, or `k` for none."""
    if exclusive:
        return targets.argmax(axis=1)
    is_set = targets >= 0.5
    rarest = (is_set / (1 + is_set.sum(axis=0, dtype="float32"))).argmax(axis=1)
    return np.where(is_set.any(axis=1), rarest, targets.shape[1])


def rank_within(ids: np.ndarray, lots: np.ndarray) -> np.ndarray:
    """Numbers the rows of each id from zero, in the order of their lots."""
    order = np.lexsort((lots, ids))
    return np.argsort(order) - np.searchsorted(ids[order], ids)


def _capacity(features: np.ndarray, targets: np.ndarray) -> int:
    width = features.shape[1] + targets.shape[1]
    return min(max(_MAX_VALUES // width, _WIDE_ROWS), _MAX_WIDE_VALUES // width, _MAX_ROWS)


def _checked(batches: Batches, exclusive: bool) -> Iterator[Rows]:
    """Yields copies of the rows that have weight, and raises if one can't be learned from."""
    for batch in map(Rows._make, batches):
        step = _capacity(batch.features, batch.targets) // 4 + 1
        for start in range(0, len(batch.weights), step):
            rows = batch.take(slice(start, start + step))
            is_valid = np.isfinite(rows.weights) & (rows.weights >= 0)
            _require(is_valid, rows.weights, "weights must be finite, zero or more")
            features, targets, weights = rows.take(rows.weights > 0)
            with np.errstate(over="ignore"):
                features = features.astype("float32", copy=False)
            _require(np.isfinite(features), features, "features must be finite")
            _require((targets >= 0) & (targets <= 1 + 1e-5), targets, "targets must be from 0 to 1")
            # To a softmax's cross-entropy, the sum of a row of targets is one more weight.
            sums = targets.sum(axis=1, dtype="float64") if exclusive else np.ones(len(targets))
            targets = (targets / np.maximum(sums, 1e-30)[:, None]).astype("float32")
            yield Rows(features, targets, weights * sums).take(sums > 0)


def _require(is_valid: np.ndarray, values: np.ndarray, expectation: str) -> None:
    if not is_valid.all():
        raise UnsolvableError(
            f"To solve a head, its {expectation}. Received: {values[~is_valid][0]}"
        )
