"""Labelled arrays, read from whatever holds them."""

import dataclasses
from typing import Any, Self

import keras
import numpy as np
from scipy import sparse


@dataclasses.dataclass(frozen=True)
class LabelledArrays:
    """Arrays with a row for each sample.

    Attributes:
        x: The model's inputs: an array, or a list or dict of them.
        y: The labels as the loss takes them.
        labels: The class of each sample, counted from 0.
        sample_weight: The weights for training, if any.
    """

    x: Any
    y: np.ndarray
    labels: np.ndarray
    sample_weight: np.ndarray | None = None

    @classmethod
    def read(
        cls, x: Any, y: Any, sample_weight: Any = None, *, names: np.ndarray | None = None
    ) -> Self:
        """Checks and converts what `fit` would take. Text labels become positions in `names`."""
        x = keras.tree.map_structure(to_array, x) if _holds_arrays(x) else to_array(x)
        y = _read_labels(y) if names is None else _positions(_read_labels(y), names)
        weights = None if sample_weight is None else to_array(sample_weight)
        arrays = [*keras.tree.flatten(x), y, *([] if weights is None else [weights])]
        lengths = [len(array) if array.ndim else 0 for array in arrays]
        if len(set(lengths)) > 1 or not lengths[0]:
            raise ValueError(
                "The inputs, labels and weights must hold the same number of samples, at least "
                f"one. Received: lengths {lengths}"
            )
        return cls(x, y, _classes(y), weights)

    def __len__(self) -> int:
        return len(self.labels)

    def inputs(self, rows: np.ndarray) -> Any:
        return keras.tree.map_structure(lambda array: array[rows], self.x)

    def take(self, rows: np.ndarray) -> tuple[Any, ...]:
        """Returns the `x`, `y` and any `sample_weight` of some samples."""
        weights = [] if self.sample_weight is None else [self.sample_weight[rows]]
        return self.inputs(rows), self.y[rows], *weights

    def are_finite(self) -> bool:
        arrays = keras.tree.flatten(self.x)
        return all(np.isfinite(array).all() for array in arrays if array.dtype.kind == "f")


def to_array(values: Any) -> np.ndarray:
    """Returns a tensor, a sparse matrix, a list, or a pandas column or table as a NumPy array."""
    if hasattr(values, "columns"):
        return _table_to_array(values)
    if sparse.issparse(values):
        return values.toarray()
    return np.asarray(keras.ops.convert_to_numpy(values) if keras.ops.is_tensor(values) else values)


def class_names(y: Any) -> np.ndarray | None:
    """Returns the sorted names of the classes, or `None` if the labels are numbers."""
    y = _read_labels(y)
    return np.unique(y) if y.dtype.kind == "U" else None


def _holds_arrays(x: Any) -> bool:
    """Tells a model's several inputs from one array that is written as nested lists."""
    return all(np.shape(leaf) != () for leaf in keras.tree.flatten(x))


def _table_to_array(table: Any) -> np.ndarray:
    others = [name for name, dtype in table.dtypes.items() if dtype.kind not in "biuf"]
    if not others:
        has_gaps = table.isna().any(axis=None)
        is_whole = all(dtype.kind in "iu" for dtype in table.dtypes) and not has_gaps
        return table.to_numpy("int64" if is_whole else keras.config.floatx())
    if len(table.columns) == 1:  # Text, for a model that reads it, or the names of classes.
        return table.to_numpy()
    raise ValueError(
        "A table's columns must hold numbers. Encode the others first, for example with "
        f"`pandas.get_dummies`. Received: the columns {others}"
    )


def _read_labels(y: Any) -> np.ndarray:
    if y is None or isinstance(y, dict) or (isinstance(y, list | tuple) and _are_outputs(y)):
        raise ValueError(
            "`compare` scores a classifier with one output, and needs one array of labels. "
            f"Received: labels of type {type(y).__name__}"
        )
    y = to_array(y)
    if y.dtype.kind != "O":
        return y.astype("U") if y.dtype.kind == "S" else y
    if all(isinstance(label, str) for label in y.flat):
        return y.astype("U")
    try:
        return y.astype("float32")
    except (TypeError, ValueError):
        odd = next(label for label in y.flat if not isinstance(label, str))
        raise ValueError(
            "Labels must be all numbers or all text. Is one missing from the data? "
            f"Received: label={odd!r}"
        ) from None


def _are_outputs(y: list | tuple) -> bool:
    return len(y) > 0 and all(np.ndim(part) and hasattr(part, "shape") for part in y)


def _positions(y: np.ndarray, names: np.ndarray) -> np.ndarray:
    if unknown := sorted(set(y.ravel().tolist()) - set(names.tolist())):
        raise ValueError(
            f"The labels of `validation_data` must occur in `y`. Received: the labels {unknown}"
        )
    return np.searchsorted(names, y)


def _classes(y: np.ndarray) -> np.ndarray:
    if y.dtype.kind not in "biuf" or y.ndim > 2:
        raise ValueError(
            "`compare` needs one class for each sample, as an id or a one-hot row. "
            f"Received: labels of shape {y.shape} and dtype {y.dtype}"
        )
    if y.ndim == 2 and y.shape[1] > 1:
        totals = y.sum(axis=1)
        if not np.allclose(totals, 1, atol=1e-3):
            raise ValueError(
                "`compare` needs one class for each sample, so a row of labels must sum to 1. "
                f"Received: a row that sums to {totals[np.argmax(np.abs(totals - 1))]:g}"
            )
        return y.argmax(axis=1)
    ids = y.ravel().astype("float64")
    if set(np.unique(ids)) == {-1, 1}:  # As a hinge loss takes them.
        return (ids > 0).astype(int)
    if (bad := ~np.isfinite(ids) | (ids < 0) | (ids != np.round(ids))).any():
        raise ValueError(
            "`compare` scores classifiers: labels must be whole numbers from 0, one-hot rows or "
            f"text, with none missing. Received: label={ids[bad][0]:g}"
        )
    return ids.astype(int)
