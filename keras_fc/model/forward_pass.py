"""The one forward pass that feeds all of a model's parts."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_fc import jax_state
from keras_fc.features.feature import Reading
from keras_fc.features.interception import Hook, intercepting
from keras_fc.model.frozen import FrozenSurvey
from keras_fc.model.task import Task
from keras_fc.numerics import Tensor, as_loss, widen
from keras_fc.parts.label_reader import Targets, read_labels, unless_bad
from keras_fc.parts.part import Batch, Part


class ForwardPass:
    """Runs a model once, with its parts listening, and then asks them for their losses.

    Attributes:
        losses: The loss under each name, as `{name}_loss`, once `conclude` has run.
        reports: What the parts' updates have returned, by log name.
    """

    def __init__(self, parts: Sequence[Part], training: bool | None, has_labels: bool) -> None:
        self._training, self._has_labels = training, has_labels
        self._parts = [part for part in parts if training or not part.training_only]
        self._readings: dict[Part, list[Reading]] = {
            part: [] for part in self._parts if part.takes_part_in_steps()
        }
        self.losses: dict[str, Tensor] = {}
        self.reports: dict[str, Tensor] = {}

    def run(self, model: keras.Model, survey: FrozenSurvey, inputs: Any, **kwargs: Any) -> Any:
        """Returns the model's outputs."""
        # Later hooks wrap earlier ones, and a feature must be read before it is changed.
        inner: list[Hook] = []
        outer: list[Hook] = []
        for part in self._parts if self._training is not False else ():
            if part.transforms() and (self._has_labels or not part.needs_labels):
                for index, feature in enumerate(part.features):
                    change = functools.partial(self._transform, part, index, survey)
                    (outer if feature.point == "output" else inner).extend(feature.changes(change))
        readers = [hook for part, found in self._readings.items() for hook in part.hooks(found)]
        hooks = [*inner, *readers, *outer]
        surveys = self._training and self._has_labels and not survey.is_complete
        with intercepting(survey.around(hooks, model, self._parts) if surveys else hooks):
            self._outputs = model(inputs, training=self._training, **kwargs)
        if surveys:
            survey.complete(self._parts)
        return self._outputs

    def _transform(self, part: Part, index: int, survey: FrozenSurvey, value: Tensor) -> Tensor:
        is_idle = self._has_labels and not survey.trains_before(part.features[index])
        return value if is_idle else part.transform(value, index)

    def conclude(self, task: Task, targets: Targets, replicas: int = 1) -> None:
        """Computes the losses and, in training, updates the parts' state."""
        read: dict[Any, Any] = {}  # Parts share the labels that they read alike.
        for part, readings in self._readings.items():
            for group in part.batches(readings):
                given = next((reading.targets for reading in group), None) or targets
                if part.needs_labels and given.labels is None:
                    _add(self.losses, f"{part.name}_loss", _objection(part, group))
                    continue
                like = group[0].value if group else keras.tree.flatten(self._outputs)[0]
                labels: Any = None
                outputs, is_bad, count = None, None, ops.shape(like)[0]
                if part.needs_labels:
                    key = id(given), part.label_space(task.space)
                    if key not in read:
                        read[key] = read_labels(given, key[1], widen(like), part.alarm)
                    labels, is_bad = read[key]
                    outputs, count = task.output.pick(self._outputs), labels.count
                scale = functools.partial(
                    task.scale, targets.labels, self._outputs, count, replicas
                )
                self._ask(part, Batch(group, labels, outputs, scale, bool(self._training)), is_bad)

    def _ask(self, part: Part, batch: Batch, is_bad: Tensor | None) -> None:
        measured = part.measure(batch)
        if part.overrides("loss"):
            _add(self.losses, f"{part.name}_loss", unless_bad(is_bad, as_loss(part.loss(measured))))
        if batch.training:
            for key, value in (part.update(measured) or {}).items():
                _add(self.reports, f"{part.name}_{key}", 1 * as_loss(value))  # It may be a weight.


def _add(sums: dict[str, Tensor], name: str, value: Tensor) -> None:
    sums[name] = sums[name] + value if name in sums else value


def _objection(part: Part, readings: list[Reading]) -> Tensor:
    """Returns a loss of zero that objects to being trained on, which a bare call never is."""
    problem = (
        f"{part.name!r} needs labels to train. Make the `keras_fc.RegularizedModel` the outermost "
        "model and call `fit(x, y)` on that, or pass `labels=y` in a call of your own."
    )

    @ops.custom_gradient
    def zero(x: Tensor) -> Any:
        def gradient(*args: Any, upstream: Any = None) -> Tensor:
            if part.trainable_weights:
                jax_state.rescue_running_fit()
                raise ValueError(f"{problem} Received: labels=None")
            warnings.warn(f"{problem} Without them it is off.", stacklevel=2)
            return ops.zeros((), x.dtype)

        return ops.zeros((), x.dtype), gradient

    anchors = part.trainable_weights or [reading.value for reading in readings]
    return zero(as_loss(ops.sum(widen(anchors[0])))) if anchors else as_loss(ops.zeros(()))
