"""What a folder or a sheet holds: the labelled files, and what was left out."""

import dataclasses
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from keras_fc.vision.errors import DataError
from keras_fc.vision.progress import printable

SPLIT_WORDS = {
    "train": "train|training|trn",
    "validation": "validation|validate|valid|val|dev",
    "test": "test|testing|tst|eval|evaluation|holdout",
}


def split_named(name: str) -> str | None:
    """Returns the one split that a name such as "seg_train" or "TestSet" mentions."""
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    found = [
        split
        for split, pattern in SPLIT_WORDS.items()
        if any(re.fullmatch(f"({pattern})(set|data|images)?", word) for word in words)
    ]
    return found[0] if len(found) == 1 else None


class LeftOut(dict[str, list[Path]]):
    """The paths that were not used, by kind."""

    def add(self, kind: str, path: Path) -> None:
        self.setdefault(kind, []).append(path)

    def summary(self) -> str:
        """Returns a line for each kind, or nothing if nothing was left out."""
        return "\n".join(
            printable(f"Left out, {kind}: {len(paths):,}, such as {min(paths)}")
            for kind, paths in sorted(self.items())
        )


@dataclasses.dataclass
class Listing:
    """Labelled files that have not been decoded yet.

    Attributes:
        class_names: The name of each label.
        files: Paths with their labels, for "train" and any other split that was given.
        left_out: What was found and not used.
        groups: The group of each file that has one, such as its patient.
        notes: How the data was understood, where there was a choice.
    """

    class_names: list[str]
    files: dict[str, list[tuple[Path, int]]]
    left_out: LeftOut
    groups: dict[Path, str] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def of(
        cls,
        source: Path,
        found: Iterable[tuple[str, str, Path]],
        left_out: LeftOut,
        notes: Sequence[str] = (),
    ) -> "Listing":
        """Numbers the classes, given the split, the class and the path of each file."""
        found = list(found)
        class_names = sorted({name for split, name, _ in found if split == "train"})
        listing = cls(class_names, {}, left_out, notes=list(notes))
        if len(class_names) < 2:
            raise DataError(
                f"{source} must have training images of 2+ classes. "
                f"Received: {class_names}\n{listing.summary()}".strip()
            )
        labels = {name: label for label, name in enumerate(class_names)}
        for split, name, path in found:
            if name not in labels:
                raise DataError(
                    f"The class {name!r} of {path} is in the {split} split, but has no training "
                    "images. Add some, or correct its name."
                )
            listing.files.setdefault(split, []).append((path, labels[name]))
        return listing

    def summary(self) -> str:
        """Returns the lines to show the user, if there are any."""
        return "\n".join([*map(printable, self.notes), self.left_out.summary()]).strip()
