"""Splits, batches and caches of labelled images."""

import shutil
import threading

import keras
import numpy as np
import pytest
from photos import write_classes

from keras_fc.vision import DataError, ImageSet, read_image
from keras_fc.vision.data import batches, caching
from keras_fc.vision.data.folders import list_folder
from keras_fc.vision.data.image_sets import SPLITS
from keras_fc.vision.data.preparation import Preparation
from keras_fc.vision.training.backbones import chain


def from_folder(root, *outputs):
    listing = list_folder(root, outputs)
    return ImageSet.from_files(listing.class_names, listing.files)


def test_held_out_splits_are_disjoint_even_with_copies(tmp_path):
    write_classes(tmp_path)
    for path in list(tmp_path.glob("*/*.png")):
        shutil.copy(path, path.with_stem(f"{path.stem} (copy)"))
    splits = from_folder(tmp_path).splits
    digests = [{sample.digest for sample in splits[split]} for split in SPLITS]
    assert list(map(len, digests)) == [15, 3, 3]
    assert len(set.union(*digests)) == 21


def test_copies_across_given_splits_are_pointed_out(tmp_path):
    write_classes(tmp_path / "train", count=3)
    write_classes(tmp_path / "val", count=1, first_seed=50)
    write_classes(tmp_path / "test", count=2, first_seed=2)
    assert "in the test split: 3, such as" in from_folder(tmp_path).summary()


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
