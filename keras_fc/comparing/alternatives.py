"""Parts that help some models much and harm others, so that only a comparison should pick them."""

import math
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
class HeadDropout(Part):
    """Trains as a `Dropout` layer before the head would, under a cross-entropy loss.

    It adds the change that dropout makes to that loss, so the model needs no new layer.
    """

    needs_labels = training_only = True

    def __init__(self, rate: float = 0.5, name: str = "dropout", **kwargs: Any) -> None:
        super().__init__(name=name, **kwargs)
        self.rate = rate
        self.seed_generator = keras.random.SeedGenerator()

    def listen(self, network: Network) -> Sequence[Feature]:
        return network.around_head(required=True)

    def measure(self, batch: Batch) -> tuple[Batch, Tensor]:
        kernel = widen(self.features[0].layer.kernel)
        kernel = ops.reshape(kernel, kernel.shape[-2:])  # That of a 1×1 convolution has more axes.
        feature = ops.reshape(widen(batch.feature), (-1, kernel.shape[0]))
        dropped = keras.random.dropout(feature, self.rate, seed=self.seed_generator)
        return batch, _by_class(ops.matmul(dropped - feature, kernel))

    def loss(self, measured: tuple[Batch, Tensor]) -> Tensor:
        batch, change = measured
        logits = _by_class(batch.readings[1].value)
        rise = ops.log_softmax(logits) - ops.log_softmax(logits + change)
        return _weighted_mean(batch.labels.probabilities * rise, batch)


@keras.saving.register_keras_serializable(package="keras_fc")
class LabelSmoothing(Part):
    """Trains as `label_smoothing=strength` does in a cross-entropy loss, also on class ids."""

    needs_labels = training_only = True

    def __init__(self, strength: float = 0.1, name: str = "smoothing", **kwargs: Any) -> None:
        super().__init__(strength, name=name, **kwargs)

    def listen(self, network: Network) -> Sequence[Feature]:
        return network.around_head(required=True)[1:]

    def loss(self, batch: Batch) -> Tensor:
        # The smoothed cross-entropy less the plain one, in which the softmax's divisor cancels.
        logits = _by_class(batch.feature)
        terms = (batch.labels.probabilities - 1 / logits.shape[1]) * logits
        return widen(self.strength_weight) * _weighted_mean(terms, batch)


@keras.saving.register_keras_serializable(package="keras_fc")
class LogitContraction(Contraction):
    """Contracts the head's logits. Like heavy label smoothing, it lowers confidence."""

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
        routes = [
            route
            for route in layer_tree.walk(network.model)
            if any(w.trainable and len(w.shape) > 1 for w in layer_tree.own_weights(route[-1]))
        ]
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


def _by_class(logits: Tensor) -> Tensor:
    """Returns a column for each class. A single logit is that of class 1."""
    width = math.prod(logits.shape[1:])
    logits = ops.reshape(widen(logits), (-1, width))
    return ops.pad(logits, [(0, 0), (1, 0)]) if width == 1 else logits


def _weighted_mean(terms: Tensor, batch: Batch) -> Tensor:
    """Sums over classes, and averages over samples as the compiled loss does."""
    losses, weights = ops.sum(terms, axis=1), batch.labels.weights
    total = ops.sum(losses if weights is None else losses * weights)
    return batch.task_scale() * total / batch.labels.count
