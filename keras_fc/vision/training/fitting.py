"""Training that goes on where it was stopped, and ends with the weights that validate best."""

import gc
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_fc.vision.data.batches import Batches, Source
from keras_fc.vision.progress import is_watched
from keras_fc.vision.results.run_folder import (
    CHECKPOINT,
    LOG_FILE,
    discard_training,
    read_log,
    write_json,
)
from keras_fc.vision.results.scoring import Outcomes, evaluate
from keras_fc.vision.training.schedule import Log, Schedule, best, last_epoch

# TensorFlow 1's, which Li and Maki used. Keras's 1e-7 lies inside the square root, where it
# drowns gradients as small as those of their contraction.
RMSPROP_EPSILON = 1e-10


def make_optimizer(name: str, rate: Any, epsilon: float | None = None) -> keras.Optimizer:
    """Returns SGD with a momentum of 0.9, RMSprop or Adam."""
    if name == "sgd":
        return keras.optimizers.SGD(rate, momentum=0.9)
    if name == "rmsprop":
        return keras.optimizers.RMSprop(rate, rho=0.9, epsilon=epsilon or RMSPROP_EPSILON)
    return keras.optimizers.Adam(rate, epsilon=epsilon or keras.config.epsilon())


def add_weight_decay(model: keras.Model, strength: float | None) -> None:
    """Adds `strength / 2 * sum(kernel²)` to the loss, for each kernel that trains."""
    for weight in model.trainable_weights:
        if strength and len(weight.shape) > 1:
            weight.regularizer = keras.regularizers.L2(strength / 2)


def fit(
    model: keras.Model,
    optimizer: keras.Optimizer,
    train: Source,
    validation: Source,
    *,
    schedule: Schedule,
    folder: Path,
    batch_size: int,
    seed: int,
    start: Outcomes | None = None,
    callbacks: Sequence[keras.callbacks.Callback] = (),
) -> dict[str, Any]:
    """Trains a model that gives probabilities, with its log and checkpoints in `folder`.

    With `start`, its outcomes on the validation data, the model as it came is a candidate too.
    Returns the best epoch with its scores, why training stopped, and its speed.

    Raises:
        FloatingPointError: If the loss or a weight stops being finite, or every step overflows.
    """
    rate = float(keras.ops.convert_to_numpy(optimizer.learning_rate))
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.optimizer.build(model.trainable_variables)
    folder.mkdir(parents=True, exist_ok=True)
    if log := read_log(folder):
        model.load_weights(_checkpoint(folder, last_epoch(log)))
    elif start is not None:
        log = [{"epoch": 0, "val_accuracy": start.accuracy, "val_loss": start.loss}]
        model.save_weights(_checkpoint(folder, 0))

    journal = _Journal(log, schedule, validation, folder, batch_size, len(train))
    if not log or not schedule.reason_to_stop(log):
        epochs = range(last_epoch(log) + 1, schedule.epochs + 1)
        batches = Batches(train, batch_size, seed, epochs)
        pattern = Path(str(folder).replace("{", "{{").replace("}", "}}"), CHECKPOINT)
        model.fit(
            batches,
            steps_per_epoch=batches.steps_per_epoch,
            initial_epoch=last_epoch(log),
            epochs=schedule.epochs,
            shuffle=False,
            verbose=int(is_watched()),
            callbacks=[
                keras.callbacks.TerminateOnNaN(),
                keras.callbacks.LearningRateScheduler(
                    lambda _, __: rate * schedule.rate_factor(log)
                ),
                *callbacks,
                keras.callbacks.ModelCheckpoint(str(pattern), save_weights_only=True),
                journal,
            ],
        )
        # Keras leaves its iterator in a reference cycle. TensorFlow logs an error if one is
        # still there when Python exits.
        gc.collect()
    if journal.has_diverged:
        _checkpoint(folder, last_epoch(log) + 1).unlink()
        raise FloatingPointError(
            f"Training diverged in epoch {last_epoch(log) + 1}: the loss or the weights are not "
            "finite, and were not saved. Lower the learning rate or the regularizers' strengths."
        )
    if last_epoch(log) and not keras.ops.convert_to_numpy(model.optimizer.iterations):
        discard_training(folder)
        raise FloatingPointError(
            "No training step was applied: every gradient overflowed in float16, so loss scaling "
            "skipped it. Give --precision float32."
        )
    chosen = best(log)
    model.load_weights(_checkpoint(folder, chosen["epoch"]))
    speeds = [row["images_per_second"] for row in log if row["epoch"]]
    return {
        **{name: chosen.get(name) for name in ("epoch", "val_accuracy", "val_loss")},
        "stopped": schedule.reason_to_stop(log) or "by a callback",
        "images_per_second": float(np.median(speeds)) if speeds else None,
    }


def _checkpoint(folder: Path, epoch: int) -> Path:
    return folder / CHECKPOINT.format(epoch=epoch)


class _Journal(keras.callbacks.Callback):
    """Validates, keeps the log, and stops training when the schedule says so.

    `BackupAndRestore` can't keep its weights in step with a log and a best checkpoint. Here the
    log changes last and in one move, so a kill leaves it naming whole checkpoints.
    """

    def __init__(
        self,
        log: Log,
        schedule: Schedule,
        validation: Source,
        folder: Path,
        batch_size: int,
        images: int,
    ) -> None:
        super().__init__()
        self.log, self.schedule, self.validation, self.folder = log, schedule, validation, folder
        self.batch_size, self.images = batch_size, images
        self.has_diverged = False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.began = time.monotonic()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        seen = min((batch + 1) * self.batch_size, self.images)
        self.images_per_second = seen / max(time.monotonic() - self.began, 1e-9)
        if self.schedule.seconds_left() <= 0:
            self.model.stop_training = True

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        row = {"epoch": epoch + 1, **{name: float(value) for name, value in logs.items()}}
        is_last = self.model.stop_training or self.schedule.seconds_left() <= 0
        if math.isfinite(row["loss"]) and (is_last or self.schedule.validates(epoch + 1)):
            found = evaluate(self.model, self.validation)
            # A ReLU can turn NaN into zero, and so hide it from the loss.
            is_finite = all(np.isfinite(weight).all() for weight in self.model.get_weights())
            row |= {
                "val_accuracy": found.accuracy,
                "val_loss": found.loss if is_finite else math.nan,
            }
            self.model.stop_training = is_last
        if not math.isfinite(row["loss"] + row.get("val_loss", 0)):
            self.has_diverged = self.model.stop_training = True
            return
        row |= {
            "images_per_second": self.images_per_second,
            "seconds": time.monotonic() - self.began,
        }
        self.log.append(row)
        write_json(self.folder / LOG_FILE, self.log)
        needed = {_checkpoint(self.folder, kept) for kept in (epoch + 1, best(self.log)["epoch"])}
        for path in set(self.folder.glob(CHECKPOINT.format(epoch="*"))) - needed:
            path.unlink()
        self._print(row)
        # Out of time, an epoch that was not validated gets one more step, and is then.
        if "val_accuracy" in row and self.schedule.reason_to_stop(self.log):
            self.model.stop_training = True

    def _print(self, row: dict[str, Any]) -> None:
        mean_seconds = np.mean([earlier["seconds"] for earlier in self.log if earlier["epoch"]])
        left = min(
            mean_seconds * (self.schedule.epochs - row["epoch"]), self.schedule.seconds_left()
        )
        text = f"Epoch {row['epoch']} of {self.schedule.epochs}: training {row['accuracy']:.2%}"
        if "val_accuracy" in row:
            text += f", validation {row['val_accuracy']:.2%} (loss {row['val_loss']:.3f})"
        print(f"{text}; up to {max(left, 0) / 60:.1f} minutes of training left", flush=True)
