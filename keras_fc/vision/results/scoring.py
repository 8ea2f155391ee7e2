"""A model's answers on a split."""

from typing import NamedTuple

import keras
import numpy as np

from keras_fc.vision.data.batches import Source, outputs

SMALLEST_PROBABILITY = 1e-7  # As in Keras's cross-entropy.


class Answers(NamedTuple):
    """One entry an image, however many classes there are."""

    labels: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray
    label_probability: np.ndarray

    @property
    def is_right(self) -> np.ndarray:
        return self.predicted == self.labels

    @property
    def accuracy(self) -> float:
        return float(self.is_right.mean())

    @property
    def loss(self) -> float:
        """The cross-entropy alone, so that models with and without regularizers compare."""
        return float(-np.log(np.maximum(self.label_probability, SMALLEST_PROBABILITY)).mean())

    def recalls(self) -> dict[int, tuple[int, int]]:
        """Returns the right answers and the images of each class that has any."""
        right, counts = np.bincount(self.labels, self.is_right), np.bincount(self.labels)
        return {int(c): (int(right[c]), int(counts[c])) for c in np.flatnonzero(counts)}

    @property
    def mean_recall(self) -> float:
        return float(np.mean([right / count for right, count in self.recalls().values()]))


def answers(model: keras.Model, source: Source, title: str | None = None) -> Answers:
    """Runs a model that gives probabilities."""
    columns, done = [], 0
    for batch in outputs(model, source, title=title):
        labels = source.labels[done : done + len(batch)]
        columns.append((batch.argmax(axis=1), batch.max(axis=1), batch[range(len(batch)), labels]))
        done += len(batch)
    return Answers(source.labels, *map(np.concatenate, zip(*columns, strict=True)))
