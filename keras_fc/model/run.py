"""What a part may use while `fit` is not in a step."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_fc.features.feature import Feature
from keras_fc.labels import LabelSpace
from keras_fc.model import processes
from keras_fc.model.reader import Reader
from keras_fc.model.task import Task
from keras_fc.model.training_data import TrainingData, as_own_tensors, class_weights
from keras_fc.numerics import as_array


class Samples(NamedTuple):
    """Some training samples, as the model sees them in `predict`. Each array has a row a sample."""

    features: list[np.ndarray]
    outputs: np.ndarray
    probabilities: np.ndarray
    weights: Any


class Run:
    """One `fit`.

    Attributes:
        model: The model that trains.
        task: What its compiled loss says about the labels.
        data: Its training data.
        epochs: The epochs that it will train, unless it is stopped.
    """

    def __init__(
        self,
        model: keras.Model,
        task: Task,
        data: TrainingData,
        verbose: Any = 0,
        readers: dict | None = None,
        epochs: int = 0,
    ) -> None:
        self.model, self.task, self.data, self._verbose = model, task, data, verbose
        self.epochs = range(epochs)
        self._readers = {} if readers is None else readers  # Each is compiled once.

    def say(self, message: str) -> None:
        """Prints a line, unless `fit` is silent."""
        if self._verbose:
            print(message)

    def agreed(self, value: Any) -> Any:
        """Returns the first process's arrays, where several processes train."""
        return processes.gathered(value)[0]

    def read(self, features: Sequence[Feature], space: LabelSpace) -> Iterator[Samples]:
        """Yields an epoch of training samples, those of all processes, with checked labels."""
        if (key := tuple(features)) not in self._readers:
            self._readers[key] = Reader.of(self.model, key, self.task.output)
        reader = self._readers[key]
        for x, y, sample_weight in self.data.batches():
            if (labels := self.task.labels(y)) is None:
                raise ValueError(
                    "`y`, or a stream of `(x, y)` batches, is needed. Received: y=None"
                )
            space.check(labels := as_array(labels))
            weights = np.ones(len(labels))
            if sample_weight is not None:
                weights = weights * as_array(self.task.labels(sample_weight)).reshape(-1)
            elif self.data.class_weight:
                weights = class_weights(labels, self.data.class_weight)
            read = space.read(labels.astype("float32"), weights, np)
            *values, outputs = self._predict(reader, x)
            yield from processes.gathered(
                Samples(values, outputs, read.probabilities, read.weights)
            )

    def _predict(self, reader: Reader, x: Any) -> list[np.ndarray]:
        if processes.count() > 1:  # Keras would take the batch for a share of a global one.
            return [ops.convert_to_numpy(value) for value in reader(as_own_tensors(x))]
        if self.data.is_arrays:
            return reader.predict(x, batch_size=self.data.batch_size, verbose=0)
        return reader.predict_on_batch(as_own_tensors(x))
