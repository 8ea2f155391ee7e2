"""Reads the classes and splits of a data set off its folders."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from keras_fc.vision.data.listing import SPLIT_WORDS, Listing, split_named
from keras_fc.vision.data.walking import Walker
from keras_fc.vision.errors import DataError


def list_folder(root: Path, outputs: Sequence[Path] = ()) -> Listing:
    """Returns the classes and the files of `root/CLASS/` or `root/SPLIT/CLASS/`."""
    walker = Walker(outputs)
    split_folders = _split_folders(root, walker)
    above_classes = {path for folder in split_folders.values() for path in folder.parents}
    for folder in {*split_folders.values(), *(above_classes - set(root.parents))}:
        walker.skip_loose_files(folder)
    found = []
    for split, folder in split_folders.items():
        if not (classes := walker.subfolders(folder)):
            raise DataError(
                f"{folder} must hold a folder of images for each class. If the labels are in a "
                "sheet, give that file as the data."
            )
        for name, class_folder in sorted(classes.items()):
            if any("\ud800" <= character <= "\udfff" for character in name):
                raise DataError(
                    "A class's name must be UTF-8. Rename its folder. "
                    f"Received: {os.fsencode(class_folder)!r}"
                )
            if not (paths := walker.images(class_folder)) and split == "train":
                raise DataError(
                    f"The class {class_folder} has no images.\n{walker.left_out.summary()}".strip()
                )
            found += [(split, name, path) for path in paths]
    return Listing.of(root, found, walker.left_out)


def _unwrapped(folder: Path, walker: Walker) -> Path:
    """Steps into a folder's only folder, which unpacking an archive often leaves."""
    inside = list(walker.subfolders(folder).values())
    if len(inside) != 1 or walker.has_loose_images(folder) or inside[0].is_symlink():
        return folder
    is_class = walker.has_loose_images(inside[0])
    return folder if is_class else _unwrapped(inside[0], walker)


def _split_folders(root: Path, walker: Walker) -> dict[str, Path]:
    folders = walker.subfolders(root)
    split_of = {path: split_named(name) for name, path in folders.items()}
    named = set(split_of.values()) - {None}
    # A class can be called "train" too, but then it holds images and no classes.
    trains = [p for p, split in split_of.items() if split == "train" and walker.subfolders(p)]
    is_plain = any(path.name.lower() in ("train", "training") for path in trains)
    if not (is_plain or (trains and (len(named) > 1 or len(folders) == 1))):
        if (inner := _unwrapped(root, walker)) != root:
            return _split_folders(inner, walker)
        _refuse_disguised_splits(split_of, walker)
        return {"train": root}
    found: dict[str, Path] = {}
    for path, split in split_of.items():
        if split is None or found.setdefault(split, path) != path:
            raise DataError(
                f"{path} lies among the splits; expected one each of {list(SPLIT_WORDS)}. "
                "Move it out."
            )
    return {split: _unwrapped(path, walker) for split, path in found.items()}


def _refuse_disguised_splits(split_of: dict[Path, str | None], walker: Walker) -> None:
    """Raises where the folders that would be the classes may well be splits."""
    advice = (
        "Name splits train, validation and test, with a folder for each class in them. If these "
        "are classes, move them into a folder called train."
    )
    names = {path: set(walker.subfolders(_unwrapped(path, walker))) for path in split_of}
    nested = [path for path in names if len(names[path]) > 1]
    for first, second in itertools.combinations(nested, 2):
        if len(shared := sorted(names[first] & names[second])) > 1:
            raise DataError(f"{first} and {second} both hold {shared[:3]}, as splits do. {advice}")
    named = [path for path, split in split_of.items() if split]
    # Among many classes, "train" and "test tube" are classes too.
    if len({split_of[path] for path in named}) > 1 and len(split_of) <= len(named) + 1:
        raise DataError(f"{named[0]} and {named[1]} are named as splits are. {advice}")
