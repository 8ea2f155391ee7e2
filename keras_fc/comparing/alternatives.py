"""Parts that help some models much and harm others, so that only a comparison should pick them."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_fc.features import layer_tree
from keras_fc.features.feature import Feature
from keras_fc.features.network import Network
from keras_fc.numerics import Tensor, widen
from keras_fc.parts import Batch, Contraction, Part

# Keeps the gradient of a norm finite at zero.
_FLOOR = 1e-8


@keras.saving.register_keras_serializable(package="keras_fc")
class LogitContraction(Contraction):
    """Contracts the head's logits. As label smoothing does, it keeps a model from being sure."""

    def listen(self, network: Network) -> Sequence[Feature]:
        return network.around_head(required=True)[1:]


@keras.saving.register_keras_serializable(package="keras_fc")
class InputSelection(Part):
    """Lets the first layer that trains ignore useless inputs, if that layer is a Dense one.

    This is the group lasso: `strength` times the sum of the norms of each input's weights.
    """

    training_only = True

    def __init__(self, strength: float = 0.01, name: str = "selection", **kwargs: Any) -> None:
        super().__init__(strength, name=name, **kwargs)

    def listen(self, network: Network) -> Sequence[Feature]:
        routes = trained_matrices(network.model)
        if not routes or not isinstance(routes[0][-1], keras.layers.Dense):
            raise ValueError(
                "The first layer that trains must be a Dense one. "
                f"Received: {type(routes[0][-1]).__name__ if routes else None}"
            )
        return [network.feature(layer_tree.path_of(routes[0]))]

    def loss(self, batch: Batch) -> Tensor:
        kernel = widen(self.features[0].layer.kernel)
        norms = ops.sqrt(ops.sum(ops.square(kernel), axis=1) + _FLOOR)
        return widen(self.strength_weight) * ops.sum(norms)


def trained_matrices(model: keras.Model) -> list[layer_tree.Route]:
    """Returns the layers that train a kernel or a table, in order."""
    return [
        route
        for route in layer_tree.walk(model)
        if any(w.trainable and len(w.shape) > 1 for w in layer_tree.own_weights(route[-1]))
    ]
