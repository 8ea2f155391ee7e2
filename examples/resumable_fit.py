"""Training that goes on where it was stopped, and ends with the weights that validate best."""

import hashlib
import json
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_fc.vision.image_batches import Batches
from keras_fc.vision.image_sources import DataError, Sample

# Li and Maki keep five models at even intervals.
VALIDATIONS = 5

Log = list[dict[str, Any]]


def claim(folder: Path, options: dict[str, Any], splits: dict[str, list[Sample]]) -> None:
    """Records the settings, and refuses a folder that holds a different run's checkpoints."""
    free_to_change = ("data", "output", "epochs", "tfds_dir")
    settings = {name: value for name, value in options.items() if name not in free_to_change}
    images = [(split, x.label, x.digest) for split in sorted(splits) for x in splits[split]]
    settings["images"] = hashlib.sha256(repr(images).encode()).hexdigest()
    path = folder / "settings.json"
    if path.exists() and any(folder.glob("*/log.json")):
        before = json.loads(path.read_text(encoding="utf-8"))
        if changed := [name for name, value in settings.items() if before.get(name) != value]:
            raise DataError(
                f"{folder} holds a run with other {', '.join(changed)}. Give another --output."
            )
    write_json(path, settings)


def write_json(path: Path, content: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def fit(
    model: keras.Model,
    batches_of_epoch: Callable[[int], Batches],
    validation: Batches,
    epochs: int,
    folder: Path,
) -> dict[str, float]:
    """Trains a compiled model. Returns the best epoch, its accuracy, and the training speed."""
    folder.mkdir(parents=True, exist_ok=True)
    log_path = folder / "log.json"
    log: Log = json.loads(log_path.read_text()) if log_path.exists() else []
    model.optimizer.build(model.trainable_variables)
    # Left to build itself on a threaded PyDataset, Keras repeats some batches and drops others.
    model.test_on_batch(*validation[0])
    if log:
        model.load_weights(_checkpoint(folder, len(log)))

    validated = {math.ceil(epochs * part / VALIDATIONS) for part in range(1, VALIDATIONS + 1)}
    for epoch in range(len(log) + 1, epochs + 1):
        batches = batches_of_epoch(epoch)
        start = time.perf_counter()
        history = model.fit(batches, initial_epoch=epoch - 1, epochs=epoch, shuffle=False).history
        speed = len(batches.order) / (time.perf_counter() - start)
        log.append({"epoch": epoch, "images_per_second": speed})
        log[-1] |= {name: float(values[0]) for name, values in history.items()}
        if epoch in validated:
            log[-1]["val_accuracy"] = model.evaluate(validation, return_dict=True)["accuracy"]

        # The log changes last and in one move, so a kill leaves it naming whole checkpoints.
        model.save_weights(_checkpoint(folder, epoch))
        partial = log_path.with_suffix(".partial")
        partial.write_text(json.dumps(log, indent=1))
        partial.replace(log_path)
        needed = {_checkpoint(folder, epoch), _checkpoint(folder, _best(log)["epoch"])}
        for path in set(folder.glob("epoch-*.weights.h5")) - needed:
            path.unlink()

    best = _best(log)
    model.load_weights(_checkpoint(folder, best["epoch"]))
    return {
        "epoch": best["epoch"],
        "val_accuracy": best.get("val_accuracy", math.nan),
        "images_per_second": float(np.median([row["images_per_second"] for row in log])),
    }


def _checkpoint(folder: Path, epoch: int) -> Path:
    return folder / f"epoch-{epoch}.weights.h5"


def _best(log: Log) -> dict[str, Any]:
    """Returns the first epoch with the best validation, or the last if there has been none."""
    validated = [row for row in log if "val_accuracy" in row]
    return max(validated, key=lambda row: row["val_accuracy"], default=log[-1])
