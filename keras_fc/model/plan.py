"""Attaching parts to a model, and keeping track of those that its steps must run."""

import contextlib
from collections.abc import Sequence
from typing import Any

import keras

from keras_fc import jax_state
from keras_fc.data.label_reader import Targets
from keras_fc.data.labels import check_num_classes
from keras_fc.data.task import Task
from keras_fc.features.feature import Feature
from keras_fc.features.network import Network
from keras_fc.features.outputs import ClassifierOutput
from keras_fc.model.forward_pass import FrozenSurvey, label_space
from keras_fc.model.label_guard import LabelGuard
from keras_fc.model.logs import PackedLogs, log_names
from keras_fc.numerics import wide_dtype
from keras_fc.parts.inside import as_part, regularizers_inside
from keras_fc.parts.part import Part


def attach(
    parts: Sequence[Part],
    model: keras.Model,
    output: str | int | None,
    features: Sequence[Sequence[Feature]] | None,
) -> list[Part]:
    """Builds each part for its `features`, or for those that it finds."""
    if not isinstance(parts, Sequence) or not all(isinstance(part, Part) for part in parts):
        raise TypeError(f"`parts` must be a list of `keras_fc.parts.Part`. Received: {parts!r}")
    if any(part.built for part in parts) or len(set(map(id, parts))) < len(parts):
        raise ValueError(
            "A part serves one model, once, since it has state. Make new ones, as each call of "
            f"`keras_fc.recipe()` does. Received: parts={[part.name for part in parts]}"
        )
    parts = [*parts, *(needed for part in parts for needed in part.dependencies(parts))]
    network = Network(model, output)
    for part in parts:
        part.network = network
    features = [part.listen(network) for part in parts] if features is None else features
    classes = [p.num_classes or network.num_classes() if p.needs_labels else None for p in parts]
    places = [(part.name, f.name) for part, own in zip(parts, features, strict=True) for f in own]
    if len(set(places)) < len(places):
        raise ValueError(f"Each layer may have each loss once. Received: {places}")
    for index, part in enumerate(parts):
        if part.needs_labels:
            part.num_classes = check_num_classes(classes[index])
        part.dtype_policy = wide_dtype(model.variable_dtype)
        part.features = tuple(features[index])
        shapes = [tuple(feature.shape) for feature in part.features]
        with keras.name_scope(f"part_{index}"):  # Parts may share a name; their weights may not.
            part.build_from_config({"input_shape": shapes[0] if len(shapes) == 1 else shapes})
    return parts


class Plan:
    """The parts, task and logs of a regularized model. Keras tracks nothing in this object.

    Attributes:
        attached: The parts that were given to the model.
        parts: Those, and the ones for the regularizers in the model's own layers.
        active: Those of them that steps run for now.
    """

    def __init__(self, wrapper: keras.Model, attached: tuple[Part, ...]) -> None:
        self._wrapper = wrapper
        self.attached = attached
        self.loss_weights: Any = None
        self.has_added_losses = False
        self.active: tuple[Part, ...] = ()
        self.guard = LabelGuard(wrapper)
        self._inside: list[tuple[Feature, Any]] | None = None
        self.refreshed()

    def refreshed(self, force: bool = False) -> "Plan":
        """Catches up with changes to the model's regularizers, and to what is frozen."""
        wrapper, model = self._wrapper, self._wrapper.model
        inside, trained = regularizers_inside(model), list(map(id, model.trainable_weights))
        if inside != self._inside:
            self._inside, force = inside, True
            self.parts = (*self.attached, *(as_part(*found) for found in inside))
            wrapper.train_function = wrapper.test_function = None
            strategy = getattr(wrapper, "distribute_strategy", None)
            self.replicas = 1 if strategy is None else strategy.num_replicas_in_sync
            with strategy.scope() if self.replicas > 1 else contextlib.nullcontext():  # type: ignore[union-attr]
                self.logs = PackedLogs(log_names(self.parts, training=True))
        if (active := tuple(part for part in self.parts if part.is_active())) != self.active:
            self.active, force = active, True
            wrapper.train_function = wrapper.test_function = None
        if force:
            self._settle_task()
        if force or trained != self._trained:  # type: ignore[has-type]
            self._trained, self.survey = trained, FrozenSurvey()
        return self

    def _settle_task(self) -> None:
        wrapper = self._wrapper
        labelled = [part for part in self.parts if part.needs_labels]
        output, has_several = wrapper.classifier_output, len(getattr(wrapper, "outputs", ())) > 1
        if labelled or output is not None:
            self.task = Task(
                ClassifierOutput.of(wrapper.model, output), wrapper.loss, self.loss_weights
            )
        elif has_several or keras.tree.is_nested(wrapper.loss):
            self.task = Task(ClassifierOutput())  # No part needs to know which output is meant.
        else:
            self.task = Task(ClassifierOutput(), wrapper.loss, self.loss_weights)
        self.guard.task = self.task
        self.guard.spaces = {label_space(part, self.task) for part in labelled}

    def targets(self, y: Any, sample_weight: Any, are_checked: bool) -> Targets:
        """Returns the classifier's labels and weights, if a part needs them."""
        if not self.guard.spaces:
            return Targets(None)
        return self.task.targets(y, sample_weight, are_checked)

    def read_logs(self, training: bool) -> dict[str, float]:
        """Returns the means since the metrics were last reset."""
        jax_state.sync(self._wrapper)
        return self.logs.means(self._wrapper, log_names(self.active, training))
