"""Stratified random splits that keep groups together."""

from collections.abc import Sequence

import keras
import numpy as np
from scipy import sparse

from keras_fc.comparing.arrays import LabelledArrays
from keras_fc.copies import find_groups


def stratified_parts(
    labels: np.ndarray, groups: np.ndarray, shares: Sequence[float], random: np.random.Generator
) -> np.ndarray:
    """Returns each sample's part, so that the parts get about these `shares` of every class.

    scikit-learn's `StratifiedGroupKFold` sorts the groups by their counts of classes, so most
    seeds give the same folds. Here they come in a random order.
    """
    groups = renumbered(groups)
    counts = sparse.csr_array((np.ones(len(labels)), (groups, labels))).tolil()
    totals = np.bincount(labels)
    filled, parts = np.zeros((len(shares), len(totals))), np.zeros(counts.shape[0], int)
    for group in random.permutation(len(parts)):
        classes, sizes = counts.rows[group], np.array(counts.data[group])
        # The group joins the part that is least full of its classes, or else the least full one.
        fullness = ((filled[:, classes] + sizes / 2) * sizes / totals[classes] ** 2).sum(axis=1)
        parts[group] = np.lexsort([filled.sum(axis=1) / shares, fullness / shares])[0]
        filled[parts[group], classes] += sizes
    return parts[groups]


def copy_groups(*sets: LabelledArrays) -> np.ndarray:
    """Returns a number for each sample of all `sets` in turn, which its copies share."""
    columns = []
    for arrays in zip(*(keras.tree.flatten(samples.x) for samples in sets), strict=True):
        values = np.concatenate([array.reshape(len(array), -1) for array in arrays])
        if values.dtype.kind not in "biuf":  # Each text gets a point of its own, near no other.
            ids = renumbered(np.array([repr(row) for row in values.tolist()], object))
            values = np.random.default_rng(0).normal(size=(ids.max() + 1, 16))[ids]
        columns.append(values)
    return find_groups(np.hstack(columns), labels=np.concatenate([s.labels for s in sets]))


def merged(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the groups that hold together all samples that share either kind of group."""
    size = first.max() + second.max() + 2
    links = sparse.csr_array((np.ones(len(first)), (first, size - 1 - second)), (size, size))
    return sparse.csgraph.connected_components(links, directed=False)[1][first]


def renumbered(values: np.ndarray) -> np.ndarray:
    """Returns numbers from 0, with no gaps, that are equal where the values are."""
    return np.unique(values, return_inverse=True)[1]
