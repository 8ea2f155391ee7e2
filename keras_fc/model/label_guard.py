"""Checks labels before a step sees them, since a compiled one can neither raise nor skip."""

import contextlib
import inspect
import itertools
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_fc import jax_state
from keras_fc.data.labels import LabelSpace
from keras_fc.data.task import Task
from keras_fc.data.training_data import is_arrays
from keras_fc.numerics import KERAS_RELEASE, as_array

_IS_JAX = keras.backend.backend() == "jax"
# From here on JAX gets the batches of one execution stacked along a new first axis.
_STACKS_BATCHES = _IS_JAX and KERAS_RELEASE >= (3, 16)


class LabelGuard:
    """Checks arrays at once and data sets batch by batch. A failure loses no weights."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._is_stream = True
        # What must wait for the end of the step under way, which has spent its input state.
        self._late_errors: list[BaseException] | None = None
        self.task: Task
        self.spaces: set[LabelSpace] = set()

    def check(self, y: Any, stacked: bool = False) -> None:
        """Raises unless the parts accept these labels."""
        if not self.spaces:
            return
        if (labels := self.task.labels(y)) is None:
            raise ValueError(
                "Label consistency needs labels: pass `y`, or data that yields `(x, y)`. "
                "Received: y=None"
            )
        for array, space in itertools.product(_local_arrays(labels), self.spaces):
            space.check(np.concatenate(array) if stacked else array)

    @contextlib.contextmanager
    def running(self, x: Any, y: Any) -> Iterator[Callable[[Any], Any]]:
        """Guards one call of `fit` or `evaluate`, and yields a function to wrap its data with.

        Keras fails on text labels, or a change of shape, before a step. Its error is then
        replaced by one that names the labels.
        """
        if y is not None:
            self.check(y)
        # Messages only: an exception would keep TensorFlow's iterator alive, which hangs the exit.
        faults: list[str] = []

        def note_fault(batch: Any) -> Any:
            try:
                self.check(labels_of(batch))
            except ValueError as fault:  # Batches are fetched ahead, so it is too early to raise.
                faults.append(str(fault))
            return batch

        was_stream, self._is_stream = self._is_stream, y is None
        try:
            with self._deferring_interrupts():
                yield lambda data: _observed(data, note_fault) if self.spaces else data
        except Exception as error:
            if y is None and not faults and not isinstance(x, Iterator | keras.utils.PyDataset):
                with contextlib.suppress(Exception):  # The data's own error is about to be raised.
                    note_fault((x,) if is_arrays(x) else next(iter(x)))
            if faults and str(error) not in faults:
                raise ValueError(faults[0]) from error
            raise
        finally:
            self._is_stream = was_stream

    def guarded(self, step: Callable) -> Callable:
        """Returns a `train_function` or `test_function` that checks each batch first."""

        def guarded_step(*args: Any) -> Any:
            *state, batches = args  # Only JAX passes the state.
            late_errors = self._late_errors = []
            try:
                if self._is_stream and self.spaces:
                    batches = self._checked(batches, late_errors)
                result = step(*state, batches)
                state = result[1:] if state else state
                if late_errors:
                    raise late_errors[0]
                return result
            except StopIteration:
                raise
            except BaseException:
                if state:
                    jax_state.restore(self._model, state[0])
                # TensorFlow can't use a step again whose first trace has failed.
                self._model.train_function = self._model.test_function = None
                raise
            finally:
                self._late_errors = None

        return guarded_step

    @contextlib.contextmanager
    def _deferring_interrupts(self) -> Iterator[None]:
        """Holds one Ctrl-C until the step has ended, since on JAX the weights would go with it."""

        def on_interrupt(*_: Any) -> None:
            if self._late_errors is None or self._late_errors:
                raise KeyboardInterrupt
            self._late_errors.append(KeyboardInterrupt())

        is_ours = _IS_JAX and threading.current_thread() is threading.main_thread()
        if is_ours := is_ours and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, on_interrupt)
        try:
            yield
        finally:
            if is_ours:
                signal.signal(signal.SIGINT, signal.default_int_handler)

    def _checked(self, batches: Any, late_errors: list[BaseException]) -> Any:
        if isinstance(batches, list):
            return [self._check_batch(batch) for batch in batches]

        def others() -> Iterator[Any]:
            try:
                rest = itertools.islice(batches, self._model.steps_per_execution - 1)
                yield from map(self._check_batch, rest)
            except Exception as error:
                late_errors.append(error)

        return itertools.chain([self._check_batch(next(batches))], others())

    def _check_batch(self, batch: Any) -> Any:
        stacks = _STACKS_BATCHES and self._model.steps_per_execution > 1
        # An execution that is short of batches gets them in a subclass of list.
        is_short = stacks and isinstance(batch, list) and type(batch) is not list
        for part in batch if is_short else [batch]:
            self.check(labels_of(part), stacks and not is_short)
        return batch


def labels_of(batch: Any) -> Any:
    """Returns the `y` of a batch, or `None`."""
    return keras.utils.unpack_x_y_sample_weight(batch)[1]


def _local_arrays(labels: Any) -> list[np.ndarray]:
    """Returns the shares of `labels` that this process holds, on the host."""
    if not getattr(labels, "is_fully_addressable", True):
        return [np.asarray(shard.data) for shard in labels.addressable_shards]
    replicas = getattr(labels, "values", None)
    return [as_array(share) for share in (replicas if isinstance(replicas, tuple) else [labels])]


def _observed(data: Any, observe: Callable[[Any], Any]) -> Any:
    """Returns `data` such that `observe` sees each batch, where the batches come from Python."""
    if inspect.isgenerator(data):
        return (observe(batch) for batch in data)
    if isinstance(data, keras.utils.PyDataset) and not data.use_multiprocessing:
        return _ObservedDataset(data, observe)
    return data


class _ObservedDataset(keras.utils.PyDataset):
    def __init__(self, dataset: keras.utils.PyDataset, observe: Callable[[Any], Any]) -> None:
        super().__init__(workers=dataset.workers, max_queue_size=dataset.max_queue_size)
        self._dataset, self._observe = dataset, observe
        self.on_epoch_begin, self.on_epoch_end = dataset.on_epoch_begin, dataset.on_epoch_end

    def __getitem__(self, index: int) -> Any:
        return self._observe(self._dataset[index])

    @property
    def num_batches(self) -> int | None:
        return self._dataset.num_batches
