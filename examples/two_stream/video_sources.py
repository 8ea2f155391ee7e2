"""Reads UCF-101's split lists, and checks the videos that they name."""

import dataclasses
import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import video_frames

from keras_fc.vision import DataError
from keras_fc.vision.data.image_sets import Sample
from keras_fc.vision.data.splitting import with_missing_splits
from keras_fc.vision.data.walking import composed

BACKGROUND = -1


@dataclasses.dataclass
class VideoSet:
    """`test_labels` has a row for each test video, and a column for each class."""

    class_names: list[str]
    splits: dict[str, list[Sample]]
    test_labels: np.ndarray
    frame_counts: dict[Path, int]


def from_lists(
    root: Path, train_list: Path, test_list: Path, background: str | None = None
) -> VideoSet:
    """Reads videos in class folders, and holds out some of the training list for validation.

    A test video that stands in several class folders has all of those classes, and one in the
    folder `background` has none.
    """
    train, test = read_list(train_list), read_list(test_list)
    class_names = sorted({_class_of(name) for name in train} - {background})
    if len(class_names) < 2:
        raise DataError(f"{train_list} must name videos of 2+ classes. Received: {class_names}")
    labels = {background: BACKGROUND} | {name: index for index, name in enumerate(class_names)}
    if unknown := sorted({_class_of(name) for name in test} - set(labels)):
        raise DataError(
            f"{test_list} has classes that {train_list} lacks: {unknown}. If a folder holds "
            "videos of no class, give it as --background."
        )
    train = [name for name in train if _class_of(name) != background]
    paths = {composed(path.relative_to(root).as_posix()): path for path in root.glob("*/*")}
    if missing := [name for name in (*train, *test) if name not in paths]:
        raise DataError(f"{root} lacks {len(missing)} of the listed videos, such as {missing[0]}.")

    def checked(name: str) -> tuple[Sample, int]:
        count = video_frames.count_frames(paths[name])
        digest = hashlib.sha256(paths[name].read_bytes()).hexdigest()
        return Sample(paths[name], labels[_class_of(name)], digest), count

    with ThreadPoolExecutor() as pool:
        found = list(pool.map(checked, (*train, *test)))
    samples = [sample for sample, _ in found]
    known = {sample.digest: sample.path for sample in samples[: len(train)]}
    tested: dict[str, list[Sample]] = {}
    for sample in samples[len(train) :]:
        if sample.digest in known:
            raise DataError(
                f"The test video {sample.path} is the training video {known[sample.digest]}."
            )
        tested.setdefault(sample.digest, []).append(sample)
    classes = np.arange(len(class_names))
    test_labels = np.array([np.isin(classes, [s.label for s in same]) for same in tested.values()])
    if not test_labels.any():
        raise DataError(f"{test_list} must name a video that has a class.")
    splits = {"train": samples[: len(train)], "test": [same[0] for same in tested.values()]}
    frame_counts = {sample.path: count for sample, count in found}
    groups = {sample.digest: _group_of(sample) for sample in splits["train"]}
    splits = with_missing_splits(splits, group_of=lambda sample: groups[sample.digest])
    if not splits["validation"]:
        raise DataError(f"{train_list} must have a class with 2+ unrelated videos, to validate on.")
    return VideoSet(class_names, splits, test_labels, frame_counts)


def read_list(path: Path) -> list[str]:
    """Returns each line's CLASS/FILE. A class number after it is ignored, as the folder decides."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise DataError(f"{path} can't be read as UTF-8 text: {error}") from error
    names = set()
    for number, line in enumerate(lines, start=1):
        if match := re.fullmatch(r"\s*([^/\\]+)[/\\]([^/\\]+?)(\s+\d+)?\s*", line):
            names.add(composed(f"{match[1]}/{match[2]}"))
        elif line.strip():
            raise DataError(f"Line {number} of {path} must be CLASS/FILE. Received: {line!r}")
    return sorted(names)


def _group_of(sample: Sample) -> str:
    """In UCF-101, clips whose names agree up to `_gNN_` were cut from one video."""
    match = re.match(r".*_g\d+_", sample.path.name)
    return f"{sample.label} {match[0]}" if match else sample.digest


def _class_of(name: str) -> str:
    return name.partition("/")[0]
