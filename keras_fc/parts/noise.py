"""Noise before the activations, once the model fits."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_fc.features.feature import Feature
from keras_fc.features.network import Network
from keras_fc.numerics import Tensor, cast, check_strength, widen
from keras_fc.parts.linear_fit import LinearFit
from keras_fc.parts.part import Part


@keras.saving.register_keras_serializable(package="keras_fc")
class Noise(Part):
    """Multiplies the input of the last hidden activations by `1 + strength * R² * ε`.

    `R²` is that of the model's `LinearFit`, so there is no noise while it underfits. `ε` is
    uniform with a variance of one, with a draw for each sample and channel. It is a fixed function
    of the number of samples seen, so a resumed run repeats it, on any back end.

    Args:
        strength: The deviation of the factor where the model fits perfectly.
        places: How many activations get noise. Along a residual stream more would compound.
    """

    needs_labels = True
    training_only = True

    def __init__(
        self, strength: float = 0.4, places: int = 2, name: str = "noise", **kwargs: Any
    ) -> None:
        super().__init__(check_strength(strength), name=name, **kwargs)
        if not isinstance(places, int) or places < 1:
            raise ValueError(f"`places` must be an integer, 1 or more. Received: places={places!r}")
        self.places = places

    def join(self, parts: Sequence[Part]) -> list[Part]:
        fits = [part for part in parts if isinstance(part, LinearFit)]
        fit = fits[0] if fits else LinearFit(num_classes=self.num_classes)
        self._progress = fit.progress
        return [] if fits else [fit]

    def listen(self, network: Network) -> Sequence[Feature]:
        found = [f for f in network.preactivations() if len(f.shape) > 1 and _channels(f)]
        return found[-self.places :]

    def build(self, input_shape: Any) -> None:
        generators = [np.random.RandomState(index) for index in range(len(self.features))]
        draws = [
            g.random((2, _channels(f))) for g, f in zip(generators, self.features, strict=True)
        ]
        self._steps_and_starts = lambda index: draws[index].astype("float32")

    def transform(self, value: Tensor, index: int) -> Tensor:
        steps, starts = self._steps_and_starts(index)
        if steps.size != value.shape[_channel_axis(self.features[index])]:
            return value  # A shared activation, here at another width.
        explained, seen = (cast(scalar, "float32") for scalar in self._progress())
        numbers = seen + ops.arange(ops.shape(value)[0], dtype="float32")
        turns = numbers[:, None] * ops.convert_to_tensor(steps) + ops.convert_to_tensor(starts)
        size = math.sqrt(12) * cast(widen(self.strength_weight), "float32") * explained
        factors = turns % 1 * size + (1 - size / 2)
        shape = [-1] + [1] * (len(value.shape) - 1)
        shape[_channel_axis(self.features[index])] = steps.size
        return value * cast(ops.reshape(factors, shape), value.dtype)


def _channel_axis(feature: Feature) -> int:
    data_format = getattr(feature.layer, "data_format", keras.config.image_data_format())
    return 1 if data_format == "channels_first" else -1


def _channels(feature: Feature) -> int:
    return feature.shape[_channel_axis(feature)] or 0
