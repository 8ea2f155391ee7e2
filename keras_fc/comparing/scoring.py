"""The scores of a classifier's predictions. Errors are fractions, and less is better for all."""

import numpy as np
from scipy import special

TITLES = {
    "error": "error",
    "error_per_class": "error per class",
    "log_loss": "log loss",
    "calibration_error": "calibration error",
}
CALIBRATION_BINS = 15
# scikit-learn's `log_loss` counts no probability as less than this.
_LEAST_PROBABILITY = np.finfo("float64").eps


def to_probabilities(outputs: np.ndarray, from_logits: bool) -> np.ndarray:
    """Returns a column for each class, whose rows sum to 1. One output stands for class 1."""
    outputs = np.asarray(outputs, "float64")
    if outputs.shape[1] == 1:
        positive = special.expit(outputs) if from_logits else outputs
        return np.hstack([1 - positive, positive])
    if from_logits:
        return special.softmax(outputs, axis=1)
    outputs = np.maximum(outputs, np.finfo("float64").tiny)  # Sigmoids may all be zero.
    return outputs / outputs.sum(axis=1, keepdims=True)


def class_errors(labels: np.ndarray, guesses: np.ndarray) -> np.ndarray:
    """Returns the error on each class that occurs in `labels`, in order."""
    counts = np.bincount(labels)
    return np.bincount(labels, guesses != labels)[counts > 0] / counts[counts > 0]


def sample_terms(labels: np.ndarray, probabilities: np.ndarray) -> dict[str, np.ndarray]:
    """Returns each score as a value for each sample. Their mean is the score.

    The calibration error is the gap between confidence and accuracy in each of 15 equal ranges of
    confidence, averaged over samples.
    """
    wrong = (probabilities.argmax(axis=1) != labels).astype("float64")
    counts = np.bincount(labels)
    of_label = probabilities[np.arange(len(labels)), labels]
    return {
        "error": wrong,
        "error_per_class": wrong * len(labels) / (np.count_nonzero(counts) * counts[labels]),
        "log_loss": -np.log(np.clip(of_label, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)),
        "calibration_error": _calibration_terms(labels, probabilities),
    }


def _calibration_terms(labels: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    confidence = probabilities.max(axis=1)
    gaps = confidence - (probabilities.argmax(axis=1) == labels)
    bins = np.ceil(confidence * CALIBRATION_BINS).astype(int)
    return gaps * np.sign(np.bincount(bins, gaps))[bins]
