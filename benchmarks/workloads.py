"""The workloads: data, a network and a training schedule, the same for every method."""

import dataclasses
import functools
from collections.abc import Callable
from functools import partial
from pathlib import Path

import keras
import numpy as np

from benchmarks import networks, splits, timm_resnet, timm_weights
from benchmarks.splits import Splits

RESNET50, RESNET18 = "resnet50.tv_in1k", "resnet18.a1_in1k"
IMAGE_SIZE = 128


@dataclasses.dataclass(frozen=True)
class Workload:
    load: Callable[[Path], Splits]
    network: Callable[[keras.KerasTensor], keras.KerasTensor]
    optimizer: str
    learning_rate: float
    batch_size: int
    steps: int
    cosine_decay: bool = True
    augment: Callable[[np.ndarray, np.random.Generator], np.ndarray] | None = None
    tuning_seeds: int = 1
    held_out: bool = False
    warmup_share: float = 0
    precision: str = "float32"
    # Drop each epoch's short batch, so that a GPU compiles one step.
    whole_batches: bool = False
    # For JAX on a GPU, where a small network's step is shorter than the Python around it.
    steps_per_execution: int = 1
    # Before the run proper, the head trains alone, with no regularizer.
    head_steps: int = 0
    head_learning_rate: float = 0
    # Score the best of five evenly spaced models, by validation error, in place of the last.
    keep_best: bool = False
    mean_per_class: bool = False
    score_knn: bool = False


def flip_and_shift(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Mirrors half of the images, and moves each by up to three pixels each way."""
    count, size = images.shape[:2]
    images = np.where(rng.random((count, 1, 1, 1)) < 0.5, images[:, :, ::-1], images)
    padded = np.pad(images, ((0, 0), (3, 3), (3, 3), (0, 0)), constant_values=128)
    corners = rng.integers(7, size=(count, 2))
    return np.stack([padded[n, y : y + size, x : x + size] for n, (y, x) in enumerate(corners)])


def random_view(views: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return views[np.arange(len(views)), rng.integers(views.shape[1], size=len(views))]


def _npz(name: str, train: int) -> Callable[[Path], Splits]:
    return lambda data: splits.from_npz(data / f"{name}.npz", train, validation=5000)


def _table(name: str, train: int, validation: int) -> Callable[[Path], Splits]:
    def load(data: Path) -> Splits:
        table = splits.from_keel(name, train, validation).map(lambda x: x.astype("float32"))
        mean, deviation = table.train.x.mean(axis=0), table.train.x.std(axis=0)
        return table.map(lambda x: (x - mean) / (deviation + 1e-6))

    return load


def _splice(data: Path) -> Splits:
    # Any letter but the four bases stands for an uncertain one, and gets the id 0.
    table = splits.from_keel("splice", train=500, validation=1000)
    return table.map(lambda x: (x[..., None] == np.array(list("ACGT"))) @ np.arange(1, 5))


def flower_files(data: Path) -> Splits:
    return Splits(*(splits.image_files(data / "flowers102" / name) for name in Splits._fields))


def caltech_files(data: Path) -> splits.Samples:
    return splits.image_files(data / "caltech101", leave_out=["BACKGROUND_Google"])


def _flowers(data: Path) -> Splits:
    train, validation, test = flower_files(data)
    files = Splits(train, validation, *splits.deal(test, 20, per_class=True))
    return _through_trunk(RESNET50, files, data)


def _caltech(data: Path) -> Splits:
    files = caltech_files(data)
    return _through_trunk(RESNET18, Splits(*splits.deal(files, 10, 10, 30, per_class=True)), data)


def _through_trunk(name: str, files: Splits, data: Path) -> Splits:
    @functools.cache
    def trunk() -> keras.Model:
        images = keras.Input((IMAGE_SIZE, IMAGE_SIZE, 3))
        return keras.Model(images, timm_resnet.trunk(timm_weights.download(name), images))

    return splits.through(trunk, name, files, IMAGE_SIZE, data / "cache")


WORKLOADS = {
    "digits": Workload(
        _npz("mnist", 1000), networks.mnist_net, "sgd", 0.01, 50, 600, cosine_decay=False
    ),
    "mnist": Workload(_npz("mnist", 55000), networks.normalized_dense, "adam", 3e-3, 100, 2750),
    "cifar": Workload(
        _npz("cifar10", 2500), networks.two_convolutions, "adam", 1e-3, 50, 1000, cosine_decay=False
    ),
    "cifar_augmented": Workload(
        _npz("cifar10", 2500),
        networks.normalized_pooled,
        "sgd",
        0.05,
        50,
        1500,
        augment=flip_and_shift,
    ),
    "flowers": Workload(
        _flowers,
        partial(networks.last_block, name=RESNET50, frozen_batch_norm=True),
        "adam",
        3e-4,
        32,
        224,
        augment=random_view,
    ),
    "letter": Workload(
        _table("letter", 2000, 5000),
        partial(networks.perceptron, width=256),
        "adam",
        3e-3,
        32,
        2500,
        tuning_seeds=3,
    ),
    "satellite": Workload(
        _table("satimage", 600, 2500),
        partial(networks.perceptron, width=128),
        "sgd",
        0.02,
        32,
        1200,
        tuning_seeds=3,
    ),
    "spam": Workload(
        _table("spambase", 500, 1500),
        partial(networks.perceptron, width=128),
        "adam",
        1e-3,
        32,
        800,
        tuning_seeds=3,
    ),
    "caltech": Workload(
        _caltech,
        partial(networks.last_block, name=RESNET18, frozen_batch_norm=False),
        "sgd",
        0.1,
        32,
        224,
        augment=random_view,
        held_out=True,
    ),
    "splice": Workload(
        _splice,
        partial(networks.sequence_net, symbols=5),
        "rmsprop",
        1e-3,
        32,
        800,
        tuning_seeds=3,
        held_out=True,
    ),
}
