"""The protocols of the two papers, and this project's attempts on their best figures."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import networks, splits
from benchmarks.splits import Samples, Splits
from benchmarks.workloads import Workload, caltech_files, flip_and_shift, flower_files
from keras_fc import vision

PADDED_SIDE = vision.padded(224)
ALL_THE_REST = 10**6


def _npz(name: str, validation: int) -> Callable[[Path], Splits]:
    def load(data: Path) -> Splits:
        known, _, test = splits.from_npz(data / f"{name}.npz", ALL_THE_REST, 0)
        held_out, train = splits.deal(known, validation, ALL_THE_REST)
        return Splits(train, held_out, test)

    return load


def _padded(*files: Samples) -> Splits:
    read = vision.read_image
    return Splits(*files).map(partial(splits.decoded, read=read, size=PADDED_SIDE))


def _flowers(data: Path) -> Splits:
    return _padded(*flower_files(data))


def _square_flowers(data: Path) -> Splits:
    return flower_files(data).map(partial(splits.decoded, read=splits.central_square, size=224))


def _birds(data: Path) -> Splits:
    known, test = (splits.image_files(data / "cub200" / name) for name in ("train", "test"))
    validation, train = splits.deal(known, 1, ALL_THE_REST, per_class=True)
    return _padded(train, validation, test)


def _caltech(data: Path) -> Splits:
    # Testing comes before validation, since small classes have images for only one of them.
    train, test, validation = splits.deal(caltech_files(data), 30, 30, 20, per_class=True)
    return _padded(train, validation, test)


_large = partial(Workload, precision="mixed_bfloat16", whole_batches=True)
_table_4 = partial(_large, cosine_decay=False, keep_best=True)
_vgg16 = partial(_table_4, network=networks.vgg16, optimizer="sgd", learning_rate=1e-3)
_resnet50 = partial(
    _table_4,
    network=partial(networks.resnet50, size=224, frozen_batch_norm=True),
    optimizer="rmsprop",
    learning_rate=1e-5,
    head_learning_rate=1e-4,
)
_mnist = Workload(
    _npz("mnist", 0),
    networks.mnist_net,
    "sgd",
    0.01,
    100,
    20_000,
    cosine_decay=False,
    steps_per_execution=50,
)
_mnist_mark = replace(
    _mnist, learning_rate=0.05, steps=12_000, cosine_decay=True, warmup_share=0.05
)
_cifar = _large(
    _npz("cifar10", 5000),
    networks.network_in_network,
    "sgd",
    0.1,
    125,
    50 * 360,
    score_knn=True,
    steps_per_execution=20,
)

# Steps are epochs times the whole batches of an epoch.
PAPER_WORKLOADS = {
    "paper_mnist": _mnist,
    "paper_flowers_vgg16": _vgg16(_flowers, batch_size=64, steps=1000 * 15),
    "paper_flowers_resnet50": _resnet50(
        _flowers, batch_size=32, steps=200 * 31, head_steps=60 * 31
    ),
    "paper_birds_vgg16": _vgg16(_birds, batch_size=64, steps=200 * 90),
    "paper_birds_resnet50": _resnet50(_birds, batch_size=32, steps=60 * 181, head_steps=60 * 181),
    "paper_cifar": _cifar,
    "paper_cifar_augmented": replace(_cifar, augment=flip_and_shift),
    "paper_caltech": _large(
        _caltech,
        networks.vgg16,
        "sgd",
        1e-3,
        64,
        20 * 47,
        warmup_share=0.05,
        mean_per_class=True,
        score_knn=True,
    ),
    "mark_mnist_search": replace(_mnist_mark, load=_npz("mnist", 10_000)),
    "mark_mnist": _mnist_mark,
    "mark_flowers": _large(
        _square_flowers,
        partial(networks.resnet50, size=320, frozen_batch_norm=False),
        "sgd",
        0.01,
        32,
        30 * 31,
        warmup_share=0.1,
        head_steps=10 * 31,
        head_learning_rate=0.03,
    ),
}
