"""The callback that calls the parts' hooks during `fit`, and adds their logs."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras

from keras_fc.data.run import Run
from keras_fc.data.training_data import TrainingData
from keras_fc.model.plan import Plan


class FitEvents(keras.callbacks.Callback):
    """Runs before all other callbacks."""

    def __init__(self, plan: Plan, run: Run, data: TrainingData) -> None:
        super().__init__()
        self._plan, self._run, self._data = plan, run, data
        self._has_begun = False
        self._epoch: int | None = None

    @contextlib.contextmanager
    def leading(self, callbacks: Any) -> Iterator[Any]:
        """Yields the `callbacks` of `fit` with this one first, and then ends the parts' run."""
        is_list = isinstance(callbacks, keras.callbacks.CallbackList)
        others = callbacks.callbacks if is_list else keras.tree.flatten(callbacks or [])
        names = [name for name in self._plan.logs.names if name.endswith("_loss")]
        for callback in others:
            # Keras knows the direction of "loss" and of compiled metrics only.
            watches = str(getattr(callback, "monitor", "")).removeprefix("val_") in names
            if watches and getattr(callback, "mode", None) == "auto":
                callback.mode = "min"
        others.insert(0, self)
        try:
            yield callbacks if is_list else others
        finally:
            others.remove(self)
        for part in self._plan.attached if self._has_begun else ():
            part.on_fit_end(self._run)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch
        # Only now has every callback, such as `BackupAndRestore`, restored its weights.
        if not self._has_begun:
            self._has_begun, self._run.epochs = True, range(epoch, self._run.epochs.stop)
            for part in self._plan.attached:
                part.on_fit_begin(self._run)
            self._data.stop_looking_ahead()
            self._plan.refreshed()
        self._run.model.make_train_function()  # Anew, if other parts are active now.

    def on_test_begin(self, logs: Any = None) -> None:
        self._end_training()  # Validation resets the logs.

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._end_training()
        logs.update(self._logs)

    def _end_training(self) -> None:
        if self._epoch is not None:
            self._logs = self._plan.read_logs(training=True)
            for part in self._plan.attached:
                part.on_epoch_end(self._run, self._epoch)
            self._epoch = None
