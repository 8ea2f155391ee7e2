"""Reading and keeping Keras masks, which have no public accessor, and flattening under them."""

import functools
import math
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_fc.numerics import Shape, Tensor, widen

_IS_TORCH = keras.backend.backend() == "torch"


class _MaskReader(keras.layers.Layer):
    """Keras tells a layer its input's mask, so ask as a layer."""

    def __init__(self) -> None:
        super().__init__(autocast=False, dtype="float32", name="mask_reader")

    def call(self, inputs: Any, mask: Any = None) -> Any:
        return mask

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        return None

    def rematerialized_call(self, layer_call: Callable, *args: Any, **kwargs: Any) -> Callable:
        return layer_call


class _MaskWriter(_MaskReader):
    def call(self, inputs: Any, mask: Any = None) -> Any:
        return inputs

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return previous_mask


_reader = functools.cache(_MaskReader)
_writer = functools.cache(_MaskWriter)


def mask_of(x: Any) -> Any:
    """Returns the mask that travels with the tensor `x`, or `None`."""
    if _IS_TORCH and not keras.tree.is_nested(x):
        # Where PyTorch's tensors keep it. Asking as a layer would add a tenth to a short step.
        return getattr(x, "_keras_mask", None)
    return _reader()(x)


def changed(x: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Returns `change(x)` with the mask of `x`, which any operation would drop."""
    if not ops.is_tensor(x):
        return x
    mask, result = mask_of(x), change(x)
    return result if mask is None or result is x else _writer()(result, mask=mask)


def spread_mask(mask: Tensor, x: Tensor) -> Tensor:
    """Returns a mask, which covers the leading axes of `x`, in the shape of `x`."""
    mask = ops.cast(mask, "bool")
    while len(mask.shape) < len(x.shape):
        mask = ops.expand_dims(mask, -1)
    return ops.broadcast_to(mask, ops.shape(x))


def fixed_width(shape: Shape) -> int:
    """Returns the number of values that a sample has."""
    if len(shape) < 2 or None in shape[1:]:
        raise ValueError(
            "Label consistency needs a feature of shape (batch, ...) whose size is fixed; "
            f"pool it first. Received: input shape {tuple(shape)}"
        )
    return math.prod(filter(None, shape[1:]))


def as_rows(x: Tensor, mask: Tensor | None, width: int, reader: str) -> Tensor:
    """Returns `x` flattened, in at least float32, with masked entries as zeros."""
    x = widen(x)
    if None not in tuple(x.shape[1:]) and math.prod(x.shape[1:]) != width:
        raise ValueError(
            f"{reader!r} was built for {width} features a sample. "
            f"Received: input shape {tuple(x.shape)}"
        )
    if mask is not None:
        x = ops.where(spread_mask(mask, x), x, ops.zeros_like(x))
    return x if len(x.shape) == 2 else ops.reshape(x, (-1, width))
