import json
import re

import figures
import finetune
import keras
import mnist
import numpy as np
import pytest
import resumable_fit
import support
from keras import layers
from photos import CLASSES, write_classes
from PIL import Image

from keras_fc.vision import backbones, image_batches, image_sources

pytestmark = pytest.mark.slow


def test_mnist_net_is_table_1():
    kernels = [w.shape for w in mnist.mnist_net().weights if len(w.shape) > 1]
    assert kernels == [(5, 5, 1, 32), (5, 5, 32, 64), (7 * 7 * 64, 1024), (1024, 10)]


@pytest.mark.slow
@support.only_on("torch")  # The other back ends take long to compile its twelve models.
def test_figures_example_saves_each_figure(tmp_path, monkeypatch):
    digits = (
        np.random.default_rng(0).integers(256, size=(10, 28, 28, 1), dtype="uint8"),
        np.arange(10),
    )
    monkeypatch.setattr(mnist, "few_digits", lambda: (digits, digits))
    figures.main(["--steps", "10", "--output", str(tmp_path)])
    assert {path.stem for path in tmp_path.glob("*.png")} == {
        "softmax",
        "training",
        "sparsity",
        "codes",
    }


def test_mnist_example_prints_a_table_and_saves_a_plot(tmp_path, capsys):
    (x, y), (x_test, y_test) = mnist.few_digits()
    assert np.bincount(y).tolist() == [100] * 10
    assert len(x_test) == 4000
    np.savez(tmp_path / "d.npz", x_train=x[::99], y_train=y[::99], x_test=x[:9], y_test=y[:9])
    mnist.main(["--npz", f"{tmp_path}/d.npz", "--steps", "1", "--plot", f"{tmp_path}/errors.png"])
    rows = re.findall(r"^(\w+) +[\d.]+%$", capsys.readouterr().out, re.MULTILINE)
    assert tuple(rows) == mnist.METHODS
    with Image.open(tmp_path / "errors.png") as plot:
        assert plot.size == (900, 600)


@pytest.fixture
def command(tmp_path, monkeypatch):
    """The start of a command line, with a small network in place of ResNet50."""

    def small_backbone(name, size, weights):
        early = [layers.Rescaling(1 / 64, -2), layers.Conv2D(4, 3), layers.BatchNormalization()]
        last = [layers.Conv2D(8, 3, activation="relu"), layers.BatchNormalization()]
        return backbones.Backbone(
            finetune.chain((size, size, 3), *early, name="early_stages"),
            finetune.chain((size - 2, size - 2, 4), *last, layers.GlobalAveragePooling2D()),
        )

    monkeypatch.setattr(backbones, "load", small_backbone)
    options = "--image-size 16 --optimizer adam --learning-rate 0.03 --batch-size 5 --head-epochs 1"
    return [str(write_classes(tmp_path / "photos")), *options.split()]


def saved(folder):
    return keras.models.load_model(folder / "model.keras")


def test_finetuning_with_everything_saves_a_plain_model_that_knows_the_classes(command, tmp_path):
    regularizers = "--weight-decay --dropout 0.1 --contraction --consistency --epochs 10"
    regularizers += " --precision mixed_float16"  # As on a GPU.
    result = finetune.main([*command, *regularizers.split(), "--output", str(tmp_path)])
    assert result["test_accuracy"] == 1
    model = saved(tmp_path)
    assert "keras_fc" not in model.to_json()
    names = json.loads((tmp_path / "class_names.json").read_text(encoding="utf-8"))
    paths = [tmp_path / "photos" / name / "photo 0.png" for name in CLASSES]
    crops = np.stack([image_sources.read_image(path, 18)[1:-1, 1:-1] for path in paths])
    assert [names[i] for i in model.predict_on_batch(crops).argmax(axis=1)] == list(CLASSES)
    for layer in backbones.all_layers(model):
        if isinstance(layer, layers.BatchNormalization):
            assert [set(weight) for weight in layer.get_weights()] == [{1}, {0}, {0}, {1}]


@support.only_on("jax")
def test_augmentation_leaves_the_step_compiled():
    model = finetune.chain((18, 18, 3), finetune.augmentation(16))
    model.compile("sgd", "mse")
    assert model.jit_compile


def test_finetuning_with_the_recipe(command, tmp_path):
    finetune.main([*command, "--recipe", "--epochs", "3", "--output", str(tmp_path)])
    *_, last_epoch = json.loads((tmp_path / "finetuning/log.json").read_text())
    assert last_epoch["consistency_strength"] > 0
    with pytest.raises(SystemExit):
        finetune.parse([*command, "--recipe", "--contraction"])


def test_an_interrupted_run_resumes_and_other_settings_are_refused(command, tmp_path, monkeypatch):
    command += ["--last-stage", "--cache", str(tmp_path / "cache"), "--consistency"]
    command += ["--epochs", "3", "--output"]
    finetune.main([*command, str(tmp_path / "unbroken")])

    def save_and_stop(model, path, save=keras.Model.save_weights):
        save(model, path)
        if path.name == "epoch-3.weights.h5":
            path.write_bytes(b"half a file")
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(keras.Model, "save_weights", save_and_stop)
        with pytest.raises(KeyboardInterrupt):
            finetune.main([*command, str(tmp_path / "resumed")])
    with pytest.raises(SystemExit, match="holds a run with other dropout"):
        finetune.main([*command, str(tmp_path / "resumed"), "--dropout"])
    finetune.main([*command, str(tmp_path / "resumed")])

    runs = [tmp_path / "resumed", tmp_path / "unbroken"]
    resumed, unbroken = (json.loads((run / "finetuning/log.json").read_text()) for run in runs)
    assert [row["loss"] for row in resumed] == pytest.approx([row["loss"] for row in unbroken])
    for ours, theirs in zip(*(saved(run).get_weights() for run in runs), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


def test_training_ends_with_the_epoch_that_validates_best(tmp_path):
    model = support.compiled(support.plain_net())
    scores, kernels = iter([0.2, 0.9, 0.5]), []

    def evaluate(*_, **__):
        kernels.append(model.get_weights()[0])
        return {"accuracy": next(scores)}

    model.evaluate = evaluate
    x, y = support.data()
    batches = image_batches.Batches(image_batches.Source(lambda i, _: x[i], y, ""), 4)
    result = resumable_fit.fit(model, lambda _: batches, batches, 3, tmp_path)
    assert (result["epoch"], result["val_accuracy"]) == (2, 0.9)
    np.testing.assert_array_equal(model.get_weights()[0], kernels[1])
    assert not np.allclose(kernels[1], kernels[2])


def test_regularizers_without_a_value_take_the_papers():
    args = finetune.parse(["x", "--network", "vgg16", "--contraction", "--weight-decay"])
    assert (args.contraction, args.weight_decay, args.dropout) == (1e-2, 5e-4, None)
    assert (args.optimizer, args.learning_rate, args.batch_size) == ("sgd", 1e-3, 64)


def test_augmentation_takes_the_central_crop_outside_training():
    x = np.random.default_rng(0).uniform(0, 255, (2, 250, 250, 3)).astype("float32")
    augmentation = finetune.augmentation(224)
    np.testing.assert_array_equal(
        support.numpy(augmentation(x, training=False)), x[:, 13:-13, 13:-13]
    )
    assert not np.allclose(support.numpy(augmentation(x, training=True)), x[:, 13:-13, 13:-13])


@pytest.mark.parametrize("name", backbones.APPLICATIONS)
def test_the_two_stages_make_up_the_keras_application(name):
    module, make, _, feature = backbones.APPLICATIONS[name]
    backbone = backbones.load(name, 32, weights=None)
    net = make(weights=None, include_top=name == "vgg16", pooling="avg", input_shape=(32, 32, 3))
    net = keras.Model(net.input, net.get_layer(feature).output)
    net.set_weights(backbone.early_stages.get_weights() + backbone.last_stage.get_weights())
    x = np.random.default_rng(0).uniform(0, 255, (1, 32, 32, 3)).astype("float32")
    actual = support.numpy(backbone.last_stage(backbone.early_stages(x)))
    expected = support.numpy(net(module.preprocess_input(x.copy())))
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)
