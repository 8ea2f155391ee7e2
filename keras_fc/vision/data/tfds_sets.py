"""The papers' data sets, from tensorflow-datasets."""

import importlib.util
from pathlib import Path
from typing import NamedTuple

from keras_fc.vision.data.image_sets import SPLITS, LabelledFiles
from keras_fc.vision.errors import DataError


class TfdsSet(NamedTuple):
    # The images to hold out of each class, if not the usual share.
    per_class: int | None = None
    # The feature that names the class, where the label has only a number.
    name_feature: str | None = None
    left_out: tuple[str, ...] = ()
    modules: tuple[str, ...] = ()


TFDS_SETS = {
    "oxford_flowers102": TfdsSet(),
    # Li and Maki validate on one image of each bird. tfds reads its masks with OpenCV.
    "caltech_birds2011": TfdsSet(per_class=1, name_feature="label_name", modules=("cv2",)),
    "caltech101": TfdsSet(left_out=("background_google",)),
}


def list_tfds(
    name: str, folder: Path, data_dir: str | Path | None
) -> tuple[list[str], LabelledFiles]:
    """Returns the classes and the files of a set, whose images it writes to `folder` unchanged."""
    known = TFDS_SETS[name]
    needed = ("tensorflow_datasets", "importlib_resources", *known.modules)
    if missing := [module for module in needed if not importlib.util.find_spec(module)]:
        raise DataError(f"{name} needs {' and '.join(missing)}: install the `datasets` extra.")
    import tensorflow_datasets as tfds

    datasets, info = tfds.load(
        name, data_dir=data_dir, with_info=True, decoders={"image": tfds.decode.SkipDecoding()}
    )
    names = dict(enumerate(info.features["label"].names))
    kept = [number for number, text in names.items() if text not in known.left_out]
    labels = {number: label for label, number in enumerate(kept)}
    folder.mkdir(parents=True, exist_ok=True)
    files: dict[str, list[tuple[Path, int]]] = {split: [] for split in SPLITS if split in datasets}
    for split, found in files.items():
        for index, example in enumerate(datasets[split].as_numpy_iterator()):
            if (number := int(example["label"])) in labels:
                if known.name_feature:
                    names[number] = example[known.name_feature].decode()
                path = folder / f"{split}-{index}.jpg"
                path.write_bytes(example["image"])
                found.append((path, labels[number]))
    return [names[number] for number in kept], files
