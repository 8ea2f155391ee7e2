"""From labelled images to a saved classifier and its report."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras

from keras_fc.vision.data import caching
from keras_fc.vision.data.image_sets import ImageSet, class_table
from keras_fc.vision.data.sheets import SHEET_OPTIONS, list_images
from keras_fc.vision.data.tfds_sets import TFDS_SETS, list_tfds
from keras_fc.vision.errors import DataError
from keras_fc.vision.hardware import device
from keras_fc.vision.progress import printable
from keras_fc.vision.results import report, run_folder
from keras_fc.vision.results.findings import Findings
from keras_fc.vision.results.run_folder import MODEL_FILE, REPORT_FILE, RESULT_FILE, SUSPECTS_FILE
from keras_fc.vision.settings import Settings
from keras_fc.vision.training.backbones import dtype_policy
from keras_fc.vision.training.learning import Learner
from keras_fc.vision.training.photo_network import PhotoNetwork


def finetune(
    data: str | Path | ImageSet,
    output: str | Path = "runs/finetune",
    *,
    regularize: Callable[[keras.Model], keras.Model] | None = None,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    **options: Any,
) -> dict[str, Any]:
    """Trains a classifier on a pretrained network, and saves it with a report.

    With no options it solves the head, and then fine-tunes with the recipe where validation can
    show a gain, within 20 minutes. Repeat a call to resume it, or to update the model after
    photos were added or moved.

    Args:
        data: A folder of class folders or of splits, a sheet of files and labels, a name of
            `TFDS_SETS`, or an `ImageSet`.
        output: The folder to write to.
        regularize: Takes the plain model and returns the one to train, in place of the recipe.
        callbacks: Further callbacks for the fine-tuning phase.
        **options: The command line's, such as `network="resnet50"` or `minutes=5`.

    Returns:
        The content of result.json.

    Raises:
        DataError: If the images, the network or the output folder can't be used.
        FloatingPointError: If training diverges.
    """
    sheet_options = {name: options.pop(name) for name in SHEET_OPTIONS if name in options}
    began, output, settings = time.monotonic(), Path(output), Settings(**options)
    if not (isinstance(data, ImageSet) or Path(data).exists() or str(data) in TFDS_SETS):
        raise DataError(
            f"The data must be a folder, a sheet or one of {list(TFDS_SETS)}. Received: {data}"
        )
    print(f"Back end: {keras.backend.backend()}, on {device()}, in {settings.precision}")
    cache = Path(settings.cache or output / "cache")
    with run_folder.writing_to(output), dtype_policy(settings.precision):
        if not isinstance(data, ImageSet):
            data = _load(data, output, cache, settings, sheet_options)
        print(data.summary(), flush=True)
        run_folder.claim(output, settings.identity(), data.splits)
        keras.utils.set_random_seed(settings.seed)
        learner = Learner(PhotoNetwork(settings, data, cache), output, began)
        learner.solve()
        learner.fine_tune(regularize or learner.network.regularized, callbacks)
        findings = learner.finish()
        if settings.cache is None:
            caching.clear(cache)
        with run_folder.publishing(output) as folder:
            learner.save(folder)
            _write_report(folder, learner, findings)
            result = learner.result | findings.figures | {"seconds": time.monotonic() - began}
            run_folder.write_json(folder / RESULT_FILE, result)
    _print_outcome(output, findings)
    return result


def _load(
    data: str | Path, output: Path, cache: Path, settings: Settings, sheet_options: dict[str, Any]
) -> ImageSet:
    if not Path(data).exists():
        class_names, files = list_tfds(str(data), output / "images", settings.tfds_dir)
        print(class_table(class_names, files), flush=True)
        return ImageSet.from_files(class_names, files, TFDS_SETS[str(data)].per_class)
    listing = list_images(Path(data), outputs=[output, cache], **sheet_options)
    print(class_table(listing.class_names, listing.files), flush=True)
    images = ImageSet.from_files(listing.class_names, listing.files, groups=listing.groups)
    images.notes = listing.summary().splitlines()
    return images


def _write_report(folder: Path, learner: Learner, findings: Findings) -> None:
    epoch, stopped = (learner.result["finetuning"][name] for name in ("epoch", "stopped"))
    kept = f"epoch {epoch} of fine-tuning" if epoch else "the head alone"
    notes = [
        *findings.data.summary().splitlines(),
        f"{learner.settings.network_name} at {learner.network.preparation.size} pixels. The model "
        f"is {kept} ({stopped}). It has learned from {len(learner.learned):,} photos.",
    ]
    phases = {"The head alone": "head"} | ({"Fine-tuning": "finetuning"} if epoch else {})
    logs = {title: run_folder.read_log(learner.output / name) for title, name in phases.items()}
    report.write(folder, findings, notes, logs)


def _print_outcome(output: Path, findings: Findings) -> None:
    print(findings.headline(), *findings.details(), sep="\n")
    if twice := findings.in_two_classes():
        paths = printable(" and ".join(str(sample.path) for sample in twice[0]))
        print(f"Files that stand in two classes: {len(twice):,}, such as {paths}")
    if count := findings.figures["suspects"]:
        print(f"Likely wrong labels: {count:,}, in {output / SUSPECTS_FILE}")
    for exported in (output / "model.tflite", output / "model.onnx"):
        if exported.exists():
            print(f"{exported} is of the earlier model. Export it again.")
    print(f"Saved {output / MODEL_FILE} and {output / REPORT_FILE}")
