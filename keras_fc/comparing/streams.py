"""Data that comes in batches."""

import copy
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np

from keras_fc.comparing.samples import Samples, to_array

_ENDLESS_CARDINALITY = -1  # `tf.data.INFINITE_CARDINALITY`


def is_stream(data: Any) -> bool:
    """Tells batches, or a function that returns them, from arrays."""
    if hasattr(data, "shape") or isinstance(data, list | tuple | dict | str):
        return False
    return callable(data) or isinstance(data, Iterable | keras.utils.PyDataset)


class Stream:
    """Training batches that every run reads from their start."""

    def __init__(self, source: Any) -> None:
        if isinstance(source, Iterator):
            raise TypeError(
                "Every run reads `x` from its start, and a generator can be read only once. Pass "
                f"the function that makes it. Received: x={source!r}"
            )
        self.source = source

    def open(self) -> Any:
        if callable(self.source):
            return self.source()
        if _is_tf_data(self.source):
            return self.source
        # A data set that shuffles itself after each epoch would hand its order to the next run.
        try:
            return copy.deepcopy(self.source)
        except TypeError as error:
            raise TypeError(
                "Every run gets a copy of `x`, and this one can't be copied. Pass a function that "
                f"makes it. Received: x={self.source!r}"
            ) from error

    def describe(self) -> Any:
        """Returns what tells this stream from another, short of reading it."""
        if _is_tf_data(self.source):
            return [repr(self.source.element_spec), int(self.source.cardinality())]
        return self.source


def read_validation(data: Any, steps: int | None, names: np.ndarray | None) -> Samples:
    """Returns `validation_data` as arrays, so that all runs are scored on the same samples."""
    if not is_stream(data):
        if not isinstance(data, list | tuple) or len(data) not in (2, 3):
            raise TypeError(
                "`validation_data` must be `(x, y)`, or a stream of such batches. "
                f"Received: validation_data of type {type(data).__name__}"
            )
        return Samples.read(*data, names=names)

    batches = [
        keras.tree.map_structure(to_array, batch)
        for batch in itertools.islice(_batches(data() if callable(data) else data, steps), steps)
    ]
    if not batches or not isinstance(batches[0], list | tuple) or len(batches[0]) not in (2, 3):
        raise ValueError(
            "`validation_data` must yield at least one batch, and each must be `(x, y)`. "
            f"Received: {len(batches)} batches from {data!r}"
        )
    return Samples.read(*keras.tree.map_structure(_joined, *batches), names=names)


def _is_tf_data(data: Any) -> bool:
    return hasattr(data, "element_spec")


def _batches(data: Any, steps: int | None) -> Iterable[Any]:
    is_py_dataset = isinstance(data, keras.utils.PyDataset)
    is_endless = (is_py_dataset and data.num_batches is None) or (
        _is_tf_data(data) and data.cardinality() == _ENDLESS_CARDINALITY
    )
    if is_endless and steps is None:
        raise ValueError(
            "`validation_data` has no end, so it needs `validation_steps`. "
            "Received: validation_steps=None"
        )
    if is_py_dataset:
        return map(data.__getitem__, itertools.count() if is_endless else range(data.num_batches))
    return data


def _joined(*parts: np.ndarray) -> np.ndarray:
    if len(shapes := {part.shape[1:] for part in parts}) > 1:
        raise ValueError(
            "The samples of `validation_data` must have one shape: pad its batches alike. "
            f"Received: the shapes {sorted(shapes)}"
        )
    return np.concatenate(parts)
