"""The recipe's contraction in fine-tuning, against an oracle and in the cases that it guards."""

import keras
import numpy as np
import pytest
import support
from keras import layers
from support import compiled, fit, learnable, numpy

import keras_fc
from keras_fc.parts import AdaptiveContraction

X, Y = learnable(48)
LEARNING_RATE = support.LEARNING_RATE


def pretrained(units=3, activation=None, *between, scale=4.0, **head):
    """Returns a network whose head separates the classes with a wide margin."""
    last = layers.Dense(units, activation, name="head", **head)
    net = keras.Sequential([keras.Input((5,)), layers.Dense(7, "relu", name="fc"), *between, last])
    rng = np.random.default_rng(0)
    kernel = scale * (np.eye(7, 3) if units == 3 else np.eye(7, 1) - np.eye(7, 1, -1))
    values = [np.eye(5, 7), np.zeros(7), kernel, np.zeros(units)]
    net.set_weights([value + rng.normal(0, 0.2, value.shape) for value in values])
    return net


def oracle(weights, x, y, epochs, strength=3.0, head_share=0.007, floor=0.1):
    """Trains by SGD on batches of 16. Returns the weights, and the last factor on the logits."""
    w1, b1, w2, b2 = (w.astype("float64") for w in weights)
    is_sigmoid = w2.shape[1] == 1
    labels = y[:, None] * 1.0 if is_sigmoid else np.eye(3)[y]

    def margin(logits, q):
        if is_sigmoid:
            return np.mean((2 * q - 1) * logits)
        return np.mean(np.sum(q * logits - (1 - q) * logits / 2, axis=1))

    first = np.maximum(x @ w1 + b1, 0)
    size, target = np.mean(first**2), margin(first @ w2 + b2, labels)
    factor = least = min(3.5 / target, 1)
    running = factor * target
    columns = np.hstack([-w2, w2]) / 2 if is_sigmoid else w2 - w2.mean(axis=1, keepdims=True)
    weight = min(strength / size, head_share * 7 * np.mean(np.sum((factor * columns) ** 2, axis=0)))
    for _ in range(epochs):
        for inputs, q in support.batches(x, labels, 16):
            z = np.maximum(inputs @ w1 + b1, 0)
            logits = factor * (z @ w2 + b2)
            odds = np.exp(logits)
            errors = factor * (odds / (is_sigmoid + odds.sum(axis=1, keepdims=True)) - q) / 16
            kept = np.clip(margin(logits, q) / (least * target), 0, 1)
            pull = kept**2 * weight * z / z.size * (np.mean(z**2) > floor * size)
            slopes = (errors @ w2.T + pull) * (z > 0)
            running += (margin(logits, q) - running) * 16 / (16 + 128)
            w1, b1 = w1 - LEARNING_RATE * inputs.T @ slopes, b1 - LEARNING_RATE * slopes.sum(axis=0)
            w2, b2 = w2 - LEARNING_RATE * z.T @ errors, b2 - LEARNING_RATE * errors.sum(axis=0)
        last, factor = factor, np.clip(running / target, least, 1)
        w2, b2 = w2 * last / factor, b2 * last / factor
    return [w1, b1, w2, b2], last


def assert_close(weights, expected, atol=3e-5):
    for ours, theirs in zip(weights, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=atol)


@pytest.mark.release
@pytest.mark.parametrize(
    "settings",
    [{}, {"strength": 0.01}, {"strength": 9.0, "head_share": 9.0, "floor": 0.7}],
    ids=["bound by the head", "bound by the strength", "at the floor"],
)
def test_updates_and_calibration(settings):
    net = pretrained()
    expected, factor = oracle(net.get_weights(), X, Y, 3, **settings)
    model = compiled(keras_fc.regularize(net, parts=[AdaptiveContraction(**settings)]))
    history = fit(model, X, Y, batch_size=16, epochs=3, validation_data=(X, Y))
    assert_close(net.get_weights(), expected)
    assert factor < 0.7
    assert history["adaptive_contraction_factor"][-1] == pytest.approx(factor, rel=1e-4)
    assert history["val_loss"][-1] == pytest.approx(compiled(net).evaluate(X, Y, verbose=0))


def test_a_sigmoid_unit():
    x, y = X[Y < 2][:32], 1 - Y[Y < 2][:32]
    net = pretrained(1, "sigmoid")
    expected, factor = oracle(net.get_weights(), x, y, 3)
    model = compiled(keras_fc.regularize(net, parts=[AdaptiveContraction()]), "bce")
    fit(model, x, y, batch_size=16, epochs=3)
    assert factor < 1
    assert_close(net.get_weights(), expected, 1e-3)


@pytest.mark.release
def test_it_starts_when_layers_thaw_and_goes_on_through_later_fits_and_files(tmp_path):
    net = pretrained()
    net.get_layer("fc").trainable = False
    model = compiled(keras_fc.regularize(net, parts=[AdaptiveContraction()]))
    assert "adaptive_contraction_loss" not in fit(model, X, Y)
    net.get_layer("fc").trainable = True
    expected, _ = oracle(net.get_weights(), X, Y, 3)
    fit(compiled(model), X, Y, batch_size=16)
    model.save(tmp_path / "model.keras")
    model = keras.models.load_model(tmp_path / "model.keras")
    for _ in range(2):
        fit(model, X, Y, batch_size=16)
    assert_close(model.model.get_weights(), expected)


def test_dropout_before_the_head_does_not_strengthen_it():
    losses = []
    for between in ([], [layers.Dropout(0.8)]):
        model = keras_fc.regularize(pretrained(3, None, *between), parts=[AdaptiveContraction()])
        history = fit(compiled(model, optimizer=keras.optimizers.SGD(0.0)), X, Y)
        losses += history["adaptive_contraction_loss"]
    assert 0 < losses[1] < 1.5 * losses[0]  # Dropout raises the mean square five times.


def test_no_strength_collapses_the_feature():
    sizes = []
    for floor in (0.0, 0.2):
        net, part = pretrained(), AdaptiveContraction(1e3, head_share=1e3, floor=floor)
        feature = keras.Model(net.inputs[0], net.get_layer("fc").output)
        first = np.mean(numpy(feature(X)) ** 2)
        model = compiled(
            keras_fc.regularize(net, parts=[part]), optimizer=keras.optimizers.Adam(0.01, 0.5)
        )
        fit(model, X, Y, batch_size=48, epochs=150)
        sizes.append(np.mean(numpy(feature(X)) ** 2) / first)
    assert sizes[0] < 0.1
    assert sizes[1] > 0.15


def from_scratch():
    net = pretrained()
    net.get_layer("fc").set_weights(support.plain_net().get_layer("fc").get_weights())
    net.get_layer("fc").bias.assign(np.zeros(7))
    return net


def with_a_frozen_head():
    net = pretrained()
    net.get_layer("head").trainable = False
    return net


@pytest.mark.parametrize(
    ("make", "loss"),
    [
        (from_scratch, None),
        (with_a_frozen_head, None),
        (lambda: pretrained(kernel_regularizer="l2"), None),
        (lambda: pretrained(scale=-4.0), None),
        (pretrained, "categorical_hinge"),
    ],
    ids=["from scratch", "frozen head", "penalized head", "wrong head", "another loss"],
)
def test_where_it_does_not_apply_training_is_the_plain_models(make, loss):
    model = compiled(keras_fc.regularize(make(), parts=[AdaptiveContraction()]), loss)
    plain = compiled(keras_fc.strip(model), loss)
    for trained in (model, plain):
        for _ in range(2 if make is from_scratch else 1):
            fit(trained, X, Y if loss is None else np.eye(3)[Y], batch_size=16)
    assert_close(model.model.get_weights(), plain.get_weights())


def test_a_step_that_overflows_leaves_no_trace():
    keras.config.set_dtype_policy("mixed_float16")
    model = compiled(keras_fc.regularize(pretrained(), parts=[AdaptiveContraction()]))
    assert "adaptive_contraction_loss" in fit(model, X, Y)
    before = model.get_weights()
    assert not np.isfinite(model.train_on_batch(X * 1e6, Y))
    np.testing.assert_equal(model.get_weights(), before)
