"""Measure how well `finetune` finds wrong labels, and `predict` photos of unseen classes.

    python -m benchmarks.photo_checks Flowers-102 data/flowers102/test
    python -m benchmarks.photo_checks Caltech-101 data/caltech101

It takes 20 photos of every fourth class. `--tuning` takes other classes, to choose settings on,
and records nothing. The features are kept in `--output`.
"""

import argparse
from pathlib import Path

import numpy as np

from benchmarks import measurements
from benchmarks.markdown_tables import table
from keras_fc import vision
from keras_fc.vision.data import splitting
from keras_fc.vision.data.image_sets import Sample, labels_of
from keras_fc.vision.results.known import KnownPhotos
from keras_fc.vision.settings import Settings
from keras_fc.vision.training import heads
from keras_fc.vision.training.features import FeatureStore
from keras_fc.vision.training.photo_network import PhotoNetwork

PER_CLASS, SEEDS = 20, 5
WRONG_SHARE, CHECKED_SHARE = 0.05, 0.1


def photos_of(folder: Path, tuning: bool) -> vision.ImageSet:
    classes = sorted(path for path in folder.iterdir() if path.name != "BACKGROUND_Google")
    classes = classes[tuning::4]
    files = [
        (path, label)
        for label, found in enumerate(classes)
        for path in sorted(found.iterdir())[:PER_CLASS]
    ]
    return vision.ImageSet.from_files([path.name for path in classes], {"train": files})


def features_of(images: vision.ImageSet, output: Path) -> np.ndarray:
    network = PhotoNetwork(Settings(epochs=0, precision="float32"), images, output)
    return FeatureStore(network, output).head_inputs(images.samples)


def wrong_labels(samples: list[Sample], features: np.ndarray, seed: int) -> dict[str, float]:
    """Gives some photos a random other class."""
    rng, labels = np.random.default_rng(seed), labels_of(samples)
    classes = labels.max() + 1
    wrong = rng.permutation(len(labels))[: round(WRONG_SHARE * len(labels))]
    labels[wrong] = (labels[wrong] + rng.integers(1, classes, len(wrong))) % classes
    samples = [sample._replace(label=label) for sample, label in zip(samples, labels, strict=True)]
    groups = splitting.copy_groups(samples, features)
    suspects = heads.cross_validated(features, labels, groups, classes).suspects()
    first = suspects[: round(CHECKED_SHARE * len(labels))]
    return {"found": np.isin(wrong, first).mean(), "listed": len(suspects) / len(labels)}


def unseen_classes(samples: list[Sample], features: np.ndarray, seed: int) -> dict[str, float]:
    """Learns three quarters of the photos of three quarters of the classes."""
    rng, labels = np.random.default_rng(seed), labels_of(samples)
    is_unseen = rng.permutation(labels.max() + 1)[labels] % 4 == 0
    is_learned = ~is_unseen & (rng.permutation(len(labels)) % 4 > 0)
    learned = [samples[row] for row in np.flatnonzero(is_learned)]
    groups, rows = splitting.copy_groups(learned, features[is_learned]), np.arange(len(learned))
    is_no = ~KnownPhotos.fitted(features[is_learned], groups, rows, rows).include(features)
    return {"unseen": is_no[is_unseen].mean(), "others": is_no[~is_unseen & ~is_learned].mean()}


def photo_checks_table() -> str:
    columns = {
        "found": "Wrong labels that come in the first 10%",
        "listed": "Photos listed",
        "unseen": "Unseen classes' photos that get `no`",
        "others": "Other new photos that get `no`",
    }
    rows = [
        [record["data"]]
        + [
            f"{np.mean(values):.1%} ({min(values):.1%} to {max(values):.1%})"
            for values in map(record.__getitem__, columns)
        ]
        for record in measurements.latest("photo_checks", "data")
    ]
    return table(["Data", *columns.values()], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", help="the data set's name")
    parser.add_argument("folder", type=Path, help="its class folders")
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--output", type=Path, default="runs/photo_checks")
    args = parser.parse_args()
    photos = photos_of(args.folder, args.tuning)
    x = features_of(photos, args.output / f"{args.data}{'-tuning' * args.tuning}")
    runs = [
        wrong_labels(photos.samples, x, seed) | unseen_classes(photos.samples, x, seed)
        for seed in range(SEEDS)
    ]
    record = {"data": args.data} | {name: [round(run[name], 4) for run in runs] for name in runs[0]}
    if args.tuning:
        print(record)
    else:
        measurements.append("photo_checks", record)
