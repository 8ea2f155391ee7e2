"""Cross-validation folds, and the temperature and bias that suit held-out logits.

Logits and targets are `(k, n)` here, because NumPy is slow to reduce a short last axis.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import optimize
from scipy.special import log_expit, log_softmax

from keras_fc.heads.sampling import Rows, class_ids

_FOLDS = 5
# More held-out samples than this change no choice, so long data has fewer folds fitted.
_ENOUGH_HELD_OUT = 2500
# Priors that matter only where samples are few: the variances of a log scale and of a bias.
_SCALE_VARIANCE, _BIAS_VARIANCE, _SIGMOID_BIAS_VARIANCE = 4.0, 0.1, 4.0
# Smaller exponentials lead to subnormal numbers, which are many times slower.
_MIN_EXPONENT = -40.0


class Calibration(NamedTuple):
    """A scale for each set of logits, a `(k, 1)` bias, and the held-out logits that they give."""

    scales: np.ndarray
    bias: np.ndarray
    logits: np.ndarray


class HeadValidation:
    """The labels of all rows, and which rows are held out together.

    Attributes:
        targets: `(k, n)`.
        weights: `(n,)`. Their sum is the number of groups, since copies are no new evidence.
        groups: `(n,)`, each row's group of copies.
        folds: `(n,)`, the fold that holds each row out, or -1 for none.
        held_out: The indices of the rows that have a fold.
        prior: `(k, 1)`, the classes' shares, as if each had half a sample more.
        prior_logits: `(k, 1)`, those of a head that ignores its input.
    """

    def __init__(self, rows: Rows, groups: np.ndarray, exclusive: bool, use_bias: bool) -> None:
        self.groups, self.exclusive, self.use_bias = groups, exclusive, use_bias
        classes = class_ids(rows.targets, exclusive)[np.unique(groups, return_index=True)[1]]
        self.targets = np.ascontiguousarray(rows.targets.T)
        self.weights = (rows.weights / rows.weights.sum() * len(classes)).astype("float32")
        self.folds = _stratified_folds(classes)[groups]
        self.held_out = np.flatnonzero(self.folds >= 0)
        self._targets = np.ascontiguousarray(self.targets[:, self.held_out])
        self._weights = self.weights[self.held_out]
        self.prior = (self.targets @ self.weights.astype("float64"))[:, None] + 0.5
        self.prior /= self.prior.sum() if exclusive else len(classes) + 1
        odds = self.prior * len(self.prior) if exclusive else self.prior / (1 - self.prior)
        self.prior_logits = (use_bias * np.log(odds)).astype("float32")

    def calibrate(self, *logit_sets: np.ndarray, tolerance: float = 1e-3) -> Calibration:
        """Fits a bias, and a scale above zero for each set of held-out logits, to their sum."""
        count, stacked = len(logit_sets), np.stack(logit_sets).reshape(len(logit_sets), -1)
        # Platt's smoothing: no mistake in n samples doesn't show that there will be none.
        smoothing = 1 / (len(np.unique(self.groups[self.held_out])) + 2)
        targets = ((1 - smoothing) * self._targets + smoothing * self.prior).astype("float32")
        bias_variance = _BIAS_VARIANCE if self.exclusive else _SIGMOID_BIAS_VARIANCE
        precision = 1 / np.repeat([_SCALE_VARIANCE, bias_variance], [count, len(targets)])

        def unpack(point: np.ndarray) -> Calibration:
            scales = np.exp(np.minimum(point[:count], 20)) / count
            bias = self.prior_logits + point[count:, None]
            return Calibration(scales, bias, (scales @ stacked).reshape(targets.shape) + bias)

        def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
            scales, _, logits = unpack(point)
            losses, probabilities = cross_entropy(logits, targets, self.exclusive)
            errors = (probabilities - targets) * self._weights
            slopes = [scales * (stacked @ errors.ravel()), self.use_bias * errors.sum(axis=1)]
            value = float(losses @ self._weights) + precision @ point**2 / 2
            return value, np.concatenate(slopes) + precision * point

        curvature = precision + self._weights.sum() * np.append(np.ones(count), self.prior / 2)
        start = np.zeros(len(precision), "float32")
        return unpack(minimize(objective, start, curvature, tolerance))

    def log_loss(self, logits: np.ndarray) -> float:
        """Returns the held-out rows' mean cross-entropy, over sigmoids too, as in Keras."""
        logits = np.broadcast_to(logits, self._targets.shape)
        losses, _ = cross_entropy(logits, self._targets, self.exclusive)
        return self._mean(losses) / (1 if self.exclusive else len(logits))

    def error(self, logits: np.ndarray) -> float:
        """Returns the share of the held-out rows, or of their labels, that `logits` gets wrong."""
        if self.exclusive:
            return self._mean(logits.argmax(axis=0) != self._targets.argmax(axis=0))
        return self._mean(((logits > 0) != (self._targets >= 0.5)).mean(axis=0))

    def _mean(self, values: np.ndarray) -> float:
        return float(np.average(values, weights=self._weights)) if len(values) else np.nan


def _stratified_folds(classes: np.ndarray) -> np.ndarray:
    """Deals each class's groups out in turn, so that every fold has its share."""
    order = np.lexsort((np.random.default_rng(0).random(len(classes)), classes))
    # A class's only group would be missed for certain, which says nothing about the head.
    order = order[np.bincount(classes)[classes[order]] > 1]
    turns = np.arange(len(order)) % _FOLDS
    folds = np.full(len(classes), -1)
    folds[order] = np.where(turns * len(order) < _FOLDS * _ENOUGH_HELD_OUT, turns, -1)
    return folds


def cross_entropy(
    logits: np.ndarray, targets: np.ndarray, exclusive: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the losses of `(..., k, n)` logits, summed over sigmoids, and the probabilities."""
    logs = log_softmax(logits, axis=-2) if exclusive else log_expit(logits)
    losses = -targets * logs if exclusive else (1 - targets) * logits - logs
    return losses.sum(axis=-2), np.exp(np.maximum(logs, _MIN_EXPONENT))


def minimize(
    objective: Callable[[np.ndarray], tuple[float, np.ndarray]],
    start: np.ndarray,
    curvature: np.ndarray,
    tolerance: float,
) -> np.ndarray:
    """Runs L-BFGS on a value and its gradient, until a step gains under `tolerance` of the value.

    `curvature` is a guess at the Hessian's diagonal, which saves most of the steps.
    """
    first = objective(start)
    # SciPy's first step has a length of one. In these units that is Newton's step.
    gain = float(np.sum(first[1] ** 2 / curvature)) + 1e-12
    units = np.broadcast_to((gain / curvature) ** 0.5, start.shape).astype("float32")

    def moved(step: np.ndarray) -> np.ndarray:
        return start + units * step.reshape(start.shape).astype("float32")

    def scaled(step: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = objective(moved(step)) if step.any() else first
        return value / gain, (gradient * units / gain).ravel()

    options = {"maxcor": 5, "maxiter": 30, "ftol": tolerance, "gtol": 0}
    found = optimize.minimize(
        scaled, np.zeros(start.size), jac=True, method="L-BFGS-B", options=options
    )
    return moved(found.x)
