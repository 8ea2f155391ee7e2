"""One more pass over the data of a `fit`, which costs that `fit` no batch."""

import collections
import contextlib
import inspect
import itertools
import math
import threading
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops, tree

from keras_fc.model.label_guard import is_arrays
from keras_fc.model.task import lists_as_arrays
from keras_fc.numerics import as_array

# A generator can't be rewound, so its batches are kept until `fit` takes them.
MAX_LOOK_AHEAD_BYTES = 2**30
_CHUNK = 4096


class Source(NamedTuple):
    """The data as the user gave it, before a KerasHub task made an endless stream of it.

    Attributes:
        fingerprint: A number below 2¹⁶ that is likely to differ for other arrays, labels or
            weights. A stream has none.
        limits_steps: Whether the user's epoch may be only a share of the data.
    """

    fingerprint: int | None
    limits_steps: bool

    @classmethod
    def of(
        cls, x: Any = None, y: Any = None, steps_per_epoch: Any = None, **others: Any
    ) -> "Source":
        if not is_arrays(x):
            return cls(None, steps_per_epoch is not None)
        firsts = [_first_values(array) for array in tree.flatten(x)[:64]]
        targets = lists_as_arrays((y, others.get("sample_weight")))
        sums = [_checksum(array) for array in tree.flatten(targets)[:64]]
        text = repr([firsts, sums, others.get("class_weight"), others.get("validation_split") or 0])
        return cls(zlib.crc32(text.encode()) % 2**16, steps_per_epoch is not None)


class TrainingData:
    """The training samples of `fit`, from the arguments that it has under these names.

    Attributes:
        x: What `fit` must use in place of its own `x`.
        fingerprint: That of the `source`.
        was_read_whole: Whether `batches` gave all that `fit` will train on.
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
        source: Source | None = None,
        **others: Any,
    ) -> None:
        self.x, self._y, self._sample_weight = x, y, sample_weight
        self.class_weight, self.batch_size = class_weight, batch_size or 32
        self._steps = steps_per_epoch
        self.fingerprint, self._limits_steps = source or Source.of(x, y, steps_per_epoch)
        self.was_read_whole = True
        self._share = 1.0 - (
            validation_split if validation_split and validation_data is None else 0
        )
        self._generator = x if inspect.isgenerator(x) and not is_only_reader else None
        if self._generator is not None:
            self._kept: list[Any] | None = []
            self._unclaimed: collections.deque[Any] = collections.deque()
            self._lock = threading.Lock()  # TensorFlow draws batches in a thread of its own.
            self.x = self._for_fit()

    @property
    def is_arrays(self) -> bool:
        """Whether `batches` yields chunks of arrays, each to be run `batch_size` at a time."""
        return is_arrays(self.x)

    def batches(self) -> Iterator[tuple[Any, Any, Any]]:
        """Yields `(x, y, sample_weight)` for an epoch, or as much of it as may be kept."""
        if self.is_arrays:
            return self._chunks()
        return map(keras.utils.unpack_x_y_sample_weight, self._stream())

    def stop_looking_ahead(self) -> None:
        """Lets go of a generator's batches once `fit` has taken them."""
        self._kept = None

    def _chunks(self) -> Iterator[Any]:
        arrays = lists_as_arrays((self.x, self._y, self._sample_weight))
        arrays = tree.map_structure(lambda a: a.tocsr() if hasattr(a, "tocsr") else a, arrays)
        total = next(a for a in tree.flatten(arrays) if a is not None).shape[0]
        stop, size = math.floor(total * self._share), max(_CHUNK // self.batch_size, 1)
        if not all(a is None or hasattr(a, "__getitem__") for a in tree.flatten(arrays)):
            yield arrays  # A sparse tensor, which Keras does not split either.
            return
        for start in range(0, stop, size * self.batch_size):
            rows = slice(start, min(start + size * self.batch_size, stop))
            yield tree.map_structure(lambda a, rows=rows: a if a is None else a[rows], arrays)

    def _stream(self) -> Iterator[Any]:
        if self._generator is not None:
            self.was_read_whole = not self._limits_steps
            return itertools.islice(self._look_ahead(), self._steps)
        is_indexed = isinstance(self.x, keras.utils.PyDataset)
        try:
            length = self.x.num_batches if is_indexed else len(self.x)
        except TypeError:
            length = None
        # An endless grain data set gives the largest length that there is.
        if length is None or length >= 2**62:
            length, self.was_read_whole = self._steps, not self._limits_steps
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
                    self.was_read_whole &= size <= MAX_LOOK_AHEAD_BYTES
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


def as_own_tensors(x: Any) -> Any:
    """Returns a stream's inputs as any back end takes them, whichever library made them."""

    def convert(leaf: Any) -> Any:
        return leaf if leaf is None or ops.is_tensor(leaf) else as_array(leaf)

    return tree.map_structure(convert, x)


def _first_values(array: Any) -> Any:
    if isinstance(array, np.ndarray) or hasattr(array, "iloc"):
        return array.shape, np.asarray(array[:8]).ravel()[:: max(array[:8].size // 512, 1)].tolist()
    return array if isinstance(array, str | int | float) else tuple(getattr(array, "shape", ()))


def _checksum(array: Any) -> Any:
    if isinstance(array, np.ndarray) or hasattr(array, "iloc") or ops.is_tensor(array):
        with contextlib.suppress(TypeError, ValueError):  # Text and ragged labels have none.
            return zlib.crc32(as_array(array).astype("float32").tobytes())
    return _first_values(array)


def _copy(leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf
