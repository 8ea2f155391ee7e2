"""Folders as people have them give the same result as clean ones."""

import os
import re
import shutil
import sys
import unicodedata

import h5py
import pytest
from photos import CLASSES, picture, write_classes
from PIL import Image

from keras_fc.vision import DataError, read_image
from keras_fc.vision.data.folders import list_folder


def contents(listing):
    return listing.class_names, {
        split: [(label, read_image(path, 16).tobytes()) for path, label in files]
        for split, files in listing.files.items()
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
    assert contents(list_folder(messy)) == contents(list_folder(clean))
    assert list_folder(messy).class_names == list(CLASSES)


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
def test_ready_made_splits_are_kept(train, test, tmp_path):
    write_classes(tmp_path / train)
    write_classes(tmp_path / test, count=2, first_seed=50)
    data = list_folder(tmp_path)
    origins = {
        name: [path.parents[1].relative_to(tmp_path).as_posix() for path, _ in split]
        for name, split in data.files.items()
    }
    assert origins == {"train": [train] * 21, "test": [test] * 6}
    assert data.class_names == list(CLASSES)


@pytest.mark.parametrize(
    "names", [("apprentissage", "essai"), ("fold1/x", "fold2/x"), ("val", "test")]
)
def test_splits_under_unknown_names_are_refused_and_the_advice_works(names, tmp_path):
    for seed, name in enumerate(names):
        write_classes(tmp_path / "train" / name, count=1, first_seed=seed)
    with pytest.raises(DataError, match="as splits do.* a folder called train"):
        list_folder(tmp_path / "train")
    assert list_folder(tmp_path).class_names == sorted(name.split("/")[0] for name in names)


def test_splits_without_class_folders_are_refused(tmp_path):
    write_classes(tmp_path)
    (tmp_path / "grass").rename(tmp_path / "train_images")
    (tmp_path / "café").rename(tmp_path / "test_images")
    with pytest.raises(DataError, match="named as splits are"):
        list_folder(tmp_path)


@pytest.mark.parametrize("name", ["train", "freight train", "test tube", "strain"])
def test_a_class_may_sound_like_a_split(name, tmp_path):
    write_classes(tmp_path)
    (tmp_path / "grass").rename(tmp_path / name)
    assert list_folder(tmp_path).class_names == ["blue sky", "café", name]


@pytest.mark.parametrize("output", ["run", "runs/finetune", "grass/run", "grass", "."])
def test_an_output_folder_among_the_images_changes_nothing(output, tmp_path):
    before = list_folder(write_classes(tmp_path))
    output = tmp_path / output
    (output / "finetuning").mkdir(parents=True)
    h5py.File(output / "finetuning" / "epoch-1.weights.h5", "w").close()
    (output / "settings.json").write_text("{}")
    assert list_folder(tmp_path, [output]).files == before.files
    if output != tmp_path:
        assert list_folder(tmp_path, [tmp_path / "another run"]).files == before.files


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
        ("extra", lambda path: path.mkdir()),
    ],
)
def test_bad_data_is_refused_by_its_path(culprit, spoil, tmp_path):
    write_classes(tmp_path / "train")
    write_classes(tmp_path / "val", count=1, first_seed=50)
    spoil(tmp_path / culprit)
    with pytest.raises(DataError, match=re.escape(str(tmp_path / culprit))):
        contents(list_folder(tmp_path))


def test_a_split_may_lack_classes_and_a_class_may_have_one_photo(tmp_path):
    write_classes(tmp_path / "train", count=1)
    shutil.copytree(tmp_path / "train" / "grass", tmp_path / "test" / "grass")
    (tmp_path / "test" / "café").mkdir()
    listing = list_folder(tmp_path)
    assert [label for _, label in listing.files["train"]] == [0, 1, 2]
    assert listing.files["test"] == [(tmp_path / "test" / "grass" / "photo 0.png", 2)]
    assert listing.summary() == ""


def test_what_is_left_out_is_counted_by_kind(tmp_path):
    train = write_classes(tmp_path / "archive" / "train", count=2)
    pages = [Image.new("L", (8, 8), grey) for grey in (0, 99)]
    pages[0].save(train / "grass" / "stack.tif", save_all=True, append_images=pages[1:])
    pages[0].save(train / "grass" / "single.tif")
    for name in ("grass/a.dcm", "café/b.DCM", "grass/.c.png", "loose.png", "../../notes.txt"):
        (train / name).write_bytes(bytes(128) + b"DICM")
    for name in (".DS_Store", "grass/Thumbs.db", "grass/._stack.tif"):
        (train / name).touch()
    shutil.copytree(train / "grass", train / ".22 calibre")
    for name in ("grass/gone.jpg", "sand"):
        (train / name).symlink_to(tmp_path / "unplugged")
    listing = list_folder(tmp_path)
    assert {kind: sorted(p.name for p in paths) for kind, paths in listing.left_out.items()} == {
        ".dcm files, an unread format": ["a.dcm", "b.DCM"],
        "broken links": ["gone.jpg", "sand"],
        "files outside the class folders": ["loose.png", "notes.txt"],
        "further pages or frames of files": ["stack.tif"],
        "hidden files": [".c.png"],
        "hidden folders": [".22 calibre"],
    }
    assert len(listing.files["train"]) == 8
    assert f"broken links: 2, such as {train / 'grass' / 'gone.jpg'}" in listing.summary()


def test_a_class_of_unread_files_says_what_they_are(tmp_path):
    (write_classes(tmp_path) / "scans").mkdir()
    (tmp_path / "scans" / "a.dcm").write_bytes(bytes(128) + b"DICM")
    with pytest.raises(DataError, match=r"scans has no images.\n.*\.dcm"):
        list_folder(tmp_path)
