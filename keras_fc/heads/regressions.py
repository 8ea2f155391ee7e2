"""Ridge and logistic regression on the features' principal components, at falling penalties."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh

from keras_fc.heads.validation import HeadValidation, cross_entropy, minimize

# Both are strongest first, for features with a total variance of one.
RIDGES = 3.0 ** -np.arange(0, 12)
PENALTIES = 5.0 ** -np.arange(-1, 8)
# The logistic regression sees only the leading components, which bounds its time.
_MAX_COMPONENTS = 1024
_TOLERANCE = 1e-3
# Within this factor of the usual scale, a feature's scale says how much it matters.
_SCALE_BAND = 3.0
_MAX_KURTOSIS = 30.0


class Components(NamedTuple):
    """The rows along their `r` principal axes, largest first, with a total variance of one.

    Attributes:
        values: `(r, n)`.
        variances: `(r,)`.
        centre: `(d,)`, the features whose components are zero.
        to_kernel: Turns `(k, r)` weights on the components into a `(d, k)` kernel.
    """

    values: np.ndarray
    variances: np.ndarray
    centre: np.ndarray
    to_kernel: Callable[[np.ndarray], np.ndarray]


class Regression(NamedTuple):
    """`(k, r)` weights on the components, a `(k, 1)` bias, and the held-out rows' logits."""

    weights: np.ndarray
    bias: np.ndarray
    held_out_logits: np.ndarray


def principal_components(x: np.ndarray, weights: np.ndarray, centred: bool) -> Components:
    """Returns the components of the rows, which it overwrites. `weights` sum to their groups."""
    shares = np.maximum(weights / weights.sum(), 1e-20)
    centre = centred * np.einsum("n,nd->d", shares, x, dtype="float64") / shares.sum(dtype=float)
    factors = _column_factors(x, centred, float(weights.sum()))
    roots = shares[:, None] ** 0.5
    x -= centre
    x *= factors
    x *= roots
    is_wide = len(x) < x.shape[1]  # Then the rows' inner products are the smaller matrix.
    variances, vectors = eigh(x @ x.T if is_wide else x.T @ x, driver="evd", overwrite_a=True)
    kept = np.flatnonzero(variances > 1e-7)[::-1]
    variances, vectors = variances[kept], vectors[:, kept]

    def to_kernel(weights: np.ndarray) -> np.ndarray:
        weights = weights.astype("float32")
        kernel = x.T @ (vectors @ (weights / variances**0.5).T) if is_wide else vectors @ weights.T
        return kernel * factors[:, None]

    values = (vectors * variances**0.5 if is_wide else x @ vectors) / roots
    return Components(np.ascontiguousarray(values.T), variances, centre, to_kernel)


def _column_factors(x: np.ndarray, centred: bool, groups: float) -> np.ndarray:
    """Returns a factor for each feature that draws outlying scales in, and is 0 for constants."""
    scales, kurtoses = np.zeros((2, x.shape[1]))
    for columns in np.array_split(np.arange(x.shape[1]), x.size // 2**21 + 1):
        block = x[:, columns].astype("float64")
        squares = (block - centred * block.mean(axis=0)) ** 2
        variances = squares.mean(axis=0)
        # A few units in the last place are rounding, not a signal to be magnified.
        scales[columns] = np.where(variances > (3e-7 * block[0]) ** 2, variances**0.5, 0)
        kurtoses[columns] = (squares**2).mean(axis=0) / (variances**2 + 1e-300)
    varies = scales > 0
    if not varies.any():
        return scales
    # A unit that seldom fires has a small scale by chance. Magnified, it would swamp the logits
    # of a new sample that sets it off.
    is_steady = varies & (kurtoses < _MAX_KURTOSIS)
    usual = np.median(scales[is_steady if is_steady.any() else varies])
    band = _SCALE_BAND ** (1 + 6 / max(groups - 1, 1))  # Among few samples, scales vary by chance.
    wanted = np.clip(scales, is_steady * usual / band, usual * band)
    return wanted / np.where(varies, scales, np.inf) / np.linalg.norm(wanted * varies)


def ridge_path(components: Components, cv: HeadValidation) -> Iterator[Regression]:
    """Yields least-squares fits, scaled to pass for logits. Each group is held out by itself."""
    shares = cv.weights / cv.weights.sum()
    undecided = 1 / len(cv.targets) if cv.exclusive else 0.5
    targets = cv.targets - (cv.targets @ shares[:, None] if cv.use_bias else undecided)
    covariances = (targets * shares) @ components.values.T
    spreads = np.maximum(cv.prior * (1 - cv.prior), 1e-12)
    # Least squares predicts a class in proportion to its share, and a logit should not.
    boost = (spreads.mean() / spreads) ** 0.5 * (2 + np.log(len(spreads)))
    by_group = cv.held_out[np.argsort(cv.groups[cv.held_out])]
    sizes = np.bincount(cv.groups)[cv.groups[by_group]]
    stacks = [by_group[sizes == size].reshape(-1, size) for size in np.unique(sizes)]
    for ridge in RIDGES.astype("float32"):
        inverse = 1 / (components.variances + ridge)
        weights, predictions = covariances * inverse, np.zeros_like(targets.T)
        for rows in stacks:  # Groups of one size, as `(groups, size)` indices.
            x, y, share = components.values.T[rows], targets.T[rows], shares[rows][:, None]
            # A group's residuals without it follow from those with it, by its leverage.
            leverage = ((x * inverse) @ x.mT + cv.use_bias) * share
            residuals = y - np.tensordot(x, weights.T, 1)
            without = y - np.linalg.inv(np.eye(rows.shape[1]) * (1 + 1e-6) - leverage) @ residuals
            # The group's absence moves the mean target away from it, which is no prediction.
            rest = np.maximum(1 - share.sum(axis=2, keepdims=True), 1e-6)
            predictions[rows] = without + cv.use_bias * (share @ y) / rest
        explained = (weights * covariances).sum() / spreads.sum()
        scale = (boost / max(explained, 1e-6) ** 0.5).astype("float32")
        yield Regression(weights * scale, 0 * scale, predictions[cv.held_out].T * scale)


def logistic_path(components: Components, cv: HeadValidation) -> Iterator[Regression]:
    """Yields logistic regressions. Those of the folds and of all rows are solved as one problem."""
    leading = components.values[:_MAX_COMPONENTS]
    rank, count = leading.shape
    # The bias is the weight of one more component, whose variance is that of all the others.
    inputs = np.vstack([leading, np.full((1, count), cv.use_bias, "float32")])
    variances = np.append(components.variances[:rank], np.float32(1))
    # The last model has a number that no fold has, and so holds nothing out.
    models = np.arange(cv.folds.max() + 2)
    weights = (cv.weights * (cv.folds != models[:, None]))[:, None]
    point = np.zeros((len(models), len(cv.targets), rank + 1), "float32")

    def logits_of(point: np.ndarray) -> np.ndarray:
        return np.tensordot(point, inputs, 1)

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        losses, errors = cross_entropy(logits_of(point) + cv.prior_logits, cv.targets, cv.exclusive)
        errors -= cv.targets
        errors *= weights
        value = np.vdot(losses, weights) + penalty / 2 * np.vdot(point, point)
        return float(value), np.tensordot(errors, inputs.T, 1) + penalty * point

    logits = logits_of(point)
    for penalty in PENALTIES.astype("float32"):
        _, chances = cross_entropy(logits[-1] + cv.prior_logits, cv.targets, cv.exclusive)
        curvature = np.outer((chances * (1 - chances)) @ cv.weights, variances) + penalty
        point = minimize(objective, point, curvature, _TOLERANCE)
        logits = logits_of(point)
        padded = np.pad(point[-1, :, :rank], ((0, 0), (0, len(components.variances) - rank)))
        held_out = logits[cv.folds[cv.held_out], :, cv.held_out].T
        yield Regression(padded, point[-1, :, rank:], held_out)
