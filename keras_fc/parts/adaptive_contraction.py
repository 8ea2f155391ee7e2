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
from keras_fc.parts.contraction import half_mean_square
from keras_fc.parts.part import Batch, Part
from keras_fc.parts.solved_head import (
    can_be_replaced,
    follows_untrained_layer,
    is_untrained,
    trains_alone,
)

# Enough samples to know a mean square and a margin to a few percent.
_SAMPLES_TO_READ = 512
_SAMPLES_TO_AVERAGE = 128


class _State(NamedTuple):
    """It is kept in one weight, since on JAX each weight slows every step."""

    most_trainable: Any
    # These are measured when fine-tuning begins, and are zero until then.
    mean_square: Any
    margin: Any
    first_factor: Any
    max_weight: Any
    # These follow training. The running margin includes the factor.
    factor: Any
    running_margin: Any


@keras.saving.register_keras_serializable(package="keras_fc")
class AdaptiveContraction(Part):
    """Contracts the head's input while pretrained layers train, under a softened head.

    A head that fits the training set leaves almost no gradient for the layers before it. So in
    training the logits are multiplied by a factor, which starts at one or less. After each epoch
    the head is rescaled toward the margin that it started with, which keeps the model calibrated
    and changes no prediction. The margin is the mean lead of the true class's logit. Contraction
    weakens in a batch whose margin is below the one that training started from.

    Args:
        strength: The most that `mean(z²) / 2` weighs, relative to the first mean square of `z`.
        margin: The margin that training starts from, if the head has a greater one.
        head_share: `sum(z²) / 2` weighs at most this share of the mean square norm of the softened
            head's columns. A small head then can't be outweighed.
        floor: Contraction stops at this share of the first mean square, so `z` can't collapse.
    """

    needs_labels = True
    training_only = True
    log_names = ("factor",)

    def __init__(
        self,
        strength: float = 3.0,
        margin: float = 3.5,
        head_share: float = 0.007,
        floor: float = 0.1,
        name: str = "adaptive_contraction",
        **kwargs: Any,
    ) -> None:
        super().__init__(check_strength(strength), name=name, **kwargs)
        self.margin = check_strength(margin, "margin")
        self.head_share = check_strength(head_share, "head_share")
        self.floor = check_strength(floor, "floor")
        if not self.margin:
            raise ValueError(f"`margin` must be above zero. Received: margin={margin!r}")
        self._is_on = False

    def listen(self, network: Network) -> Sequence[Feature]:
        around_head = network.around_head()
        # The head's input before any dropout, which would raise its mean square, and the logits.
        return (network.feature(), around_head[1]) if around_head else ()

    def build(self, input_shape: Any) -> None:
        self._state = self.add_state("state", (len(_State._fields),))

    def _stored(self) -> _State:
        return _State(*as_array(self._state))

    def _in_step(self) -> _State:
        # A copy, as on PyTorch `update` would change the values that the gradient still needs.
        return _State(*ops.unstack(ops.copy(widen(self._state))))

    def _store(self, **changes: Any) -> None:
        self._state.assign(np.array(self._stored()._replace(**changes)))

    def is_active(self) -> bool:
        return self._is_on

    def on_fit_begin(self, run: Run) -> None:
        self._is_on = False
        if not self.features:
            return
        model, head = self.network.model, self.features[1].layer
        # A network that began from scratch looks trained in its next `fit`. So it is judged once,
        # and again only when more layers are thawed.
        if has_thawed := len(model.trainable_weights) > self._stored().most_trainable:
            self._store(most_trainable=len(model.trainable_weights))
        # A penalty on the head would shrink what calibration scales back up.
        if not run.task.is_cross_entropy or any(weight.regularizer for weight in head.weights):
            return
        if trains_alone(model, head) or not can_be_replaced(model, head):
            return
        is_unmeasured = has_thawed and not self._stored().margin
        if is_unmeasured and not (is_untrained(head) or follows_untrained_layer(model, head)):
            self._measure_start(run)
        self._is_on = bool(self._stored().margin)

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
        if not (0 < margin < np.inf and mean_square > 0):
            return
        factor = min(self.margin / margin, 1)
        kernel = as_array(head_input.layer.kernel).astype("float32").reshape(inputs.shape[1], -1)
        kernel = factor * _with_two_classes(kernel, np)
        # `kernel.var` leaves out what all classes share, which moves no probability.
        most = self.head_share * len(kernel) * kernel.var(axis=1).sum()
        mean_square, margin, factor, most = run.broadcast(
            np.array([mean_square, margin, factor, most])
        )
        self._store(mean_square=mean_square, margin=margin, first_factor=factor, max_weight=most)
        self._store(factor=factor, running_margin=factor * margin)

    def transform(self, value: Tensor, index: int) -> Tensor:
        return value * cast(self._in_step().factor, value.dtype) if index == 1 else value

    def measure(self, batch: Batch) -> tuple[Batch, _State, Tensor]:
        """Returns the batch, the state, and the batch's margin in training."""
        state = self._in_step()
        logits, labels = widen(ops.stop_gradient(batch.readings[1].value)), batch.labels
        logits = ops.reshape(logits, (-1, self.features[1].layer.kernel.shape[-1]))
        margins = _margins(state.factor * logits, labels.probabilities, ops)
        weights = ops.ones_like(margins) if labels.weights is None else ops.relu(labels.weights)
        margin = ops.sum(weights * margins) / ops.sum(weights)
        # A step that overflows in 16 bits, or has no weight, must leave no trace.
        return batch, state, ops.where(ops.isfinite(margin), margin, state.running_margin)

    def loss(self, measured: tuple[Batch, _State, Tensor]) -> Tensor:
        batch, state, margin = measured
        excess = ops.relu(half_mean_square(batch.feature) - self.floor * state.mean_square / 2)
        weight = ops.minimum(widen(self.strength_weight) / state.mean_square, state.max_weight)
        # A network that a high learning rate has set back must be free to recover.
        kept = ops.clip(margin / (state.first_factor * state.margin), 0, 1)
        return weight * kept**2 * batch.task_scale() * excess

    def update(self, measured: tuple[Batch, _State, Tensor]) -> dict[str, Tensor]:
        batch, state, margin = measured
        share = batch.labels.count / (batch.labels.count + _SAMPLES_TO_AVERAGE)
        running = state.running_margin + (margin - state.running_margin) * share
        self._state.assign(ops.stack(list(state._replace(running_margin=running))))
        return {"factor": state.factor}

    def on_epoch_end(self, run: Run, epoch: int) -> None:
        if not self._is_on:
            return
        state = run.broadcast(self._stored())
        # The head takes over what the factor gives up, so training sees the same logits.
        calibrated = np.clip(state.running_margin / state.margin, state.first_factor, 1)
        for weight in self.features[1].layer.weights:
            weight.assign(as_array(weight) * (state.factor / calibrated))
        self._store(factor=calibrated)

    def describe(self) -> str:
        if not self.features:
            return "No adaptive contraction: the model ends in no head that takes one vector"
        return f"Adaptive contraction at {self._place}, if pretrained layers train"

    @property
    def _place(self) -> str:
        return self.features[0].name if self.features else super()._place


def _margins(logits: Tensor, labels: Tensor, xp: Any) -> Tensor:
    """Returns each true logit less the mean of the others. `xp` is `keras.ops` or NumPy."""
    logits = _with_two_classes(logits, xp)
    leads = xp.sum(labels * (logits - xp.mean(logits, axis=1, keepdims=True)), axis=1)
    return leads * (logits.shape[1] / (logits.shape[1] - 1))


def _with_two_classes(x: Tensor, xp: Any) -> Tensor:
    """A sigmoid of one unit is the softmax of zero and that unit."""
    return xp.concatenate([xp.zeros_like(x), x], axis=1) if x.shape[1] == 1 else x
