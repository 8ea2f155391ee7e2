"""The classes of new images, from the output of `finetune`."""

import collections
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

import keras
import numpy as np

from keras_fc.vision.data.batches import Source, outputs
from keras_fc.vision.data.decoding import Levels
from keras_fc.vision.data.walking import Walker
from keras_fc.vision.errors import DataError
from keras_fc.vision.results import pages
from keras_fc.vision.results.accelerating import accelerated
from keras_fc.vision.results.run_folder import Classifier
from keras_fc.vision.results.spreadsheets import write_row

Paths = str | Path | Iterable[str | Path]
MOST_UNKNOWN = 240


class Prediction(NamedTuple):
    """An image's likeliest class.

    Attributes:
        runners_up: Further classes, with their probabilities.
        known: Whether the image is like the training photos. If not, it is probably of no class
            of theirs. None for a folder from before release 0.5.0.
    """

    path: Path
    class_name: str
    probability: float
    runners_up: tuple[tuple[str, float], ...] = ()
    known: bool | None = None


def predict(
    run: str | Path,
    paths: Paths,
    *,
    top: int = 1,
    on_error: Callable[[DataError], object] | None = None,
    report: str | Path | None = None,
) -> list[Prediction]:
    """Classifies images, each prepared as it would have been in training.

    Args:
        run: The output folder of `finetune`.
        paths: A file or a folder, or several. Folders are searched at any depth.
        top: The number of classes to give for each image.
        on_error: Gets the error of each file that can't be read, which is then left out. The
            default is to raise it.
        report: An HTML file to write, which shows the images by class.

    Returns:
        A `Prediction` for each image: in the order of `paths`, and within a folder by name.
    """
    return list(predictions(run, paths, top=top, on_error=on_error, report=report))


def predictions(
    run: str | Path,
    paths: Paths,
    *,
    top: int = 1,
    on_error: Callable[[DataError], object] | None = None,
    report: str | Path | None = None,
    title: str | None = None,
) -> Iterator[Prediction]:
    """As `predict`, one at a time. With a `title`, it shows a progress bar."""
    if not isinstance(top, int) or top < 1:
        raise DataError(f"`top` must be a whole number above 0. Received: top={top!r}")
    # `--report *.jpg` must not replace the first photo.
    if report is not None and not (
        Path(report).suffix.lower() in (".html", ".htm") and Path(report).parent.is_dir()
    ):
        raise DataError(
            f"`report` must be an .html file in a folder that exists. Received: {report}"
        )
    if not (files := _files(paths, Path(run))):
        return
    model, class_names, preparation, known = Classifier.load(Path(run))
    errors: dict[int, DataError] = {}

    def load(index: int, _: int) -> np.ndarray:
        try:
            return preparation.view(files[index])
        except DataError as error:
            errors[index] = error
            return np.zeros(model.input_shape[1:], "uint8")

    def rows() -> Iterator[tuple[np.ndarray, bool | None]]:
        both = keras.layers.Concatenate(dtype="float32")([model.output, model.layers[-1].input])
        source = Source(load, np.zeros(len(files)), key="")
        network = accelerated(keras.Model(model.input, both), len(files))
        for batch in outputs(network, source, title=title):
            probabilities, features = np.hsplit(batch, [len(class_names)])
            are_known = known.include(features).tolist() if known else [None] * len(batch)
            yield from zip(probabilities, are_known, strict=True)

    reported = []
    for index, (row, is_known) in enumerate(rows()):
        if index not in errors:
            if not np.isfinite(row).all():
                raise DataError(f"The model in {run} gives no finite output for {files[index]}.")
            first, *others = ((class_names[c], float(row[c])) for c in np.argsort(-row)[:top])
            yield (found := Prediction(files[index], *first, tuple(others), is_known))
            if report is not None:
                reported.append(found)
        elif on_error is None:
            raise errors[index]
        else:
            on_error(errors.pop(index))
    if report is not None:
        _write_report(Path(report), reported, preparation.levels)


def _files(paths: Paths, run: Path) -> list[Path]:
    files, walker = [], Walker([run])
    for path in map(Path, [paths] if isinstance(paths, str | Path) else paths):
        if not path.exists():
            raise DataError(f"There is no file or folder {path}.")
        if not (found := walker.images(path) if path.is_dir() else [path]):
            raise DataError(
                f"The folder {path} has no images.\n{walker.left_out.summary()}".strip()
            )
        files += found
    if walker.left_out:
        print(walker.left_out.summary(), file=sys.stderr)
    return files


def write_csv(found: Iterable[Prediction], file: TextIO) -> None:
    """Writes `path,class,probability`, then `class_2,probability_2` and so on, and `known`."""
    for number, (path, class_name, probability, runners_up, known) in enumerate(found):
        if number == 0:
            ranks = ["", *(f"_{rank + 2}" for rank in range(len(runners_up)))]
            names = [name + rank for rank in ranks for name in ("class", "probability")]
            write_row(file, ["path", *names, "known"])
        others = [cell for pair in runners_up for cell in pair]
        answer = {True: "yes", False: "no", None: ""}[known]
        write_row(file, [Path(path), class_name, probability, *others, answer])


def _write_report(file: Path, found: list[Prediction], levels: Levels | None) -> None:
    """Shows the unknown photos, and then each class. The least sure come first everywhere."""
    unknown, by_class = [], collections.defaultdict(list)
    for path, name, probability, _, known in sorted(found, key=lambda x: x.probability):
        if known is False:
            unknown.append((path, f"Nearest to <b>{pages.text(name)}</b>, {probability:.0%}"))
        else:
            by_class[name].append((path, f"{probability:.0%} sure"))
    parts = [
        f"<h1>Photos to check, of {len(found):,}</h1>",
        "<p>The unknown and the least sure come first. Add those to your training photos under "
        "their right classes, and repeat <code>keras-fc finetune</code>.</p>",
    ]
    if unknown:
        parts += [f"<h2>Unknown: {len(unknown):,}</h2>", "<p>Unlike every training photo.</p>"]
        parts.append(pages.gallery(unknown, levels, most=MOST_UNKNOWN))
    for name, photos in by_class.items():
        parts += [f"<h2>{pages.text(name)}: {len(photos):,}</h2>", pages.gallery(photos, levels)]
    pages.write(file, "Predictions", parts)
