"""How a model's predictions compare with the labels."""

from typing import Any, NamedTuple

import keras
import numpy as np
from scipy.stats import norm

from keras_fc.vision.data.batches import Source, outputs

SMALLEST_PROBABILITY = 1e-7  # As in Keras's cross-entropy.


class Outcomes(NamedTuple):
    """One entry an image, however many classes there are."""

    labels: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray
    label_probability: np.ndarray

    @classmethod
    def of(cls, probabilities: np.ndarray, labels: np.ndarray) -> "Outcomes":
        of_label = probabilities[range(len(labels)), labels]
        return cls(labels.copy(), probabilities.argmax(axis=1), probabilities.max(axis=1), of_label)

    @classmethod
    def joined(cls, parts: list["Outcomes"]) -> "Outcomes":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def select(self, rows: Any) -> "Outcomes":
        return Outcomes(*(column[rows] for column in self))

    def put(self, rows: Any, others: "Outcomes") -> None:
        for column, values in zip(self, others, strict=True):
            column[rows] = values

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
        """Returns the right predictions and the images of each class that has any."""
        right, counts = np.bincount(self.labels, self.is_right), np.bincount(self.labels)
        return {int(c): (int(right[c]), int(counts[c])) for c in np.flatnonzero(counts)}

    @property
    def mean_recall(self) -> float:
        return float(np.mean([right / count for right, count in self.recalls().values()]))

    def suspects(self) -> np.ndarray:
        """Returns the rows that were taken for another class, the likeliest wrong label first."""
        order = np.argsort(self.label_probability - self.confidence, kind="stable")
        return order[(self.label_probability < self.confidence)[order]]


def interval(accuracy: float, groups: np.ndarray) -> tuple[float, float]:
    """Returns Wilson's 95% interval, with each group as one observation.

    Where groups differ in size the large ones weigh more, so the count is Kish's effective one.
    """
    count = len(groups) ** 2 / np.square(np.bincount(groups)).sum()
    prior = norm.ppf(0.975) ** 2 / count
    reach = np.sqrt(prior * accuracy * (1 - accuracy) + prior**2 / 4)
    low, high = np.clip((accuracy + prior / 2 + np.array([-reach, reach])) / (1 + prior), 0, 1)
    return float(low), float(high)


def evaluate(model: keras.Model, source: Source) -> Outcomes:
    """Runs a model that gives probabilities."""
    return Outcomes.of(np.concatenate([*outputs(model, source)]), source.labels)
