"""The scores of a classifier's answers. Errors are fractions, and less is better for all."""

import numpy as np
from scipy import special
from sklearn import metrics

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


def scores(labels: np.ndarray, probabilities: np.ndarray) -> dict[str, float]:
    """Returns `error`, `error_per_class`, `log_loss` and `calibration_error`.

    The error per class is the mean of `class_errors`. The calibration error is the gap between
    confidence and accuracy in each of 15 equal ranges of confidence, averaged over samples.

    >>> answers = np.array([[0.9, 0.1], [0.4, 0.6], [0.4, 0.6]])
    >>> scores(np.array([0, 0, 1]), answers)["error_per_class"]
    0.25
    """
    guesses = probabilities.argmax(axis=1)
    classes = np.arange(probabilities.shape[1])
    return {
        "error": float(metrics.zero_one_loss(labels, guesses)),
        "error_per_class": float(class_errors(labels, guesses).mean()),
        "log_loss": float(metrics.log_loss(labels, probabilities, labels=classes)),
        "calibration_error": float(_calibration_terms(labels, probabilities).mean()),
    }


def class_errors(labels: np.ndarray, guesses: np.ndarray) -> np.ndarray:
    """Returns the error on each class that occurs in `labels`, in order."""
    return 1 - metrics.recall_score(labels, guesses, labels=np.unique(labels), average=None)


def sample_terms(labels: np.ndarray, probabilities: np.ndarray) -> dict[str, np.ndarray]:
    """Returns each score as a value for each sample. Their mean is the score."""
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
