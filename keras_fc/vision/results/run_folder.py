"""The files of an output folder, and who may replace them."""

import contextlib
import dataclasses
import errno
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import filelock
import keras
import numpy as np

from keras_fc.vision.data.image_sets import Sample
from keras_fc.vision.data.preparation import Preparation
from keras_fc.vision.data.walking import SETTINGS_FILE
from keras_fc.vision.errors import DataError, causes
from keras_fc.vision.results.known import KnownPhotos
from keras_fc.vision.training.schedule import Log

MODEL_FILE, CLASSES_FILE, PREPARATION_FILE = "model.keras", "class_names.json", "preparation.json"
KNOWN_FILE, FEATURES_FILE, PHOTOS_FILE = "known.npz", "features.npz", "photos.json"
RESULT_FILE, REPORT_FILE, SUSPECTS_FILE = "result.json", "report.html", "suspects.csv"
LOG_FILE, CHECKPOINT = "log.json", "epoch-{epoch}.weights.h5"
# New files are written to the first folder. Its renaming to the second makes them the current ones.
UNFINISHED, FINISHED = ".unfinished", ".finished"
# How a folder with no `PREPARATION_FILE` was trained.
FIRST_PREPARATION = {"framing": "pad", "levels": (0, 65535)}


class Classifier(NamedTuple):
    """All that it takes to name the class of a file. Earlier releases kept nothing `known`."""

    model: keras.Model
    class_names: list[str]
    preparation: Preparation
    known: KnownPhotos | None = None

    def save(self, folder: Path) -> None:
        self.model.save(folder / MODEL_FILE)
        write_json(folder / CLASSES_FILE, self.class_names)
        write_json(folder / PREPARATION_FILE, dataclasses.asdict(self.preparation))
        if self.known is not None:
            features, threshold = self.known
            np.savez(folder / KNOWN_FILE, features=features.astype("float16"), threshold=threshold)

    @classmethod
    def load(cls, folder: Path) -> "Classifier":
        for name in (MODEL_FILE, CLASSES_FILE):
            if not _current(folder, name).is_file():
                raise DataError(f"{folder} must be an output of `finetune`. It lacks {name}.")
        written = _current(folder, MODEL_FILE).stat().st_mtime_ns
        try:
            model = keras.saving.load_model(_current(folder, MODEL_FILE), compile=False)
            known = None
            if (path := _current(folder, KNOWN_FILE)).exists():
                with np.load(path) as stored:
                    features = stored["features"].astype("float32")
                    known = KnownPhotos(features, float(stored["threshold"]))
        except Exception as error:  # A damaged archive, or a class of a missing package.
            raise DataError(f"The model in {folder} can't be loaded: {error}") from error
        class_names = read_json(_current(folder, CLASSES_FILE))
        path = _current(folder, PREPARATION_FILE)
        stored = read_json(path) if path.exists() else FIRST_PREPARATION
        if _current(folder, MODEL_FILE).stat().st_mtime_ns != written:
            return cls.load(folder)  # A run has replaced the files meanwhile.
        if len(class_names) != model.output_shape[-1]:
            raise DataError(
                f"{folder / CLASSES_FILE} must name the model's {model.output_shape[-1]} classes. "
                f"Received: {len(class_names)} names"
            )
        preparation = Preparation(**stored | {"size": model.input_shape[1]})
        return cls(model, class_names, preparation, known)


def recorded_photos(folder: Path) -> dict[str, list[Path]]:
    """Returns the photos that the model has "learned" from, and those that are "unseen"."""
    path = _current(folder, PHOTOS_FILE)
    stored = read_json(path) if path.exists() else {}
    return {kind: list(map(Path, paths)) for kind, paths in stored.items()}


@contextlib.contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Keeps other runs out of a folder, and says so plainly if a disk fills up."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder / ".lock", blocking=False):
            _move_finished(folder)
            yield
    except filelock.Timeout as error:
        raise DataError(
            f"Another run is writing to {folder}. Wait for it, or give another --output."
        ) from error
    except Exception as error:
        # HDF5 has the system's message, in errors of its own.
        signs = os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT)
        if not any(sign in str(cause) for cause in causes(error) for sign in signs):
            raise
        raise DataError(
            f"The disk is full, so the run in {folder} stopped. Any earlier model is unchanged. "
            "Make room, and repeat the command."
        ) from error


@contextlib.contextmanager
def publishing(folder: Path) -> Iterator[Path]:
    """Yields a place for files, which then replace those of `folder` all at once, or not at all."""
    (unfinished := folder / UNFINISHED).mkdir(exist_ok=True)
    try:
        yield unfinished
        unfinished.rename(folder / FINISHED)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)
    _move_finished(folder)


def _move_finished(folder: Path) -> None:
    shutil.rmtree(folder / UNFINISHED, ignore_errors=True)
    if (finished := folder / FINISHED).exists():
        for path in list(finished.iterdir()):
            path.replace(folder / path.name)
        finished.rmdir()


def _current(folder: Path, name: str) -> Path:
    """Finds a file, even if a run was killed while it moved its files into place."""
    return path if (path := folder / FINISHED / name).exists() else folder / name


def claim(
    folder: Path, settings: dict[str, Any], splits: dict[str, list[Sample]], updates: bool = True
) -> None:
    """Records the settings, and refuses a folder that holds the work of a different run.

    With `updates`, a run that keeps most of the earlier one's photos may take its place.
    """
    images = [(split, x.label, x.digest) for split in sorted(splits) for x in splits[split]]
    settings = settings | {"images": hashlib.sha256(repr(images).encode()).hexdigest()}
    digests = {digest[:16] for *_, digest in images}
    path = folder / SETTINGS_FILE
    before = read_json(path) if path.exists() else {}
    if "digests" not in before and (path.exists() or (folder / MODEL_FILE).exists()):
        raise DataError(
            f"{folder} holds files that a run would replace, from another program or an earlier "
            "release. Give another --output."
        )
    changed = [name for name, value in settings.items() if before.get(name) != value]
    logs = list(folder.glob(f"*/{LOG_FILE}"))
    if changed and (logs or (folder / MODEL_FILE).exists() or (folder / RESULT_FILE).exists()):
        earlier = set(before.get("digests", "").split())
        if not (updates and changed == ["images"] and earlier):
            names = ", ".join(changed)
            raise DataError(f"{folder} holds a run with other {names}. Give another --output.")
        if 2 * len(earlier & digests) < len(earlier):
            raise DataError(
                f"{folder} holds a run on other photos: {len(earlier & digests):,} of its "
                f"{len(earlier):,} are among these. Give another --output."
            )
        print(f"Updating {folder}. New photos: {len(digests - earlier):,}")
        for phase in ("head", "finetuning"):
            discard_training(folder / phase)
    write_json(path, settings | {"digests": " ".join(sorted(digests))})


def discard_training(folder: Path) -> None:
    """Removes a phase's own files. Its folder could be that of a class too."""
    for pattern in (LOG_FILE, CHECKPOINT.format(epoch="*"), FEATURES_FILE):
        for path in folder.glob(pattern):
            path.unlink()


def read_log(folder: Path) -> Log:
    """Returns the log of a phase, which is empty until its first epoch ends."""
    return read_json(folder / LOG_FILE) if (folder / LOG_FILE).exists() else []


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise DataError(f"{path} must be JSON: {error}") from error


def write_json(path: Path, content: Any) -> None:
    text = json.dumps(content, indent=1, ensure_ascii=False, default=lambda value: value.item())
    with replacing(path) as file:
        # An undecodable byte of a path becomes a JSON escape.
        file.write(f"{text}\n".encode(errors="backslashreplace"))


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yields a file that replaces `path` in one move, once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with (partial := path.with_name(f".{path.name}.partial")).open("wb") as file:
        yield file
    partial.replace(path)
