"""The training loop, its schedule and its settings, on the smallest models."""

import gc
import json
import math
import time
import types
import urllib.error

import keras
import numpy as np
import pytest
import scipy.stats
import support

from keras_fc.vision import DataError, augmentation, has_gpu, make_optimizer
from keras_fc.vision.data.batches import Source
from keras_fc.vision.results.scoring import Outcomes
from keras_fc.vision.settings import Settings
from keras_fc.vision.training import backbones, fitting, loading
from keras_fc.vision.training.schedule import Schedule, best

X, Y = support.learnable(12)
SOURCE = Source(lambda index, _: X[index], Y, "")


def fit(folder, schedule, rate=0.01, **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input(X.shape[1:]), keras.layers.Dense(3, "softmax")])
    optimizer = make_optimizer("adam", rate)
    options |= {"schedule": schedule, "folder": folder, "batch_size": 5, "seed": 0}
    return model, fitting.fit(model, optimizer, SOURCE, SOURCE, **options)


def log_of(folder):
    return json.loads((folder / "log.json").read_text())


def rows(*scores, first=1):
    return [
        {"epoch": epoch, "val_accuracy": accuracy, "val_loss": loss}
        for epoch, (accuracy, loss) in enumerate(scores, start=first)
    ]


@pytest.mark.release
def test_a_run_killed_while_it_saves_ends_as_an_unbroken_one(tmp_path, monkeypatch):
    schedule = Schedule(4, decays=True)
    unbroken, _ = fit(tmp_path / "unbroken", schedule)

    def save_and_stop(model, path, save=keras.Model.save_weights, **options):
        save(model, path, **options)
        if "epoch-3" in str(path):
            (tmp_path / "{resumed}" / "epoch-3.weights.h5").write_bytes(b"half a file")
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(keras.Model, "save_weights", save_and_stop)
        with pytest.raises(KeyboardInterrupt):
            fit(tmp_path / "{resumed}", schedule)
    resumed, _ = fit(tmp_path / "{resumed}", schedule)

    ours, theirs = (log_of(tmp_path / name) for name in ("{resumed}", "unbroken"))
    assert [row["loss"] for row in ours] == pytest.approx([row["loss"] for row in theirs])
    cosine = [0.005, *(0.005 * (1 + math.cos(math.pi * done / 4)) for done in (1, 2, 3))]
    assert [row["learning_rate"] for row in ours] == pytest.approx(cosine)
    np.testing.assert_allclose(resumed.get_weights()[0], unbroken.get_weights()[0], atol=1e-6)


@pytest.mark.parametrize(("start_probability", "epoch"), [(0.6, 2), (0.95, 0)])
def test_training_ends_with_the_best_weights(start_probability, epoch, tmp_path, monkeypatch):
    def scored(is_right, probability):
        return Outcomes(Y, Y if is_right else Y + 1, None, np.full(len(Y), probability))

    scores, kernels = iter([scored(True, 0.7), scored(True, 0.9), scored(False, 0.99)]), []
    keep = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: kernels.append(keep.model.get_weights()[0])
    )
    monkeypatch.setattr(fitting, "evaluate", lambda *_: next(scores))
    start = scored(True, start_probability)
    model, result = fit(tmp_path, Schedule(3), start=start, callbacks=[keep])
    assert result["epoch"] == epoch
    np.testing.assert_array_equal(model.get_weights()[0], kernels[epoch])
    kept = {path.name for path in tmp_path.glob("*.h5")}
    assert kept == {f"epoch-{epoch}.weights.h5", "epoch-3.weights.h5"}


def test_the_deadline_ends_an_epoch_and_validates_it(tmp_path):
    steps = []
    count = keras.callbacks.LambdaCallback(on_train_batch_end=lambda step, logs: steps.append(step))
    _, result = fit(tmp_path, Schedule(100, deadline=time.monotonic()), callbacks=[count])
    assert (steps, result["epoch"], result["stopped"]) == ([0], 1, "out of time")
    assert result["val_loss"] > 0


@support.only_on("tensorflow")
def test_no_iterator_is_left_for_tensorflow_to_finalize_at_exit(tmp_path):
    def iterators():
        return sum(type(found).__name__ == "OwnedIterator" for found in gc.get_objects())

    gc.disable()
    try:
        gc.collect()
        before = iterators()
        fit(tmp_path, Schedule(2, deadline=time.monotonic()))  # It stops within an epoch.
        assert iterators() == before
    finally:
        gc.enable()


def test_a_run_whose_every_step_overflows_fails_and_is_not_resumed(tmp_path):
    with backbones.dtype_policy("mixed_float16"):
        # The root of zero has no finite slope.
        hidden = keras.layers.Dense(2, keras.ops.sqrt, kernel_initializer="zeros")
        model = backbones.chain(X.shape[1:], hidden, backbones.new_head(3))
        options = {"schedule": Schedule(1), "folder": tmp_path / "run", "batch_size": 6, "seed": 0}
        with pytest.raises(FloatingPointError, match="No training step was applied"):
            fitting.fit(model, make_optimizer("adam", 0.1), SOURCE, SOURCE, **options)
    assert list((tmp_path / "run").iterdir()) == []


@support.only_on("torch")
@pytest.mark.parametrize("kind", ["cpu", "cuda", "mps", "xpu"])
def test_each_of_pytorchs_accelerators_counts_as_a_gpu(kind, monkeypatch):
    tensor = types.SimpleNamespace(device=types.SimpleNamespace(type=kind))
    monkeypatch.setattr(keras.ops, "zeros", lambda _: tensor)
    assert has_gpu() == (kind != "cpu")


def test_a_failed_download_is_not_blamed_on_the_networks_name(monkeypatch):
    def download(*_):
        try:
            raise urllib.error.URLError("Name or service not known")
        except OSError:
            raise Exception("URL fetch failure") from None  # As `keras.utils.get_file` does.

    monkeypatch.setattr(backbones, "from_application", download)
    with pytest.raises(DataError, match="download of the network resnet50 failed"):
        loading.load_backbone(Settings(network="resnet50"))


def test_accuracy_chooses_and_loss_breaks_ties():
    assert best(rows((0.8, 0.1), (0.9, 0.7), (0.9, 0.5), (0.9, 0.6)))["epoch"] == 3


@pytest.mark.parametrize(
    ("scores", "reason"),
    [
        ([(0.8, 1), (0.85, 1), (0.84, 2), (0.84, 2), (0.84, 2)], "no longer improving"),
        ([(0.8, 1), (0.85, 1), (0.84, 2), (0.84, 0.9), (0.84, 2)], None),
        ([(0.8, 1), (0.85, 1), (0.86, 2), (0.84, 2), (0.84, 2)], None),
        ([(0.8, 1), (0.5, 1), (0.6, 1), (0.7, 1), (0.75, 1)], None),
        (
            [(0.8, 1), (0.5, 1), (0.6, 1), (0.7, 1), (0.75, 1), (0.78, 1)],
            "no better than the start",
        ),
    ],
)
def test_training_stops_when_it_does_not_pay(scores, reason):
    assert Schedule(10, stops_early=True).reason_to_stop(rows(*scores, first=0)) == reason
    assert Schedule(10).reason_to_stop(rows(*scores, first=0)) is None


def test_the_rate_falls_with_the_time_where_that_is_shorter_than_the_epochs():
    schedule = Schedule(100, decays=True, deadline=time.monotonic() + 1e6)
    assert schedule.rate_factor([{"epoch": 1, "seconds": 1e6}]) == pytest.approx(0.5, abs=1e-3)


def test_rmsprop_takes_a_full_step_on_the_papers_small_gradients():
    def first_step(epsilon):
        weight = keras.Variable([0.0])
        make_optimizer("rmsprop", 1.0, epsilon).apply([keras.ops.array([1e-6])], [weight])
        return -support.numpy(weight)[0]

    assert first_step(None) == pytest.approx(1e-6 / math.sqrt(0.1e-12 + 1e-10), rel=1e-3)
    assert first_step(1e-7) == pytest.approx(1e-6 / math.sqrt(0.1e-12 + 1e-7), rel=1e-3)


def test_regularizers_without_a_value_take_the_papers():
    settings = Settings(network="vgg16", paper=True, contraction=True, weight_decay=True)
    assert (settings.contraction, settings.weight_decay, settings.dropout) == (1e-2, 5e-4, None)
    assert (settings.optimizer, settings.learning_rate, settings.batch_size) == ("sgd", 1e-3, 64)
    assert [Settings(**o).recipe for o in ({}, {"paper": True}, {"contraction": 1})] == [1, 0, 0]


@pytest.mark.parametrize(
    "options",
    [
        {"dropout": 1},
        {"contraction": -1},
        {"learning_rate": math.nan},
        {"batch_size": 0},
        {"epochs": 2.5},
        {"epochs": 0, "head_epochs": 0},
        {"minutes": "5"},
        {"precision": "half"},
        {"recipe": True, "contraction": True},
        {"cache": "x", "last_stage": False},
        {"weights": "mine.weights.h5"},
    ],
    ids=str,
)
def test_bad_settings_are_refused_by_name(options):
    with pytest.raises(ValueError, match=f"`{next(iter(options))}`.*Received"):
        Settings(**options)


def test_each_stage_is_given_to_the_head_as_its_standardized_root():
    x = np.random.default_rng(0).normal(size=(2, 8)).astype("float32") * [0, *[10] * 7]
    expected = scipy.stats.zscore(np.sign(x) * np.sqrt(np.abs(x)), axis=1)
    found = backbones.standardized_root(x.astype("float32"))
    np.testing.assert_allclose(support.numpy(found), expected, atol=5e-3)


def test_augmentation_takes_the_central_crop_outside_training():
    x = np.random.default_rng(0).uniform(0, 255, (2, 250, 250, 3)).astype("float32")
    model, centre = augmentation(224), x[:, 13:-13, 13:-13]
    np.testing.assert_array_equal(support.numpy(model(x, training=False)), centre)
    assert not np.allclose(support.numpy(model(x, training=True)), centre)


@support.only_on("jax")
def test_augmentation_leaves_the_step_compiled():
    model = backbones.chain((18, 18, 3), augmentation(16))
    model.compile("sgd", "mse")
    assert model.jit_compile


@pytest.mark.slow
@support.only_on("tensorflow")
@pytest.mark.parametrize("name", backbones.APPLICATIONS)
def test_the_two_stages_make_up_the_keras_application(name):
    module, make, _, feature = backbones.APPLICATIONS[name]
    backbone = backbones.from_application(name, 32, weights=None)
    net = make(weights=None, include_top=name == "vgg16", pooling="avg", input_shape=(32, 32, 3))
    net = keras.Model(net.input, net.get_layer(feature).output)
    net.set_weights(backbone.early_stages.get_weights() + backbone.last_stage.get_weights())
    x = np.random.default_rng(0).uniform(0, 255, (1, 32, 32, 3)).astype("float32")
    actual = support.numpy(backbone.last_stage(backbone.early_stages(x)))
    expected = support.numpy(net(module.preprocess_input(x.copy())))
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)
