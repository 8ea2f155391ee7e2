"""The workloads: data, a network and a training schedule, the same for every method."""

import dataclasses
from functools import partial
from typing import Any

from benchmarks import networks, sources, transformers
from benchmarks.batches import Augment, flip_and_shift, random_view
from benchmarks.checkpoints import DINOV2, RESNET18, RESNET50
from benchmarks.sources import Loader, Network
from benchmarks.transformers import PATCH_SIZE

PRETRAINED, SCRATCH, TABLES = "pretrained", "scratch", "tables"
FAMILIES = {PRETRAINED: "Pretrained", SCRATCH: "From scratch", TABLES: "Tables"}


@dataclasses.dataclass(frozen=True)
class Workload:
    load: Loader
    shape: tuple[int, ...]
    network: Network
    optimizer: str
    learning_rate: float
    batch_size: int
    steps: int
    cosine_decay: bool = True
    warmup_share: float = 0
    augment: Augment | None = None
    # The Hugging Face repository that the network's weights come from.
    weights: str | None = None
    precision: str = "float32"
    # Drop each epoch's short batch, so that a GPU compiles one step.
    whole_batches: bool = False
    # Before the run proper, the head trains alone, with no regularizer but the recipe.
    head_steps: int = 0
    head_learning_rate: float = 0
    score_knn: bool = False

    # These change no run's result, and so are no part of a record's key.
    family: str = dataclasses.field(default="", compare=False)
    held_out: bool = dataclasses.field(default=False, compare=False)
    # False where a paper fixes the whole protocol, so that only a recipe's record needs a key.
    keyed: bool = dataclasses.field(default=True, compare=False)
    tuning_seeds: int = dataclasses.field(default=1, compare=False)
    # For JAX on a GPU, where a small network's step is shorter than the Python around it.
    steps_per_execution: int = dataclasses.field(default=1, compare=False)


def _frozen(load: Loader, width: int, *schedule: Any, **settings: Any) -> Workload:
    settings |= {"family": PRETRAINED, "tuning_seeds": settings.get("tuning_seeds", 3)}
    return Workload(load, (width,), networks.nothing, *schedule, **settings)


def _block(
    images: Loader, weights: str, side: int, network: Network, *schedule: Any, **more: Any
) -> Workload:
    shape = {
        RESNET18: (side // 32, side // 32, 512),
        RESNET50: (side // 32, side // 32, 2048),
        DINOV2: (1 + (side // PATCH_SIZE) ** 2, 384),
    }[weights]
    load = partial(sources.features, images=images, weights=weights, side=side)
    more |= {"weights": weights, "augment": random_view, "family": PRETRAINED}
    return Workload(load, shape, network, *schedule, **more)


def _stage(
    images: Loader,
    weights: str,
    side: int,
    *schedule: Any,
    frozen_batch_norm: bool = True,
    mirror: bool = True,
    **more: Any,
) -> Workload:
    """A ResNet's whole last stage, or DINOv2's last two blocks."""
    resnet = partial(networks.last_block, frozen_batch_norm=frozen_batch_norm)
    network: Any
    network, blocks, shape = {
        RESNET18: (partial(resnet, depth=18), 2, (side // 16, side // 16, 256)),
        RESNET50: (partial(resnet, depth=50), 3, (side // 16, side // 16, 1024)),
        DINOV2: (transformers.dino_last_block, 2, (1 + (side // PATCH_SIZE) ** 2, 384)),
    }[weights]
    load = partial(sources.features, images=images, weights=weights, side=side)
    load = partial(load, last_blocks=blocks, mirror=mirror)
    more |= {"weights": weights, "augment": random_view if mirror else None, "family": PRETRAINED}
    network = partial(network, last_blocks=blocks)
    more["precision"] = "mixed_bfloat16"
    return Workload(load, shape, network, *schedule, **more)


def _table(load: Loader, columns: int, width: int, *schedule: Any, **settings: Any) -> Workload:
    network = partial(networks.perceptron, width=width)
    settings |= {"family": TABLES, "tuning_seeds": settings.get("tuning_seeds", 3)}
    return Workload(load, (columns,), network, *schedule, **settings)


def _rows(name: str, *sizes: int, **changes: float) -> Loader:
    return partial(sources.table, name=name, sizes=sizes, **changes)  # type: ignore[arg-type]


_scratch = partial(Workload, family=SCRATCH)
_features = partial(sources.features, frozen=True)
_flowers = partial(sources.photos, name="flowers102", classes=32, sizes=(10, 25, 35), side=128)
_caltech = partial(_flowers, name="caltech101")
_five_shots = partial(_caltech, classes=64, sizes=(5, 15, 25))
_many_flowers = partial(_flowers, classes=60, sizes=(8, 12, 20))
_many_things = partial(_many_flowers, name="caltech101")
_few_cifar = partial(sources.npz, name="cifar10", sizes=(320, 800, 1200))
_cifar = partial(_few_cifar, sizes=(2000, 2000, 4000))
_digits = partial(sources.npz, name="mnist", sizes=(1000, 4000, 6000))
_small = {"classes": 20, "sizes": (30, 25, 35), "side": 32}
_resnet18 = partial(networks.last_block, depth=18, frozen_batch_norm=False)
_GREY, _COLOUR = (28, 28, 1), (32, 32, 3)

# A schedule is the optimizer, its rate, the batch size and the steps.
# fmt: off
WORKLOADS = {
    "flowers_frozen": _frozen(
        partial(_features, images=_flowers, weights=RESNET50, side=128), 2048,
        "adam", 1e-3, 32, 300, cosine_decay=False, augment=random_view,
    ),
    "news_frozen": _frozen(
        partial(sources.newsgroups, sizes=(640, 900, 1300), tokens=48, rarity=4), 768,
        "adam", 3e-3, 32, 600, cosine_decay=False,
    ),
    "flowers_augmented": Workload(
        partial(_flowers, classes=16, sizes=(10, 30, 50), side=64), (64, 64, 3),
        networks.augmented_frozen_resnet18, "adam", 3e-3, 32, 100, cosine_decay=False,
        weights=RESNET18, precision="mixed_bfloat16", head_learning_rate=3e-3, family=PRETRAINED,
    ),
    "flowers_stage": _stage(
        _many_flowers, RESNET50, 64, "adam", 1e-4, 32, 60, head_learning_rate=1e-3
    ),
    "caltech_stage": _stage(
        _many_things, RESNET18, 96, "sgd", 0.03, 32, 60, frozen_batch_norm=False,
        head_learning_rate=0.1,
    ),
    "caltech_vit": _stage(
        _many_things, DINOV2, 70, "adam", 3e-5, 32, 60, head_steps=60, head_learning_rate=1e-2
    ),
    "digits_stage": _stage(
        partial(_digits, sizes=(320, 1000, 2000)), RESNET18, 64, "adam", 1e-3, 32, 60,
        frozen_batch_norm=False, mirror=False, head_learning_rate=1e-2,
    ),
    "cifar_vit": _block(
        _few_cifar, DINOV2, 98, transformers.dino_last_block,
        "adam", 3e-4, 32, 50, warmup_share=0.1, head_learning_rate=1e-3,
    ),
    "caltech_frozen": _frozen(
        partial(_features, images=_five_shots, weights=DINOV2, side=98), 384,
        "adam", 1e-3, 32, 300, cosine_decay=False, augment=random_view,
        held_out=True, tuning_seeds=1,
    ),
    "cifar_block": _block(
        _few_cifar, RESNET18, 96, _resnet18,
        "adam", 1e-3, 32, 80, head_learning_rate=1e-2, held_out=True,
    ),
    "caltech_rmsprop": _stage(
        _many_things, RESNET50, 96, "rmsprop", 1e-4, 32, 60, head_learning_rate=1e-3, held_out=True
    ),

    "digits": _scratch(
        _digits, _GREY, networks.two_convolutions, "sgd", 0.05, 50, 400, cosine_decay=False
    ),
    "digits_long": _scratch(
        partial(_digits, sizes=(500, 4000, 6000)), _GREY, networks.normalized_dense,
        "adam", 3e-3, 25, 1600,
    ),
    "cifar": _scratch(
        _cifar, _COLOUR, networks.two_convolutions, "adam", 1e-3, 50, 600, cosine_decay=False
    ),
    "cifar_augmented": _scratch(
        _cifar, _COLOUR, networks.normalized_pooled, "sgd", 0.05, 50, 640, augment=flip_and_shift
    ),
    "splice": _scratch(
        partial(sources.dna, sizes=(480, 1000, 1500)), (60,),
        partial(networks.sequence_net, symbols=5),
        "rmsprop", 1e-3, 32, 750,
    ),
    "pen": _scratch(
        partial(sources.pen_traces, sizes=(480, 4000, 6000)), (8, 2), networks.recurrent_net,
        "adam", 1e-2, 32, 600,
    ),
    "flowers_small": _scratch(
        partial(_flowers, **_small), _COLOUR, networks.residual_net,
        "adam", 3e-3, 30, 600, held_out=True,
    ),
    "caltech_small": _scratch(
        partial(_caltech, **_small), _COLOUR, networks.two_convolutions,
        "rmsprop", 1e-3, 30, 500, held_out=True,
    ),

    "letter": _table(_rows("letter", 1600, 5000, 8000), 16, 128, "adam", 3e-3, 32, 2000),
    "satellite": _table(_rows("satimage", 608, 2500, 3300), 36, 128, "sgd", 0.02, 32, 1140),
    "spam": _table(_rows("spambase", 480, 1500, 2200), 57, 128, "adam", 1e-3, 32, 750),
    "letter_rare": _table(
        _rows("letter", 1600, 3500, 5000, rarity=10), 16, 128, "adam", 3e-3, 32, 1500
    ),
    "texture_noisy": _table(
        _rows("texture", 640, 2000, 2800, wrong_labels=0.2), 40, 128, "adam", 1e-3, 32, 1000
    ),
    "phoneme_by_4": _table(_rows("phoneme", 400, 2000, 2900), 5, 64, "adam", 1e-3, 4, 3000),
    "marketing": _table(
        _rows("marketing", 800, 2000, 2800), 13, 64, "sgd", 0.02, 32, 750, tuning_seeds=1
    ),
    "page_blocks": _table(
        _rows("page-blocks0", 640, 2000, 2700), 10, 128, "adam", 1e-3, 32, 1000,
        held_out=True, tuning_seeds=1,
    ),
    "telescope": _table(
        _rows("magic", 640, 4000, 8000), 10, 128, "rmsprop", 3e-3, 32, 1500,
        held_out=True, tuning_seeds=1,
    ),
}
# fmt: on
