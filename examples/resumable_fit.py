"""A `fit` that goes on where it was stopped, and ends with the weights that validate best."""

import math
import time
from pathlib import Path
from typing import Any

import keras
import numpy as np
from image_batches import Batches

# Li and Maki keep five models at even intervals.
VALIDATIONS = 5


class KeepBest(keras.callbacks.Callback):
    """Keeps the trainable weights of the best epoch. Unlike `ModelCheckpoint`'s, a resumed run
    knows the score to beat, and a kill can't leave half a file."""

    def __init__(self, weights: list[keras.Variable], path: Path) -> None:
        super().__init__()
        self.weights, self.path = weights, path

    def best(self) -> dict[str, float]:
        if not self.path.exists():
            return {"epoch": 0, "accuracy": -1.0}
        with np.load(self.path) as file:
            return {name: file[name].item() for name in ("epoch", "accuracy")}

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if logs.get("val_accuracy", -1.0) > self.best()["accuracy"]:
            values = map(keras.ops.convert_to_numpy, self.weights)
            partial = self.path.with_suffix(".partial.npz")
            np.savez(partial, *values, epoch=epoch + 1, accuracy=logs["val_accuracy"])
            partial.replace(self.path)

    def restore(self) -> None:
        with np.load(self.path) as file:
            for index, weight in enumerate(self.weights):
                weight.assign(file[f"arr_{index}"])


class Epochs(keras.callbacks.Callback):
    """Reshuffles the batches, and logs the speed of training without validation."""

    def __init__(self, batches: Batches) -> None:
        super().__init__()
        self.batches = batches

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.batches.start_epoch(epoch)
        self.start = time.perf_counter()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.seconds = time.perf_counter() - self.start

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        logs["images_per_second"] = len(self.batches.order) / self.seconds


def fit(
    model: keras.Model, train: Batches, validation: Batches, epochs: int, folder: Path
) -> dict[str, float]:
    """Trains a compiled model. Returns the best epoch, its accuracy, and the training speed."""
    folder.mkdir(parents=True, exist_ok=True)
    keep_best = KeepBest(model.trainable_weights, folder / "best.npz")
    validated = [math.ceil(epochs * part / VALIDATIONS) for part in range(1, VALIDATIONS + 1)]
    backup = keras.callbacks.BackupAndRestore(
        str(folder / "backup"), double_checkpoint=True, delete_checkpoint=False
    )
    log = keras.callbacks.CSVLogger(folder / "log.csv", append=True)
    history = model.fit(
        train,
        validation_data=validation,
        validation_freq=validated,
        epochs=epochs,
        shuffle=False,
        callbacks=[Epochs(train), keep_best, log, backup],
    ).history
    keep_best.restore()
    speeds = history.get("images_per_second")
    return keep_best.best() | ({"images_per_second": float(np.median(speeds))} if speeds else {})
