"""Sharing arrays among the processes of one training, for which Keras has no call."""

import importlib
from typing import Any

import keras


def count() -> int:
    """Returns the number of processes that train together."""
    if keras.backend.backend() == "jax":
        return importlib.import_module("jax").process_count()
    if keras.backend.backend() == "torch":
        distributed = importlib.import_module("torch.distributed")
        is_on = distributed.is_available() and distributed.is_initialized()
        return distributed.get_world_size() if is_on else 1
    return 1


def gathered(arrays: Any) -> list[Any]:
    """Returns each process's structure of arrays."""
    if count() == 1:
        return [arrays]
    if keras.backend.backend() == "jax":
        utilities = importlib.import_module("jax.experimental.multihost_utils")
        stacked = utilities.process_allgather(arrays)
        return [keras.tree.map_structure(lambda x, n=n: x[n], stacked) for n in range(count())]
    results = [None] * count()
    importlib.import_module("torch.distributed").all_gather_object(results, arrays)
    return results
