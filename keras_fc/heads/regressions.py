"""Ridge and logistic regression, each with the penalty that its held-out answers favour."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from keras_fc.heads.basis import Basis
from keras_fc.heads.judging import Jury
from keras_fc.heads.minimizing import cross_entropy, minimize

# Both are strongest first, for features with a total variance of one.
RIDGES = 3.0 ** -np.arange(0, 14)
PENALTIES = 5.0 ** -np.arange(-1, 8)
# The logistic fit sees only the leading axes, which bounds its time.
_MAX_AXES = 1024
_MAX_STEPS = 30
_TOLERANCE = 2e-3
_MIN_GAIN = 0.003


class Fit(NamedTuple):
    """`(k, r)` weights on the basis, a `(k, 1)` bias, and the jury's `(k, members)` logits."""

    weights: np.ndarray
    bias: np.ndarray
    answers: np.ndarray


def best(fits: Iterator[Fit], jury: Jury) -> Fit:
    """Follows a path of ever weaker penalties until the held-out loss stops falling."""
    chosen = next(fits)
    if not len(jury.members):
        return next(fits)
    lowest = jury.blend(chosen.answers).loss
    for fit in fits:
        loss = jury.blend(fit.answers).loss
        if loss > lowest:
            break
        chosen, lowest, gain = fit, loss, 1 - loss / max(lowest, 1e-30)
        if gain < _MIN_GAIN:
            break
    return chosen


def leave_one_out(basis: Basis, jury: Jury, ridge: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns a ridge fit's weights, and what it answers for each member when fitted without it.

    An answer is relative to the other rows' mean target, which the row's absence moves.
    """
    coordinates, shares = basis.coordinates[:, jury.members], basis.shares[jury.members]
    targets = jury.targets[:, jury.members] - basis.baseline[:, None]
    inverse = 1 / (basis.variances + ridge)
    weights = basis.covariances * inverse
    leverage = shares * (inverse @ coordinates**2 + jury.use_bias)
    residuals = targets - weights.astype("float32") @ coordinates
    answers = targets - residuals / np.maximum(1 - leverage, 1e-6)
    return weights, answers + jury.use_bias * targets * shares / np.maximum(1 - shares, 1e-6)


def ridge_path(basis: Basis, jury: Jury) -> Iterator[Fit]:
    """Yields least-squares fits to the targets, scaled to pass for logits."""
    variances = np.maximum(jury.prior * (1 - jury.prior), 1e-12)
    # Least squares answers a class in proportion to its share, and a logit should not.
    boost = (variances.mean() / variances) ** 0.5
    for ridge in RIDGES:
        weights, answers = leave_one_out(basis, jury, ridge)
        explained = (weights * basis.covariances).sum() / variances.sum()
        scale = boost * (2 + np.log(len(boost))) / max(explained, 1e-6) ** 0.5
        yield Fit(weights * scale, np.zeros_like(boost), (answers * scale).astype("float32"))


def logistic_path(basis: Basis, jury: Jury) -> Iterator[Fit]:
    """Yields logistic fits. Those of the folds and of all rows are solved as one problem."""
    leading = basis.coordinates[:_MAX_AXES]
    rank, count = leading.shape
    # The bias is the weight of one more axis, whose variance is that of all the others.
    inputs = np.vstack([leading, np.full((1, count), jury.use_bias, "float32")])
    spreads = np.append(basis.variances[:rank], 1).astype("float32") * count
    # The last fit has a number that no row has, and so leaves none out.
    fits = np.arange(jury.folds.max() + 2)
    weights = (jury.weights * (jury.folds != fits[:, None]))[:, None]
    point = np.zeros((len(fits), len(jury.targets), rank + 1), "float32")

    def logits(point: np.ndarray) -> np.ndarray:
        return (point.reshape(-1, rank + 1) @ inputs).reshape(len(fits), -1, count)

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        losses, errors = cross_entropy(logits(point) + jury.offset, jury.targets, jury.exclusive)
        errors -= jury.targets
        errors *= weights
        gradient = (errors.reshape(-1, count) @ inputs.T).reshape(point.shape)
        value = np.vdot(losses, weights) + penalty / 2 * np.vdot(point, point)
        return float(value), gradient + penalty * point

    scores = logits(point)
    for penalty in PENALTIES.astype("float32"):
        _, chances = cross_entropy(scores[-1] + jury.offset, jury.targets, jury.exclusive)
        doubts = (chances * (1 - chances)) @ jury.weights / count
        point = minimize(
            objective, point, doubts[:, None] * spreads + penalty, _TOLERANCE, _MAX_STEPS
        )
        scores = logits(point)
        full = np.pad(point[-1, :, :rank], ((0, 0), (0, len(basis.variances) - rank)))
        yield Fit(full, point[-1, :, rank:], scores[jury.folds[jury.members], :, jury.members].T)
