"""The two papers' protocols for networks that train from scratch."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import networks, sources, splits
from benchmarks.batches import flip_and_shift
from benchmarks.splits import Splits
from benchmarks.workloads import Workload

ALL_THE_REST = 10**6


def _npz(data: Path, name: str, validation: int, training: int = ALL_THE_REST) -> Splits:
    known, _, test = sources.npz(data, name, (ALL_THE_REST, 0, ALL_THE_REST))
    held_out, train = splits.deal(known, validation, training)
    return Splits(train, held_out, test)


_mnist = Workload(
    partial(_npz, name="mnist", validation=0),
    (28, 28, 1),
    networks.mnist_net,
    "sgd",
    0.01,
    100,
    20_000,
    cosine_decay=False,
    keyed=False,
    steps_per_execution=50,
)
_mnist_mark = replace(
    _mnist, learning_rate=0.05, steps=12_000, cosine_decay=True, warmup_share=0.05, keyed=True
)
_mnist_search = replace(_mnist_mark, load=partial(_npz, name="mnist", validation=10_000))
_cifar = Workload(
    partial(_npz, name="cifar10", validation=5000),
    (32, 32, 3),
    networks.network_in_network,
    "sgd",
    0.1,
    125,
    50 * 360,
    precision="mixed_bfloat16",
    whole_batches=True,
    score_knn=True,
    steps_per_execution=20,
)
_short = partial(replace, precision="mixed_bfloat16")

PAPER_WORKLOADS = {
    "paper_mnist": _mnist,
    "paper_digits": replace(
        _mnist,
        load=partial(sources.npz, name="mnist", sizes=(1000, 5000, ALL_THE_REST)),
        batch_size=50,
        steps=600,
    ),
    "paper_cifar": _cifar,
    "paper_cifar_augmented": replace(_cifar, augment=flip_and_shift),
    "mark_mnist_search": _mnist_search,
    "mark_mnist": _mnist_mark,
    "short_mnist_search": _short(_mnist_search, steps=6000),
    "short_mnist": _short(_mnist_mark, steps=6000),
    "short_cifar": _short(
        _cifar,
        load=partial(_npz, name="cifar10", validation=5000, training=5000),
        network=partial(networks.network_in_network, narrower=4),
        batch_size=50,
        steps=20 * 100,
    ),
}
