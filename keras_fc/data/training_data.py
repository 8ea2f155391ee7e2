"""An extra pass over the training data of `fit`, which takes no batch away from it."""

import collections
import inspect
import itertools
import math
import threading
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_fc.data.task import lists_as_arrays

# A generator can't be rewound, so its batches are kept until `fit` takes them.
MAX_LOOK_AHEAD_BYTES = 2**30


class TrainingData:
    """The training samples of `fit`, given its arguments.

    Attributes:
        x: What `fit` must use in place of its own `x`.
    """

    def __init__(
        self,
        x: Any = None,
        y: Any = None,
        sample_weight: Any = None,
        class_weight: Mapping[int, float] | None = None,
        batch_size: int | None = None,
        steps_per_epoch: int | None = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        is_only_reader: bool = False,
        **others: Any,
    ) -> None:
        self.x, self._y, self._sample_weight = x, y, sample_weight
        self.class_weight, self._batch_size = class_weight, batch_size or 32
        self._steps, self._is_only_reader = steps_per_epoch, is_only_reader
        self._share = 1.0 - (validation_split or 0) * (validation_data is None)
        self._generator = x if inspect.isgenerator(x) and not is_only_reader else None
        if self._generator is not None:
            self._kept: list[Any] | None = []
            self._unclaimed: collections.deque[Any] = collections.deque()
            self._lock = threading.Lock()  # TensorFlow draws batches in a thread of its own.
            self.x = self._for_fit()

    def batches(self, limit: int | None = None) -> Iterator[tuple[Any, Any, Any]]:
        """Yields `(x, y, sample_weight)` for an epoch. With `limit`, arrays give a random draw."""
        if is_arrays(self.x):
            return self._slices(limit)
        return map(keras.utils.unpack_x_y_sample_weight, self._stream())

    def stop_looking_ahead(self) -> None:
        """Lets go of a generator's batches once `fit` has taken them."""
        self._kept = None

    def _slices(self, limit: int | None) -> Iterator[Any]:
        arrays = lists_as_arrays((self.x, self._y, self._sample_weight))
        arrays = tree.map_structure(lambda a: a.tocsr() if hasattr(a, "tocsr") else a, arrays)
        if not all(a is None or hasattr(a, "__getitem__") for a in tree.flatten(arrays)):
            yield arrays  # A sparse tensor, which Keras does not split either.
            return
        total = next(a for a in tree.flatten(arrays) if a is not None).shape[0]
        stop = math.floor(total * self._share)
        order = np.random.default_rng(0).permutation(stop)[:limit]
        for start in range(0, len(order), self._batch_size):
            rows = slice(start, min(start + self._batch_size, stop))
            yield tree.map_structure(partial(_take, rows=order[rows] if limit else rows), arrays)

    def _stream(self) -> Iterator[Any]:
        if self._generator is not None:
            return itertools.islice(self._look_ahead(), self._steps)
        if _may_read_only_once(self.x) and not self._is_only_reader:
            return iter(())
        is_indexed = isinstance(self.x, keras.utils.PyDataset)
        try:
            length = self.x.num_batches if is_indexed else len(self.x)
        except TypeError:
            length = None
        # An endless grain data set gives the largest length that there is.
        length = self._steps if length is None or length >= 2**62 else length
        if not is_indexed:
            return itertools.islice(self.x, length)
        if length is None:
            raise ValueError("An endless `PyDataset` needs a number of steps. Received: None")
        return map(self.x.__getitem__, range(length))

    def _draw(self) -> Any:
        batch = next(self._generator, None)  # type: ignore[arg-type]
        if batch is not None and self._kept is not None:
            batch = tree.map_structure(_copy, batch)  # A generator may fill its arrays again.
            self._kept.append(batch)
        return batch

    def _for_fit(self) -> Iterator[Any]:
        while True:
            with self._lock:
                batch = self._unclaimed.popleft() if self._unclaimed else self._draw()
            if batch is None:
                return
            yield batch

    def _look_ahead(self) -> Iterator[Any]:
        if self._kept is None:
            raise ValueError("A generator can be read only when `fit` begins.")
        size = 0
        for index in itertools.count():
            with self._lock:
                if index == len(self._kept):
                    if size > MAX_LOOK_AHEAD_BYTES or (batch := self._draw()) is None:
                        return
                    self._unclaimed.append(batch)
            yield self._kept[index]
            size += sum(4 * math.prod(np.shape(leaf)) for leaf in tree.flatten(self._kept[index]))


def class_weights(labels: np.ndarray, by_class: Mapping[int, float]) -> np.ndarray:
    """Returns each sample's weight, as `fit` takes it from `class_weight`."""
    is_one_hot = labels.ndim > 1 and labels.shape[-1] > 1
    ids = labels.argmax(axis=-1) if is_one_hot else np.round(labels).ravel()
    return np.array([by_class.get(int(label), 1.0) for label in ids])


def is_arrays(x: Any) -> bool:
    """Tells arrays, tables and structures of them from a data set or generator."""
    return hasattr(x, "shape") or isinstance(x, list | tuple | dict)


def _may_read_only_once(x: Any) -> bool:
    """Returns whether `x` is a `DataLoader` of an `IterableDataset`, which need not start again."""
    kinds = type(getattr(x, "dataset", None)).__mro__
    return any(kind.__name__ == "IterableDataset" for kind in kinds)


def _take(array: Any, rows: slice | np.ndarray) -> Any:
    if array is None or isinstance(rows, slice) or hasattr(array, "tocsr"):
        return None if array is None else array[rows]
    return ops.take(array, rows, axis=0) if ops.is_tensor(array) else np.asarray(array)[rows]


def _copy(leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf
