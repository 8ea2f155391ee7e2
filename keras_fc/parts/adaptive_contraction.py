"""Feature contraction for fine-tuning, at a strength that is set from the model."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_fc.data.run import Run
from keras_fc.features.feature import Feature
from keras_fc.features.network import Network
from keras_fc.heads import fitting
from keras_fc.numerics import Tensor, as_array, cast, check_strength, widen
from keras_fc.parts import solved_head
from keras_fc.parts.contraction import half_mean_square
from keras_fc.parts.part import Batch, Part

# Enough samples to know a mean square and a margin to a few percent.
_SAMPLES_TO_READ = 512
_SAMPLES_TO_AVERAGE = 128


class _Start(NamedTuple):
    """What is measured once, when fine-tuning begins. It is all zeros until then."""

    mean_square: Any
    margin: Any
    softening: Any
    weight: Any


@keras.saving.register_keras_serializable(package="keras_fc")
class AdaptiveContraction(Part):
    """Contracts the head's input while pretrained layers train, under a softened head.

    A head that fits the training set leaves almost no gradient for the layers before it. So in
    training the logits are multiplied by a factor below one. After each epoch the head is rescaled
    to the margin that it started with, which keeps the model calibrated and changes no prediction.
    The margin is the mean lead of the true class's logit over the mean logit.

    Args:
        strength: The weight of `mean(z²) / 2`, relative to the first mean square of `z`.
        softening: The first factor on the logits in training.
        floor: Contraction stops at this share of the first mean square, so `z` can't collapse.
    """

    needs_labels = True
    training_only = True

    def __init__(
        self,
        strength: float = 3.0,
        softening: float = 0.25,
        floor: float = 0.1,
        name: str = "adaptive_contraction",
        **kwargs: Any,
    ) -> None:
        super().__init__(check_strength(strength), name=name, **kwargs)
        self.softening = check_strength(softening, "softening")
        self.floor = check_strength(floor, "floor")
        if not 0 < self.softening <= 1:
            raise ValueError(
                f"`softening` must be above 0, and at most 1. Received: softening={softening!r}"
            )
        self._is_on = False

    def listen(self, network: Network) -> Sequence[Feature]:
        around_head = network.around_head()
        # The head's input before any dropout, which would raise its mean square, and the logits.
        return (network.feature(), around_head[1]) if around_head else ()

    def build(self, input_shape: Any) -> None:
        self._start = self.add_state("start", (len(_Start._fields),))
        self._factor = self.add_state("factor")
        self._margin = self.add_state("margin")  # A running mean, with the factor.

    def is_active(self) -> bool:
        return self._is_on

    def on_fit_begin(self, run: Run) -> None:
        self._is_on = False
        if not self.features or not run.task.is_cross_entropy:
            return
        model, head = self.network.model, self.features[1].layer
        # A penalty on the head would shrink what calibration scales back up.
        is_penalized = any(weight.regularizer for weight in head.weights)
        if is_penalized or solved_head.trains_alone(model, head):
            return
        if not solved_head.can_be_replaced(model, head):
            return
        if not as_array(self._start).any():
            if solved_head.is_untrained(head) or solved_head.follows_untrained_layer(model, head):
                return
            self._measure_start(run)
        self._is_on = bool(as_array(self._start).any())

    def _measure_start(self, run: Run) -> None:
        head_input = Feature(self.features[1].route, "input")
        space = run.task.space.with_classes(self.num_classes or 0)
        if not (batches := list(run.read([head_input], space, _SAMPLES_TO_READ))):
            return
        inputs = np.concatenate([batch.features[0] for batch in batches])
        inputs = inputs.reshape(len(inputs), -1)
        labels = np.concatenate([batch.probabilities for batch in batches])
        weights = np.concatenate([batch.weights for batch in batches])
        logits = fitting.logits_of(head_input.layer, inputs)
        mean_square = np.mean(np.square(inputs))
        margin = weights @ _margins(logits, labels, np) / max(weights.sum(), 1e-30)
        if 0 < margin < np.inf and mean_square > 0:
            found = np.array([mean_square, margin, self.softening, 1 / mean_square])
            start = _Start(*run.broadcast(found))
            self._start.assign(np.array(start))
            self._factor.assign(start.softening)
            self._margin.assign(start.softening * start.margin)

    def transform(self, value: Tensor, index: int) -> Tensor:
        return value * cast(widen(self._factor), value.dtype) if index == 1 else value

    def loss(self, batch: Batch) -> Tensor:
        start = _Start(*ops.unstack(widen(self._start)))
        excess = ops.relu(half_mean_square(batch.feature) - self.floor * start.mean_square / 2)
        return widen(self.strength_weight) * start.weight * batch.task_scale() * excess

    def update(self, batch: Batch) -> None:
        factor, margin = widen(self._factor), widen(self._margin)
        logits, labels = widen(ops.stop_gradient(batch.readings[1].value)), batch.labels
        logits = ops.reshape(logits, (-1, self.features[1].layer.kernel.shape[-1]))
        margins = _margins(factor * logits, labels.probabilities, ops)
        weights = ops.ones_like(margins) if labels.weights is None else ops.relu(labels.weights)
        change = ops.divide_no_nan(ops.sum(weights * (margins - margin)), ops.sum(weights))
        change = change * (labels.count / (labels.count + _SAMPLES_TO_AVERAGE))
        # A step that overflows in 16 bits must leave no trace.
        self._margin.assign(margin + ops.where(ops.isfinite(change), change, 0))

    def on_epoch_end(self, run: Run, epoch: int) -> None:
        if not self._is_on:
            return
        start = _Start(*as_array(self._start))
        factor, margin = as_array(self._factor), run.broadcast(as_array(self._margin))
        # The head takes over what the factor gives up, so training sees the same logits.
        calibrated = np.clip(margin / start.margin, start.softening, 1)
        for weight in self.features[1].layer.weights:
            weight.assign(as_array(weight) * (factor / calibrated))
        self._factor.assign(calibrated)

    def describe(self) -> str:
        if not self.features:
            return "No adaptive contraction: the model ends in no head that takes one vector"
        return f"Adaptive contraction at {self._place}, if pretrained layers train"

    @property
    def _place(self) -> str:
        return self.features[0].name if self.features else super()._place


def _margins(logits: Tensor, labels: Tensor, xp: Any) -> Tensor:
    """Returns each sample's margin. `xp` is `keras.ops` or NumPy."""
    if logits.shape[1] == 1:  # A sigmoid is the softmax of zero and its input.
        logits = xp.concatenate([xp.zeros_like(logits), logits], axis=1)
    return xp.sum(labels * (logits - xp.mean(logits, axis=1, keepdims=True)), axis=1)
