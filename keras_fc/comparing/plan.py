"""Which samples each run trains on, shows its callbacks and is scored on."""

import dataclasses
from typing import Any

import numpy as np

from keras_fc.comparing import splitting, streams
from keras_fc.comparing.samples import Samples, class_names, to_array
from keras_fc.comparing.splitting import Rows

_REPEATS_ON_VALIDATION_DATA = 3
# A stream can't be split, so its callbacks watch this share of the validation data.
_WATCHED_OF_VALIDATION_DATA = 0.5


@dataclasses.dataclass(frozen=True)
class Split:
    """The part of one run that is the same for every method.

    Attributes:
        seed: Decides the starting weights, the noise and the order of the data.
        train: The rows to train on, or `None` for a stream.
        watched: The rows that callbacks see as validation data, if they need any.
        scored: The rows that score the run, which nothing else sees.
        repeat: Which pass over the scored samples this belongs to.
    """

    seed: int
    train: Rows | None
    watched: Rows | None
    scored: Rows
    repeat: int = 0


class Plan:
    """The data of a comparison, checked and split.

    Attributes:
        training: The samples or the stream to train on.
        scoring: The samples that `Split.scored` counts in: `training`, or the validation data.
        names: The classes' names, where the labels are text.
        groups: The group of each training sample, counted from 0.
        splits: One for each run of a method.
        whole: The split for a final model, which scores nothing.
    """

    training: Samples | streams.Stream

    def __init__(
        self,
        x: Any,
        y: Any = None,
        *,
        folds: int = 5,
        repeats: int | None = None,
        groups: Any = None,
        seed: int = 0,
        watched_share: float = 0,
        sample_weight: Any = None,
        validation_data: Any = None,
        validation_steps: int | None = None,
    ) -> None:
        self.has_folds = validation_data is None
        self.repeats = repeats or (1 if self.has_folds else _REPEATS_ON_VALIDATION_DATA)
        self._watched_share = watched_share
        self._random = np.random.default_rng(seed)
        self.names = self.groups = None
        if streams.is_stream(x):
            _check_stream(validation_data, y=y, groups=groups, sample_weight=sample_weight)
            self.training = streams.Stream(x)
        else:
            self.names = class_names(y)
            self.training = self.scoring = Samples.read(x, y, sample_weight, names=self.names)
            self.groups = _group_ids(groups, len(self.training))
        if validation_data is not None:
            self.scoring = streams.read_validation(validation_data, validation_steps, self.names)

        if isinstance(self.training, streams.Stream):
            self.whole, *self.splits = self._stream_splits()
        else:
            self._check_classes(folds if self.has_folds else 1)
            everything = np.arange(len(self.training))
            self.whole = self._split(everything, scored=everything[:0])
            self.splits = [
                self._split(train, scored, repeat)
                for repeat in range(self.repeats)
                for train, scored in self._rows(folds)
            ]

    @property
    def arrays(self) -> Samples:
        """The samples that `Split.train` and `Split.watched` count in."""
        return self.training if isinstance(self.training, Samples) else self.scoring

    @property
    def num_classes(self) -> int:
        """The least number of classes that the model must tell apart."""
        return int(max(self.arrays.labels.max(), self.scoring.labels.max())) + 1

    def scoring_runs(self) -> np.ndarray:
        """Returns the split that scores each sample in each repeat, or -1 where none does."""
        runs = np.full((self.repeats, len(self.scoring)), -1)
        for index, split in enumerate(self.splits):
            runs[split.repeat, split.scored] = index
        return runs

    def class_name(self, label: int) -> str | int:
        return int(label) if self.names is None else str(self.names[label])

    def fit_data(self, split: Split, shuffle: bool) -> dict[str, Any]:
        """Returns the arguments of `fit` that hold the data."""
        data: dict[str, Any] = {}
        if split.watched is not None:
            data["validation_data"] = self.arrays.take(split.watched)
        if isinstance(self.training, streams.Stream):
            return {"x": self.training.open(), **data}
        # From version 3.16, the order that Keras shuffles arrays into ignores the seed.
        rows: Any = split.train
        rows = np.random.default_rng(split.seed).permutation(rows) if shuffle else rows
        x, y, sample_weight = self.training.take(rows)
        return {"x": x, "y": y, "sample_weight": sample_weight, **data}

    def _seed(self) -> int:
        return int(self._random.integers(2**30))

    def _rows(self, folds: int) -> list[tuple[Rows, Rows]]:
        if not self.has_folds:
            return [(np.arange(len(self.arrays)), np.arange(len(self.scoring)))]
        if self.groups is not None and (count := self.groups.max() + 1) < folds:
            raise ValueError(f"{folds} folds need at least as many `groups`. Received: {count}")
        found = splitting.stratified_folds(self.arrays.labels, self.groups, folds, self._seed())
        return [(train, scored) for train, scored in found if len(scored)]

    def _split(self, train: Rows, scored: Rows, repeat: int = 0) -> Split:
        seed, labels, watched = self._seed(), self.arrays.labels, None
        if share := self._watched_share:
            train, watched = splitting.hold_out(train, labels, self.groups, share, seed)
        if len(missing := np.setdiff1d(labels, labels[train])):
            raise ValueError(
                "Every run must train on every class, so each class must occur in several "
                f"`groups`. Received: too few with the class {self.class_name(missing[0])!r}"
            )
        return Split(seed, train, watched, scored, repeat)

    def _stream_splits(self) -> list[Split]:
        rows = np.arange(len(self.scoring))
        scored, watched = rows, None
        if self._watched_share:
            scored, watched = splitting.hold_out(
                rows, self.scoring.labels, None, _WATCHED_OF_VALIDATION_DATA, self._seed()
            )
        whole = Split(self._seed(), None, rows if self._watched_share else None, rows[:0])
        runs = [Split(self._seed(), None, watched, scored, n) for n in range(self.repeats)]
        return [whole, *runs]

    def _check_classes(self, least: int) -> None:
        classes, counts = np.unique(self.arrays.labels, return_counts=True)
        if len(classes) < 2:
            raise ValueError(
                "`y` must hold at least two classes. "
                f"Received: only {self.class_name(classes[0])!r}"
            )
        rare = {
            self.class_name(c): int(n) for c, n in zip(classes, counts, strict=True) if n < least
        }
        if rare:
            raise ValueError(
                f"With {least} folds, each class needs at least {least} samples. Use fewer "
                "`folds`, or merge or drop the rare classes. "
                f"Received: samples by class {dict(list(rare.items())[:10])}"
            )


def _check_stream(validation_data: Any, **for_arrays: Any) -> None:
    if validation_data is None:
        raise ValueError(
            "A stream can't be cut into folds. Pass `validation_data` to score on, or arrays as "
            "`x` and `y`. Received: a stream as `x`, and validation_data=None"
        )
    for name, value in for_arrays.items():
        if value is not None:
            raise ValueError(
                f"`{name}` goes with arrays, and not with a stream of batches. "
                f"Received: a stream as `x`, and `{name}` of type {type(value).__name__}"
            )


def _group_ids(groups: Any, count: int) -> np.ndarray | None:
    if groups is None:
        return None
    groups = to_array(groups)
    if groups.shape != (count,):
        raise ValueError(
            f"`groups` must have one entry for each of the {count} samples. "
            f"Received: groups of shape {groups.shape}"
        )
    # As text, since NumPy can't sort a column that mixes names, numbers and gaps.
    return np.unique(groups.astype("U"), return_inverse=True)[1]
