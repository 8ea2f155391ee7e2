"""Stratified splits that keep groups together. All work on row numbers."""

import numpy as np
from sklearn import model_selection

Rows = np.ndarray


def stratified_folds(
    labels: np.ndarray, groups: np.ndarray | None, count: int, seed: int
) -> list[tuple[Rows, Rows]]:
    """Returns each fold's rows to train on and rows to score. `groups` are ids from 0."""
    if groups is None:
        splitter = model_selection.StratifiedKFold(count, shuffle=True, random_state=seed)
    else:
        # Renumbering shuffles as well, where `shuffle=True` spoils the strata before version 1.8.
        groups = np.random.default_rng(seed).permutation(groups.max() + 1)[groups]
        splitter = model_selection.StratifiedGroupKFold(count)
    return list(splitter.split(labels, labels, groups))


def hold_out(
    rows: Rows, labels: np.ndarray, groups: np.ndarray | None, share: float, seed: int
) -> tuple[Rows, Rows]:
    """Splits `rows` into the rest and about `share` of them."""
    labels = labels[rows]
    try:
        if groups is None:
            size = max(round(share * len(rows)), len(np.unique(labels)))
            splitter = model_selection.StratifiedShuffleSplit(1, test_size=size, random_state=seed)
            rest, held = next(splitter.split(labels, labels))
        else:
            rest, held = stratified_folds(labels, groups[rows], max(round(1 / share), 2), seed)[0]
    except ValueError as error:
        raise ValueError(
            "There are too few samples to hold some out for the callbacks to watch. Add data, or "
            f"drop `validation_split` and the callbacks that need it. Received: {error}"
        ) from error
    return rows[np.sort(rest)], rows[np.sort(held)]
