"""Folders as people have them give the same result as clean ones."""

import os
import re
import shutil
import sys
import unicodedata

import h5py
import pytest
from photos import CLASSES, picture, write_classes

from keras_fc.vision import DataError, ImageSet, read_image
from keras_fc.vision.data.folders import list_folder


def from_folder(root, *outputs):
    return ImageSet.from_files(*list_folder(root, outputs))


def contents(data):
    return data.class_names, {
        split: [(sample.label, read_image(sample.path, 16).tobytes()) for sample in samples]
        for split, samples in data.splits.items()
    }


def test_a_cluttered_folder_reads_as_a_clean_one(tmp_path):
    clean, messy = write_classes(tmp_path / "clean"), write_classes(tmp_path / "my photos [1]")
    for path in list(messy.glob("*/photo [135].png")):
        path.rename(path.with_suffix(".PNG"))
    (messy / "grass" / "photo 2.png").rename(messy / "grass" / "photo 2.jpg")
    (messy / "grass" / "photo 4.png").rename(messy / "grass" / "photo 4")
    (messy / "café").rename(messy / unicodedata.normalize("NFD", "café"))
    for hidden in (".ipynb_checkpoints", "__MACOSX", "grass/.ipynb_checkpoints"):
        shutil.copytree(clean / "grass", messy / hidden)
    for junk in (".DS_Store", "README.md", "grass/._photo 1.png", "grass/Thumbs.db", "grass/a.txt"):
        (messy / junk).write_text("no image")
    h5py.File(messy / "grass" / "notes.h5", "w").close()
    (messy / "grass" / "loop").symlink_to(messy / "grass")
    assert contents(from_folder(messy)) == contents(from_folder(clean))
    assert from_folder(messy).class_names == list(CLASSES)


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("Train", "test"),
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("archive/TrainData", "archive/TESTING"),
        ("trainset", "Test images (2024)"),
    ],
)
def test_ready_made_splits_are_kept_and_a_missing_one_comes_from_training(train, test, tmp_path):
    write_classes(tmp_path / train)
    write_classes(tmp_path / test, count=2, first_seed=50)
    data = from_folder(tmp_path)
    origins = {
        name: [sample.path.parents[1].relative_to(tmp_path).as_posix() for sample in split]
        for name, split in data.splits.items()
    }
    assert origins == {"train": [train] * 18, "validation": [train] * 3, "test": [test] * 6}
    assert data.class_names == list(CLASSES)


@pytest.mark.parametrize(
    "names", [("apprentissage", "essai"), ("fold1/x", "fold2/x"), ("val", "test")]
)
def test_splits_under_unknown_names_are_refused_and_the_advice_works(names, tmp_path):
    for seed, name in enumerate(names):
        write_classes(tmp_path / "train" / name, count=1, first_seed=seed)
    with pytest.raises(DataError, match="as splits do.* a folder called train"):
        from_folder(tmp_path / "train")
    assert from_folder(tmp_path).class_names == sorted(name.split("/")[0] for name in names)


def test_splits_without_class_folders_are_refused(tmp_path):
    write_classes(tmp_path)
    (tmp_path / "grass").rename(tmp_path / "train_images")
    (tmp_path / "café").rename(tmp_path / "test_images")
    with pytest.raises(DataError, match="named as splits are"):
        from_folder(tmp_path)


@pytest.mark.parametrize("name", ["train", "freight train", "test tube", "strain"])
def test_a_class_may_sound_like_a_split(name, tmp_path):
    write_classes(tmp_path)
    (tmp_path / "grass").rename(tmp_path / name)
    assert from_folder(tmp_path).class_names == ["blue sky", "café", name]


@pytest.mark.parametrize("output", ["run", "runs/finetune", "grass/run", "grass", "."])
def test_an_output_folder_among_the_images_changes_nothing(output, tmp_path):
    before = from_folder(write_classes(tmp_path)).splits
    output = tmp_path / output
    (output / "finetuning").mkdir(parents=True)
    h5py.File(output / "finetuning" / "epoch-1.weights.h5", "w").close()
    (output / "settings.json").write_text("{}")
    assert from_folder(tmp_path, output).splits == before
    if output != tmp_path:
        assert from_folder(tmp_path, tmp_path / "another run").splits == before


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_class_name_that_is_not_utf_8_is_refused_at_once(tmp_path):
    write_classes(tmp_path)
    (tmp_path / "café").rename(tmp_path / os.fsdecode(b"caf\xe9"))
    with pytest.raises(DataError, match=r"must be UTF-8.*caf\\xe9"):
        list_folder(tmp_path)


def truncate(path):
    picture((9, 9, 9), 0).save(path)
    path.write_bytes(path.read_bytes()[:-150])


@pytest.mark.parametrize(
    ("culprit", "spoil"),
    [
        ("train/grass/empty.JPG", lambda path: path.touch()),
        ("train/grass/phone.heic", lambda path: path.write_bytes(b"\0\0\0\x18ftypheic")),
        ("val/grass/cut.jpg", truncate),
        ("train/grass", lambda path: [file.unlink() for file in path.iterdir()]),
        ("val/sand", lambda path: shutil.copytree(path.with_name("grass"), path)),
        ("train/sand", lambda path: shutil.copytree(path.with_name("grass"), path)),
        ("extra", lambda path: path.mkdir()),
    ],
)
def test_bad_data_is_refused_by_its_path(culprit, spoil, tmp_path):
    write_classes(tmp_path / "train")
    write_classes(tmp_path / "val", count=1, first_seed=50)
    spoil(tmp_path / culprit)
    with pytest.raises(DataError, match=re.escape(str(tmp_path / culprit))):
        from_folder(tmp_path)
