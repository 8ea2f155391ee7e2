"""The one forward pass that feeds all of a model's terms."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_fc import layer_tree
from keras_fc.feature import Reading, call_hook
from keras_fc.interception import Hook, intercepting
from keras_fc.label_consistent import LabelConsistent
from keras_fc.numerics import Tensor, as_loss
from keras_fc.terms import Term


@dataclasses.dataclass(frozen=True)
class Targets:
    """What label consistency needs from the task."""

    labels: Tensor | None = None
    sample_weight: Tensor | None = None
    ignore_class: int | None = None
    # The number of outputs that the task's loss is a mean over, where cross-entropy is a sum.
    averaged_outputs: int = 1


class ForwardPass:
    """Runs a model once, and keeps the features that its terms need."""

    def __init__(self, terms: Sequence[Term], training: bool) -> None:
        self._training = training
        self._readings: dict[Term, list[Reading]] = {term: [] for term in terms}
        self._own_targets: dict[Term, list[Targets | None]] = {term: [] for term in terms}

    def run(self, forward: Callable[[], Any]) -> Any:
        """Returns `forward()`. Layers add none of the terms themselves meanwhile."""
        hooks = []
        for term, readings in self._readings.items():
            if term.is_drop_in:
                hooks.append(Hook(term.feature.layer, "activity_regularizer", None))
            elif not term.is_attached:
                hooks.append(self._take_over(term))
            hooks += term.feature.hooks(readings)
        for term, readings in self._readings.items():
            if term.stops_task_gradient:
                stops = term.feature.gradient_stops(readings)
                hooks = [*stops, *hooks] if term.feature.point == "input" else [*hooks, *stops]
        with intercepting(hooks):
            return forward()

    def run_checking_frozen(self, forward: Callable[[], Any], model: keras.Model) -> Any:
        """As `run`, and warns of each feature that no trainable weight precedes."""
        trained: set[Term] = set()
        followed: set[Term] = set()

        def on_trainable_layer(call: Callable, *args: Any, **kwargs: Any) -> Any:
            for term, readings in self._readings.items():
                (followed if readings else trained).add(term)
            return call(*args, **kwargs)

        layers = [route[-1] for route in layer_tree.walk(model)]
        hooks = [
            call_hook(layer, on_trainable_layer)
            for layer in layers
            if not isinstance(layer, LabelConsistent)
            and any(weight.trainable for weight in layer_tree.own_weights(layer))
        ]
        with intercepting(hooks):
            outputs = self.run(forward)
        for term, readings in self._readings.items():
            if term.stops_task_gradient and readings and term not in followed:
                raise ValueError(
                    "`stop_task_gradient` needs a trainable head after the feature, or nothing "
                    f"would learn to predict the classes. Received: feature {term.feature.name!r}"
                )
            if term not in trained and len(readings) == 1:
                warnings.warn(
                    f"The {term.kind} loss at {term.feature.name!r} can't change the network, "
                    "because everything before that feature is frozen. Unfreeze earlier layers, "
                    "or regularize a later feature.",
                    stacklevel=2,
                )
        return outputs

    def _take_over(self, term: Term) -> Hook:
        def on_call(
            call: Callable,
            inputs: Tensor,
            labels: Tensor | None = None,
            sample_weight: Tensor | None = None,
            training: bool | None = None,
        ) -> Tensor:
            own = None if labels is None else Targets(labels, sample_weight)
            self._own_targets[term].append(own)
            return inputs

        return call_hook(term.feature.layer, on_call)

    def losses(self, targets: Targets) -> dict[str, Tensor]:
        """Returns each kind of loss in use, summed over its layers."""
        losses: dict[str, Tensor] = {}
        for term, readings in self._readings.items():
            if term.is_attached:
                term.feature.single(readings)
            for index, reading in enumerate(readings):
                if term.is_recipe and not self._training:
                    # Its strength keeps changing, and would mislead whoever watches `val_loss`.
                    loss = as_loss(keras.ops.zeros(()))
                elif isinstance(term.loss, LabelConsistent):
                    own = None if term.is_attached else self._own_targets[term][index]
                    given = own or targets
                    loss = term.loss.penalty(
                        reading.value,
                        given.labels,
                        given.sample_weight,
                        reading.mask,
                        targets.ignore_class,
                    )
                    if term.is_recipe and targets.averaged_outputs > 1:
                        loss = loss / targets.averaged_outputs  # Or it would drown the task.
                else:
                    loss = term.loss.penalty(reading.value, reading.mask)
                losses[term.kind] = losses[term.kind] + loss if term.kind in losses else loss
        return losses
