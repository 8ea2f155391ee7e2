"""Noise before the activations, once the model fits."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_fc.features.feature import Feature, Reading
from keras_fc.features.interception import Hook
from keras_fc.features.network import Network
from keras_fc.numerics import Tensor, cast, check_strength, widen
from keras_fc.parts.linear_fit import LinearFit
from keras_fc.parts.part import Batch, Part

# A prime, so that a sample meets other draws in each epoch, and small enough for float32.
_PERIOD = 4093


@keras.saving.register_keras_serializable(package="keras_fc")
class Noise(Part):
    """Multiplies the input of each hidden activation by `1 + strength * (R²)² * ε`.

    `R²` is that of the model's `LinearFit`, so there is no noise while it underfits. `ε` is
    uniform with a variance of one, with a draw for each sample and channel. It is a fixed function
    of the number of samples seen, so a resumed run repeats it, on any back end.

    Args:
        strength: The deviation of the factor where the model fits perfectly.
    """

    needs_labels = True
    training_only = True

    def __init__(self, strength: float = 0.4, name: str = "noise", **kwargs: Any) -> None:
        super().__init__(check_strength(strength), name=name, **kwargs)

    def join(self, parts: Sequence[Part]) -> list[Part]:
        fits = [part for part in parts if isinstance(part, LinearFit)]
        fit = fits[0] if fits else LinearFit(num_classes=self.num_classes)
        self._explained = fit.explained
        return [] if fits else [fit]

    def listen(self, network: Network) -> Sequence[Feature]:
        return [f for f in network.preactivations() if len(f.shape) > 1 and _channels(f)]

    def build(self, input_shape: Any) -> None:
        self._seen = self.add_state("seen")
        generators = [np.random.RandomState(index) for index in range(len(self.features))]
        draws = [
            g.random((2, _channels(f))) for g, f in zip(generators, self.features, strict=True)
        ]
        self._steps_and_starts = lambda index: draws[index].astype("float32")

    def transform(self, value: Tensor, index: int) -> Tensor:
        steps, starts = self._steps_and_starts(index)
        if steps.size != value.shape[_channel_axis(self.features[index])]:
            return value  # A shared activation, here at another width.
        seen = cast(widen(self._seen), "float32")
        numbers = ops.mod(seen + ops.arange(ops.shape(value)[0], dtype="float32"), _PERIOD)
        turns = ops.add(ops.multiply(numbers[:, None], steps), starts)
        size = math.sqrt(12) * widen(self.strength_weight) * self._explained() ** 2
        factors = 1 + cast(size, "float32") * (turns - ops.floor(turns) - 0.5)
        shape = [-1] + [1] * (len(value.shape) - 1)
        shape[_channel_axis(self.features[index])] = steps.size
        return value * cast(ops.reshape(factors, shape), value.dtype)

    def hooks(self, readings: list[Reading]) -> list[Hook]:
        return []

    def batches(self, readings: list[Reading]) -> list[list[Reading]]:
        return [[]]

    def update(self, batch: Batch) -> None:
        samples = ops.cast(ops.shape(batch.labels.probabilities)[0], self._seen.dtype)
        self._seen.assign(ops.mod(widen(self._seen) + samples, _PERIOD))


def _channel_axis(feature: Feature) -> int:
    data_format = getattr(feature.layer, "data_format", keras.config.image_data_format())
    return 1 if data_format == "channels_first" else -1


def _channels(feature: Feature) -> int:
    return feature.shape[_channel_axis(feature)] or 0
