"""Keeps the seeds of a comparison from reaching the caller's program."""

import contextlib
import random
from collections.abc import Iterator

import keras
import numpy as np


@contextlib.contextmanager
def private_seeds() -> Iterator[None]:
    """Undoes `set_random_seed` calls, after which every loop would draw the same numbers."""
    # The back ends' generators can't be put back, so they go on from a seed of the caller's.
    next_seed = random.getrandbits(30)
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        keras.utils.set_random_seed(next_seed)
        random.setstate(python_state)
        np.random.set_state(numpy_state)
