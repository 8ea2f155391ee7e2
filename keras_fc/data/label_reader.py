"""Reading labels inside a step, and checking those that could not be checked before it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_fc.data.labels import Labels, LabelSpace
from keras_fc.numerics import Tensor, as_array, cast, to_host


class Targets(NamedTuple):
    """The labels and weights of a batch, as they were given."""

    labels: Any
    sample_weight: Any = None
    are_checked: bool = False


def read_labels(
    targets: Targets, space: LabelSpace, like: Tensor, alarm: "LabelAlarm"
) -> tuple[Labels, Tensor | None]:
    """Returns labels in the type of `like` and, in a compiled step, whether one is bad."""
    labels, is_bad = targets.labels, None
    labels = labels if ops.is_tensor(labels) else as_array(labels)
    is_unseen = False
    if not targets.are_checked:
        values = to_host(labels) if ops.is_tensor(labels) else labels
        is_unseen = values is None
        space.check_dtype(labels) if values is None else space.check(values)
    labels = ops.convert_to_tensor(labels, sparse=False)
    labels = cast(labels, like.dtype)
    _check_rows("labels", labels, like)
    if is_unseen:
        labels, is_bad = alarm.sift(labels, space)
    weights = None if targets.sample_weight is None else _one_a_sample(targets.sample_weight, like)
    if is_bad is not None:  # With zero weights, the batch changes no part's state.
        weights = ops.where(is_bad, 0, _one_a_sample(1, like) if weights is None else weights)
    return space.read(labels, weights), is_bad


def unless_bad(is_bad: Tensor | None, loss: Tensor) -> Tensor:
    """Returns NaN, which has no gradient, for a batch with a bad label."""
    return loss if is_bad is None else ops.where(is_bad, ops.full_like(loss, np.nan), loss)


class LabelAlarm(keras.metrics.Metric):
    """Keeps the first bad label of a compiled step, which can't raise, and raises it afterwards.

    It is a metric because reading and resetting those is all that a plain model's `fit`, or a
    user's loop, does on the host that reaches a layer. It logs nothing.
    """

    def __init__(self, owner: keras.Layer) -> None:
        super().__init__(name="label_alarm")
        # The owner's weight, as JAX lets no layer update a metric. Zero is never a bad label.
        slot = owner.add_weight(
            name="bad_label",
            shape=(),
            initializer="zeros",
            dtype="float32",
            trainable=False,
            autocast=False,
            aggregation="only_first_replica",
        )
        self._slot = lambda: slot  # Out of the metric's own variables.
        self._error: Callable[[float], ValueError] | None = None

    def sift(self, labels: Tensor, space: LabelSpace) -> tuple[Tensor, Tensor]:
        """Returns the labels with the bad ones zeroed, and whether there were any."""
        are_ids = space.holds_ids(labels.shape)
        self._error = lambda value: space.error(value, are_ids)
        invalid, zeros = space.invalid(labels), ops.zeros_like(labels)
        # The earlier fault leads, so that the first one is kept; it also pads an empty batch.
        faults = ops.reshape(ops.cast(ops.where(invalid, labels, zeros), "float32"), (-1,))
        faults = ops.concatenate([ops.reshape(self._slot(), (1,)), faults])
        first = ops.argmax(ops.cast(ops.not_equal(faults, 0), "int32"))
        self._slot().assign(ops.stop_gradient(ops.take(faults, first)))
        return ops.where(invalid, zeros, labels), ops.any(invalid)

    def reset_state(self) -> None:
        if self._error is not None and (value := to_host(self._slot())):
            self._slot().assign(0.0)
            raise self._error(float(value))

    def result(self) -> dict[str, float]:
        self.reset_state()
        return {}


def _check_rows(argument: str, values: Tensor, batch: Tensor) -> None:
    rows, samples = values.shape[0], batch.shape[0]
    if None not in (rows, samples) and rows != samples:
        raise ValueError(
            f"`{argument}` must have a row for each of the feature's {samples} samples. "
            f"Received: {argument} of shape {tuple(values.shape)}"
        )


def _one_a_sample(sample_weight: Tensor, batch: Tensor) -> Tensor:
    weights = cast(ops.convert_to_tensor(sample_weight), batch.dtype)
    if len(weights.shape) == 0:
        return ops.broadcast_to(weights, ops.shape(batch)[:1])
    if tuple(weights.shape[1:]) not in ((), (1,)):
        raise ValueError(
            "Label consistency needs one weight a sample, of shape (batch,) or (batch, 1). "
            f"Received: sample_weight of shape {tuple(weights.shape)}"
        )
    _check_rows("sample_weight", weights, batch)
    return ops.reshape(weights, (-1,))
