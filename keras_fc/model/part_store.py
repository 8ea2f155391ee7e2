"""The parts' weights in a file, beside the network's."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from keras_fc.parts.part import Part


class PartStore(keras.layers.Layer):
    """Saves the weights of each part by its class. One that a file lacks keeps its own."""

    def __init__(self, parts: Sequence[Part]) -> None:
        super().__init__(name="parts")
        self._parts = lambda: parts  # Out of the way of Keras's own walk.

    def _keyed_weights(self) -> Iterator[tuple[str, keras.Variable]]:
        counts: collections.Counter[str] = collections.Counter()
        for part in self._parts():
            kind = type(part).__name__
            for index, weight in enumerate(part.variables):
                yield f"{kind}.{counts[kind]}.{index}", weight
            counts[kind] += 1

    def save_own_variables(self, store: Any) -> None:
        for key, weight in self._keyed_weights():
            store[key] = weight

    def load_own_variables(self, store: Any) -> None:
        stored = set(store.keys())
        for key, weight in self._keyed_weights():
            if key in stored:
                weight.assign(store[key])
