"""What the compiled loss says about the labels, and about its own size."""

import functools
import math
import numbers
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_fc.data.label_reader import Targets
from keras_fc.data.labels import LabelSpace
from keras_fc.features.outputs import ClassifierOutput
from keras_fc.numerics import Tensor, widen

_HINGES = {"hinge", "squaredhinge"}
_BINARY = {"binarycrossentropy", "binaryfocalcrossentropy", *_HINGES}
_REGRESSIONS = {
    *("huber", "logcosh", "meanabsoluteerror", "meanabsolutepercentageerror"),
    *("meansquarederror", "meansquaredlogarithmicerror", "poisson"),
}


class Task:
    """The compiled loss, labels and weights of a model's classification output.

    Attributes:
        space: The labels that the loss takes.
        is_binary: Whether the loss treats each output as a separate yes or no.
        is_categorical: Whether it takes one class a sample. A custom loss may be neither.
        is_cross_entropy: Whether it is Keras's cross-entropy, not smoothed and not focal.
    """

    def __init__(self, output: ClassifierOutput, loss: Any = None, loss_weights: Any = None):
        self.output = output
        loss, weight = output.pick(loss), output.pick(loss_weights)
        self._weight = 1.0 if weight is None else float(weight)
        loss = keras.losses.get(loss) if isinstance(loss, str) else loss
        settings = _settings(loss)
        self._reduction = settings.get("reduction", "mean")
        origin = getattr(loss, "func", loss)
        origin = origin if hasattr(origin, "__name__") else type(origin)
        name = origin.__name__.replace("_", "").lower()
        self._own_loss = None if loss is None or origin.__module__.startswith("keras.") else loss
        self.is_binary, self.is_categorical = name in _BINARY, "categorical" in name
        is_altered = self._own_loss or "focal" in name or settings.get("label_smoothing")
        self.is_cross_entropy = "crossentropy" in name and not is_altered
        self.space = LabelSpace(
            0, settings.get("ignore_class"), name in _HINGES, name in _REGRESSIONS
        )

    def labels(self, y: Any) -> Any:
        """Returns the classifier's labels, or `None`."""
        return self.output.pick(lists_as_arrays(y))

    def targets(self, y: Any, sample_weight: Any, are_checked: bool = False) -> Targets:
        """Returns the classifier's labels, weighted as its loss weights them."""
        labels, weights = self.labels(y), self.labels(sample_weight)
        if weights is not None and self._reduction == "mean_with_sample_weight":
            weights = _with_mean_one(weights, labels, self.space.ignore_class)
        return Targets(labels, weights, are_checked)

    def scale(self, labels: Any, outputs: Any, count: Tensor, replicas: int) -> Tensor:
        """Returns the loss's size against a mean cross-entropy, for `count` labelled samples."""
        scale: Tensor = self._weight
        if self._own_loss is not None and labels is not None:
            return scale * self._measured_scale(labels, self.output.pick(outputs), replicas)
        if self._reduction in ("sum", "none", None):
            scale = scale * count * replicas
        shape: Any = getattr(labels, "shape", ())
        # These are means over the outputs, where cross-entropy is a sum.
        is_mean = len(shape) == 2 and (self.is_binary or self.space.may_be_regression)
        return scale / shape[1] if is_mean and shape[1] else scale

    def _measured_scale(self, labels: Any, outputs: Tensor, replicas: int) -> Tensor:
        """Compares a custom loss with cross-entropy, on uniform predictions."""
        classes = max((outputs.shape[-1] or 1) if len(outputs.shape) > 1 else 1, 2)
        undecided = ops.full_like(widen(ops.stop_gradient(outputs)), 1 / classes)
        loss = self._own_loss
        if not isinstance(loss, keras.losses.Loss):
            loss = _Function(loss)
        size = ops.sum(loss(labels, undecided)) * replicas / math.log(classes)
        return ops.stop_gradient(ops.where(ops.isfinite(size), ops.relu(size), 0))


class _Function(keras.losses.Loss):
    """A function, reduced as `compile` reduces it."""

    def __init__(self, function: Any) -> None:
        super().__init__(name="task")
        self._function = function

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        if len(y_true.shape) == 1 and tuple(y_pred.shape[1:]) == (1,):
            y_true = ops.expand_dims(y_true, 1)
        elif len(y_pred.shape) == 1 and tuple(y_true.shape[1:]) == (1,):
            y_pred = ops.expand_dims(y_pred, 1)
        return self._function(y_true, y_pred)


def lists_as_arrays(data: Any) -> Any:
    """Returns `data` with an array for each list of numbers, which is no list of outputs."""
    if isinstance(data, Mapping):
        return {key: lists_as_arrays(value) for key, value in data.items()}
    if not isinstance(data, list | tuple) or not data:
        return data
    if all(isinstance(leaf, numbers.Number | np.generic | str) for leaf in tree.flatten(data)):
        return np.asarray(data)
    return type(data)(map(lists_as_arrays, data))


def _settings(loss: Any) -> Mapping[str, Any]:
    if isinstance(loss, functools.partial):
        return loss.keywords
    if not isinstance(loss, keras.losses.Loss):
        return {}
    return {**loss.get_config(), "reduction": loss.reduction}


def _with_mean_one(weights: Tensor, labels: Tensor, ignore_class: int | None) -> Tensor:
    weights = widen(weights)
    counted = ops.ones_like(weights)
    if ignore_class is not None:
        labelled = ops.reshape(ops.not_equal(labels, ignore_class), ops.shape(weights))
        counted = ops.cast(labelled, weights.dtype)
    return weights * ops.divide_no_nan(ops.sum(counted), ops.sum(weights * counted))
