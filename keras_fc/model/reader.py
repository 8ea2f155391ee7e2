"""A model that predicts the features of another."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_fc.features.feature import Feature, read_features
from keras_fc.features.outputs import ClassifierOutput
from keras_fc.model.stand_in import StandIn
from keras_fc.numerics import Tensor, widen


class Reader(keras.Model):
    """Returns `features` and then the classifier's output, for inputs that are preprocessed."""

    def __init__(
        self, model: keras.Model, features: Sequence[Feature], output: ClassifierOutput
    ) -> None:
        super().__init__(name="reader", autocast=False)
        self.model = model
        self._features, self._output = tuple(features), output
        self.built = True

    @classmethod
    def of(
        cls, model: keras.Model, features: Sequence[Feature], output: ClassifierOutput
    ) -> "Reader":
        """Returns a reader that runs as `model` does, eagerly or compiled."""
        reader = cls(model.model if isinstance(model, StandIn) else model, features, output)
        reader.run_eagerly, reader.jit_compile = model.run_eagerly, model.jit_compile
        return reader

    def call(self, inputs: Any) -> list[Tensor]:
        readings, outputs = read_features(self.model, self._features, inputs)
        values = [*(reading.value for reading in readings), self._output.pick(outputs)]
        return [widen(value) for value in values]

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        """Has no mask to add."""
