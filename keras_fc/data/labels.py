"""The forms that labels take, and what makes one invalid."""

import dataclasses
import numbers
from types import ModuleType
from typing import NamedTuple, Self

import keras
import numpy as np
from keras import ops

from keras_fc.numerics import Shape, Tensor, at_least_one, cast

# MixUp's sums can land a rounding error outside [0, 1].
_ROUNDING = 1e-5

_FOR_CLASSIFIERS = (
    "The recipe and label consistency are for classifiers with one label, or one set of labels, a "
    "sample. For regression, or a label for each pixel or token, `contraction=` works."
)


class Labels(NamedTuple):
    """A batch of checked labels.

    Attributes:
        probabilities: One row a sample, with one column a class.
        weights: One a sample, and zero for an unlabelled one. `None` where all weigh one.
        count: The number of labelled samples, and at least one: the divisor of a mean.
    """

    probabilities: Tensor
    weights: Tensor
    count: Tensor


@dataclasses.dataclass(frozen=True)
class LabelSpace:
    """The labels of a classifier: class ids, or one probability a class.

    Attributes:
        num_classes: Zero stands for as many as the model has outputs.
        ignore_class: The id of unlabelled samples.
        signed: Whether −1 stands for 0, as under a hinge loss.
        may_be_regression: Whether the loss serves regression too, so that a fraction is suspect.
    """

    num_classes: int = 0
    ignore_class: int | None = None
    signed: bool = False
    may_be_regression: bool = False

    def with_classes(self, num_classes: int) -> Self:
        return dataclasses.replace(self, num_classes=num_classes)

    def holds_ids(self, shape: Shape) -> bool:
        """Tells ids from probabilities by their shape, and refuses any other shape."""
        shape = tuple(shape)
        if len(shape) == 1 or shape[1:] == (1,):
            return True
        if shape[1:] == (self.num_classes,):
            return False
        if len(shape) > 2:
            raise not_a_classifier(f"labels of shape {shape}")
        raise ValueError(
            "Labels must be class ids of shape (batch,) or (batch, 1), or one-hot, soft or "
            f"multi-hot labels of shape (batch, {self.num_classes}), for "
            f"num_classes={self.num_classes}. Received: labels of shape {shape}"
        )

    def invalid(self, labels: Tensor, xp: ModuleType = ops) -> Tensor:
        """Marks the bad values among floating-point labels. `xp` is `keras.ops` or NumPy."""
        are_ids = self.holds_ids(labels.shape)
        if self.signed:
            labels = xp.where(xp.equal(labels, -1), 0, labels)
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
        if self.may_be_regression and not _are_classes(labels):
            raise not_a_classifier(f"targets such as {labels.flat[-1]:.7g}, for a regression loss")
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
        elif self.num_classes == 2 or not is_id:
            hint = f" {_FOR_CLASSIFIERS}"
        return ValueError(
            f"{expected}, for num_classes={self.num_classes}.{hint} Received: label={value:.7g}"
        )

    def read(self, labels: Tensor, weights: Tensor | None, xp: ModuleType = ops) -> Labels:
        """Returns valid labels of a floating-point type in one form. `weights` is a vector."""
        count = xp.shape(labels)[0]
        if self.signed:
            labels = xp.maximum(labels, 0)
        if not self.holds_ids(labels.shape):
            return Labels(labels, weights, at_least_one(count, labels.dtype))
        ids = xp.reshape(labels, (-1, 1))
        as_float = cast if xp is ops else np.asarray
        if self.ignore_class is not None:
            labelled = as_float(ids[:, 0] != self.ignore_class, ids.dtype)
            weights = labelled if weights is None else xp.where(labelled > 0, weights, 0)
            count = xp.sum(labelled)
        if self.num_classes == 2:
            probabilities = xp.clip(xp.concatenate([1 - ids, ids], axis=1), 0, 1)
        else:
            probabilities = as_float(ids == xp.arange(self.num_classes, dtype=ids.dtype), ids.dtype)
        return Labels(probabilities, weights, at_least_one(count, labels.dtype))


def check_num_classes(num_classes: object) -> int:
    """Returns `num_classes`, or raises if there can't be that many."""
    if not isinstance(num_classes, numbers.Integral) or int(num_classes) < 2:
        raise ValueError(
            "`num_classes` must be an integer, 2 or more; a one-unit sigmoid head has two "
            f"classes. Received: num_classes={num_classes!r}"
        )
    return int(num_classes)


def not_a_classifier(received: str) -> ValueError:
    """Returns the error for a task that is no classification."""
    return ValueError(f"{_FOR_CLASSIFIERS} Received: {received}")


def _are_classes(labels: np.ndarray) -> bool:
    are_shares = labels.ndim == 2 and labels.shape[1] > 1 and np.allclose(labels.sum(axis=1), 1)
    return bool(are_shares or np.isin(labels, (0, 1)).all())


def _text_error(received: str) -> ValueError:
    return ValueError(
        "Labels must be numbers, not strings. Turn class names into ids first, for example with "
        f"`numpy.unique(names, return_inverse=True)`. Received: {received}"
    )
