"""Folders as people have them give the same result as clean ones."""

import os
import re
import shutil
import sys
import threading
import unicodedata

import h5py
import keras
import numpy as np
import pytest
from photos import CLASSES, picture, write_classes

from keras_fc.vision import DataError, ImageSet, read_image
from keras_fc.vision.data import batches, caching
from keras_fc.vision.data.folders import list_folder
from keras_fc.vision.data.image_sets import SPLITS
from keras_fc.vision.data.preparation import Preparation
from keras_fc.vision.training.backbones import chain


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


def test_held_out_splits_are_disjoint_even_with_copies(tmp_path):
    write_classes(tmp_path)
    for path in list(tmp_path.glob("*/*.png")):
        shutil.copy(path, path.with_stem(f"{path.stem} (copy)"))
    splits = from_folder(tmp_path).splits
    digests = [{sample.digest for sample in splits[split]} for split in SPLITS]
    assert list(map(len, digests)) == [15, 3, 3]
    assert len(set.union(*digests)) == 21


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


def test_copies_across_given_splits_are_pointed_out(tmp_path):
    write_classes(tmp_path / "train", count=3)
    write_classes(tmp_path / "val", count=1, first_seed=50)
    write_classes(tmp_path / "test", count=2, first_seed=2)
    assert "in the test split: 3, such as" in from_folder(tmp_path).summary()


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


def test_a_class_too_small_to_split_is_refused(tmp_path):
    with pytest.raises(DataError, match="blue sky.* needs 3 unrelated files"):
        from_folder(write_classes(tmp_path, count=2))


def test_each_epoch_has_every_sample_once_in_an_order_set_by_the_seed_and_the_epoch():
    source = batches.Source(lambda index, view: np.array([index, view]), np.arange(20), "", 3)
    whole, resumed = (batches.Batches(source, 8, 0, epochs) for epochs in ([1, 2], [2]))
    x, y = (np.concatenate(part) for part in zip(*(whole[i] for i in range(6)), strict=True))
    assert list(x[:, 0]) == list(y)
    assert sorted(y[:20]) == sorted(y[20:]) == list(range(20))
    assert list(y[:20]) != list(y[20:])
    assert set(x[:, 1]) == {0, 1, 2}
    np.testing.assert_array_equal(resumed[1][0], x[28:36])


def test_later_batches_load_while_the_network_runs_but_only_a_few():
    loaded, is_ahead = set(), threading.Event()

    def load(index, _):
        loaded.add(index)
        if len(loaded) == 8 * (1 + batches.BATCHES_AHEAD):
            is_ahead.set()
        return np.array(index)

    dataset = batches.Batches(batches.Source(load, np.arange(1000), ""), 8)
    assert list(dataset[0][0]) == list(range(8))
    assert is_ahead.wait(30)
    assert loaded == set(range(8 * (1 + batches.BATCHES_AHEAD)))


def test_the_cache_holds_the_networks_output_and_follows_its_weights(tmp_path):
    samples = from_folder(write_classes(tmp_path / "photos", count=9)).splits["train"]
    source = batches.views_of(samples, Preparation(8, "stretch"), views=2)
    frozen = chain((8, 8, 3), keras.layers.Dense(2, use_bias=False), name="frozen")
    for kernel in (np.ones((3, 2)), np.eye(3, 2)):
        frozen.set_weights([kernel])
        cached = caching.cached(frozen, source, tmp_path / "cache", "")
        expected = read_image(samples[20].path, 8, "stretch")[:, ::-1] @ kernel
        np.testing.assert_allclose(cached.load(20, 1), expected)
    shutil.rmtree(tmp_path / "photos")
    np.testing.assert_allclose(
        caching.cached(frozen, source, tmp_path / "cache", "").load(20, 1), expected
    )
