"""Solving an untrained head when `fit` begins."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_fc.features import layer_tree
from keras_fc.features.feature import Feature
from keras_fc.features.network import Network
from keras_fc.heads import fitting
from keras_fc.numerics import as_array, check_strength
from keras_fc.parts.part import Part


@keras.saving.register_keras_serializable(package="keras_fc")
class SolvedHead(Part):
    """Does what `keras_fc.fit_head` does, if the head has not learned anything yet.

    On features that say little the solution is large, and earlier layers would diverge under
    its gradient. So where they train, it is drawn in toward a head that answers with the prior.

    Args:
        max_norm: The largest root mean square norm of the kernel's columns that is left as it is.
        bounded_norm: The norm that a larger kernel gets.
    """

    needs_labels = True
    training_only = True

    def __init__(
        self,
        max_norm: float = 4.0,
        bounded_norm: float = 1.5,
        name: str = "solved_head",
        **kwargs: Any,
    ) -> None:
        super().__init__(name=name, **kwargs)
        self.max_norm = check_strength(max_norm, "max_norm")
        self.bounded_norm = check_strength(bounded_norm, "bounded_norm")

    def listen(self, network: Network) -> Sequence[Feature]:
        return network.around_head()[:1]

    def on_fit_begin(self, run: Any) -> None:
        if not self.features or run.model.loss is None or not _is_worth_solving(self.features[0]):
            return
        model, *_, layer = self.features[0].route
        if self.num_classes != max(layer.kernel.shape[-1], 2):
            return
        try:
            head, prior = fitting.solve(run, self.features[0])
        except fitting.UnsolvableError:
            return
        kernel, bias = head.kernel, head.bias
        norm = np.linalg.norm(kernel) / math.sqrt(kernel.shape[1])
        if norm > self.max_norm and len(model.trainable_weights) > len(layer.trainable_weights):
            share = self.bounded_norm / norm
            kernel, bias = share * kernel, share * bias + (1 - share) * prior
        fitting.assign(layer, *run.agreed((kernel, bias)))
        run.say(f"keras_fc solved the head {layer.name!r} on {head.samples:,} samples.")

    def describe(self) -> str:
        if not self.features:
            return "No solved head: the model ends in none that takes one vector a sample"
        return f"Solved head at {self.features[0].layer.name}, if `fit` finds it untrained"


def _is_worth_solving(feature: Feature) -> bool:
    head = feature.layer
    # Until BatchNorm has trained, inference shows other features than training will.
    is_unsettled = any(
        isinstance(layer, keras.layers.BatchNormalization)
        and layer.trainable
        and (as_array(layer.moving_variance) == 1).all()
        for *_, layer in layer_tree.walk(feature.route[0])
    )
    is_free = all(weight.trainable and weight.constraint is None for weight in head.weights)
    is_plain = feature.route[0].trainable and fitting.has_plain_weights(head)
    return is_plain and is_free and not is_unsettled and _is_untrained(head)


def _is_untrained(head: keras.Layer) -> bool:
    """Whether the weights are what the layer's initializers give, which repeat their values."""
    kernel = as_array(head.kernel).astype("float32")
    fresh = as_array(head.kernel_initializer(kernel.shape, head.variable_dtype)).astype("float32")
    if head.bias is None:
        return np.array_equal(kernel, fresh)
    bias = as_array(head.bias_initializer(tuple(head.bias.shape), head.variable_dtype))
    # A copy of an untrained model has another draw. One step of training would have moved its
    # bias, and a kernel that was set by hand has another spread.
    is_draw = abs(kernel.std() - fresh.std()) < 3 * fresh.std() / math.sqrt(kernel.size)
    return np.array_equal(as_array(head.bias), bias) and (is_draw or np.array_equal(kernel, fresh))
