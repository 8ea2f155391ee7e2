"""Solves a linear head on given features."""

from typing import NamedTuple

import numpy as np

from keras_fc.heads.basis import find_basis
from keras_fc.heads.collecting import Batches, collect
from keras_fc.heads.judging import Jury
from keras_fc.heads.regressions import best, logistic_path, ridge_path


class Head(NamedTuple):
    """A solved head, and how it did on training samples that were held out of it.

    The figures are weighted means, over the outputs too where they are sigmoids. They are NaN if
    no class has two distinct samples, since nothing can then be held out.

    Attributes:
        kernel: `(d, k)`, in float32.
        bias: `(k,)`, in float32. It is zero if the head has none.
        samples: The number of samples with a weight above zero.
        error: The share of wrong held-out answers.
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
    """Returns a weighted mean of a ridge head and a logistic one.

    Held-out answers choose each one's penalty and weight, and so the temperature: leave-one-out
    answers for the ridge head, and five folds for the logistic one. Where the data is too long to
    keep, the ridge head is still fitted to all of it, and the rest to a draw from each class.
    With more than 8,192 features, both are fitted to the draw.

    Args:
        batches: Features `(n, d)`, targets `(n, k)` and weights `(n,)`. They are read once, and
            may come in any order.
        exclusive: Whether the logits feed a softmax. Otherwise each feeds a sigmoid.
        use_bias: Whether the head has a bias.

    Raises:
        ValueError: If a sample with weight has a value that is not finite or is out of range, or
            if no sample has weight.
    """
    data = collect(batches, exclusive)
    jury = Jury(data, exclusive, use_bias)
    undecided = 1 / len(jury.targets) if exclusive else 0.5
    basis = find_basis(data, baseline=None if use_bias else undecided)
    fits = [best(path(basis, jury), jury) for path in (ridge_path, logistic_path)]
    blend = jury.blend(*(fit.answers for fit in fits), tolerance=1e-5)
    kernel = basis.to_kernel(np.tensordot(blend.scales, [fit.weights for fit in fits], 1))
    bias = blend.bias + np.tensordot(blend.scales, [fit.bias for fit in fits], 1)
    return Head(
        kernel.astype("float32"),
        (bias[:, 0] - basis.centre @ kernel).astype("float32"),
        data.samples,
        jury.error(blend.logits),
        blend.loss,
        jury.log_loss(jury.offset),
    )
