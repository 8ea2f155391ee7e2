"""Held-out samples, and the temperatures that suit the answers given for them."""

from typing import NamedTuple

import numpy as np

from keras_fc.heads.collecting import Collection
from keras_fc.heads.minimizing import cross_entropy, minimize
from keras_fc.heads.rows import strata

FOLDS = 5
# More held-out answers than this change no choice, so long data has fewer folds fitted.
_ENOUGH_ANSWERS = 2500
# Priors that matter only where answers are few: the variances of a log scale and of a bias.
_SCALE_VARIANCE = 4.0
_BIAS_VARIANCE = 0.1
_SIGMOID_BIAS_VARIANCE = 4.0


class Blend(NamedTuple):
    """A scale for each set of answers, a `(k, 1)` bias, and the held-out logits and loss."""

    scales: np.ndarray
    bias: np.ndarray
    logits: np.ndarray
    loss: float


class Jury:
    """The rows that are held out, and their labels.

    Attributes:
        targets: `(k, n)`, of all rows.
        weights: `(n,)`, of all rows. Their sum is the number of rows.
        folds: `(n,)`, the fold that leaves each row out, or -1 for none.
        members: The indices of the rows that have a fold.
        prior: `(k, 1)`, the classes' shares, as if each had half a sample more.
        offset: `(k, 1)`, the logits of a head that ignores its input.
    """

    def __init__(self, data: Collection, exclusive: bool, use_bias: bool) -> None:
        self.exclusive, self.use_bias = exclusive, use_bias
        self.targets = np.ascontiguousarray(data.rows.targets.T)
        weights = data.rows.weights * data.stands_for
        self.weights = (weights / weights.mean()).astype("float32")
        self.folds = _folds(strata(data.rows.targets, exclusive))
        self.members = np.flatnonzero(self.folds >= 0)
        self._targets = np.ascontiguousarray(self.targets[:, self.members])
        self._weights = self.weights[self.members]

        half = 0.5 / data.stands_for.sum()
        self.prior = (self.targets @ (weights / weights.sum()))[:, None] + half
        self.prior /= self.prior.sum() if exclusive else 1 + 2 * half
        odds = self.prior * len(self.prior) if exclusive else self.prior / (1 - self.prior)
        self.offset = (use_bias * np.log(odds)).astype("float32")

    def blend(self, *answers: np.ndarray, tolerance: float = 1e-3) -> Blend:
        """Fits a bias, and a scale above zero for each of the `(k, members)` sets of logits."""
        count, stacked = len(answers), np.stack(answers).reshape(len(answers), -1)
        weights, total = self._weights, float(self._weights.sum())
        # Platt's smoothing: no mistake in n answers doesn't show that there will be none.
        doubt = 1 / (len(weights) + 2)
        targets = ((1 - doubt) * self._targets + doubt * self.prior).astype("float32")
        bias_variance = _BIAS_VARIANCE if self.exclusive else _SIGMOID_BIAS_VARIANCE
        precision = 1 / np.repeat([_SCALE_VARIANCE, bias_variance], [count, len(targets)])

        def unpack(point: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            scales = np.exp(np.minimum(point[:count], 20), dtype="float32") / count
            bias = self.offset + point[count:, None].astype("float32")
            return scales, bias, np.dot(scales, stacked).reshape(targets.shape) + bias

        def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
            scales, _, logits = unpack(point)
            losses, chances = cross_entropy(logits, targets, self.exclusive)
            errors = (chances - targets) * weights
            slopes = [scales * (stacked @ errors.ravel()), self.use_bias * errors.sum(axis=1)]
            value = float(losses @ weights) + precision @ point**2 / 2
            return value, np.concatenate(slopes) + precision * point

        curvature = precision + total * np.append(np.ones(count), self.prior / 2)
        point = minimize(objective, np.zeros(len(precision)), curvature, tolerance, 50)
        scales, bias, logits = unpack(point)
        return Blend(scales, bias, logits, self.log_loss(logits))

    def log_loss(self, logits: np.ndarray) -> float:
        """Returns the members' mean cross-entropy, which is over sigmoids too, as in Keras."""
        logits = np.broadcast_to(logits, self._targets.shape)
        losses, _ = cross_entropy(logits, self._targets, self.exclusive)
        return self._mean(losses) / (1 if self.exclusive else len(logits))

    def error(self, logits: np.ndarray) -> float:
        """Returns the share of the members, or of their labels, that `logits` gets wrong."""
        if self.exclusive:
            return self._mean(logits.argmax(axis=0) != self._targets.argmax(axis=0))
        return self._mean(((logits > 0) != (self._targets >= 0.5)).mean(axis=0))

    def _mean(self, values: np.ndarray) -> float:
        return float(np.average(values, weights=self._weights)) if len(values) else np.nan


def _folds(classes: np.ndarray) -> np.ndarray:
    """Deals each class's rows out in turn, so that every fold has its share."""
    order = np.lexsort((np.random.default_rng(0).random(len(classes)), classes))
    # A class's only sample would be missed for certain, which says nothing about the head.
    order = order[np.bincount(classes)[classes[order]] > 1]
    turns = np.arange(len(order)) % FOLDS
    folds = np.full(len(classes), -1)
    folds[order] = np.where(turns * len(order) < FOLDS * _ENOUGH_ANSWERS, turns, -1)
    return folds
