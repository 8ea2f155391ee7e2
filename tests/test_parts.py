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
