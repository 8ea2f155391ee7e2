"""A strength that is kept in a weight, so that compiled steps and checkpoints see it change."""

import keras
import numpy as np

from keras_fc.numerics import check_strength, to_host, wide_dtype


def add_strength(layer: keras.Layer, strength: float) -> keras.Variable:
    """Returns a new weight of `layer`."""
    return layer.add_weight(
        name="strength",
        shape=(),
        # `initializers.Constant` would round a float64 strength to float32.
        initializer=lambda shape, dtype: np.full(shape, strength, dtype),
        dtype=wide_dtype(layer.variable_dtype),
        trainable=False,
        autocast=False,
    )


def read_strength(weight: keras.Variable) -> float:
    """Returns the weight's value."""
    if (value := to_host(weight)) is None:
        raise RuntimeError(
            f"{weight.path!r} is out of reach while a compiled step holds the weights. In a "
            "callback, use `self.model.set_strengths(...)`, or reach it through `self.model`."
        )
    return float(str(value))  # Through text, or 0.05 would come back as 0.05000000074505806.


def write_strength(weight: keras.Variable, strength: float) -> None:
    """Sets the weight's value, from the next step on."""
    read_strength(weight)
    weight.assign(np.asarray(check_strength(strength), weight.dtype))
