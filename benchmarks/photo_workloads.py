"""The papers' fine-tuning, as options of `keras_fc.vision.finetune`."""

import dataclasses
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import keras

from benchmarks import checkpoints, networks, resnets, sources, splits
from benchmarks.sources import Network
from benchmarks.splits import Samples, Splits
from keras_fc import vision


@dataclasses.dataclass(frozen=True)
class PhotoWorkload:
    load: Callable[[Path], vision.ImageSet]
    network: Callable[[int | None], vision.Backbone]
    # A run's length, which `Runner` and the records call steps, is in epochs here.
    steps: int
    options: dict[str, Any] = dataclasses.field(hash=False)
    # Keep the early stages' output in the data folder, for every method and seed.
    cached: bool = False
    mean_per_class: bool = False
    score_knn: bool = False


def _image_set(*files: Samples) -> vision.ImageSet:
    class_names = sorted({Path(path).parent.name for path in files[0].x})
    by_split = (list(zip(*samples, strict=True)) for samples in files)
    return vision.ImageSet.from_files(class_names, dict(zip(Splits._fields, by_split, strict=True)))


def _flowers(data: Path) -> vision.ImageSet:
    return _image_set(*(sources.image_files(data / "flowers102" / name) for name in Splits._fields))


def _birds(data: Path) -> vision.ImageSet:
    known, test = (sources.image_files(data / "cub200" / name) for name in ("train", "test"))
    validation, train = splits.deal(known, 1, len(known.y), per_class=True)
    return _image_set(train, validation, test)


def _caltech(data: Path) -> vision.ImageSet:
    # Testing comes before validation, since small classes have images for only one of them.
    files = sources.image_files(data / "caltech101")
    train, test, validation = splits.deal(files, 30, 30, 20, per_class=True)
    return _image_set(train, validation, test)


def _backbone(weights: str, early: Network, last: Network, size: int | None) -> vision.Backbone:
    shape, stages = (size or 224, size or 224, 3), []
    for name, network in {"early_stages": early, "last_stage": last}.items():
        inputs = keras.Input(shape)
        stages.append(checkpoints.load(keras.Model(inputs, network(inputs), name=name), weights))
        shape = stages[-1].output_shape[1:]
    return vision.Backbone(*stages)


# `finetune` tells the two columns of the paper's Table 4 apart by these functions' names.
def resnet50(size: int | None) -> vision.Backbone:
    early, last = (
        partial(half, depth=50, last_blocks=3) for half in (resnets.trunk, resnets.last_block)
    )
    return _backbone(checkpoints.RESNET50, early, last, size)


def vgg16(size: int | None) -> vision.Backbone:
    return _backbone(checkpoints.VGG16, networks.vgg16_to_fc1, networks.vgg16_fc2, size)


_PAPER = {"paper": True}
_caltech_vgg16 = partial(PhotoWorkload, _caltech, vgg16, mean_per_class=True, score_knn=True)

PHOTO_WORKLOADS = {
    "paper_flowers_resnet50": PhotoWorkload(_flowers, resnet50, 200, _PAPER),
    "paper_flowers_vgg16": PhotoWorkload(_flowers, vgg16, 1000, _PAPER),
    "paper_birds_resnet50": PhotoWorkload(_birds, resnet50, 60, _PAPER),
    "paper_birds_vgg16": PhotoWorkload(_birds, vgg16, 200, _PAPER),
    "paper_caltech": _caltech_vgg16(20, _PAPER),
    "mark_flowers": PhotoWorkload(_flowers, resnet50, 50, {"image_size": 320}),
    "short_flowers_resnet50": PhotoWorkload(_flowers, resnet50, 15, _PAPER, cached=True),
    "short_caltech": _caltech_vgg16(10, _PAPER, cached=True),
}
