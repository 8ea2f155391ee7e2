"""From labelled images to a saved classifier and its report."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras

from keras_fc.vision.data import batches, caching
from keras_fc.vision.data.folders import list_folder
from keras_fc.vision.data.image_sets import ImageSet, class_table
from keras_fc.vision.data.tfds_sets import TFDS_SETS, list_tfds
from keras_fc.vision.errors import DataError
from keras_fc.vision.hardware import device
from keras_fc.vision.results import report
from keras_fc.vision.results.run_folder import (
    MODEL_FILE,
    RESULT_FILE,
    Classifier,
    claim,
    write_json,
)
from keras_fc.vision.results.scoring import answers
from keras_fc.vision.settings import Settings
from keras_fc.vision.training.backbones import dtype_policy
from keras_fc.vision.training.network import Network
from keras_fc.vision.training.phases import Phases


def finetune(
    data: str | Path | ImageSet,
    output: str | Path = "runs/finetune",
    *,
    regularize: Callable[[keras.Model], keras.Model] | None = None,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    **options: Any,
) -> dict[str, Any]:
    """Trains a classifier on a pretrained network, and saves it with a report.

    With no options it solves the head, and then fine-tunes with the recipe for as long as that
    pays, within 20 minutes. Validation chooses the weights, and the test split is scored once.
    Repeat a call to resume it.

    Args:
        data: A folder of class folders or of splits, a name of `TFDS_SETS`, or an `ImageSet`.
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
    if regularize is not None:  # It may contract the feature, which must then be as it was.
        options.setdefault("both_stages", False)
    began, output, settings = time.monotonic(), Path(output), Settings(**options)
    print(f"Back end: {keras.backend.backend()}, on {device()}, in {settings.precision}")
    cache = Path(settings.cache or output / "cache")
    images = data if isinstance(data, ImageSet) else _load(data, output, cache, settings)
    print(images.summary(), flush=True)
    claim(output, settings.identity(), images.splits)
    keras.utils.set_random_seed(settings.seed)
    with dtype_policy(settings.precision):
        network = Network(settings, images, cache)
        result = Phases(network, output, began).train(regularize or network.regularized, callbacks)
    del network

    # The figures are those of the file, fed as `predict` feeds it.
    model, _, preparation = Classifier.load(output)
    test = answers(model, batches.views_of(images.splits["test"], preparation), "Testing")
    low, high = report.interval(test)
    result |= {
        "test_accuracy": test.accuracy,
        "test_interval": [low, high],
        "test_mean_recall": test.mean_recall,
        "test_loss": test.loss,
        "seconds": time.monotonic() - began,
    }
    write_json(output / RESULT_FILE, result)
    report.write(output, settings.network_name, images, preparation, test, result)
    if settings.cache is None:
        caching.clear(cache)
    print(f"Test accuracy: {test.accuracy:.2%} (95% interval {low:.2%} to {high:.2%})")
    print(f"Saved {output / MODEL_FILE} and {output / report.FILE}")
    return result


def _load(data: str | Path, output: Path, cache: Path, settings: Settings) -> ImageSet:
    per_class = None
    if Path(data).is_dir():
        listing = list_folder(Path(data), [output, cache])
        print(listing.summary())
        class_names, files = listing.class_names, listing.files
    elif str(data) in TFDS_SETS:
        class_names, files = list_tfds(str(data), output / "images", settings.tfds_dir)
        per_class = TFDS_SETS[str(data)].per_class
    else:
        raise DataError(f"The data must be a folder or one of {list(TFDS_SETS)}. Received: {data}")
    print(class_table(class_names, files), flush=True)
    return ImageSet.from_files(class_names, files, per_class)
