"""Arithmetic that all parts share."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

type Tensor = Any  # Each back end has a tensor type of its own.
type Shape = Sequence[int | None]

KERAS_RELEASE = tuple(int(part) for part in keras.version().split(".")[:2])

_dtype_names: dict[Any, str] = {}


def check_strength(strength: Any, argument: str = "strength") -> float:
    """Returns `strength` as a float, or raises if it can't weight a loss."""
    is_number = isinstance(strength, numbers.Real) and not isinstance(strength, bool)
    if not is_number or not math.isfinite(strength) or strength < 0:
        raise ValueError(
            f"`{argument}` must be a finite number, zero or more. Received: {argument}={strength!r}"
        )
    return float(strength)


def is_vector(shape: Shape) -> bool:
    """Tells a batch of vectors, such as (batch, 1, 1, 1024), from a batch of feature maps."""
    return sum(size != 1 for size in shape[1:]) <= 1


def _name_of(dtype: Any) -> str:
    if dtype not in _dtype_names:  # An eager step asks dozens of times.
        _dtype_names[dtype] = keras.backend.standardize_dtype(dtype)
    return _dtype_names[dtype]


def wide_dtype(dtype: Any) -> str:
    """Returns the type to compute a penalty in: sums of squares overflow 16 bits."""
    return "float64" if _name_of(dtype) == "float64" else "float32"


def cast(x: Tensor, dtype: Any) -> Tensor:
    """As `ops.cast`, and far quicker in an eager step where `x` has that type."""
    return x if _name_of(x.dtype) == _name_of(dtype) else ops.cast(x, dtype)


def widen(x: Tensor) -> Tensor:
    """Returns `x` in float32, or in float64 if it is so already."""
    x = x if ops.is_tensor(x) else ops.convert_to_tensor(x)
    return cast(x, wide_dtype(x.dtype))


def as_loss(value: Tensor) -> Tensor:
    """Returns `value` in the type of Keras's own losses, which it is summed with."""
    return cast(value, wide_dtype(keras.config.floatx()))


def at_least_one(count: Tensor, dtype: Any) -> Tensor:
    """Returns `count` as the divisor of a mean, which is zero for an empty batch."""
    return max(count, 1) if isinstance(count, int) else ops.cast(ops.maximum(count, 1), dtype)


def to_host(x: Any) -> np.ndarray | None:
    """Returns the values of `x`, or `None` while a back end traces it."""
    try:
        return ops.convert_to_numpy(x)
    except (TypeError, AttributeError, NotImplementedError):
        return None


def as_array(x: Any) -> np.ndarray:
    """Returns a tensor of any back end, a sparse matrix, a table or a list as an array."""
    if ops.is_tensor(x):
        return ops.convert_to_numpy(x)
    return x.toarray() if hasattr(x, "toarray") else np.asarray(x)
