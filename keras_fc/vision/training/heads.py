"""Linear heads on features: solving, cross-validating and combining them."""

from typing import NamedTuple

import keras
import numpy as np
from scipy import optimize, special

from keras_fc.heads.solving import solve_head
from keras_fc.vision.data.splitting import folds
from keras_fc.vision.results.scoring import Outcomes

ROWS_AT_ONCE = 1024


class LinearHead(NamedTuple):
    kernel: np.ndarray
    bias: np.ndarray

    def logits(self, features: np.ndarray) -> np.ndarray:
        return features @ self.kernel + self.bias

    def outcomes(self, features: np.ndarray, labels: np.ndarray) -> Outcomes:
        return Outcomes.of(special.softmax(self.logits(features), axis=1), labels)


def solved(features: np.ndarray, labels: np.ndarray, classes: int) -> LinearHead:
    cuts = range(ROWS_AT_ONCE, len(labels), ROWS_AT_ONCE)
    batches = (
        (x, keras.utils.to_categorical(y, classes), np.ones(len(y)))
        for x, y in zip(np.split(features, cuts), np.split(labels, cuts), strict=True)
    )
    head = solve_head(batches, exclusive=True)
    return LinearHead(head.kernel, head.bias)


def cross_validated(
    features: np.ndarray, labels: np.ndarray, groups: np.ndarray, classes: int
) -> Outcomes:
    """Predicts each photo by a head that has seen no photo of its group."""
    fold_of = folds(labels, groups)
    found = Outcomes.of(np.full((len(labels), classes), 1 / classes, "float32"), labels)
    for fold in np.unique(fold_of):
        if (seen := fold_of != fold).any():
            head = solved(features[seen], labels[seen], classes)
            found.put(~seen, head.outcomes(features[~seen], labels[~seen]))
    return found


def side_by_side(heads: list[LinearHead], features: np.ndarray, labels: np.ndarray) -> LinearHead:
    """Returns a weighted sum of heads that each take their own columns of held-out `features`.

    The weights are fitted to those, and so keep the sum calibrated.
    """
    cuts = np.cumsum([len(head.kernel) for head in heads])[:-1]
    parts = zip(heads, np.split(features, cuts, axis=1), strict=True)
    logits = np.stack([head.logits(x) for head, x in parts], axis=-1).astype("float64")

    def loss(log_weights: np.ndarray) -> float:
        log_chances = special.log_softmax(logits @ np.exp(log_weights) / len(heads), axis=1)
        # A prior at the plain mean: a few photos, all right, must not make the sum ever surer.
        return 2 * log_weights @ log_weights - log_chances[range(len(labels)), labels].sum()

    weights = np.exp(optimize.minimize(loss, np.zeros(len(heads))).x) / len(heads)
    return LinearHead(
        np.vstack([w * head.kernel for w, head in zip(weights, heads, strict=True)], dtype="f4"),
        (weights @ [head.bias for head in heads]).astype("float32"),
    )


def taught(head: LinearHead, features: np.ndarray, labels: np.ndarray, cut: int) -> LinearHead:
    """Returns the mean of a head and one that is solved on more photos, as confident as the first.

    Alone, a head that is solved on features which were tuned to its photos is far too sure. The
    columns before and after `cut` differ in scale, so each gets a solution of its own.
    """
    kernel, bias = head.kernel / 2, head.bias / 2
    for columns in [slice(cut), slice(cut, None)] if cut else [slice(None)]:
        x = features[:, columns]
        new = solved(x, labels, len(bias))
        share = _spread(x @ head.kernel[columns]) / max(_spread(x @ new.kernel), 1e-12) / 2
        kernel[columns] += share * new.kernel
        bias += share * new.bias
    scale = _spread(features @ head.kernel) / max(_spread(features @ kernel), 1e-12)
    return LinearHead(scale * kernel, scale * bias)


def _spread(logits: np.ndarray) -> float:
    """Returns the deviation of what depends on both the photo and the class."""
    logits = logits - logits.mean(axis=0)
    return float((logits - logits.mean(axis=1, keepdims=True)).std())
