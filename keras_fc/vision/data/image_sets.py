"""Labelled images that have been checked, in the splits that they came in."""

import dataclasses
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from keras_fc.vision.data.decoding import Levels, checked_levels
from keras_fc.vision.errors import DataError
from keras_fc.vision.hardware import LOADING_THREADS
from keras_fc.vision.progress import printable, progress

SPLITS = ("train", "validation", "test")

LabelledFiles = Mapping[str, Sequence[tuple[Path, int]]]


class Sample(NamedTuple):
    path: Path
    label: int
    digest: str
    levels: Levels | None = None
    group: str | None = None


@dataclasses.dataclass
class ImageSet:
    """The names of the classes, and the samples of "train" and any other of `SPLITS`.

    Attributes:
        per_class: The images of a class to hold out for a missing split, if not 15%.
        notes: Lines for the user, such as what was left out.
    """

    class_names: list[str]
    splits: dict[str, list[Sample]]
    per_class: int | None = None
    notes: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def from_files(
        cls,
        class_names: Sequence[str],
        files: LabelledFiles,
        per_class: int | None = None,
        groups: Mapping[Path, str] | None = None,
    ) -> "ImageSet":
        """Decodes every file once, so that a bad one stops the run before training does.

        Args:
            class_names: The name of each label.
            files: Paths with their labels, by split. Only "train" is needed.
            per_class: The images of a class to hold out for a missing split, if not 15%.
            groups: A name for paths that must stay in one split, such as a patient's.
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
                    samples.append(sample._replace(group=(groups or {}).get(sample.path)))
                    show(sum(map(len, splits.values())))
        return cls(list(class_names), splits, per_class)

    @property
    def samples(self) -> list[Sample]:
        """Those of every split, in the order of `SPLITS`."""
        return [sample for split in SPLITS for sample in self.splits.get(split, ())]

    def is_in(self, split: str) -> np.ndarray:
        """Marks the `samples` of a split."""
        return np.repeat(SPLITS, [len(self.splits.get(name, ())) for name in SPLITS]) == split

    def levels(self) -> Levels | None:
        """Returns the range that the deep training images span, if there are any."""
        found = [sample.levels for sample in self.splits["train"] if sample.levels]
        return (min(low for low, _ in found), max(high for _, high in found)) if found else None

    def summary(self) -> str:
        """Returns the size of each split, and the notes."""
        sizes = ", ".join(f"{len(self.splits[s]):,} {s}" for s in SPLITS if s in self.splits)
        sizes = sizes if len(self.splits) > 1 else f"{len(self.samples):,}"
        return "\n".join([f"{len(self.class_names)} classes; images: {sizes}", *self.notes])


def labels_of(samples: Sequence[Sample]) -> np.ndarray:
    return np.array([sample.label for sample in samples])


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
