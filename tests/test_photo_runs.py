"""The benchmark's photo workloads, on a small network."""

import dataclasses
import itertools

import keras
import numpy as np
import photos
import pytest
from PIL import Image

from benchmarks import keys, photo_training
from benchmarks.methods import PLAIN, RECIPE, Method
from benchmarks.photo_workloads import PHOTO_WORKLOADS, PhotoWorkload
from keras_fc import vision
from keras_fc.vision import settings
from keras_fc.vision.data.folders import list_folder
from keras_fc.vision.data.splitting import with_missing_splits

OPTIONS = {"paper": True, "head_epochs": 1, "learning_rate": 0.01, "precision": "float32"}


def load(folder):
    listing = list_folder(folder)
    images = vision.ImageSet.from_files(listing.class_names, listing.files)
    return dataclasses.replace(images, splits=with_missing_splits(images.splits))


WORKLOAD = PhotoWorkload(load, photos.small_backbone, 2, OPTIONS, cached=True, score_knn=True)


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return load(photos.write_classes(tmp_path_factory.mktemp("photos")))


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("l2=0.1,contraction=2", {"weight_decay": 0.1, "contraction": 2}),
        ("recipe", {"recipe": True, "head_epochs": 0}),
    ],
)
def test_a_record_has_the_scores_that_finetune_gives(images, tmp_path, method, options):
    record = photo_training.train(WORKLOAD, images, Method.parse(method), 1, 2, tmp_path / "a")
    options = OPTIONS | options | {"network": WORKLOAD.network, "cache": tmp_path / "b"}
    result = vision.finetune(images, tmp_path / "run", epochs=2, seed=1, **options)
    assert record["epoch"] == result["finetuning"]["epoch"]
    assert record["test_error"] == pytest.approx(100 * (1 - result["test_accuracy"]))
    assert record["test_log_loss"] == pytest.approx(result["test_loss"], abs=1e-4)

    saved = keras.saving.load_model(tmp_path / "run" / "model.keras")
    canvases = np.stack([vision.read_image(sample.path, 18) for sample in images.splits["test"]])
    features = keras.Sequential(saved.layers[:-1]).predict_on_batch(canvases[:, 1:17, 1:17])
    assert record["test_mean_square"] == pytest.approx(np.square(features).mean(), rel=1e-4)


def test_a_run_that_diverges_gets_everything_wrong(images, tmp_path):
    record = photo_training.train(WORKLOAD, images, Method(consistency_alone=1e38), 0, 2, tmp_path)
    assert (record["validation_error"], record["knn_test_error"]) == (100, 100)


def test_a_setting_that_finetune_lacks_is_refused():
    with pytest.raises(ValueError, match="Received: 'label_smoothing=0.1'"):
        keys.key(WORKLOAD, Method(label_smoothing=0.1))


def test_a_key_follows_the_workload_and_the_defaults_of_finetune(monkeypatch):
    other = dataclasses.replace(WORKLOAD, options=OPTIONS | {"learning_rate": 0.02})
    found = [keys.key(WORKLOAD, PLAIN), keys.key(WORKLOAD, RECIPE), keys.key(other, PLAIN)]
    monkeypatch.setitem(settings.TABLE_4["resnet"], "batch_size", 31)
    assert len({*found, keys.key(WORKLOAD, PLAIN)}) == 4


@pytest.mark.parametrize(("network", "optimizer"), [("vgg16", "sgd"), ("resnet50", "rmsprop")])
def test_each_network_gets_its_column_of_table_4(network, optimizer):
    workload = PHOTO_WORKLOADS[f"paper_flowers_{network}"]
    assert photo_training.settings_of(workload, PLAIN).optimizer == optimizer


@pytest.mark.parametrize(
    ("workload", "folders", "counts"),
    [
        ("paper_birds_vgg16", {"cub200/train/a": 4, "cub200/test/a": 2}, [3, 1, 2]),
        ("paper_caltech", {"caltech101/a": 65, "caltech101/BACKGROUND_Google": 1}, [30, 5, 30]),
    ],
    ids=["birds", "caltech"],
)
def test_image_splits_have_their_sizes_and_share_nothing(tmp_path, workload, folders, counts):
    shades = itertools.count(0, 3)
    for folder, count in folders.items():
        (tmp_path / folder).mkdir(parents=True)
        for index in range(count):
            Image.new("L", (8, 8), next(shades)).save(tmp_path / folder / f"{index}.jpg")
    splits = PHOTO_WORKLOADS[workload].load(tmp_path).splits
    assert [len(splits[name]) for name in ("train", "validation", "test")] == counts
    assert len({sample.digest for part in splits.values() for sample in part}) == sum(counts)
