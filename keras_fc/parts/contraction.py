"""Feature contraction, as an activity regularizer and as a part."""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_fc.features.feature import Feature
from keras_fc.features.masks import spread_mask
from keras_fc.features.network import Network
from keras_fc.numerics import (
    KERAS_RELEASE,
    Tensor,
    as_loss,
    at_least_one,
    cast,
    check_strength,
    widen,
)
from keras_fc.parts.part import Batch, Part

_KERAS_DIVIDES_BY_BATCH = KERAS_RELEASE >= (3, 14)


def half_mean_square(z: Tensor, mask: Tensor | None = None) -> Tensor:
    """Returns `mean(z²) / 2` over the unmasked entries, and zero if there are none."""
    z = widen(z)
    if mask is not None:
        mask = spread_mask(mask, z)
        z = ops.where(mask, z, ops.zeros_like(z))
        return ops.sum(z * z) / (2 * at_least_one(ops.sum(ops.cast(mask, "int32")), z.dtype))
    return ops.sum(z * z) / (2 * at_least_one(math.prod(ops.shape(z)), z.dtype))


@keras.saving.register_keras_serializable(package="keras_fc")
class FeatureContraction(keras.regularizers.Regularizer):
    """Pulls a layer's output toward zero. Pass it as `activity_regularizer`.

    The loss is `strength / 2 * mean(z²)`, the mean over batch and units. It is the same at
    every batch size, dtype policy and supported Keras release.

    Keras shows an activity regularizer the layer's final output, without its mask. The paper
    contracts before the ReLU, so give the ReLU a layer of its own. `keras_fc.regularize`
    reaches inside a fused activation, and honours masks.

    Args:
        strength: The paper's η_c: a finite number, zero or more.

    Example:

    >>> layer = keras.layers.Dense(
    ...     4, kernel_initializer="ones", activity_regularizer=keras_fc.FeatureContraction(1.0)
    ... )
    >>> z = layer(np.full((8, 1), 2.0))
    >>> float(keras.ops.convert_to_numpy(layer.losses[0]))
    2.0

    Reference:

    - Li and Maki, "Feature Contraction: New ConvNet Regularization in Image Classification",
      BMVC 2018, equations 3 and 5.
    """

    def __init__(self, strength: float = 1.0) -> None:
        self._strength = check_strength(strength)

    @property
    def strength(self) -> float:
        """The strength. It is read-only, because a compiled step keeps its first value."""
        return self._strength

    @strength.setter
    def strength(self, value: float) -> None:
        raise AttributeError(
            "The strength of a `FeatureContraction` is fixed, because a compiled step would "
            "ignore a change. To change it during training, use `keras_fc.regularize(model, "
            f"contraction=...)` and its `set_strengths`. Received: strength={value!r}"
        )

    def penalty(self, z: Tensor, mask: Tensor | None = None) -> Tensor:
        """Returns the loss of the feature `z`. Call this in a loss of your own."""
        return as_loss(self._strength * half_mean_square(z, mask))

    def __call__(self, x: Tensor) -> Tensor:
        """Returns what Keras needs to arrive at `penalty(x)`."""
        if isinstance(x, keras.Variable):
            raise ValueError(
                "`FeatureContraction` regularizes a layer's output, not its weights: pass it as "
                f"`activity_regularizer`. Received: the weight {x.path!r}"
            )
        penalty = self.penalty(x)
        if _KERAS_DIVIDES_BY_BATCH and len(x.shape) > 0:
            return penalty * ops.cast(ops.shape(x)[0], penalty.dtype)
        return penalty

    def get_config(self) -> dict[str, Any]:
        return {"strength": self._strength}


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
