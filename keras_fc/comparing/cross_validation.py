"""Which samples each run trains on, validates on and is scored on."""

import dataclasses
from typing import Any

import keras
import numpy as np

from keras_fc.comparing import datasets, splitting
from keras_fc.comparing.arrays import LabelledArrays, class_names, to_array

_REPEATS_WITHOUT_FOLDS = 3
_COPIES_ARE_GROUPS = "Copies of a sample count as one group, unless `group_copies=False`."


@dataclasses.dataclass(frozen=True)
class Fold:
    """What one run of every method has in common.

    Attributes:
        seed: Decides the starting weights, the noise and the order of the data.
        train: The rows to train on; none if a data set supplies the batches.
        validation: The rows that `fit` gets as validation data, if it needs any.
        test: The rows that score the run, which nothing else sees.
        repeat: Which pass over the scored samples this belongs to.
    """

    seed: int
    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray
    repeat: int = 0


class CrossValidation:
    """The data of a comparison, checked and split.

    Attributes:
        samples: The samples that a fold's `train` and `validation` rows count in.
        test_samples: Those that its `test` rows count in: the same, or the `validation_data`.
        test_groups: The group of each of those.
        copies: How many of those have a copy that the split has to allow for.
        names: The classes' names, where the labels are text.
        folds: One for each run of a method.
        final: The fold for a final model, which has no test rows.
    """

    def __init__(
        self,
        x: Any,
        y: Any = None,
        *,
        folds: int = 5,
        repeats: int | None = None,
        groups: Any = None,
        group_copies: bool = True,
        seed: int = 0,
        validation_split: float = 0,
        sample_weight: Any = None,
        validation_data: Any = None,
        validation_steps: int | None = None,
    ) -> None:
        self.has_folds = validation_data is None
        self.repeats = repeats or (1 if self.has_folds else _REPEATS_WITHOUT_FOLDS)
        self._validation_split, self._random = validation_split, np.random.default_rng(seed)
        self._dataset = x if datasets.is_dataset(x) else None
        self.names = class_names(y) if self._dataset is None else None
        if validation_data is not None:
            self.test_samples = datasets.read(validation_data, validation_steps, self.names)
        if self._dataset is not None:
            datasets.check(x, validation_data, y=y, groups=groups, sample_weight=sample_weight)
            self.samples = self.test_samples
        else:
            self.samples = LabelledArrays.read(x, y, sample_weight, names=self.names)
            self.test_samples = self.samples if self.has_folds else self.test_samples
            self._check_classes(least=folds if self.has_folds else 1)
        test = self._group(groups, group_copies)

        rows, none = np.arange(len(self.samples)), np.arange(0)
        if self._dataset is not None:
            # A data set can't be split, so callbacks get half of the validation data.
            test, held_out = self._hold_out(rows, 0.5 if validation_split else 0)
            self.final = Fold(self._seed(), none, rows if validation_split else none, none)
            self.folds = [Fold(self._seed(), none, held_out, test, n) for n in range(self.repeats)]
            return
        self.final, self.folds = self._fold(rows, test=none), []
        for repeat in range(self.repeats):
            pairs = self._partition(folds) if self.has_folds else [(rows, test)]
            self.folds += [self._fold(train, test, repeat) for train, test in pairs]

    @property
    def num_classes(self) -> int:
        """The least number of classes that the model must tell apart."""
        return int(max(self.samples.labels.max(), self.test_samples.labels.max())) + 1

    def class_name(self, label: int) -> str | int:
        return int(label) if self.names is None else str(self.names[label])

    def training_data(self, fold: Fold, shuffle: bool = True) -> dict[str, Any]:
        """Returns `x` and `y`, and any `sample_weight` and `validation_data`, by name."""
        if self._dataset is not None:
            data = {"x": datasets.from_start(self._dataset), "y": None}
        else:
            # From version 3.16, the order that Keras shuffles arrays into ignores the seed.
            order = np.random.default_rng(fold.seed).permutation(fold.train)
            arrays = self.samples.take(order if shuffle else fold.train)
            data = dict(zip(("x", "y", "sample_weight"), arrays, strict=False))
        if len(fold.validation):
            data["validation_data"] = self.samples.take(fold.validation)
        return data

    def _group(self, given: Any, group_copies: bool) -> np.ndarray:
        """Finds each sample's group, and returns the test rows that may be scored."""
        sets = [self.samples] + [self.test_samples] * (self.test_samples is not self.samples)
        shapes = [[array.shape[1:] for array in keras.tree.flatten(s.x)] for s in sets]
        if not group_copies:
            copies = np.arange(sum(map(len, sets)))
        elif shapes[0] == shapes[-1]:
            copies = splitting.copy_groups(*sets)
        else:  # Samples of another shape are no copies.
            first, second = map(splitting.copy_groups, sets)
            copies = np.concatenate([first, second + len(first)])
        self._groups = copies[: len(self.samples)]
        self.test_groups = copies[-len(self.test_samples) :]
        is_leaked = np.isin(self.test_groups, self._groups) & (len(sets) > 1)
        has_copy = np.bincount(copies)[self.test_groups] > 1
        self.copies = int((has_copy if self.has_folds else is_leaked).sum())
        if is_leaked.all():
            raise ValueError(
                "`validation_data` must hold samples that are not in `x`, unless "
                f"`group_copies=False`. Received: {self.copies} copies of training samples"
            )
        if given is not None:
            self._groups = splitting.merged(_group_ids(given, len(self.samples)), self._groups)
            self.test_groups = self._groups if self.has_folds else self.test_groups
        return np.flatnonzero(~is_leaked)

    def _seed(self) -> int:
        return int(self._random.integers(2**30))

    def _parts(self, rows: np.ndarray, shares: list[float]) -> np.ndarray:
        labels, groups = self.samples.labels[rows], self._groups[rows]
        return splitting.stratified_parts(labels, groups, shares, self._random)

    def _partition(self, folds: int) -> list[tuple[np.ndarray, np.ndarray]]:
        if (count := len(np.unique(self._groups))) < folds:
            raise ValueError(
                f"{folds} folds need at least as many `groups`. {_COPIES_ARE_GROUPS} "
                f"Received: {count} groups"
            )
        rows = np.arange(len(self.samples))
        parts = self._parts(rows, [1] * folds)
        return [(rows[parts != part], rows[parts == part]) for part in range(folds)]

    def _hold_out(self, rows: np.ndarray, share: float) -> tuple[np.ndarray, np.ndarray]:
        if not share:
            return rows, rows[:0]
        is_held_out = self._parts(rows, [1 - share, share]) == 1
        if not is_held_out.any():
            raise ValueError(
                "There are too few samples to hold some out for validation. Add data, raise "
                f"`validation_split`, or train without validation. Received: {len(rows)} samples"
            )
        return rows[~is_held_out], rows[is_held_out]

    def _fold(self, rows: np.ndarray, test: np.ndarray, repeat: int = 0) -> Fold:
        train, validation = self._hold_out(rows, self._validation_split)
        if len(missing := np.setdiff1d(self.samples.labels, self.samples.labels[train])):
            raise ValueError(
                "Every run must train on every class, so each class must occur in several "
                f"`groups`. {_COPIES_ARE_GROUPS} "
                f"Received: too few with the class {self.class_name(missing[0])!r}"
            )
        return Fold(self._seed(), train, validation, test, repeat)

    def _check_classes(self, least: int) -> None:
        classes, counts = np.unique(self.samples.labels, return_counts=True)
        sizes = dict(zip(map(self.class_name, classes), counts.tolist(), strict=True))
        if len(sizes) < 2:
            raise ValueError(f"`y` must hold at least two classes. Received: only {list(sizes)}")
        if rare := [(name, size) for name, size in sizes.items() if size < least]:
            raise ValueError(
                f"With {least} folds, each class needs at least {least} samples. Use fewer "
                "`folds`, or merge or drop the rare classes. "
                f"Received: samples by class {dict(rare[:10])}"
            )


def _group_ids(groups: Any, count: int) -> np.ndarray:
    groups = to_array(groups)
    if groups.shape != (count,):
        raise ValueError(
            f"`groups` must have one entry for each of the {count} samples. "
            f"Received: groups of shape {groups.shape}"
        )
    # As text, since NumPy can't sort a column that mixes names, numbers and gaps.
    return splitting.renumbered(groups.astype("U"))
