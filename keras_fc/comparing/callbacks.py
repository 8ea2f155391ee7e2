"""The callbacks of a run."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras.callbacks import Callback

Callbacks = Sequence[Callback] | Callable[[], Sequence[Callback]] | None

_KEEP_THEIR_BEST = (
    keras.callbacks.EarlyStopping,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.ReduceLROnPlateau,
)


def fresh_callbacks(given: Callbacks) -> list[Callback]:
    """Returns callbacks that know nothing of any other run."""
    found = list(keras.tree.flatten(given() if callable(given) else given or []))
    for callback in found:
        if not isinstance(callback, Callback):
            raise TypeError(
                "`callbacks` must be a list of callbacks, or a function that returns one. "
                f"Received: {callback!r}"
            )
        if isinstance(callback, keras.callbacks.BackupAndRestore):
            raise ValueError(
                "`BackupAndRestore` would start one run from the weights of another. Pass "
                "`directory` to make the comparison resumable. Received: a `BackupAndRestore`"
            )
    return found if callable(given) else _copies(found)


def need_validation_data(callbacks: Sequence[Callback]) -> bool:
    return any(
        str(getattr(callback, "monitor", "")).startswith("val_")
        and getattr(callback, "save_best_only", True)
        for callback in callbacks
    )


def _copies(callbacks: list[Callback]) -> list[Callback]:
    # The model of an earlier `fit` is left out of the copies.
    memo: dict[int, Any] = {id(c.model): None for c in callbacks if c.model is not None}
    try:
        copies = copy.deepcopy(callbacks, memo)
    except TypeError as error:
        raise TypeError(
            "Every run gets its own copy of `callbacks`, and these can't be copied. Pass a "
            f"function that returns new ones. Received: callbacks={callbacks!r}"
        ) from error
    for callback in copies:
        if callback.params is not None and isinstance(callback, _KEEP_THEIR_BEST):
            callback.best = None
    return copies


class Watch(Callback):
    """Reports each epoch, and ends a run that has diverged."""

    def __init__(self, on_epoch: Callable[[], object]) -> None:
        super().__init__()
        self._on_epoch = on_epoch
        self._loss = 0.0

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._on_epoch()
        self._loss = logs.get("loss", 0.0)
        # Under loss scaling a step can overflow, be skipped, and leave the weights sound.
        if not math.isfinite(self._loss) and not self._weights_are_finite():
            self.model.stop_training = True

    def has_diverged(self) -> bool:
        # The outputs would not tell: a ReLU can turn NaN into zero.
        return not (math.isfinite(self._loss) and self._weights_are_finite())

    def _weights_are_finite(self) -> bool:
        return all(np.isfinite(weight.numpy()).all() for weight in self.model.trainable_weights)
