"""Multiplicative noise before the activations, which grows as the model fits."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_fc.features.feature import Feature
from keras_fc.features.network import Network
from keras_fc.numerics import Shape, Tensor, cast, check_strength, widen
from keras_fc.parts.adaptive_consistency import LinearFit
from keras_fc.parts.part import Part


@keras.saving.register_keras_serializable(package="keras_fc")
class Noise(Part):
    """Multiplies the input of the last hidden activations by `1 + strength * R² * ε`.

    `R²` is that of the model's `LinearFit`, so there is no noise while it underfits. `ε` is uniform
    with a variance of one: a draw for each sample and channel, times a sign for each position. It
    is a fixed function of the samples' count, so a resumed run repeats it, on any back end.

    Args:
        strength: The deviation of the factor where the model fits perfectly.
        places: How many activations get noise. Along a residual stream more would compound.
    """

    needs_labels = True
    training_only = True
    skips_frozen = True

    def __init__(
        self, strength: float = 0.4, places: int = 2, name: str = "noise", **kwargs: Any
    ) -> None:
        super().__init__(check_strength(strength), name=name, **kwargs)
        if not isinstance(places, int) or places < 1:
            raise ValueError(f"`places` must be an integer, 1 or more. Received: places={places!r}")
        self.places = places

    def dependencies(self, parts: Sequence[Part]) -> list[Part]:
        fits = [part for part in parts if isinstance(part, LinearFit)]
        fit = fits[0] if fits else LinearFit(num_classes=self.num_classes)
        self._progress = fit.progress
        return [] if fits else [fit]

    def listen(self, network: Network) -> Sequence[Feature]:
        found = [f for f in network.preactivations() if len(f.shape) > 1]
        return found[-self.places :]

    def build(self, input_shape: Any) -> None:
        self._draws = [_Draws(feature, index) for index, feature in enumerate(self.features)]

    def transform(self, value: Tensor, index: int) -> Tensor:
        draws = self._draws[index]
        if not draws.suit(value.shape):
            return value  # A shared activation, here on another shape.
        explained, seen = (cast(scalar, "float32") for scalar in self._progress())
        numbers = seen + ops.arange(ops.shape(value)[0], dtype="float32")
        size = math.sqrt(12) * cast(widen(self.strength_weight), "float32") * explained
        noise = cast(size * _uniform(numbers, draws.by_channel), value.dtype)
        if draws.by_position is not None:
            noise = noise * cast(ops.sign(_uniform(numbers, draws.by_position)), value.dtype)
        return value * (1 + noise)


class _Draws:
    """A fixed step and start for each channel, and for each position on an axis of fixed size."""

    def __init__(self, feature: Feature, seed: int) -> None:
        self._shape = tuple(feature.shape[1:])
        is_channel = np.arange(len(self._shape)) == _channel_axis(feature) % len(self._shape)
        sizes = np.array([size or 1 for size in self._shape])
        generator = np.random.RandomState(seed)  # Its stream never changes.
        self.by_channel, by_position = (
            generator.random((2, *np.where(own, sizes, 1))).astype("float32")
            for own in (is_channel, ~is_channel)
        )
        self.by_position = by_position if by_position[0].size > 1 else None

    def suit(self, shape: Shape) -> bool:
        sizes = zip(self._shape, shape[1:], strict=False)
        return len(shape) == 1 + len(self._shape) and all(a in (None, b) for a, b in sizes)


def _uniform(numbers: Tensor, draws: np.ndarray) -> Tensor:
    """Returns a value between −½ and ½ for each sample's number, and each step and start."""
    steps, starts = map(ops.convert_to_tensor, draws)
    turns = numbers[(slice(None), *[None] * (draws.ndim - 1))] * steps + starts
    return turns - ops.floor(turns) - 0.5


def _channel_axis(feature: Feature) -> int:
    """Counts the axes of one sample."""
    data_format = getattr(feature.layer, "data_format", keras.config.image_data_format())
    return 0 if data_format == "channels_first" else -1
