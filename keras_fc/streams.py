"""Seeing a stream's batches before Keras does, since it trips over text or a change of shape."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

# Gets a batch, and returns it.
Observer = Callable[[Any], Any]


def observed(data: Any, observe: Observer) -> Any:
    """Returns `data` such that `observe` sees each batch, where the batches come from Python."""
    if inspect.isgenerator(data):
        return (observe(batch) for batch in data)
    if isinstance(data, keras.utils.PyDataset) and not data.use_multiprocessing:
        return _ObservedDataset(data, observe)
    return data


def first_batch(data: Any) -> Any:
    """Returns the first batch of data that came without `y`, or `None` if it is spent."""
    with contextlib.suppress(Exception):  # The caller is about to raise the data's own error.
        if isinstance(data, keras.utils.PyDataset):
            return data[0]
        if isinstance(data, np.ndarray | list | tuple | dict) or keras.ops.is_tensor(data):
            return (data,)
        if not isinstance(data, Iterator):
            return next(iter(data))
    return None


class _ObservedDataset(keras.utils.PyDataset):
    def __init__(self, dataset: keras.utils.PyDataset, observe: Observer) -> None:
        super().__init__(workers=dataset.workers, max_queue_size=dataset.max_queue_size)
        self._dataset, self._observe = dataset, observe

    def __getitem__(self, index: int) -> Any:
        return self._observe(self._dataset[index])

    @property
    def num_batches(self) -> int | None:
        return self._dataset.num_batches

    def on_epoch_begin(self) -> None:
        self._dataset.on_epoch_begin()

    def on_epoch_end(self) -> None:
        self._dataset.on_epoch_end()
