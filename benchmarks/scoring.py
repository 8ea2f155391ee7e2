"""A trained model's errors in percent, its log loss and its calibration."""

from typing import Any

import keras
import numpy as np
from scipy import special
from sklearn.neighbors import KNeighborsClassifier

import keras_fc
from benchmarks.splits import Splits
from keras_fc.comparing import scoring as comparing

BATCH_SIZE = 100
NEIGHBOURS = 5
# A run that diverged has no answer, whichever class NaN would pick.
NO_ANSWER = -1


def scores(model: keras.Model, data: Splits, knn: bool) -> dict[str, Any]:
    """Returns the head's scores on each split that was held out and, with `knn`, k-NN's error."""
    held_out = {"validation": data.validation, "test": data.test}
    held_out = {name: samples for name, samples in held_out.items() if len(samples.y)}
    found = {
        f"{name}_{score}": value
        for name, samples in held_out.items()
        for score, value in head_scores(predict(model, samples.x), samples.y).items()
    }
    if knn:
        extractor = keras_fc.feature_extractor(model)
        known = predict(extractor, data.train.x)
        for name, samples in held_out.items():
            guesses = votes(known, data.train.y, predict(extractor, samples.x))
            found[f"knn_{name}_error"] = error(guesses, samples.y, per_class=False)
    return found


def head_scores(logits: np.ndarray, labels: np.ndarray, per_class: bool = False) -> dict[str, Any]:
    if logits.shape[1] == 1:
        logits = np.hstack([np.zeros_like(logits), logits])
    answered = np.isfinite(logits).all(axis=1)
    guesses = np.where(answered, logits.argmax(axis=1), NO_ANSWER)
    log_shares = special.log_softmax(np.where(answered[:, None], logits, 0).astype(float), axis=1)
    # From the logits, since probabilities would cap the loss of a confident mistake.
    losses = np.where(answered, -log_shares[np.arange(len(labels)), labels], np.inf)
    calibration = comparing.sample_terms(labels, np.exp(log_shares))["calibration_error"]
    return {
        "error": error(guesses, labels, per_class),
        "log_loss": float(losses.mean()),
        "calibration_error": 100 * float(calibration.mean()),
        "class_errors": (100 * comparing.class_errors(labels, guesses)).round(2).tolist(),
    }


def error(guesses: np.ndarray, labels: np.ndarray, per_class: bool) -> float:
    weights = 1 / np.bincount(labels)[labels] if per_class else None
    return 100 * float(np.average(guesses != labels, weights=weights))


def votes(known: np.ndarray, labels: np.ndarray, codes: np.ndarray) -> np.ndarray:
    if not (np.isfinite(known).all() and np.isfinite(codes).all()):
        return np.full(len(codes), NO_ANSWER)
    return KNeighborsClassifier(NEIGHBOURS).fit(known, labels).predict(codes)


def predict(model: keras.Model, x: np.ndarray) -> np.ndarray:
    # The last batch is filled up from the first, so that a GPU compiles one step.
    starts = range(0, len(x), BATCH_SIZE)
    batches = (x.take(range(start, start + BATCH_SIZE), axis=0, mode="wrap") for start in starts)
    outputs = np.concatenate([model.predict_on_batch(batch) for batch in batches])
    return outputs[: len(x)].astype("float32")
