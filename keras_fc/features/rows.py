"""A feature as a matrix, with a row for each sample."""

import math

from keras import ops

from keras_fc.features.masks import spread_mask
from keras_fc.numerics import Shape, Tensor, widen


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
