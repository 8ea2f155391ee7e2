"""Finding copies and near copies among samples, so that a split can keep them together."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import clarkson_woodruff_transform
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from sklearn.neighbors import NearestNeighbors


class _Limits(NamedTuple):
    """What a cluster of a sample and its nearest neighbours must meet, to count as copies.

    Attributes:
        gap: The next neighbour is at least this many times as far away as the farthest copy.
        radius: The copies lie within this share of the typical distance between samples.
        chance: Evenly spread data shows such a gap at most this often.
    """

    gap: float
    radius: float
    chance: float


_STRICT, _LOOSE = _Limits(1.5, 0.5, 1e-3), _Limits(1.12, 1.0, 1e-2)
# A cluster that may be a class, or that mixes classes, needs this gap instead.
_DOUBTFUL_GAP = 10.0
# Near copies are looked for among this many neighbours. Exact ones may be any number.
_NEIGHBOURS = 100
# A cluster with more than this share of the rows is part of the data's shape.
_LARGE_SHARE = 0.1


def find_groups(
    features: np.ndarray, *, labels: np.ndarray | None = None, loose: bool = False
) -> np.ndarray:
    """Returns a group number for each row of `(n, d)` features. Copies share a number.

    A sample's near copies are its nearest neighbours up to a wide gap in their distances. Groups
    are numbered from zero in the order of their first rows, with no gaps.

    Args:
        features: One row of numbers a sample.
        labels: One class a sample, if known. They tell a tight class from a group of copies, so
            that large groups need no wider gap than small ones. A group may still span classes.
        loose: Whether to take narrow gaps too. That finds strongly augmented copies, but also
            joins some samples that only look alike.
    """
    count = len(features)
    if count < 2:
        return np.arange(count)
    classes = None if labels is None else np.unique(labels, return_inverse=True)[1].ravel()
    points = _comparable(np.asarray(features).reshape(count, -1))
    as_bytes = points.view(f"V{points[0].nbytes}").ravel()
    _, distinct, value = np.unique(as_bytes, return_index=True, return_inverse=True)
    rows = np.flatnonzero(~_is_common_value(value, classes))
    limits = _LOOSE if loose else _STRICT
    near = _near_pairs(points[distinct], None if classes is None else classes[distinct], limits)
    pairs = np.hstack([[rows, distinct[value[rows]]], distinct[near]])
    graph = coo_array((np.ones(pairs.shape[1]), tuple(pairs)), shape=(count, count))
    return connected_components(graph, directed=False)[1].astype(int)


def _comparable(features: np.ndarray) -> np.ndarray:
    """Returns centred rows in which no column's unit dominates, narrowed if they are many."""
    columns = np.array(features.T, np.result_type(features, "float32"), order="C")
    np.nan_to_num(columns, copy=False, posinf=0, neginf=0)
    varies = np.ptp(columns, axis=1) > 0
    columns -= columns.mean(axis=1, keepdims=True)
    if varies.any():
        spreads = np.sqrt(np.einsum("dn,dn->d", columns, columns, dtype="float64"))
        # Narrow columns are not magnified: they may hold nothing but the copies' noise.
        columns /= np.maximum(spreads, np.median(spreads[varies]))[:, None]
    width = int(np.clip(2**21 // len(features), 128, 2048))
    if len(columns) > width:
        # A random projection keeps distances to within a few percent.
        columns = clarkson_woodruff_transform(columns, width, rng=0)
    return np.array(columns.T, "float64", order="C")


def _is_common_value(value: np.ndarray, classes: np.ndarray | None) -> np.ndarray:
    """Marks equal rows that are separate samples, as in a table of a few discrete columns."""
    is_common = np.bincount(value) > max(_NEIGHBOURS, _LARGE_SHARE * len(value))
    if classes is not None:
        # One misfiled copy is a mistake. Two classes that both repeat are separate samples.
        (values, _), repeats = np.unique([value, classes], axis=1, return_counts=True)
        is_common |= np.bincount(values, repeats > 1) > 1
    return is_common[value]


def _near_pairs(points: np.ndarray, classes: np.ndarray | None, limits: _Limits) -> np.ndarray:
    """Returns the `(2, pairs)` indices of near copies among distinct, centred points."""
    count = len(points)
    if count < 3:
        return np.zeros((2, 0), int)
    search = NearestNeighbors(n_neighbors=min(_NEIGHBOURS, count - 1), algorithm="brute")
    distances, neighbours = search.fit(points).kneighbors()
    typical = 2**0.5 * np.median(np.linalg.norm(points, axis=1))
    distances = np.maximum(distances, 1e-6 * distances.max())  # Less is rounding.

    # Column k - 1 describes the cluster of a point and its k nearest neighbours.
    k = np.arange(1, distances.shape[1])
    radii, gaps = distances[:, :-1], distances[:, 1:] / distances[:, :-1]
    # In D dimensions, twice the neighbours lie 2^(1/D) times as far away, and a gap of g after
    # k of them has a chance of g^(-kD). Real data is lumpier than that, hence the root.
    doubled = distances[:, 1::2]
    growth = np.median(np.log2(doubled / distances[:, : doubled.shape[1]]))
    is_unlikely = k**0.5 * np.log(gaps) > -np.log(limits.chance) * min(growth, 1)

    if classes is None:
        is_doubtful = np.broadcast_to(k >= 8, gaps.shape)
    else:
        classmates = 1 + np.cumsum(classes[neighbours[:, :-1]] == classes[:, None], axis=1)
        is_doubtful = classmates > np.bincount(classes)[classes, None] / 2
        is_doubtful |= classmates < 0.75 * k  # Copies share a class, but for a misfiled few.
    is_doubtful = is_doubtful | (k > max(_LARGE_SHARE * count, 4))
    is_apart = gaps > np.where(is_doubtful, _DOUBTFUL_GAP, limits.gap)
    copies = (k * (is_unlikely & is_apart & (radii < limits.radius * typical))).max(axis=1)
    rows, ranks = np.nonzero(k <= copies[:, None])
    return np.array([rows, neighbours[rows, ranks]])
