"""Checks each batch before its step, and leaves the model whole when either fails."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np

from keras_fc import jax_state
from keras_fc.numerics import KERAS_RELEASE

# From here on JAX gets the batches of one execution stacked along a new first axis.
_JAX_STACKS_BATCHES = KERAS_RELEASE >= (3, 16)


def local_arrays(labels: Any) -> list[np.ndarray]:
    """Returns the parts of `labels` that this process holds, on the host."""
    if not getattr(labels, "is_fully_addressable", True):
        return [np.asarray(shard.data) for shard in labels.addressable_shards]
    replicas = getattr(labels, "values", None)
    parts = replicas if isinstance(replicas, tuple) else [labels]
    return [np.asarray(_on_host(part)) for part in parts]


def _on_host(x: Any) -> Any:
    # A DataLoader yields PyTorch tensors on every back end, and NumPy reads those as they are.
    return keras.ops.convert_to_numpy(x) if keras.ops.is_tensor(x) else x


def labels_of(batch: Any) -> Any:
    """Returns the `y` of a batch, or `None`."""
    return keras.utils.unpack_x_y_sample_weight(batch)[1]


class GuardedStep:
    """Wraps a model's `train_function` or `test_function`.

    A compiled step can neither raise nor skip its update, so labels are checked on the host.

    Attributes:
        check: Called with each batch's labels, and whether batches are stacked. With `None`
            the data goes to the step untouched.
    """

    def __init__(self, model: keras.Model, step: Callable, on_failure: Callable[[], None]) -> None:
        self.check: Callable[[Any, bool], None] | None = None
        self._model = model
        self._step = step
        self._on_failure = on_failure

    def __call__(self, *args: Any) -> Any:
        *state, batches = args  # Only JAX passes the state.
        late_errors: list[Exception] = []
        try:
            result = self._step(*state, self._checked(batches, late_errors))
            if late_errors:
                state = result[1:] if state else state
                raise late_errors[0]
            return result
        except StopIteration:
            raise
        except Exception:
            if state:
                jax_state.restore(self._model, state[0])
            self._on_failure()
            raise

    def _checked(self, batches: Any, late_errors: list[Exception]) -> Iterable[Any]:
        if self.check is None:
            return batches
        if isinstance(batches, list):
            return [self._check(batch) for batch in batches]
        first = self._check(next(batches))
        return itertools.chain([first], self._until_error(batches, late_errors))

    def _until_error(self, batches: Iterator[Any], errors: list[Exception]) -> Iterator[Any]:
        # An execution under way has spent its input state, so let it end and hand back the new.
        for _ in range(self._model.steps_per_execution - 1):
            try:
                batch = self._check(next(batches))
            except StopIteration:
                return
            except Exception as error:
                errors.append(error)
                return
            yield batch

    def _check(self, batch: Any) -> Any:
        is_jax = keras.backend.backend() == "jax"
        stacks = is_jax and _JAX_STACKS_BATCHES and self._model.steps_per_execution > 1
        # An execution that is short of batches gets them in a subclass of list.
        is_short = stacks and isinstance(batch, list) and type(batch) is not list
        if self.check is not None:
            for part in batch if is_short else [batch]:
                self.check(labels_of(part), stacks and not is_short)
        return batch
