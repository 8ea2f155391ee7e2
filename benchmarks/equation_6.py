"""The three terms into which Li and Maki's equation 6 splits the contraction of `W x + b`."""

from typing import Any

import keras
from keras import ops

import keras_fc

TERMS = {
    "kernel_term": lambda product, bias: product * product,
    "cross_term": lambda product, bias: 2 * product * bias,
    "bias_term": lambda product, bias: bias * bias,
}


class SingleTerm(keras_fc.FeatureContraction):
    """One of `TERMS`, as the activity regularizer of a Dense layer that has no activation."""

    def __init__(self, term: str, strength: float, dense: keras.layers.Dense) -> None:
        if not dense.use_bias or dense.activation is not keras.activations.linear:
            raise ValueError(
                f"{term} needs a Dense layer with a bias and no activation before the head. "
                f"Received: {dense.name!r}"
            )
        super().__init__(strength)
        self.term, self.bias = TERMS[term], dense.bias

    def penalty(self, z: Any, mask: Any = None) -> Any:
        return self.strength / 2 * ops.mean(self.term(z - self.bias, self.bias))
