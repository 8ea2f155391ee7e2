"""Data that comes in batches: `tf.data`, `PyDataset`, `DataLoader` and generators."""

import copy
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np

from keras_fc.comparing.arrays import LabelledArrays, to_array

_INFINITE_CARDINALITY = -1  # As in `tf.data`.


def is_dataset(data: Any) -> bool:
    """Tells batches, or a function that returns them, from arrays."""
    if hasattr(data, "shape") or isinstance(data, list | tuple | dict | str):
        return False
    return callable(data) or isinstance(data, Iterable | keras.utils.PyDataset)


def check(dataset: Any, validation_data: Any, **only_for_arrays: Any) -> None:
    """Raises unless every run can train on `dataset` and be scored."""
    if validation_data is None:
        raise ValueError(
            "A data set of batches can't be cut into folds. Pass `validation_data` to score on, or "
            "arrays as `x` and `y`. Received: a data set as `x`, and validation_data=None"
        )
    if isinstance(dataset, Iterator):
        raise TypeError(
            "Every run reads `x` from its start, and a generator can be read only once. Pass the "
            f"function that makes it. Received: x={dataset!r}"
        )
    if given := [name for name, value in only_for_arrays.items() if value is not None]:
        raise ValueError(f"With a data set as `x`, these must be `None`. Received: {given}")


def from_start(dataset: Any) -> Any:
    """Returns the data set as it was before any run read it."""
    if callable(dataset):
        return dataset()
    # A data set that shuffles itself after each epoch would hand its order to the next run.
    try:
        return dataset if _is_tf_data(dataset) else copy.deepcopy(dataset)
    except TypeError as error:
        raise TypeError(
            "Every run gets a copy of `x`, and this one can't be copied. Pass a function that "
            f"makes it. Received: x={dataset!r}"
        ) from error


def read(data: Any, steps: int | None, names: np.ndarray | None) -> LabelledArrays:
    """Returns `validation_data` as arrays, so that all runs are scored on the same samples."""
    batches = [data]
    if is_dataset(data):
        found = itertools.islice(_batches(data() if callable(data) else data, steps), steps)
        batches = [keras.tree.map_structure(to_array, batch) for batch in found]
    if not batches or not isinstance(batches[0], list | tuple) or len(batches[0]) not in (2, 3):
        raise ValueError(
            "`validation_data` must be `(x, y)`, or a data set with at least one such batch. "
            f"Received: validation_data of type {type(data).__name__}"
        )
    arrays = keras.tree.map_structure(_concatenated, *batches) if batches[1:] else batches[0]
    return LabelledArrays.read(*arrays, names=names)


def _is_tf_data(data: Any) -> bool:
    return hasattr(data, "element_spec")


def _batches(data: Any, steps: int | None) -> Iterable[Any]:
    is_py_dataset = isinstance(data, keras.utils.PyDataset)
    is_endless = (is_py_dataset and data.num_batches is None) or (
        _is_tf_data(data) and data.cardinality() == _INFINITE_CARDINALITY
    )
    if is_endless and steps is None:
        raise ValueError(
            "`validation_data` has no end, so it needs `validation_steps`. "
            "Received: validation_steps=None"
        )
    if is_py_dataset:
        return map(data.__getitem__, itertools.count() if is_endless else range(data.num_batches))
    return data


def _concatenated(*parts: np.ndarray) -> np.ndarray:
    if len(shapes := {part.shape[1:] for part in parts}) > 1:
        raise ValueError(
            "The samples of `validation_data` must have one shape: pad its batches alike. "
            f"Received: the shapes {sorted(shapes)}"
        )
    return np.concatenate(parts)
