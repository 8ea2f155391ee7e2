"""The forms that labels take, and what makes one invalid."""

import dataclasses
from collections.abc import Sequence
from types import ModuleType

import keras
import numpy as np
from keras import ops

from keras_fc.numerics import Tensor

# MixUp's sums can land a rounding error outside [0, 1].
_ROUNDING = 1e-5


@dataclasses.dataclass(frozen=True)
class LabelSpace:
    """The labels of a classifier: class ids, or one probability a class."""

    num_classes: int
    ignore_class: int | None = None

    def holds_ids(self, shape: Sequence[int | None]) -> bool:
        """Tells ids from probabilities by their shape, and refuses any other shape."""
        shape = tuple(shape)
        if len(shape) == 1 or shape[1:] == (1,):
            return True
        if shape[1:] == (self.num_classes,):
            return False
        raise ValueError(
            "Labels must be class ids of shape (batch,) or (batch, 1), or one-hot, soft or "
            f"multi-hot labels of shape (batch, {self.num_classes}), for "
            f"num_classes={self.num_classes}. Received: labels of shape {shape}"
        )

    def invalid(self, labels: Tensor, xp: ModuleType = ops) -> Tensor:
        """Marks the bad values among floating-point labels. `xp` is `keras.ops` or NumPy."""
        are_ids = self.holds_ids(labels.shape)
        # With two classes, one number is the probability of class 1, as for a sigmoid head.
        if are_ids and self.num_classes > 2:
            nearest = xp.clip(xp.round(labels), 0, self.num_classes - 1)
            valid = xp.equal(labels, nearest)
        else:
            valid = xp.less_equal(xp.abs(labels - 0.5), 0.5 + _ROUNDING)
        if are_ids and self.ignore_class is not None:
            valid = xp.logical_or(valid, xp.equal(labels, self.ignore_class))
        return xp.logical_not(valid)

    def check(self, labels: np.ndarray) -> None:
        """Raises a `ValueError` that names the first bad label and its likely cause."""
        if labels.dtype.kind in "OSU":
            text = next((v for v in labels.flat if isinstance(v, str | bytes)), None)
            if text is not None:
                raise _text_error(repr(text.item() if isinstance(text, np.generic) else text))
        labels = labels.astype("float32", copy=False)
        invalid = self.invalid(labels, np)
        if invalid.any():
            raise self.error(float(labels[invalid][0]), self.holds_ids(labels.shape))

    def check_dtype(self, labels: Tensor) -> None:
        """Refuses text in a tensor whose values can't be read yet."""
        if keras.backend.standardize_dtype(labels.dtype) == "string":
            raise _text_error("labels of dtype string")

    def error(self, value: float, is_id: bool) -> ValueError:
        """Returns the error for the bad label `value`."""
        if is_id:
            expected = f"Class ids must be whole numbers from 0 to {self.num_classes - 1}"
        else:
            expected = "One-hot, soft and multi-hot labels must lie between 0 and 1"
        hint = ""
        if np.isnan(value):
            hint = " A label is NaN: is one missing from the data?"
        elif is_id and value == self.num_classes:
            hint = " If your classes are counted from 1, subtract 1."
        elif is_id and value < 0:
            hint = " To skip unlabelled samples, set the loss's `ignore_class`."
        return ValueError(
            f"{expected}, for num_classes={self.num_classes}.{hint} Received: label={value:.7g}"
        )

    def codes(self, labels: Tensor, unit_classes: np.ndarray) -> Tensor:
        """Returns `q`, of shape (batch, units), without a classes × units table."""
        if not self.holds_ids(labels.shape):
            return ops.take(labels, unit_classes, axis=1)
        ids = ops.reshape(labels, (-1, 1))
        if self.num_classes == 2:
            return ops.where(unit_classes == 1, ids, 1 - ids)
        return ops.cast(ids == ops.cast(unit_classes, ids.dtype), ids.dtype)


def _text_error(received: str) -> ValueError:
    return ValueError(
        "Labels must be numbers, not strings. Turn class names into ids first, for example with "
        f"`numpy.unique(names, return_inverse=True)`. Received: {received}"
    )
