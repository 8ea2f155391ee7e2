"""Splits and folds that keep related photos, such as those of one burst, on one side."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from keras_fc.copies import find_groups
from keras_fc.vision.data.image_sets import SPLITS, Sample, labels_of

HELD_OUT_SHARE = 0.15
FOLDS = 5


def copy_groups(samples: Sequence[Sample], features: np.ndarray) -> np.ndarray:
    """Returns a number for each photo, which it shares with its copies and near copies."""
    near = find_groups(features, labels=labels_of(samples))
    return _merged(near, [sample.digest for sample in samples])


def with_named_groups(samples: Sequence[Sample], groups: np.ndarray) -> np.ndarray:
    """Also joins the photos that a sheet puts in one group."""
    return _merged(groups, [sample.group or sample.digest for sample in samples])


def _merged(groups: np.ndarray, names: list[str]) -> np.ndarray:
    count = len(groups)
    named = count + np.unique(names, return_inverse=True)[1]
    links = coo_array((np.ones(count), (groups, named)), shape=(2 * count, 2 * count))
    _, components = connected_components(links, directed=False)
    return np.unique(components[groups], return_inverse=True)[1]


def folds(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Returns each photo's fold. Each class's groups are dealt out in turn."""
    _, first, groups = np.unique(groups, return_index=True, return_inverse=True)
    order = np.lexsort((np.random.default_rng(0).random(len(first)), labels[first]))
    return np.argsort(order)[groups] % FOLDS


def can_be_held_out(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Marks the photos whose class has another group left to learn from."""
    classes, _ = np.unique([labels, groups], axis=1)
    return np.bincount(classes)[labels] > 1


def with_missing_splits(
    splits: dict[str, list[Sample]],
    per_class: int | None = None,
    group_of: Callable[[Sample], Hashable] = lambda sample: sample.digest,
) -> dict[str, list[Sample]]:
    """Takes missing splits out of each class's training samples, the same ones in every run.

    A group stays together. A class with too few groups to share out keeps them for training, so
    a split can come back empty.
    """
    missing = [split for split in SPLITS if split not in splits]
    label_of: dict[Hashable, int] = {}
    classes: dict[int, list[Hashable]] = {}
    for sample in splits["train"]:
        label_of.setdefault(group_of(sample), sample.label)
    for group, label in label_of.items():
        classes.setdefault(label, []).append(group)
    rng = np.random.default_rng(0)
    split_of: dict[Hashable, str] = {}
    for _, groups in sorted(classes.items()):
        count = per_class or max(1, round(HELD_OUT_SHARE * len(groups)))
        if len(groups) > count * len(missing):
            held_out = rng.permutation(len(groups))[: count * len(missing)]
            split_of |= {groups[i]: missing[rank // count] for rank, i in enumerate(held_out)}
    # A group can span classes, and so take all of another class with it.
    kept = {sample.label for sample in splits["train"] if group_of(sample) not in split_of}
    for sample in splits["train"]:
        if sample.label not in kept:
            split_of.pop(group_of(sample), None)
    result = {**splits, **{split: [] for split in ("train", *missing)}}
    for sample in splits["train"]:
        result[split_of.get(group_of(sample), "train")].append(sample)
    return result
