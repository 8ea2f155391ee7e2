"""One pass over data of any length, in bounded memory."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from keras_fc.heads.rows import Rows, blocks, checked, merge_copies, strata

# The moments of wider features are too large to keep, so more of their samples are kept instead.
_MAX_STREAMED_WIDTH = 8192
_MAX_WIDE_VALUES = 2**28
_MAX_KEPT_VALUES = 2**26
_MAX_KEPT_ROWS = 2**15

Batches = Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]]


class Moments:
    """The weighted sums that determine a least-squares fit, however many rows they hold."""

    def __init__(self, rows: Rows) -> None:
        width, classes = rows.features.shape[1], rows.targets.shape[1]
        # Sums about a point near the mean lose no digits when they are centred.
        self.origin = rows.features.mean(axis=0, dtype="float64")
        self.total = 0.0
        self.features, self.targets = np.zeros(width), np.zeros(classes)
        self.squares, self.products = np.zeros((width, width)), np.zeros((width, classes))
        self.add(rows)

    def add(self, rows: Rows) -> None:
        for block in blocks(len(rows.weights), sum(self.products.shape) // 2):
            features, targets, weights = rows.take(block)
            roots = weights**0.5
            features = (features - self.origin) * roots[:, None]
            self.total += weights.sum()
            self.features += roots @ features
            self.targets += weights @ targets
            self.squares += features.T @ features
            self.products += features.T @ (targets * roots[:, None])


class Collection(NamedTuple):
    """What is left of the data after the pass.

    Attributes:
        samples: The number of samples with any weight.
        rows: All distinct samples if they fit, or else a draw that spares the rare classes.
        stands_for: How many of the data's rows each of `rows` stands for.
        moments: The moments of all samples, if `rows` is a draw and the features are not too wide.
    """

    samples: int
    rows: Rows
    stands_for: np.ndarray
    moments: Moments | None


def _capacity(rows: Rows) -> int:
    width, classes = rows.features.shape[1], rows.targets.shape[1]
    if width > _MAX_STREAMED_WIDTH:
        return min(_MAX_STREAMED_WIDTH, _MAX_WIDE_VALUES // width)
    return min(_MAX_KEPT_ROWS, _MAX_KEPT_VALUES // (width + classes))


def collect(batches: Batches, exclusive: bool) -> Collection:
    """Reads `batches` once."""
    rng = np.random.default_rng(0)
    kept: list[Rows] = []
    samples, moments, stands_for, is_draw = 0, None, np.ones(0), False
    for pieces in _instalments(batches, exclusive):
        count = sum(len(piece.weights) for piece in pieces)
        samples += count
        rows = Rows(*map(np.concatenate, zip(*kept, *pieces, strict=True)))
        kept.clear()
        pieces.clear()
        if moments is not None:
            moments.add(rows.take(slice(-count, None)))
        stands_for = np.append(stands_for, np.ones(count))
        if not is_draw:
            rows = merge_copies(rows)
            stands_for = np.ones(len(rows.weights))
        if len(rows.weights) > _capacity(rows):
            if moments is None and rows.features.shape[1] <= _MAX_STREAMED_WIDTH:
                moments = Moments(rows)
            rows, stands_for = _thinned(rows, stands_for, exclusive, rng)
            is_draw = True
        kept.append(rows)
    if not kept:
        raise ValueError("A head is solved on samples with a weight above zero. Received: none")
    return Collection(samples, kept[0], stands_for, moments)


def _instalments(batches: Batches, exclusive: bool) -> Iterator[list[Rows]]:
    """Yields the checked rows, about half the capacity at a time, whatever the batches' size."""
    pieces, count = [], 0
    for batch in map(Rows._make, batches):
        step = _capacity(batch) // 2 + 1
        start = 0
        while start < len(batch.weights):
            stop = start + step - count
            piece = checked(batch.take(slice(start, stop)), exclusive)
            pieces.append(piece)
            start, count = stop, count + len(piece.weights)
            if count == step:
                yield pieces
                pieces, count = [], 0
    if count:
        yield pieces


def _thinned(
    rows: Rows, stands_for: np.ndarray, exclusive: bool, rng: np.random.Generator
) -> tuple[Rows, np.ndarray]:
    """Draws as many rows as fit, in equal numbers from the classes that have so many."""
    classes = strata(rows.targets, exclusive)
    # A row that stands for many has survived earlier draws, and is that much likelier to stay.
    priority = stands_for / np.bincount(classes, stands_for)[classes]
    luck = priority / (1 - rng.random(len(classes)))
    order = np.argsort(-luck)
    chosen, bar = np.sort(order[: _capacity(rows)]), luck[order[_capacity(rows)]]
    return rows.take(chosen), stands_for[chosen] * np.maximum(bar / priority[chosen], 1)
