"""The one forward pass that feeds all of a model's parts."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from keras_fc import jax_state
from keras_fc.data.label_reader import Targets, read_labels, unless_bad
from keras_fc.data.labels import LabelSpace
from keras_fc.data.task import Task
from keras_fc.features import layer_tree
from keras_fc.features.feature import Feature, Reading, call_hook
from keras_fc.features.interception import Hook, intercepting
from keras_fc.numerics import Tensor, as_loss, widen
from keras_fc.parts.inside import InsidePart
from keras_fc.parts.part import Batch, Part, overrides


class FrozenSurvey:
    """Finds which features have trainable layers before and after them, in one forward pass."""

    def __init__(self) -> None:
        self.is_complete = False
        self._calls = 0
        self._calls_before: dict[Feature, int] = {}

    def around(self, hooks: list[Hook], model: keras.Model, parts: Sequence[Part]) -> list[Hook]:
        """Returns `hooks` with those that the survey needs."""
        self._calls, self._calls_before = 0, {}
        layers = [route[-1] for route in layer_tree.walk(model)]
        counts = [
            call_hook(layer, self._count)
            for layer in layers
            if not getattr(layer, "is_side_branch", False)
            and any(weight.trainable for weight in layer_tree.own_weights(layer))
        ]
        features = dict.fromkeys(feature for part in parts for feature in part.features)
        notes = [feature.changes(functools.partial(self._note, feature)) for feature in features]
        return [*counts, *hooks, *itertools.chain(*notes)]

    def trains_before(self, feature: Feature) -> bool:
        """Returns whether a trainable layer ran before a feature that the pass has reached."""
        return self._calls_before.setdefault(feature, self._calls) > 0

    def complete(self, parts: Sequence[Part]) -> None:
        """Calls each part's `check_frozen` with what the pass has found."""
        for part in parts:
            for feature in filter(self._calls_before.__contains__, part.features):
                before = self._calls_before[feature]
                part.check_frozen(feature, before > 0, before < self._calls)
        self.is_complete = True

    def _count(self, call: Callable, *args: Any, **kwargs: Any) -> Any:
        self._calls += 1
        return call(*args, **kwargs)

    def _note(self, feature: Feature, value: Tensor) -> Tensor:
        self._calls_before[feature] = self._calls
        return value


class ForwardPass:
    """Runs a model once while recording its parts' features, and then computes their losses.

    Attributes:
        losses: The loss under each name, as `{name}_loss`, once `conclude` has run.
        reports: What the parts' updates have returned, by log name.
    """

    def __init__(self, parts: Sequence[Part], training: bool | None, has_labels: bool) -> None:
        self._training, self._has_labels = training, has_labels
        self._parts = [part for part in parts if training or not part.training_only]
        self._readings: dict[Part, list[Reading]] = {
            part: [] for part in self._parts if overrides(part, "loss", "update")
        }
        self.losses: dict[str, Tensor] = {}
        self.reports: dict[str, Tensor] = {}

    def run(self, model: keras.Model, survey: FrozenSurvey, inputs: Any, **kwargs: Any) -> Any:
        """Returns the model's outputs."""
        # Later hooks wrap earlier ones, and a feature must be read before it is changed.
        inner: list[Hook] = []
        outer: list[Hook] = []
        for part in self._parts if self._training is not False else ():
            if overrides(part, "transform") and (self._has_labels or not part.needs_labels):
                for index, feature in enumerate(part.features):
                    change = functools.partial(self._transform, part, index, survey)
                    (outer if feature.point == "output" else inner).extend(feature.changes(change))
        readers = [
            hook for part, found in self._readings.items() for hook in _reading_hooks(part, found)
        ]
        hooks = [*inner, *readers, *outer]
        surveys = self._training and self._has_labels and not survey.is_complete
        with intercepting(survey.around(hooks, model, self._parts) if surveys else hooks):
            self._outputs = model(inputs, training=self._training, **kwargs)
        if surveys:
            survey.complete(self._parts)
        return self._outputs

    def _transform(self, part: Part, index: int, survey: FrozenSurvey, value: Tensor) -> Tensor:
        is_frozen = self._has_labels and not survey.trains_before(part.features[index])
        return value if is_frozen and part.skips_frozen else part.transform(value, index)

    def conclude(self, task: Task, targets: Targets, replicas: int = 1) -> None:
        """Computes the losses and, in training, updates the parts' state."""
        read: dict[Any, Any] = {}  # Parts share the labels that they read alike.
        for part, readings in self._readings.items():
            for group in _by_call(part, readings):
                given = next((reading.targets for reading in group), None) or targets
                if part.needs_labels and given.labels is None:
                    _add(self.losses, f"{part.name}_loss", _untrainable_loss(part, group))
                    continue
                like = group[0].value if group else keras.tree.flatten(self._outputs)[0]
                labels: Any = None
                outputs, is_bad, count = None, None, ops.shape(like)[0]
                if part.needs_labels:
                    # PyTorch would compile each step anew for the id of the usual targets.
                    key = given is targets or id(given), label_space(part, task)
                    if key not in read:
                        read[key] = read_labels(given, key[1], widen(like), part._alarm)
                    labels, is_bad = read[key]
                    outputs, count = task.output.pick(self._outputs), labels.count
                scale = functools.partial(
                    task.scale, targets.labels, self._outputs, count, replicas
                )
                self._ask(part, Batch(group, labels, outputs, scale, bool(self._training)), is_bad)

    def _ask(self, part: Part, batch: Batch, is_bad: Tensor | None) -> None:
        measured = part.measure(batch)
        if overrides(part, "loss"):
            _add(self.losses, f"{part.name}_loss", unless_bad(is_bad, as_loss(part.loss(measured))))
        if batch.training:
            for key, value in (part.update(measured) or {}).items():
                _add(self.reports, f"{part.name}_{key}", 1 * as_loss(value))  # It may be a weight.


def label_space(part: Part, task: Task) -> LabelSpace:
    """Returns the labels that a part accepts under a compiled loss."""
    ignored = task.space.ignore_class if part.ignore_class is None else part.ignore_class
    return dataclasses.replace(task.space, num_classes=part.num_classes or 2, ignore_class=ignored)


def _reading_hooks(part: Part, readings: list[Reading]) -> list[Hook]:
    if isinstance(part, InsidePart):
        return part.hooks(readings)
    return [hook for feature in part.features for hook in feature.hooks(readings)]


def _by_call(part: Part, readings: list[Reading]) -> list[list[Reading]]:
    """Returns the readings of a pass, in a list for each call of `measure`."""
    if isinstance(part, InsidePart):
        return [[reading] for reading in readings]
    if len(readings) != len(part.features):
        raise ValueError(
            f"Each layer of {part.name!r} must give one tensor in a forward pass. "
            f"Received: {len(readings)} tensors from {part._place}"
        )
    return [readings]


def _add(sums: dict[str, Tensor], name: str, value: Tensor) -> None:
    sums[name] = sums[name] + value if name in sums else value


def _untrainable_loss(part: Part, readings: list[Reading]) -> Tensor:
    """Returns a zero loss that raises an error, or warns, if it is differentiated."""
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

    inputs = part.trainable_weights or [reading.value for reading in readings]
    return zero(as_loss(ops.sum(widen(inputs[0])))) if inputs else as_loss(ops.zeros(()))
