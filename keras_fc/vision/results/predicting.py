"""The classes of new images, from the output of `finetune`."""

import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np

from keras_fc.vision.data.batches import Source, outputs
from keras_fc.vision.data.walking import Walker
from keras_fc.vision.errors import DataError
from keras_fc.vision.results.run_folder import Classifier

Paths = str | Path | Iterable[str | Path]


class Prediction(NamedTuple):
    """An image's likeliest class. `runners_up` has further classes with their probabilities."""

    path: Path
    class_name: str
    probability: float
    runners_up: tuple[tuple[str, float], ...] = ()


def predict(
    run: str | Path,
    paths: Paths,
    *,
    top: int = 1,
    on_error: Callable[[DataError], object] | None = None,
) -> list[Prediction]:
    """Classifies images, each prepared as it would have been in training.

    Args:
        run: The output folder of `finetune`.
        paths: A file or a folder, or several. Folders are searched at any depth.
        top: The number of classes to give for each image.
        on_error: Gets the error of each file that can't be read, which is then left out. The
            default is to raise it.

    Returns:
        A `Prediction` for each image: in the order of `paths`, and within a folder by name.
    """
    return list(predictions(run, paths, top=top, on_error=on_error))


def predictions(
    run: str | Path,
    paths: Paths,
    *,
    top: int = 1,
    on_error: Callable[[DataError], object] | None = None,
    title: str | None = None,
) -> Iterator[Prediction]:
    """As `predict`, one at a time. With a `title`, it shows a progress bar."""
    if not isinstance(top, int) or top < 1:
        raise DataError(f"`top` must be a whole number above 0. Received: top={top!r}")
    if not (files := _files(paths, Path(run))):
        return
    model, class_names, preparation = Classifier.load(Path(run))
    errors: dict[int, DataError] = {}

    def load(index: int, _: int) -> np.ndarray:
        try:
            return preparation.view(files[index])
        except DataError as error:
            errors[index] = error
            return np.zeros(model.input_shape[1:], "uint8")

    source = Source(load, np.zeros(len(files)), key="")
    for index, row in enumerate(itertools.chain.from_iterable(outputs(model, source, title=title))):
        if index not in errors:
            if not np.isfinite(row).all():
                raise DataError(f"The model in {run} gives no finite answer for {files[index]}.")
            first, *others = ((class_names[c], float(row[c])) for c in np.argsort(-row)[:top])
            yield Prediction(files[index], *first, tuple(others))
        elif on_error is None:
            raise errors[index]
        else:
            on_error(errors.pop(index))


def _files(paths: Paths, run: Path) -> list[Path]:
    files = []
    for path in map(Path, [paths] if isinstance(paths, str | Path) else paths):
        if not path.exists():
            raise DataError(f"There is no file or folder {path}.")
        if not (found := Walker([run]).images(path) if path.is_dir() else [path]):
            raise DataError(f"The folder {path} has no images.")
        files += found
    return files


def write_csv(found: Iterable[Prediction], file: TextIO) -> None:
    """Writes `path,class,probability`, and then `class_2,probability_2` and so on."""
    writer = csv.writer(file, lineterminator="\n")
    # That one would leave a carriage return bare, and so break the row in two.
    quoting_writer = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_ALL)
    for number, (path, class_name, probability, runners_up) in enumerate(found):
        if number == 0:
            ranks = ["", *(f"_{rank + 2}" for rank in range(len(runners_up)))]
            writer.writerow(
                ["path", *(name + r for r in ranks for name in ("class", "probability"))]
            )
        row = [_as_text(str(path), "./")]
        for name, value in ((class_name, probability), *runners_up):
            row += [_as_text(name, "'"), f"{value:.6f}"]
        (quoting_writer if "\r" in "".join(row) else writer).writerow(row)


def _as_text(cell: str, prefix: str) -> str:
    """Keeps a spreadsheet from running a name as a formula. A path stays a path with "./"."""
    is_formula = re.match(r"\s*[=+\-@]|[\t\r\n]", cell) and not re.fullmatch(
        r"[+-]\d+(\.\d+)?", cell
    )
    return prefix + cell if is_formula else cell
