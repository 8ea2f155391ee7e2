"""The features' principal axes, in which a fit at any ridge is a division."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from keras_fc.heads.collecting import Collection, Moments
from keras_fc.heads.rows import Rows, blocks

# Within this factor of the usual scale, a feature's scale says how much it matters.
_SCALE_BAND = 3.0
_MAX_KURTOSIS = 30.0
_RANK_TOLERANCE = 1e-9


class Basis(NamedTuple):
    """The data along its `r` principal axes, largest first, with a total variance of one.

    Attributes:
        coordinates: `(r, n)`, those of the collection's rows.
        variances: `(r,)`.
        covariances: `(k, r)`, of the targets with the coordinates.
        shares: `(n,)`, each row's part of the whole data's weight.
        centre: `(d,)`, the feature whose coordinates are zero.
        baseline: `(k,)`, what least squares answers there.
        to_kernel: Turns `(k, r)` weights on the coordinates into a `(d, k)` kernel.
    """

    coordinates: np.ndarray
    variances: np.ndarray
    covariances: np.ndarray
    shares: np.ndarray
    centre: np.ndarray
    baseline: np.ndarray
    to_kernel: Callable[[np.ndarray], np.ndarray]


def find_basis(data: Collection, baseline: float | None) -> Basis:
    """Returns the basis about the data's mean, or about zero if a fixed `baseline` is given."""
    rows = data.rows
    gains = _gains(rows.features, centred=baseline is None)
    if data.moments is None and len(rows.weights) < len(gains):
        return _from_rows(rows._replace(weights=rows.weights * data.stands_for), gains, baseline)
    return _from_moments(data.moments or Moments(rows), rows, gains, baseline)


def _gains(features: np.ndarray, centred: bool) -> np.ndarray:
    """Returns a factor for each feature that draws outlying scales in, and is 0 for constants."""
    count, width = features.shape
    scales, kurtoses = np.zeros(width), np.zeros(width)
    for columns in blocks(width, count):
        block = features[:, columns].astype("float64")
        squares = (block - centred * block.mean(axis=0)) ** 2
        variances = squares.mean(axis=0)
        # A few units in the last place are rounding, not a signal to be magnified.
        scales[columns] = np.where(variances > (3e-7 * block[0]) ** 2, variances**0.5, 0)
        kurtoses[columns] = (squares**2).mean(axis=0) / (variances**2 + 1e-300)
    varies = scales > 0
    if not varies.any():
        return scales
    # A unit that seldom fires has a small scale by chance. Magnified, it would swamp the answer
    # for a new sample that sets it off.
    is_steady = varies & (kurtoses < _MAX_KURTOSIS)
    usual = np.median(scales[is_steady if is_steady.any() else varies])
    wanted = np.clip(scales, is_steady * usual / _SCALE_BAND, usual * _SCALE_BAND)
    return wanted / np.where(varies, scales, np.inf) / np.linalg.norm(wanted * varies)


def _from_moments(sums: Moments, rows: Rows, gains: np.ndarray, fixed: float | None) -> Basis:
    mean, prior = sums.features / sums.total, sums.targets / sums.total
    squares = sums.squares / sums.total
    squares -= np.outer(mean, mean)
    products = sums.products / sums.total - np.outer(mean, prior)
    centre, baseline = sums.origin + mean, prior
    if fixed is not None:
        squares += np.outer(centre, centre)
        products += np.outer(centre, prior - fixed)
        centre, baseline = np.zeros_like(centre), np.full_like(prior, fixed)
    squares *= np.outer(gains, gains)
    variances, axes = _largest_first(squares)
    axes = axes * gains[:, None]
    coordinates = np.empty((len(variances), len(rows.weights)), "float32")
    for block in blocks(*rows.features.shape):
        coordinates[:, block] = axes.T @ (rows.features[block] - centre).T
    shares = rows.weights / sums.total
    return Basis(
        coordinates, variances, products.T @ axes, shares, centre, baseline, lambda w: axes @ w.T
    )


def _from_rows(rows: Rows, gains: np.ndarray, fixed: float | None) -> Basis:
    """Works from the samples' inner products, which are the smaller matrix for wide features."""
    count, width = rows.features.shape
    shares = rows.weights / rows.weights.sum()
    centre, inner = np.zeros(width), np.zeros((count, count))

    def scaled(columns: slice) -> np.ndarray:
        return (rows.features[:, columns] - centre[columns]) * gains[columns]

    for columns in blocks(width, count):
        if fixed is None:
            centre[columns] = shares @ rows.features[:, columns]
        block = scaled(columns)
        inner += block @ block.T
    variances, mixes = _largest_first(inner * np.outer(shares**0.5, shares**0.5))
    mixes = mixes * shares[:, None] ** 0.5 / variances**0.5  # Each axis is a mix of the samples.
    coordinates = mixes.T @ inner
    baseline = shares @ rows.targets if fixed is None else np.full(rows.targets.shape[1], fixed)
    covariances = ((rows.targets - baseline).T * shares) @ coordinates.T

    def to_kernel(weights: np.ndarray) -> np.ndarray:
        mix = mixes @ weights.T
        return np.concatenate([scaled(c).T @ mix for c in blocks(width, count)]) * gains[:, None]

    return Basis(
        coordinates.astype("float32"), variances, covariances, shares, centre, baseline, to_kernel
    )


def _largest_first(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    values, vectors = np.linalg.eigh(matrix)
    kept = np.flatnonzero(values > _RANK_TOLERANCE * max(values[-1], _RANK_TOLERANCE))[::-1]
    return values[kept], vectors[:, kept]
