"""Solving an untrained head when `fit` begins."""

import math
from collections.abc import Callable, Sequence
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
        max_norm: The bound on the root mean square norm of the kernel's columns, under trained
            layers. It is only a guard: pretrained features need less, and are calibrated so.
        scratch_norm: The bound under layers that are untrained themselves.
        min_balance: Under those, the head is left alone if the rarest class has less than this
            share of the commonest's weight, since random features serve a rare class badly.
    """

    needs_labels = True
    training_only = True

    def __init__(
        self,
        max_norm: float = 6.0,
        scratch_norm: float = 1.5,
        min_balance: float = 0.2,
        name: str = "solved_head",
        **kwargs: Any,
    ) -> None:
        super().__init__(name=name, **kwargs)
        self.max_norm = check_strength(max_norm, "max_norm")
        self.scratch_norm = check_strength(scratch_norm, "scratch_norm")
        self.min_balance = check_strength(min_balance, "min_balance")
        self._followers: list[Callable[[Any], None]] = []

    def call_after_solving(self, function: Callable[[Any], None]) -> None:
        """Has `function` called with the run whenever this part has replaced the head."""
        self._followers.append(function)

    def listen(self, network: Network) -> Sequence[Feature]:
        return network.around_head()[:1]

    def on_fit_begin(self, run: Any) -> None:
        if not self.features or run.model.loss is None or not _is_worth_solving(self.features[0]):
            return
        (feature,), layer = self.features, self.features[0].layer
        if self.num_classes != max(layer.kernel.shape[-1], 2):
            return
        try:
            head, prior, totals = fitting.solve(run, feature)
        except fitting.UnsolvableError:
            return
        if not (totals.all() or run.data.was_read_whole):
            return  # The head would be set against a class that is still to come.
        kernel, bias = head.kernel, head.bias
        if not trains_alone(feature):
            is_scratch = _follows_untrained_layer(feature)
            if is_scratch and (totals[totals > 0] < self.min_balance * totals.max()).any():
                return
            limit = self.scratch_norm if is_scratch else self.max_norm
            norm = np.linalg.norm(kernel) / math.sqrt(kernel.shape[1])
            share = limit / norm if norm > limit else 1.0
            kernel, bias = share * kernel, share * bias + (1 - share) * prior
        fitting.assign(layer, *run.agreed((kernel, bias)))
        for follower in self._followers:
            follower(run)
        run.say(f"keras_fc solved the head {layer.name!r} on {head.samples:,} samples.")

    def describe(self) -> str:
        if not self.features:
            return "No solved head: the model ends in none that takes one vector a sample"
        return f"Solved head at {self.features[0].layer.name}, if `fit` finds it untrained"


def trains_alone(head_input: Feature) -> bool:
    """Whether the head is all that trains in its model."""
    return len(head_input.route[0].trainable_weights) == len(head_input.layer.trainable_weights)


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


def _follows_untrained_layer(feature: Feature) -> bool:
    """Judges by the last other layer that trains a kernel."""
    layers = [
        layer
        for *_, layer in layer_tree.walk(feature.route[0])
        if layer is not feature.layer
        and hasattr(layer, "kernel_initializer")
        and getattr(getattr(layer, "kernel", None), "trainable", False)
        and layer.kernel_initializer is not None
    ]
    return bool(layers) and _is_untrained(layers[-1], needs_proof=False)


def _is_untrained(layer: keras.Layer, needs_proof: bool = True) -> bool:
    """Whether the weights are what the layer's initializers give, which repeat their values."""
    has_bias = getattr(layer, "bias", None) is not None
    if has_bias and not np.array_equal(*_actual_and_fresh(layer.bias, layer.bias_initializer)):
        return False  # One step of training moves it.
    kernel, fresh = _actual_and_fresh(layer.kernel, layer.kernel_initializer)
    # A copy of an untrained model has another draw. A kernel set by hand has another spread.
    is_draw = abs(kernel.std() - fresh.std()) < 3 * fresh.std() / math.sqrt(kernel.size)
    return np.array_equal(kernel, fresh) or (is_draw and (has_bias or not needs_proof))


def _actual_and_fresh(weight: keras.Variable, initializer: Any) -> tuple[np.ndarray, np.ndarray]:
    fresh = initializer(tuple(weight.shape), dtype=weight.dtype)
    return as_array(weight).astype("float32"), as_array(fresh).astype("float32")
