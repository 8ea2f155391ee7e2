"""Layers that hold a loss's strength."""

from typing import Any

import keras
import numpy as np

from keras_fc.feature_contraction import half_mean_square
from keras_fc.numerics import Tensor, as_loss, check_strength, to_host, wide_dtype


class LossTerm(keras.layers.Layer):
    """Keeps a strength in a weight, so that compiled steps and checkpoints see it change."""

    def __init__(self, strength: float, **kwargs: Any) -> None:
        strength = check_strength(strength)
        super().__init__(autocast=False, **kwargs)
        self._strength = self.add_weight(
            name="strength",
            shape=(),
            # `initializers.Constant` would round a float64 strength to float32.
            initializer=lambda shape, dtype: np.full(shape, strength, dtype),
            dtype=wide_dtype(self.variable_dtype),
            trainable=False,
            autocast=False,
        )

    @property
    def strength(self) -> float:
        """The weight of the loss. A new value is in force from the next step."""
        # Through text, so that 0.05 does not come back as 0.05000000074505806.
        return float(str(self._read_strength()))

    @strength.setter
    def strength(self, value: float) -> None:
        self._read_strength()
        self._strength.assign(np.asarray(check_strength(value), self._strength.dtype))

    def _read_strength(self) -> Tensor:
        value = to_host(self._strength)
        if value is None:
            raise RuntimeError(
                f"The strength of {self.name!r} is out of reach while a compiled step holds the "
                "weights. In a callback, use `self.model.set_strengths(...)`, or reach the layer "
                "through `self.model`."
            )
        return value

    def _weighted(self, loss: Tensor) -> Tensor:
        return as_loss(keras.ops.cast(self._strength, loss.dtype) * loss)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "strength": self.strength}


@keras.saving.register_keras_serializable(package="keras_fc")
class Contraction(LossTerm):
    """The loss of `FeatureContraction`, with a strength that can change."""

    def __init__(self, strength: float, **kwargs: Any) -> None:
        super().__init__(strength, **kwargs)
        self.built = True

    def penalty(self, z: Tensor, mask: Tensor | None = None) -> Tensor:
        """Returns the loss of the feature `z`."""
        return self._weighted(half_mean_square(z, mask))
