"""A way for a layer to raise an error about values that only a compiled step has seen."""

from collections.abc import Callable
from typing import Any

import keras


class Alarm(keras.metrics.Metric):
    """Runs `check` whenever `fit` or `evaluate` reads or resets its metrics. Logs nothing."""

    def __init__(self, check: Callable[[], None]) -> None:
        super().__init__(name="label_alarm")
        self._check = check

    def update_state(self, *args: Any, **kwargs: Any) -> None:
        """Does nothing: JAX does not let a layer update a metric, so the layer keeps the state."""

    def reset_state(self) -> None:
        self._check()

    def result(self) -> dict[str, float]:
        self._check()
        return {}
