"""A trained model's errors, in percent."""

import keras
import numpy as np
from sklearn.neighbors import KNeighborsClassifier

import keras_fc
from benchmarks.splits import Samples, Splits

BATCH_SIZE = 100
NEIGHBOURS = 5
# A run that diverged has no answer, whichever class NaN would pick.
NO_ANSWER = -1


def errors(model: keras.Model, data: Splits, per_class: bool, knn: bool) -> dict[str, float]:
    """Returns the head's error on each split that was held out and, with `knn`, that of k-NN."""
    held_out = {"validation": data.validation, "test": data.test}
    held_out = {name: samples for name, samples in held_out.items() if len(samples.y)}
    found = {f"{name}_error": head_error(model, s, per_class) for name, s in held_out.items()}
    if knn:
        extractor = keras_fc.feature_extractor(model)
        known = _predict(extractor, data.train.x)
        for name, samples in held_out.items():
            votes = _votes(known, data.train.y, _predict(extractor, samples.x))
            found[f"knn_{name}_error"] = error(votes, samples.y, per_class)
    return found


def head_error(model: keras.Model, samples: Samples, per_class: bool) -> float:
    logits = _predict(model, samples.x)
    guesses = logits[:, 0] > 0 if logits.shape[1] == 1 else logits.argmax(axis=1)
    guesses = np.where(np.isfinite(logits).all(axis=1), guesses, NO_ANSWER)
    return error(guesses, samples.y, per_class)


def error(guesses: np.ndarray, labels: np.ndarray, per_class: bool) -> float:
    weights = 1 / np.bincount(labels)[labels] if per_class else None
    return 100 * float(np.average(guesses != labels, weights=weights))


def _votes(known: np.ndarray, labels: np.ndarray, codes: np.ndarray) -> np.ndarray:
    if not (np.isfinite(known).all() and np.isfinite(codes).all()):
        return np.full(len(codes), NO_ANSWER)
    return KNeighborsClassifier(NEIGHBOURS).fit(known, labels).predict(codes)


def _predict(model: keras.Model, x: np.ndarray) -> np.ndarray:
    # The last batch is filled up from the first, so that a GPU compiles one step.
    starts = range(0, len(x), BATCH_SIZE)
    batches = (x.take(range(start, start + BATCH_SIZE), axis=0, mode="wrap") for start in starts)
    outputs = np.concatenate([model.predict_on_batch(batch) for batch in batches])
    return outputs[: len(x)].astype("float32")
