"""One file for a phone or a server, checked against the model that it comes from."""

import argparse
import contextlib
import dataclasses
import itertools
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import keras
import numpy as np

from keras_fc.vision.data.preparation import Preparation
from keras_fc.vision.data.walking import Walker
from keras_fc.vision.errors import DataError
from keras_fc.vision.progress import progress
from keras_fc.vision.results.accelerating import skip_unused_tokens
from keras_fc.vision.results.export_formats import FORMATS, INPUT, ONNX, LiteRT
from keras_fc.vision.results.run_folder import Classifier, recorded_photos

EXPORT_HELP = """Write the model and its class names as one file, and check it against the model.
It is quantized to a quarter of the size if that costs under a point of accuracy."""
# The share by which a probability of the float32 file may differ from the model's. An absolute
# limit would miss a fault wherever the model is sure.
TOLERANCE, NEGLIGIBLE = 0.01, 1e-12
FLOAT_CHECKS, QUANTIZED_CHECKS = 4, 200
MOST_POINTS = 1.0
# Views from this one on are random crops that training has not used.
FIRST_NEW_VIEW = 1000


def add_export_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="DIR", help="the output folder of finetune")
    add("--format", choices=FORMATS, default="litert", help="default: %(default)s")
    add("--output", metavar="FILE", help="default: model.tflite or model.onnx in DIR")
    add(
        "--quantize",
        action=argparse.BooleanOptionalAction,
        help="8-bit weights; default: if that costs under a point of accuracy",
    )
    add("--photos", metavar="DIR", help="check on these, best new ones; default: the run's own")


def export(
    run: str | Path,
    format: str = "litert",
    *,
    output: str | Path | None = None,
    quantize: bool | None = None,
    photos: str | Path | None = None,
) -> Path:
    """Writes a run's model with its class names as one file, and prints how to feed it.

    Args:
        run: The output folder of `finetune`.
        format: "litert" or "onnx".
        output: The file to write. The default is `model.tflite` or `model.onnx` in `run`.
        quantize: Whether to store 8-bit weights. The default is to do so if that costs under a
            point of accuracy.
        photos: A folder of photos to check the file on. The default is the run's own.

    Returns:
        The file's path.

    Raises:
        DataError: If the model can't be converted faithfully. Nothing is written then.
    """
    if format not in FORMATS:
        raise DataError(f"`format` must be one of {list(FORMATS)}. Received: format={format!r}")
    run, writer = Path(run), FORMATS[format]
    output = Path(output or run / f"model{writer.suffix}")
    if output.suffix != writer.suffix:
        raise DataError(f"--output must end in {writer.suffix} for {format}. Received: {output}")
    if keras.backend.backend() != "tensorflow":
        options = [f"--format={format}", f"--output={output}"]
        options += {None: [], True: ["--quantize"], False: ["--no-quantize"]}[quantize]
        options += [] if photos is None else [f"--photos={photos}"]
        _export_on_tensorflow([*options, "--", str(run)])
        return output
    unseen, learned = _photos(run, photos)
    with keras.device("cpu:0"):  # A GPU's reduced precision would fail the check.
        classifier = Classifier.load(run)
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export", dir=output.parent) as scratch:
            with _explaining_errors(run):
                path = _checked_file(classifier, writer, Path(scratch), unseen, learned, quantize)
            path.replace(output)
    print(f"Saved {output}, {output.stat().st_size / 1e6:.1f} MB")
    print(_instructions(classifier, writer))
    return output


@contextlib.contextmanager
def _explaining_errors(run: Path) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise DataError(f"Exporting needs keras_fc's `export` extra: {error}") from error
    except (DataError, OSError):
        raise
    except Exception as error:  # The converters raise errors of many kinds.
        raise DataError(f"The model in {run} can't be converted: {error}") from error


def _export_on_tensorflow(arguments: list[str]) -> None:
    """The converters are TensorFlow's, and Keras has one back end in a process."""
    print("Exporting on TensorFlow", flush=True)
    done = subprocess.run(
        [sys.executable, "-m", "keras_fc", "export", *arguments],
        env=os.environ | {"KERAS_BACKEND": "tensorflow"},
        capture_output=True,
        errors="replace",
    )
    print(done.stdout, end="")
    if done.returncode:
        reason = done.stderr.rpartition("error: ")[2].strip()
        raise DataError(reason or f"Exporting stopped with the status {done.returncode}.")


def _photos(run: Path, folder: str | Path | None) -> tuple[list[Path], list[Path]]:
    """Returns photos that are new to the model, and as many of its own as the check needs."""
    recorded = recorded_photos(run)
    unseen, learned = (
        [path for path in recorded.get(kind, ()) if path.is_file()]
        for kind in ("unseen", "learned")
    )
    if folder is not None:
        if not (Path(folder).is_dir() and (given := Walker([run]).images(Path(folder)))):
            raise DataError(f"--photos must be a folder with images. Received: {folder}")
        own = {path.resolve() for path in learned}
        unseen = [path for path in given if path.resolve() not in own]
        learned = [path for path in given if path.resolve() in own]
    rng = random.Random(0)
    unseen = rng.sample(unseen, min(len(unseen), QUANTIZED_CHECKS))
    return unseen, rng.sample(learned, min(len(learned), QUANTIZED_CHECKS - len(unseen)))


def _checked_file(
    classifier: Classifier,
    writer: LiteRT | ONNX,
    folder: Path,
    unseen: list[Path],
    learned: list[Path],
    quantize: bool | None,
) -> Path:
    model, photos = classifier.model, unseen + learned
    metadata = {
        "class_names": classifier.class_names,
        "preparation": dataclasses.asdict(classifier.preparation)
        | {"canvas_size": classifier.preparation.canvas_size},
    }

    def compare(path: Path, count: int) -> np.ndarray:
        """Completes a file. Returns the model's probabilities and the file's."""
        writer.add_metadata(path, metadata)
        exported = writer.load(path, os.process_cpu_count() or 1)
        pairs, show = [], progress(f"Checking the {path.stem} file", count)
        for image in itertools.islice(_inputs(classifier.preparation, unseen, learned), count):
            pairs.append([model.predict_on_batch(image)[0], exported(image)[0]])
            show(len(pairs))
        return np.stack(pairs, axis=1)

    print("Converting the model", flush=True)
    skip_unused_tokens(model)
    writer.convert(model, full := folder / f"float32{writer.suffix}")
    expected, found = compare(full, FLOAT_CHECKS)
    difference = np.max(np.abs(found - expected) / (expected + NEGLIGIBLE))
    if not difference <= TOLERANCE:
        raise DataError(
            f"The converted probabilities differ from the model's by up to {difference:.1%}, "
            "so the file was not saved. Try the other --format."
        )
    print(f"In float32, probabilities differ from the model's by {difference:.3%} at most.")
    if quantize is False:
        return full
    if not photos:
        advice = "The run's photos can't be found. To check a quantized file, give --photos."
        if quantize:
            raise DataError(advice)
        print(f"Not quantized. {advice}")
        return full

    writer.quantize(model, full, small := folder / f"quantized{writer.suffix}")
    expected, found = compare(small, QUANTIZED_CHECKS)
    points = _points_lost(expected, found)
    print(
        f"Quantizing costs an estimated {points:.2f} points of accuracy. It changes "
        f"{np.sum(found.argmax(1) != expected.argmax(1))} of {len(found)} predictions, on crops of "
        f"{len(unseen)} new photos and blends of {len(learned)} training photos."
    )
    if quantize or points < MOST_POINTS:
        return small
    print("Not quantized. --quantize does it anyway.")
    return full


def _points_lost(expected: np.ndarray, found: np.ndarray) -> float:
    """Returns the accuracy that `found` loses, if each class is as likely as `expected` says.

    It needs no labels, and varies far less than a count of mistakes on so few photos.
    """
    chance = expected[np.arange(len(found)), found.argmax(1)] * np.isfinite(found).all(1)
    return 100 * float(np.mean(expected.max(1) - chance))


def _inputs(
    preparation: Preparation, unseen: list[Path], learned: list[Path]
) -> Iterator[np.ndarray]:
    """Yields batches of one random crop, from each photo in turn. With no photos it is noise."""
    rng, photos = np.random.default_rng(0), unseen + learned
    for view in itertools.count(FIRST_NEW_VIEW):
        if not photos:
            image = rng.uniform(0, 255, (preparation.size, preparation.size, 3))
        else:
            index = (view - FIRST_NEW_VIEW) % len(photos)
            image = preparation.view(photos[index], view)
            if index >= len(unseen):
                # A model is so sure of its training photos that even bad quantizing changes none.
                other, share = photos[rng.integers(len(photos))], rng.uniform(0, 0.5)
                image = (1 - share) * image + share * preparation.view(other, view)
        yield image[None].astype("float32")


def _instructions(classifier: Classifier, writer: LiteRT | ONNX) -> str:
    preparation = classifier.preparation
    size, canvas = preparation.size, preparation.canvas_size
    centre = f"and take the central {size} x {size}"
    framing = {
        "crop": f"scale its shorter side to {canvas}, {centre}",
        "pad": f"scale its longer side to {canvas}, centre it on a black square, {centre}",
        "stretch": f"resize all of it to {size} x {size}",
    }[preparation.framing]
    lines = [
        f"Input:   '{INPUT}', float32 [1, {size}, {size}, 3], sRGB from 0 to 255, not normalized",
        f"Photo:   turn it upright, {framing}",
        f"Output:  float32 [1, {len(classifier.class_names)}], the probability of each class",
        f"Classes: {writer.metadata_place}",
    ]
    if preparation.levels:
        lines.append("Over 8 bits: map {:g} to 0 and {:g} to 255".format(*preparation.levels))
    return "\n".join(lines)
