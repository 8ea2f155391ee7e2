"""The files of an output folder."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import keras

from keras_fc.vision.data.image_sets import Sample
from keras_fc.vision.data.preparation import Preparation
from keras_fc.vision.data.walking import SETTINGS_FILE
from keras_fc.vision.errors import DataError
from keras_fc.vision.training.schedule import Log

MODEL_FILE, CLASSES_FILE, PREPARATION_FILE = "model.keras", "class_names.json", "preparation.json"
RESULT_FILE = "result.json"
# How a folder with no `PREPARATION_FILE` was trained.
FIRST_PREPARATION = {"framing": "pad", "levels": (0, 65535)}


class Classifier(NamedTuple):
    """All that it takes to name the class of a file."""

    model: keras.Model
    class_names: list[str]
    preparation: Preparation

    def save(self, folder: Path) -> None:
        partial = folder / f"partial.{MODEL_FILE}"
        self.model.save(partial)
        write_json(folder / CLASSES_FILE, self.class_names)
        write_json(folder / PREPARATION_FILE, dataclasses.asdict(self.preparation))
        partial.replace(folder / MODEL_FILE)

    @classmethod
    def load(cls, folder: Path) -> "Classifier":
        if missing := [
            name for name in (MODEL_FILE, CLASSES_FILE) if not (folder / name).is_file()
        ]:
            raise DataError(f"{folder} must be an output of `finetune`. It lacks {missing[0]}.")
        try:
            model = keras.saving.load_model(folder / MODEL_FILE, compile=False)
        except Exception as error:  # A damaged archive, or a class of a missing package.
            raise DataError(f"{folder / MODEL_FILE} can't be loaded: {error}") from error
        class_names = read_json(folder / CLASSES_FILE)
        if len(class_names) != model.output_shape[-1]:
            raise DataError(
                f"{folder / CLASSES_FILE} must name the model's {model.output_shape[-1]} classes. "
                f"Received: {len(class_names)} names"
            )
        path = folder / PREPARATION_FILE
        stored = read_json(path) if path.exists() else FIRST_PREPARATION
        return cls(model, class_names, Preparation(**stored | {"size": model.input_shape[1]}))


def claim(folder: Path, settings: dict[str, Any], splits: dict[str, list[Sample]]) -> None:
    """Records the settings, and refuses a folder that holds the work of a different run."""
    images = [(split, x.label, x.digest) for split in sorted(splits) for x in splits[split]]
    settings = settings | {"images": hashlib.sha256(repr(images).encode()).hexdigest()}
    path = folder / SETTINGS_FILE
    before = read_json(path) if path.exists() else {}
    if "images" not in before and (path.exists() or (folder / MODEL_FILE).exists()):
        raise DataError(f"{folder} holds files that a run would replace. Give another --output.")
    changed = ", ".join(name for name, value in settings.items() if before.get(name) != value)
    if changed and (any(folder.glob("*/log.json")) or (folder / RESULT_FILE).exists()):
        raise DataError(f"{folder} holds a run with other {changed}. Give another --output.")
    write_json(path, settings)


def read_log(folder: Path) -> Log:
    """Returns the log of a phase, which is empty until its first epoch ends."""
    return read_json(folder / "log.json") if (folder / "log.json").exists() else []


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise DataError(f"{path} must be JSON: {error}") from error


def write_json(path: Path, content: Any) -> None:
    """Replaces a file in one move."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    text = json.dumps(content, indent=1, ensure_ascii=False, default=lambda value: value.item())
    # An undecodable byte of a path becomes a JSON escape.
    partial.write_text(text + "\n", encoding="utf-8", errors="backslashreplace")
    partial.replace(path)
