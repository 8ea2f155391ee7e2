import json
import signal
from pathlib import Path

import keras
import numpy as np
import pytest
import support
from saved_models import record as record_models
from support import fit
from test_regularize import Subclassed, built

import keras_fc

pytestmark = pytest.mark.release

SAVED_MODELS = sorted(Path(__file__).parent.glob("saved_models/format_*/*.keras"))
SAVED_MODELS += sorted(Path(__file__).parent.glob("saved_models/format_*/*.weights.h5"))


def release(version):
    return [int(part) for part in version.split(".")[:2]]


def with_adam(model):
    return support.compiled(model, optimizer=keras.optimizers.Adam(0.05))


def assert_same_state(model, other):
    for ours, theirs in zip(
        model.weights + model.optimizer.variables,
        other.weights + other.optimizer.variables,
        strict=True,
    ):
        np.testing.assert_allclose(support.numpy(ours), support.numpy(theirs), atol=1e-6)


class Unnamed(keras.Model):
    """Its layers come into being late, with new names each time."""

    def build(self, input_shape):
        self.stack = [keras.layers.Dense(units, activation="relu") for units in (4, 6, 3)]
        self.call(keras.KerasTensor(input_shape))

    def call(self, x):
        for layer in self.stack:
            x = layer(x)
        return x


def sharing_its_optimizer():
    net = with_adam(support.plain_net())
    return support.compiled(keras_fc.regularize(net, contraction=1.0), optimizer=net.optimizer)


def lazily_built():
    net = keras.Sequential(support.net_with_layers().layers)
    return with_adam(keras_fc.RegularizedModel(net))


MODELS = {
    "layers": lambda: with_adam(support.regularized("layers")),
    "regularize": lambda: with_adam(support.regularized()),
    "recipe": lambda: with_adam(support.with_recipe()),
    "subclassed": lambda: with_adam(keras_fc.regularize(built(Unnamed()))),
    "compiled inside": lambda: with_adam(keras_fc.regularize(with_adam(built(Subclassed())))),
    "shared optimizer": sharing_its_optimizer,
    "lazily built": lazily_built,
}


@pytest.mark.filterwarnings("error:.*Skipping variable loading")
@pytest.mark.parametrize("kind", MODELS)
def test_training_goes_on_from_a_checkpoint_as_if_unbroken(kind, tmp_path):
    model = MODELS[kind]()
    x, y = support.data()
    fit(model, x, y, callbacks=[keras.callbacks.ModelCheckpoint(tmp_path / "model.keras")])
    custom_objects = {"Unnamed": Unnamed} if kind == "subclassed" else None
    loaded = keras.models.load_model(tmp_path / "model.keras", custom_objects)
    assert fit(loaded, x, y)["loss"] == pytest.approx(fit(model, x, y)["loss"])
    assert_same_state(loaded, model)


@pytest.mark.filterwarnings("error:.*Skipping variable loading")
@pytest.mark.parametrize("path", SAVED_MODELS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_models_saved_by_any_back_end_and_release_open_whole(path):
    stem = path.name.removesuffix(".weights.h5").removesuffix(".keras")
    record = json.loads(path.with_name(f"{stem}.json").read_text())
    name, _, saved_by = stem.split("-")
    is_readable = release(saved_by.removeprefix("keras")) <= release(keras.version())
    if path.suffix == ".keras" and is_readable:
        model = keras.models.load_model(path)
    else:  # Keras can't read its own later configs, but weights are enough.
        model = with_adam(record_models.MODELS[name]())
        if name == "shared":
            support.compiled(model.model, optimizer=model.optimizer)
        model.optimizer.build(model.trainable_variables)
        model.load_weights(path)
    model.jit_compile = support.BACKEND == "jax"  # Keras carries JAX's choice over to PyTorch.
    # By value, since a subclassed model names its layers anew.
    assert {kind: sorted(found.values()) for kind, found in model.get_strengths().items()} == {
        kind: sorted(saved.values()) for kind, saved in record["strengths"].items()
    }
    # Later epochs depend on the optimizer's state too.
    history = fit(model, *support.data(), epochs=3)
    assert history == {k: pytest.approx(v, rel=1e-4) for k, v in record["losses"].items()}


@pytest.mark.filterwarnings("error:.*Skipping variable loading")
@pytest.mark.parametrize(
    ("name", "options"), [("recipe", {}), ("square", {"consistency": 0.05})], ids=str
)
def test_a_checkpoint_of_format_3_opens_in_the_same_line_of_code_today(name, options):
    (path,) = Path(__file__).parent.glob(f"saved_models/format_3/{name}-jax-*.weights.h5")
    saved = keras.models.load_model(str(path).replace(".weights.h5", ".keras"))
    model = with_adam(keras_fc.regularize(record_models.MODELS[name]().model, **options))
    model.optimizer.build(model.trainable_variables)
    model.load_weights(path)
    x, y = support.data()
    for of in (lambda model: model, keras_fc.feature_extractor):
        np.testing.assert_allclose(support.numpy(of(model)(x)), support.numpy(of(saved)(x)))
    for ours, theirs in zip(model.optimizer.variables, saved.optimizer.variables, strict=True):
        np.testing.assert_array_equal(support.numpy(ours), support.numpy(theirs))
    model.optimizer.learning_rate = 0.0
    fit(model, x, y)
    np.testing.assert_equal(model.model.get_weights(), saved.model.get_weights())


@pytest.mark.filterwarnings("error::UserWarning", "ignore:Explicitly requested dtype int64")
@pytest.mark.parametrize(
    "path",
    sorted(Path(__file__).parent.glob("saved_models/format_4/frozen/*.json")),
    ids=lambda path: path.stem,
)
def test_files_that_hold_an_anchor_open_without_it_and_train_on(path):
    record, (x, y) = json.loads(path.read_text()), support.learnable()
    net = support.plain_net()
    net.get_layer("fc").trainable = False
    models = [with_adam(keras_fc.regularize(net))]
    models[0].optimizer.build(net.trainable_variables)
    models[0].load_weights(path.with_suffix(".weights.h5"))
    if release(path.stem.partition("keras")[2]) <= release(keras.version()):
        models.append(keras.models.load_model(path.with_suffix(".keras")))
        assert [part.name for part in models[1].parts] == ["solved_head", "consistency", "noise"]
    for model in models:
        model.jit_compile = support.BACKEND == "jax"
        found = {
            "logits": model(x[:4]),
            "codes": keras_fc.feature_extractor(model)(x[:4]),
            "iterations": model.optimizer.iterations,
            "last_moment": model.optimizer.variables[-1],
        }
        for name, expected in record.items():
            np.testing.assert_allclose(support.numpy(found[name]), expected, atol=1e-5)
        fit(model, x, (y + 1) % 3)
        assert np.abs(support.numpy(model(x[:4])) - record["logits"]).max() > 0.01


def test_an_extractor_of_format_3_opens_whole():
    (path,) = Path(__file__).parent.glob("saved_models/format_3/extractors/*.keras")
    codes = keras.models.load_model(path)(support.data()[0])
    expected = json.loads(path.with_suffix(".json").read_text())
    np.testing.assert_allclose(support.numpy(codes), expected, atol=1e-6)


def test_each_format_has_a_record():
    version = support.regularized().get_config()["format_version"]
    folders = {path.parent.name for path in SAVED_MODELS}
    assert folders == {f"format_{number}" for number in range(1, version + 1)}


def test_a_later_format_is_refused():
    config = {**support.regularized().get_config(), "format_version": 99}
    with pytest.raises(ValueError, match="upgrade it. Received: format_version=99"):
        keras_fc.RegularizedModel.from_config(config)


def train_with_backups(folder, kill_in_epoch=None):
    keras.utils.set_random_seed(0)
    parts = [*keras_fc.recipe(), keras_fc.parts.Contraction(0.7)]
    parts.append(keras_fc.parts.Consistency(0.2, name="fixed"))
    model = with_adam(keras_fc.regularize(support.plain_net(), parts=parts))

    class Schedule(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.epoch = epoch
            if epoch == 1:
                self.model.set_strengths(contraction=3.0)

        def on_train_batch_end(self, batch, logs=None):
            if self.epoch == kill_in_epoch:
                signal.raise_signal(signal.SIGKILL)

    callbacks = [Schedule(), keras.callbacks.BackupAndRestore(str(folder))]
    return model, fit(model, *support.learnable(), batch_size=8, epochs=4, callbacks=callbacks)


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_end_of_an_unbroken_one(tmp_path):
    script = "import sys, test_saving; test_saving.train_with_backups(sys.argv[1], 2)"
    support.finish(support.start_python("-c", script, tmp_path / "killed"), -signal.SIGKILL)
    resumed, history = train_with_backups(tmp_path / "killed")
    unbroken, _ = train_with_backups(tmp_path / "unbroken")
    assert len(history["loss"]) == 2
    assert_same_state(resumed, unbroken)
