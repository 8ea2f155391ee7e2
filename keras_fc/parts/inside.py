"""Parts for the `FeatureContraction` and `LabelConsistent` objects in a model's own layers."""

from collections.abc import Callable
from typing import Any

import keras

from keras_fc.data.label_reader import Targets
from keras_fc.features import layer_tree
from keras_fc.features.feature import Feature, Reading, call_hook
from keras_fc.features.interception import Hook, unpatched
from keras_fc.features.masks import mask_of
from keras_fc.numerics import Tensor
from keras_fc.parts.consistency import Consistency
from keras_fc.parts.contraction import FeatureContraction
from keras_fc.parts.label_consistent import LabelConsistent
from keras_fc.parts.part import Batch, Part


def regularizers_inside(model: keras.Model) -> list[tuple[Feature, Any]]:
    """Returns each drop-in regularizer and `LabelConsistent` layer, with its feature."""
    found: list[tuple[Feature, Any]] = []
    for route in layer_tree.walk(model):
        regularizer = unpatched(route[-1], "activity_regularizer")
        if isinstance(regularizer, FeatureContraction):
            found.append((Feature(route), regularizer))
        if isinstance(route[-1], LabelConsistent):
            found.append((Feature(route), route[-1]))
    return found


def as_part(feature: Feature, regularizer: Any) -> Part:
    """Returns the part for one result of `regularizers_inside`."""
    if isinstance(regularizer, LabelConsistent):
        part: Part = _OwnLayer(regularizer, name="consistency")
    else:
        part = _DropIn(regularizer)
    part.features = (feature,)
    return part


def count_keras_penalties(model: keras.Model) -> int:
    """Returns how many of the layers' losses come from regularizers that no part takes over."""
    layers = [route[-1] for route in layer_tree.walk(model)]
    regularizers = [unpatched(layer, "activity_regularizer") for layer in layers]
    regularizers += [weight.regularizer for weight in model.trainable_weights]
    return sum(not isinstance(x, FeatureContraction | None) for x in regularizers)


class InsidePart(Part):
    """A part whose layer may run any number of times, as it may in a plain model."""

    def hooks(self, readings: list[Reading]) -> list[Hook]:
        """Returns hooks that silence the layer's own loss, and append its feature to `readings`."""
        raise NotImplementedError


class _DropIn(InsidePart):
    def __init__(self, regularizer: FeatureContraction) -> None:
        super().__init__(name="contraction")
        self._regularizer = regularizer

    def hooks(self, readings: list[Reading]) -> list[Hook]:
        silence = Hook(self.features[0].layer, "activity_regularizer", None)
        return [silence, *self.features[0].hooks(readings)]

    def loss(self, batch: Batch) -> Tensor:
        return self._regularizer.penalty(batch.feature, batch.readings[0].mask)

    @property
    def strength(self) -> float:
        return self._regularizer.strength

    @strength.setter
    def strength(self, value: float) -> None:
        self._regularizer.strength = value

    @property
    def _place(self) -> str:
        return f"{super()._place}:activity_regularizer"


class _OwnLayer(InsidePart, Consistency):
    def hooks(self, readings: list[Reading]) -> list[Hook]:
        def on_call(
            call: Callable,
            inputs: Tensor,
            labels: Tensor | None = None,
            sample_weight: Tensor | None = None,
            training: bool | None = None,
        ) -> Tensor:
            own = None if labels is None else Targets(labels, sample_weight)
            readings.append(Reading(inputs, mask_of(inputs), own))
            return inputs

        (feature,) = self.features
        return [*feature.without_remat(), call_hook(feature.layer, on_call)]
