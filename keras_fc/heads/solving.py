"""Solves a linear head on given features."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from keras_fc.copies import find_groups
from keras_fc.heads.regressions import Regression, logistic_path, principal_components, ridge_path
from keras_fc.heads.sampling import Batches, Rows, class_ids, draw_sample, rank_within
from keras_fc.heads.validation import HeadValidation

# Holding a group out takes time with the cube of its size.
_MAX_COPIES = 128
# The share of the held-out loss that a weaker penalty must gain, for the search to go on.
_MIN_GAIN = 0.003
# The logit of a sigmoid whose label the data never sets, or always sets.
_CONSTANT_LOGIT = 3.0
# With nothing to hold out, how far a training sample's class leads, before a term for the classes.
_LEAD = 4.0


class Head(NamedTuple):
    """A solved head, and how it did on training samples that were held out of it.

    The figures are weighted means, over the outputs too where they are sigmoids. They are NaN if
    no class has two samples that are not copies, since nothing can then be held out.

    Attributes:
        kernel: `(d, k)`, in float32.
        bias: `(k,)`, in float32. It is zero if the head has none.
        samples: The number of samples with a weight above zero.
        error: The share of wrong held-out predictions.
        log_loss: Their cross-entropy.
        prior_log_loss: The cross-entropy of a head that ignores the features.
    """

    kernel: np.ndarray
    bias: np.ndarray
    samples: int
    error: float
    log_loss: float
    prior_log_loss: float


def solve_head(batches: Batches, *, exclusive: bool, use_bias: bool = True) -> Head:
    """Returns a weighted sum of a ridge regression and a logistic one.

    Cross-validation chooses each one's penalty and weight, and so the temperature. Copies and
    near copies are held out together. Data that is too long to keep is sampled by class.

    Args:
        batches: Features `(n, d)`, targets `(n, k)` and weights `(n,)`. They are read once, and
            may come in any order.
        exclusive: Whether the logits feed a softmax. Otherwise each feeds a sigmoid.
        use_bias: Whether the head has a bias.

    Raises:
        ValueError: If a sample with weight has a value that is not finite or is out of range, or
            if no sample has weight.
    """
    rows, samples = draw_sample(batches, exclusive)
    rows, groups = _grouped(rows, exclusive)
    is_seen = rows.targets.any(axis=0) | (not exclusive)
    cv = HeadValidation(
        rows._replace(targets=rows.targets[:, is_seen]), groups, exclusive, use_bias
    )
    components = principal_components(rows.features, cv.weights, centred=use_bias)
    chosen = [_best(path(components, cv), cv) for path in (ridge_path, logistic_path)]
    weight_sets, biases, logit_sets = zip(*chosen, strict=True)
    scales, bias, logits = cv.calibrate(*logit_sets, tolerance=0)
    weights, bias = np.tensordot(scales, weight_sets, 1), bias + np.tensordot(scales, biases, 1)
    if not len(cv.held_out):
        weights *= _scale_without_validation(weights @ components.values, cv)
    kernel = components.to_kernel(weights)
    head = np.vstack([kernel, bias[:, 0] - components.centre @ kernel])

    # A class that the data lacks starts just under the others' mean, so training can learn it.
    full = np.repeat(head.mean(axis=1, keepdims=True), len(is_seen), axis=1).astype("float32")
    full[-1] -= use_bias
    full[:, is_seen] = head
    if use_bias and not exclusive:
        for label, sign in ((0, -1), (1, 1)):
            is_constant = (rows.targets == label).all(axis=0)
            full[:-1, is_constant], full[-1, is_constant] = 0, sign * _CONSTANT_LOGIT
    figures = cv.error(logits), cv.log_loss(logits), cv.log_loss(cv.prior_logits)
    return Head(full[:-1], full[-1], samples, *figures)


def _scale_without_validation(logits: np.ndarray, cv: HeadValidation) -> float:
    """Returns the factor that gives the training rows the lead that a trained head would."""
    targets = cv.targets - cv.targets.mean(axis=1, keepdims=True)
    lead = np.vdot(logits, targets) / max(np.vdot(targets, targets), 1e-12)
    return (_LEAD + 2 * np.log(max(len(targets), 2))) / max(lead, 0.5)


def _grouped(rows: Rows, exclusive: bool) -> tuple[Rows, np.ndarray]:
    """Returns the rows and their groups. The first rows of a large group carry all its weight."""
    groups = find_groups(rows.features, labels=class_ids(rows.targets, exclusive), loose=True)
    is_kept = rank_within(groups, np.arange(len(groups))) < _MAX_COPIES
    factors = np.bincount(groups, rows.weights) / np.bincount(groups, rows.weights * is_kept)
    rows = rows._replace(weights=rows.weights * factors[groups])
    return rows.take(is_kept), groups[is_kept]


def _best(path: Iterator[Regression], cv: HeadValidation) -> Regression:
    """Follows a path of ever weaker penalties until the held-out loss stops falling."""
    chosen = next(path)
    if not len(cv.held_out):
        return next(path)
    lowest = cv.log_loss(cv.calibrate(chosen.held_out_logits).logits)
    for regression in path:
        loss = cv.log_loss(cv.calibrate(regression.held_out_logits).logits)
        if loss <= lowest:
            chosen = regression
        if loss >= (1 - _MIN_GAIN) * lowest:
            break
        lowest = loss
    return chosen
