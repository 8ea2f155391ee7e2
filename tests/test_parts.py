"""The interface of parts, as a user's own part meets it."""

import keras
import numpy as np
import pytest
import support
from keras import layers, ops
from networks import X, Y
from support import compiled, fit, numpy

import keras_fc
from keras_fc.parts import Contraction, Part


@keras.saving.register_keras_serializable("tests")
class Everything(Part):
    """Doubles the feature, pulls its mean toward the label's id, and counts samples."""

    needs_labels = True
    log_names = ("total",)

    def __init__(self, factor=1.0, **kwargs):
        super().__init__(**kwargs)
        self.factor = factor
        self.events = []

    def build(self, input_shape):
        self.total = self.add_state("total")

    def transform(self, value, index):
        return self.factor * value

    def loss(self, batch):
        ids = ops.matmul(batch.labels.probabilities, ops.arange(3, dtype="float32"))
        return self.strength_weight * ops.mean(ids * ops.mean(batch.feature, axis=1))

    def update(self, batch):
        self.total.assign_add(ops.sum(batch.labels.probabilities))
        return {"total": ops.convert_to_tensor(self.total)}

    def on_fit_begin(self, run):
        self.events.append("begin")

    def on_epoch_end(self, run, epoch):
        self.events.append((epoch, float(numpy(self.total))))
        run.model.get_layer("head").bias.assign(np.zeros(3))


@keras.saving.register_keras_serializable("tests")
class DecayToStart(Part):
    """Needs no feature, only the model's weights."""

    def listen(self, network):
        return []

    def build(self, input_shape):
        kernel = self.network.model.get_layer("fc").kernel
        self.start = self.add_state("start", kernel.shape)
        self.start.assign(ops.copy(kernel))

    def loss(self, batch):
        offsets = self.network.model.get_layer("fc").kernel - self.start
        return self.strength_weight * ops.sum(offsets**2)


@pytest.mark.release
def test_each_method_of_a_part_acts_where_it_should(tmp_path):
    net, part = support.plain_net(), Everything(2.0, strength=0.5)
    w1, b1, w2, b2 = (w.astype("float64") for w in net.get_weights())
    model = compiled(keras_fc.regularize(net, parts=[part]))
    history = fit(model, X, Y, validation_data=(X, Y))

    hidden = np.maximum(X @ w1 + b1, 0)
    logits = 2 * hidden @ w2 + b2
    errors = (np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True) - np.eye(3)[Y]) / len(X)
    slopes = (2 * errors @ w2.T + 0.5 * Y[:, None] / hidden.size) * (hidden > 0)
    expected = w1 - support.LEARNING_RATE * X.T @ slopes
    np.testing.assert_allclose(net.get_weights()[0], expected, atol=1e-6)
    assert history["everything_loss"] == pytest.approx([0.5 * np.mean(Y * hidden.mean(axis=1))])
    assert (history["everything_total"], part.events) == ([12], ["begin", (0, 12)])
    # Validation sees no transform, and does see what the end of the epoch did.
    assert history["val_task_loss"] == pytest.approx([compiled(net).evaluate(X, Y, verbose=0)])
    assert "val_everything_total" not in history

    model.set_strengths(everything=0.25)
    model.save(tmp_path / "model.keras")
    (loaded,) = keras.models.load_model(tmp_path / "model.keras").parts
    assert (loaded.factor, loaded.strength, numpy(loaded.total)) == (2.0, 0.25, 12)


@pytest.mark.release
def test_a_part_on_the_models_weights_trains_and_loads(tmp_path):
    net, plain = support.plain_net(), compiled(support.plain_net())
    start = net.get_weights()[0]
    model = compiled(keras_fc.regularize(net, parts=[DecayToStart(strength=2.0)]))
    fit(model, X, Y)
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    plain.set_weights(before := net.get_weights())
    fit(plain, X, Y)
    expected = plain.get_weights()[0] - support.LEARNING_RATE * 4 * (before[0] - start)
    for trained in (model, loaded):
        fit(trained, X, Y)
        np.testing.assert_allclose(trained.get_weights()[0], expected, atol=1e-6)


@pytest.mark.release
def test_the_end_of_fit_comes_after_early_stopping_and_can_read_any_number_of_classes():
    class Reads(Part):
        def on_fit_end(self, run):
            (self.samples,) = run.read(self.features, run.task.space)
            run.model.get_layer("head").bias.assign(np.arange(3.0))

    net, part, seen = support.plain_net(), Reads(), []
    keep = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: seen.append(keep.model.get_weights())
    )
    stop = keras.callbacks.EarlyStopping("loss", mode="max", patience=1, restore_best_weights=True)
    fit(compiled(keras_fc.regularize(net, parts=[part])), X, Y, epochs=5, callbacks=[keep, stop])
    (w1, b1, *_), _ = seen
    np.testing.assert_allclose(part.samples.features[0], np.maximum(X @ w1 + b1, 0), atol=1e-6)
    np.testing.assert_array_equal(part.samples.probabilities, np.eye(3)[Y])
    np.testing.assert_array_equal(net.get_weights()[-1], np.arange(3))


def test_a_transform_acts_after_a_frozen_backbone():
    class Zeroes(Part):
        def transform(self, value, index):
            return 0 * value

    net = support.plain_net()
    net.get_layer("fc").trainable = False
    kernel = net.get_weights()[2]
    history = fit(compiled(keras_fc.regularize(net, parts=[Zeroes()])), X, Y)
    assert history["loss"] == pytest.approx([np.log(3)])
    np.testing.assert_array_equal(net.get_weights()[2], kernel)


def test_a_renamed_part_keeps_its_state_and_any_other_is_told_of_the_loss(tmp_path):
    model = compiled(keras_fc.regularize(support.plain_net(), parts=[Everything(strength=0.5)]))
    fit(model, X, Y)
    compiled(model).save_weights(path := tmp_path / "a.weights.h5")
    renamed = type("Renamed", (Everything,), {})(strength=0.1)
    with pytest.warns(UserWarning, match="class `Everything`.* loaded into its `Renamed`"):
        compiled(keras_fc.regularize(support.plain_net(), parts=[renamed])).load_weights(path)
    assert (renamed.strength, numpy(renamed.total)) == (0.5, 12)
    other = DecayToStart(strength=0.1)
    with pytest.warns(UserWarning, match="class `Everything`.* not loaded"):
        compiled(keras_fc.regularize(support.plain_net(), parts=[other])).load_weights(path)
    assert other.strength == 0.1


def test_the_manual_lists_every_public_name_of_a_part():
    page = (support.ROOT / "docs" / "parts.md").read_text(encoding="utf-8")
    names = {*dir(Part()), *Part.__annotations__} - set(dir(keras.Layer()))
    assert {name for name in names if name[0] != "_" and f"`{name}" not in page} == set()


def test_a_loss_is_a_pure_function_of_the_batch_and_the_state():
    model = support.with_recipe(keras_fc.recipe())
    fit(model, *support.learnable(), batch_size=8)
    part, seen = model.parts[2], []
    measure = part.measure
    part.measure = lambda batch: seen.append(batch) or measure(batch)
    model(X, labels=Y, training=True)
    before = model.get_weights()
    values = {float(numpy(part.loss(measure(seen[0])))) for _ in range(3)}
    assert len(values) == 1
    assert values.pop() > 0
    np.testing.assert_equal(model.get_weights(), before)


@pytest.mark.parametrize("kept", [(), (0,), (1, 2), (3,), (3, 2, 1, 0)], ids=str)
def test_any_share_of_the_recipe_trains_and_saves(kept):
    parts = keras_fc.recipe()
    model = compiled(keras_fc.regularize(support.plain_net(), parts=[parts[n] for n in kept]))
    first, last = fit(model, *support.learnable(), epochs=2, batch_size=8)["task_loss"]
    assert last < first
    copy = keras_fc.RegularizedModel.from_config(model.get_config())
    assert [part.get_config() for part in copy.parts] == [part.get_config() for part in model.parts]


def test_every_constant_is_in_the_config():
    for part in keras_fc.recipe():
        config = part.get_config()
        changed = {key: 0.125 for key, value in config.items() if isinstance(value, float)}
        assert changed
        assert type(part).from_config({**config, **changed}).get_config() == {**config, **changed}


def test_a_transform_keeps_the_mask():
    steps = [layers.Embedding(5, 3, mask_zero=True, name="words"), layers.GlobalAveragePooling1D()]
    net = keras.Sequential(
        [keras.Input((4,), dtype="int32"), *steps, layers.Dense(3, use_bias=False)]
    )
    model = keras_fc.regularize(net, parts=[Everything(2.0, strength=0.0, layer="words")])
    model.parts[0].loss = lambda batch: ops.zeros(())
    x = np.array([[1, 2, 0, 0], [3, 0, 0, 0]])
    outputs = model(x, labels=np.array([0, 1]), training=True)
    np.testing.assert_allclose(numpy(outputs), 2 * numpy(net(x)), atol=1e-6)


def test_bad_lists_are_refused():
    used = keras_fc.regularize(support.plain_net()).parts
    for options, error, message in [
        ({"parts": used}, ValueError, "serves one model"),
        ({"parts": Contraction()}, TypeError, "must be a list"),
        ({"parts": [keras_fc.FeatureContraction()]}, TypeError, "must be a list"),
        ({"parts": [Contraction(), Contraction()]}, ValueError, "each loss once"),
        ({"parts": [], "contraction": 1.0}, ValueError, "to the parts themselves"),
    ]:
        with pytest.raises(error, match=message):
            keras_fc.regularize(support.plain_net(), **options)
