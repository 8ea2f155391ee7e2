"""Splits, batches and caches of labelled images."""

import shutil
import threading

import keras
import numpy as np
import pytest
from photos import write_classes

from keras_fc.vision import ImageSet, read_image
from keras_fc.vision.data import batches, caching, splitting
from keras_fc.vision.data.folders import list_folder
from keras_fc.vision.data.image_sets import SPLITS, Sample, labels_of
from keras_fc.vision.data.preparation import Preparation
from keras_fc.vision.training.backbones import chain


def from_folder(root, *outputs):
    listing = list_folder(root, outputs)
    return ImageSet.from_files(listing.class_names, listing.files)


@pytest.mark.parametrize("seed", range(20))
def test_splits_and_folds_keep_groups_together_and_every_class_in_training(seed):
    rng = np.random.default_rng(seed)
    count = rng.integers(4, 60)
    labels, groups = rng.integers(4, size=count), rng.integers(rng.integers(1, 40), size=count)
    samples = [Sample(index, labels[index], str(groups[index])) for index in range(count)]
    splits = splitting.with_missing_splits({"train": samples})
    assert sorted(sample for split in SPLITS for sample in splits[split]) == samples
    assert sum(len({x.digest for x in splits[split]}) for split in SPLITS) == len(set(groups))
    assert {sample.label for sample in splits["train"]} == set(labels)
    assert len(set(zip(groups, splitting.folds(labels, groups), strict=True))) == len(set(groups))


def test_each_class_gives_its_share_to_a_missing_split():
    samples = [Sample(index, min(index // 20, 2), str(index)) for index in range(42)]
    splits = splitting.with_missing_splits({"train": samples})
    assert [list(labels_of(splits[split])) for split in SPLITS[1:]] == [[0, 0, 0, 1, 1, 1]] * 2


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


def test_the_cache_computes_only_the_images_that_are_new(tmp_path):
    samples = from_folder(write_classes(tmp_path / "photos")).samples
    frozen, preparation = chain((8, 8, 3), keras.layers.Identity()), Preparation(8, "crop")
    first = caching.cached(frozen, batches.views_of(samples[5:], preparation, 3), tmp_path, "")
    for sample in samples[5:]:
        sample.path.unlink()
    second = caching.cached(frozen, batches.views_of(samples, preparation, 3), tmp_path, "")
    np.testing.assert_array_equal(second.load(5, 2), first.load(0, 2))
    np.testing.assert_array_equal(second.load(4, 0), preparation.view(samples[4].path))
