"""Labelled images that have been checked, in three splits."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from keras_fc.vision.data.decoding import Levels, checked_levels
from keras_fc.vision.errors import DataError
from keras_fc.vision.hardware import LOADING_THREADS
from keras_fc.vision.progress import printable, progress

SPLITS = ("train", "validation", "test")
HELD_OUT_SHARE = 0.15

LabelledFiles = Mapping[str, Sequence[tuple[Path, int]]]


class Sample(NamedTuple):
    path: Path
    label: int
    digest: str
    levels: Levels | None = None


@dataclasses.dataclass
class ImageSet:
    """The names of the classes, and the samples of each of `SPLITS`."""

    class_names: list[str]
    splits: dict[str, list[Sample]]

    @classmethod
    def from_files(
        cls, class_names: Sequence[str], files: LabelledFiles, per_class: int | None = None
    ) -> "ImageSet":
        """Decodes every file once, so that a bad one stops the run before training does.

        Args:
            class_names: The name of each label.
            files: Paths with their labels, by split. Only "train" is needed.
            per_class: The images of a class to hold out for a missing split, if not 15%.
        """
        labels = {label for split in files.values() for _, label in split}
        if not ({"train"} <= set(files) <= set(SPLITS) and all(files.values())):
            raise DataError(
                f"`files` must have images for 'train', and may for {SPLITS[1:]}. "
                f"Received: { {split: len(found) for split, found in files.items()} }"
            )
        if unknown := labels - set(range(len(class_names))):
            raise DataError(f"Labels must be indices of `class_names`. Received: {unknown}")
        show = progress("Checking the images", sum(map(len, files.values())))
        splits: dict[str, list[Sample]] = {split: [] for split in files}
        with ThreadPoolExecutor(LOADING_THREADS) as pool:
            for split, samples in splits.items():
                for sample in pool.map(_checked, files[split]):
                    samples.append(sample)
                    show(sum(map(len, splits.values())))
        return cls(list(class_names), with_missing_splits(splits, per_class))

    def levels(self) -> Levels | None:
        """Returns the range that the deep training images span, if there are any."""
        found = [sample.levels for sample in self.splits["train"] if sample.levels]
        return (min(low for low, _ in found), max(high for _, high in found)) if found else None

    def summary(self) -> str:
        """Returns the size of each split, and any overlap that flatters the test."""
        sizes = ", ".join(f"{len(self.splits[split]):,} {split}" for split in SPLITS)
        text = f"{len(self.class_names)} classes; images: {sizes}"
        trained_on = {sample.digest for sample in self.splits["train"]}
        if copies := [sample for sample in self.splits["test"] if sample.digest in trained_on]:
            text += f"\nCopies of training images in the test split: {len(copies):,}"
            text += f", such as {printable(str(copies[0].path))}"
        return text


def class_table(class_names: Sequence[str], files: LabelledFiles) -> str:
    """Returns a line for each class, with its number of images in each split that was given."""
    splits = [split for split in SPLITS if split in files]
    counts = [np.bincount([y for _, y in files[s]], minlength=len(class_names)) for s in splits]
    rows: list[Iterable[object]] = [
        splits if len(splits) > 1 else ["images"],
        *zip(*counts, strict=True),
    ]
    names = ["class", *map(printable, class_names)]
    cells = ("".join(f"{cell:>11}" for cell in row) for row in rows)
    return "\n".join(f"{row}  {name}" for row, name in zip(cells, names, strict=True))


def _checked(file: tuple[Path, int]) -> Sample:
    path, label = Path(file[0]), int(file[1])
    levels = checked_levels(path)
    return Sample(path, label, hashlib.sha256(path.read_bytes()).hexdigest(), levels)


def with_missing_splits(
    splits: dict[str, list[Sample]],
    per_class: int | None = None,
    group_of: Callable[[Sample], str] = lambda sample: sample.digest,
) -> dict[str, list[Sample]]:
    """Takes missing splits out of each class's training samples, the same ones in every run.

    A group stays together. By default that is the copies of one file, which would otherwise put
    training images in the test split.
    """
    missing = [split for split in SPLITS if split not in splits]
    if not missing:
        return splits
    classes: dict[int, dict[str, Sample]] = {}
    for sample in splits["train"]:
        classes.setdefault(sample.label, {}).setdefault(group_of(sample), sample)
    rng = np.random.default_rng(0)
    split_of: dict[str, str] = {}
    for _, groups in sorted(classes.items()):
        if len(groups) <= len(missing):
            raise DataError(
                f"The class of {next(iter(groups.values())).path} needs {len(missing) + 1} "
                f"unrelated files, to give some to {' and '.join(missing)}; it has {len(groups)}."
            )
        count = per_class or max(1, round(HELD_OUT_SHARE * len(groups)))
        order = rng.permutation(list(groups))
        for index, split in enumerate(missing):
            split_of |= dict.fromkeys(order[index * count : (index + 1) * count], split)
    result = {**splits, **{split: [] for split in ("train", *missing)}}
    for sample in splits["train"]:
        result[split_of.get(group_of(sample), "train")].append(sample)
    return result
