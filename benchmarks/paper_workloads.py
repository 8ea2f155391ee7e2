"""The protocols of the two papers, and this project's attempts on their best figures."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import networks, sources, splits
from benchmarks.batches import flip_and_shift
from benchmarks.checkpoints import RESNET50, VGG16
from benchmarks.splits import Samples, Splits
from benchmarks.workloads import Workload
from keras_fc import vision

PADDED_SIDE = vision.padded(224)
PADDED_SHAPE = (PADDED_SIDE, PADDED_SIDE, 3)
ALL_THE_REST = 10**6


def _npz(data: Path, name: str, validation: int) -> Splits:
    known, _, test = sources.npz(data, name, (ALL_THE_REST, 0, ALL_THE_REST))
    held_out, train = splits.deal(known, validation, ALL_THE_REST)
    return Splits(train, held_out, test)


def _flower_files(data: Path) -> Splits:
    return Splits(*(sources.image_files(data / "flowers102" / name) for name in Splits._fields))


def _padded(*files: Samples) -> Splits:
    read = vision.read_image
    return Splits(*files).map(partial(sources.decoded, read=read, size=PADDED_SIDE))


def _flowers(data: Path) -> Splits:
    return _padded(*_flower_files(data))


def _square_flowers(data: Path) -> Splits:
    return _flower_files(data).map(partial(sources.decoded, read=sources.central_square, size=224))


def _birds(data: Path) -> Splits:
    known, test = (sources.image_files(data / "cub200" / name) for name in ("train", "test"))
    validation, train = splits.deal(known, 1, ALL_THE_REST, per_class=True)
    return _padded(train, validation, test)


def _caltech(data: Path) -> Splits:
    # Testing comes before validation, since small classes have images for only one of them.
    files = sources.image_files(data / "caltech101")
    train, test, validation = splits.deal(files, 30, 30, 20, per_class=True)
    return _padded(train, validation, test)


_large = partial(Workload, precision="mixed_bfloat16", whole_batches=True)
_table_4 = partial(_large, shape=PADDED_SHAPE, cosine_decay=False, keep_best=True)
_vgg16 = partial(
    _table_4, network=networks.vgg16, weights=VGG16, optimizer="sgd", learning_rate=1e-3
)
_resnet50 = partial(
    _table_4,
    network=partial(networks.resnet50, size=224, frozen_batch_norm=True),
    weights=RESNET50,
    optimizer="rmsprop",
    learning_rate=1e-5,
    head_learning_rate=1e-4,
)
_mnist = Workload(
    partial(_npz, name="mnist", validation=0),
    (28, 28, 1),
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
    partial(_npz, name="cifar10", validation=5000),
    (32, 32, 3),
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
    "paper_digits": replace(
        _mnist,
        load=partial(sources.npz, name="mnist", sizes=(1000, 5000, ALL_THE_REST)),
        batch_size=50,
        steps=600,
    ),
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
        PADDED_SHAPE,
        networks.vgg16,
        "sgd",
        1e-3,
        64,
        20 * 47,
        warmup_share=0.05,
        weights=VGG16,
        mean_per_class=True,
        score_knn=True,
    ),
    "mark_mnist_search": replace(_mnist_mark, load=partial(_npz, name="mnist", validation=10_000)),
    "mark_mnist": _mnist_mark,
    "mark_flowers": _large(
        _square_flowers,
        (224, 224, 3),
        partial(networks.resnet50, size=320, frozen_batch_norm=False),
        "sgd",
        0.01,
        32,
        30 * 31,
        weights=RESNET50,
        warmup_share=0.1,
        head_steps=10 * 31,
        head_learning_rate=0.03,
    ),
}
