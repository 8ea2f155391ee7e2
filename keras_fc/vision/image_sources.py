"""Finds the images of a data set, checks that each can be read, and splits them."""

import dataclasses
import hashlib
import unicodedata
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

SPLITS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing"),
}
# A file that Pillow can't identify is an error if it has one of these endings, and else no image.
IMAGE_SUFFIXES = {
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif"),
    *(".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"),
}
HELD_OUT_SHARE = 0.15
# With the images to hold out of each class, if not that share: Li and Maki take one of each bird.
TFDS_NAMES = {"oxford_flowers102": None, "caltech_birds2011": 1, "caltech101": None}


class DataError(ValueError):
    """The data can't be trained on as it is."""


class Sample(NamedTuple):
    path: Path
    label: int
    digest: str


@dataclasses.dataclass
class ImageSet:
    class_names: list[str]
    splits: dict[str, list[Sample]]


def read_image(path: Path, size: int) -> np.ndarray:
    """Returns the upright RGB picture, scaled to fit a black square, as uint8."""
    with Image.open(path) as file:
        file.draft(None, (2 * size, 2 * size))  # A large JPEG decodes at a fraction of its size.
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip.
        image = Image.fromarray((np.asarray(image) >> 8).astype("uint8"))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    scale = size / max(image.size)
    width, height = (max(1, round(side * scale)) for side in image.size)
    square = Image.new("RGB", (size, size))
    square.paste(image.resize((width, height)), ((size - width) // 2, (size - height) // 2))
    return np.asarray(square)


def from_folder(root: Path) -> ImageSet:
    """Reads `root/CLASS/` or `root/SPLIT/CLASS/`, and holds out any split that is missing."""
    split_folders = _split_folders(root)
    class_folders = {split: _subfolders(folder) for split, folder in split_folders.items()}
    class_names = sorted(class_folders["train"])
    if len(class_names) < 2:
        raise DataError(f"{split_folders['train']} must hold a folder for each of 2+ classes.")
    splits: dict[str, list[Sample]] = {}
    for split, folders in class_folders.items():
        for name in sorted(set(folders) ^ set(class_names)):
            has, lacks = (split, "train") if name in folders else ("train", split)
            raise DataError(
                f"The splits have different classes: {class_folders[has][name]} has no match in "
                f"{split_folders[lacks]}."
            )
        splits[split] = []
        for label, name in enumerate(class_names):
            files = sorted(_files_in(folders[name]), key=_stable_order)
            if not (samples := _checked((path, label) for path in files)):
                raise DataError(f"The class {folders[name]} has no images.")
            splits[split] += samples
    return ImageSet(class_names, with_missing_splits(splits))


def from_tfds(name: str, folder: Path, data_dir: Path | None = None) -> ImageSet:
    """Reads a tensorflow-datasets set, whose image files it writes to `folder` unchanged."""
    import tensorflow_datasets as tfds

    datasets, info = tfds.load(
        name, data_dir=data_dir, with_info=True, decoders={"image": tfds.decode.SkipDecoding()}
    )
    folder.mkdir(parents=True, exist_ok=True)
    splits = {}
    for split in set(SPLITS) & set(datasets):
        files = []
        for index, example in enumerate(datasets[split].as_numpy_iterator()):
            path = folder / f"{split}-{index}.jpg"
            path.write_bytes(example["image"])
            files.append((path, int(example["label"])))
        splits[split] = _checked(files)
    per_class = TFDS_NAMES[name]
    return ImageSet(list(info.features["label"].names), with_missing_splits(splits, per_class))


def _is_hidden(path: Path) -> bool:
    return path.name.startswith(".") or path.name in ("__MACOSX", "@eaDir")


def composed(name: str) -> str:
    """macOS writes an accent as a character of its own, and other systems don't."""
    return unicodedata.normalize("NFC", name)


def _stable_order(path: Path) -> tuple[str, str]:
    return composed(str(path.with_suffix(""))), path.suffix


def _subfolders(folder: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in sorted(folder.iterdir()):
        is_class = path.is_dir() and not _is_hidden(path)
        if is_class and found.setdefault(composed(path.name), path) != path:
            raise DataError(f"{path} has a twin whose name differs only in how accents are stored.")
    return found


def _files_in(folder: Path) -> Iterable[Path]:
    for path in folder.iterdir():
        if not _is_hidden(path):
            yield from _files_in(path) if path.is_dir() else [path]


def _split_folders(root: Path) -> dict[str, Path]:
    folders = _subfolders(root)
    split_of = {alias: split for split, aliases in SPLITS.items() for alias in aliases}
    # A class can be called "train" too, but then it holds images and no classes.
    if not any(split_of.get(n.lower()) == "train" and _subfolders(p) for n, p in folders.items()):
        return {"train": root}
    found: dict[str, Path] = {}
    for name, path in folders.items():
        if name.lower() not in split_of or found.setdefault(split_of[name.lower()], path) != path:
            raise DataError(f"{path} lies among the splits; expected one each of {list(SPLITS)}.")
    return found


def _checked(files: Iterable[tuple[Path, int]]) -> list[Sample]:
    """Decodes every file once, so that a bad one stops the run before training does."""

    def check(file: tuple[Path, int]) -> Sample | None:
        path, label = file
        try:
            read_image(path, 8)
            return Sample(path, label, hashlib.sha256(path.read_bytes()).hexdigest())
        except Exception as error:  # Pillow's decoders raise errors of many kinds.
            is_other_file = isinstance(error, UnidentifiedImageError)
            if is_other_file and path.suffix.lower() not in IMAGE_SUFFIXES:
                return None
            raise DataError(f"The image {path} can't be read: {error}") from error

    with ThreadPoolExecutor() as pool:
        return [sample for sample in pool.map(check, files) if sample is not None]


def with_missing_splits(
    splits: dict[str, list[Sample]], per_class: int | None = None
) -> dict[str, list[Sample]]:
    """Takes missing splits out of each class's training images, the same ones in every run."""
    missing = [split for split in SPLITS if split not in splits]
    if not missing:
        return splits
    # Copies of one file stay together, or the test split would hold training images.
    classes: dict[int, dict[str, list[Sample]]] = {}
    for sample in splits["train"]:
        classes.setdefault(sample.label, {}).setdefault(sample.digest, []).append(sample)
    rng = np.random.default_rng(0)
    split_of: dict[str, str] = {}
    for _, copies in sorted(classes.items()):
        if len(copies) <= len(missing):
            raise DataError(
                f"The class of {next(iter(copies.values()))[0].path} needs {len(missing) + 1} "
                f"different files, to give some to {' and '.join(missing)}; it has {len(copies)}."
            )
        count = per_class or max(1, round(HELD_OUT_SHARE * len(copies)))
        digests = rng.permutation(list(copies))
        for index, split in enumerate(missing):
            split_of |= dict.fromkeys(digests[index * count : (index + 1) * count], split)
    result = {**splits, **{split: [] for split in ("train", *missing)}}
    for sample in splits["train"]:
        result[split_of.get(sample.digest, "train")].append(sample)
    return result
