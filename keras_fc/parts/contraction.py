"""Feature contraction as a part."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_fc.features.feature import Feature
from keras_fc.features.network import Network
from keras_fc.numerics import Tensor, cast, check_strength
from keras_fc.parts.feature_contraction import half_mean_square
from keras_fc.parts.part import Batch, Part


@keras.saving.register_keras_serializable(package="keras_fc")
class Contraction(Part):
    """Adds `strength / 2 * mean(z²)`, for a feature `z` before its activation.

    Args:
        strength: The paper's η_c: a finite number, zero or more.
        layer: The layer to contract. The default is the one that feeds the head.
    """

    def __init__(self, strength: float = 1.0, layer: str | None = None, **kwargs: Any) -> None:
        super().__init__(check_strength(strength), layer, **kwargs)

    def listen(self, network: Network) -> Sequence[Feature]:
        return [network.feature(self.layer, before_activation=True)]

    def loss(self, batch: Batch) -> Tensor:
        (reading,) = batch.readings
        size = half_mean_square(reading.value, reading.mask)
        return cast(keras.ops.convert_to_tensor(self.strength_weight), size.dtype) * size
