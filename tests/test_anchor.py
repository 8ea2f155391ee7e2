"""The anchor holds a solved head while nothing else trains, and only then."""

import keras
import numpy as np
import pytest
import support
from support import compiled, fit, learnable

import keras_fc

X, Y = learnable(24)


def frozen(rate=0.0):
    net = support.plain_net()
    net.get_layer("fc").trainable = False
    model = keras_fc.regularize(net, parts=keras_fc.recipe()[:2])
    return compiled(model, optimizer=keras.optimizers.SGD(rate))


def cross_entropy_of_the_next_class(y, logits):
    others = keras.ops.mod(keras.ops.cast(y, "int32") + 1, 3)
    return keras.losses.sparse_categorical_crossentropy(others, logits, from_logits=True)


def test_updates_over_several_calls_of_fit_match_the_oracle():
    model, weights = frozen(), np.linspace(0.5, 2, 24)
    model.compile(keras.optimizers.SGD(0.0), cross_entropy_of_the_next_class)
    fit(model, X, Y, sample_weight=weights)
    w1, b1, *solved = model.model.get_weights()
    h = np.c_[np.maximum(X @ w1 + b1, 0), np.ones(24)]
    head = solved = np.vstack(solved).astype("float64")
    model.optimizer.learning_rate = 0.5
    others = (Y + 1) % 3  # They draw the head well away.
    for _ in range(4):
        history = fit(model, X, Y, sample_weight=weights)
        odds, drift = np.exp(h @ head), h @ (head - solved)
        errors = (
            odds / odds.sum(axis=1, keepdims=True) - np.eye(3)[others] + 0.1 * np.clip(drift, -1, 1)
        )
        head = head - 0.5 * h.T @ (weights[:, None] * errors) / 24
    assert np.abs(drift).max() > 1 > np.abs(drift).min()
    np.testing.assert_allclose(np.vstack(model.model.get_weights()[2:]), head, atol=2e-4)
    huber = np.where(np.abs(drift) < 1, drift**2 / 2, np.abs(drift) - 0.5).sum(axis=1)
    assert history["anchor_loss"] == pytest.approx([0.1 * np.mean(weights * huber)], rel=1e-3)


def head_of(model):
    return np.vstack(model.model.get_weights()[2:])


@pytest.mark.parametrize("data", [(X, Y), (support.Batches(support.batches(X, Y, 8)),)])
@pytest.mark.parametrize("optimizer", ["SGD", "AdamW"])
def test_no_rate_leaves_a_worse_head_than_the_solved_one(data, optimizer):
    model, seen = compiled(frozen(), optimizer=getattr(keras.optimizers, optimizer)(30.0)), []
    solved = keras_fc.strip(model)
    keras_fc.fit_head(compiled(solved), X, Y)
    watch = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(head_of(model)))
    history = fit(model, *data, epochs=3, callbacks=[watch], validation_data=(X, Y))
    np.testing.assert_allclose(seen, [np.vstack(solved.get_weights()[2:])] * 3, atol=1e-3)
    assert history["val_loss"] == pytest.approx([solved.evaluate(X, Y, verbose=0)] * 3, abs=1e-3)


def test_a_loss_that_the_solver_does_not_know_still_moves_the_head():
    heads = []
    for rate in (0.0, 0.5):
        keras.utils.set_random_seed(0)
        model = frozen()
        loss = keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.5)
        model.compile(keras.optimizers.SGD(rate), loss)
        assert "anchor_loss" in fit(model, X, np.eye(3)[Y])
        heads.append(head_of(model))
    assert np.abs(heads[0] - heads[1]).max() > 0.01


@pytest.mark.parametrize(
    ("again", "holds"),
    [
        ({}, True),
        ({"y": np.r_[Y[:-1], (Y[-1] + 1) % 3]}, False),
        ({"sample_weight": np.r_[np.ones(23), 2]}, False),
        ({"class_weight": {0: 2.0, 1: 1.0, 2: 1.0}}, False),
        ({"validation_split": 0.25}, False),
    ],
)
def test_a_later_fit_is_held_only_on_the_same_arrays(again, holds):
    model = frozen(0.1)
    fit(model, X, Y)
    before = head_of(model)
    fit(model, **{"x": X, "y": Y} | again)
    assert np.array_equal(head_of(model), before) == holds


@pytest.mark.parametrize(
    ("planned", "initial_epoch", "holds"), [(2, 1, True), (2, 0, False), (1, 1, False)]
)
def test_a_later_stream_is_held_only_if_it_resumes_a_run(planned, initial_epoch, holds):
    model, stream = frozen(0.1), support.Batches(support.batches(X, Y, 8))
    stop = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: setattr(model, "stop_training", True)
    )
    fit(model, stream, epochs=planned, callbacks=[stop])
    before = head_of(model)
    fit(model, stream, initial_epoch=initial_epoch, epochs=2)
    assert np.array_equal(head_of(model), before) == holds


def thaw(model):
    model.get_layer("fc").trainable = True
    compiled(model)


def replace_the_head(model):
    keras_fc.fit_head(model, X, (Y + 1) % 3)


@pytest.mark.parametrize("change", [thaw, replace_the_head])
def test_it_lets_go(change):
    model = frozen(support.LEARNING_RATE)
    assert "anchor_loss" in fit(model, X, Y, batch_size=8)
    change(model)
    plain = compiled(keras_fc.strip(model))
    assert "anchor_loss" not in fit(model, X, Y, batch_size=8)
    fit(plain, X, Y, batch_size=8)
    for ours, theirs in zip(model.model.get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_it_holds_no_head_that_has_seen_only_a_share_of_the_data():
    model = frozen(0.1)
    assert "anchor_loss" in fit(model, X[:12], Y[:12])
    assert "anchor_loss" not in fit(model, X[12:], Y[12:])
    for steps, holds in [(None, True), (1, False)]:
        stream = (batch for batch in support.batches(X, Y, 12))
        assert ("anchor_loss" in fit(frozen(0.1), stream, steps_per_epoch=steps)) == holds


@pytest.mark.release
def test_it_holds_after_a_checkpoint(tmp_path):
    model, resumed = frozen(0.5), frozen(0.5)
    save = keras.callbacks.ModelCheckpoint(tmp_path / "a.weights.h5", save_weights_only=True)
    fit(model, X, Y, batch_size=8, callbacks=[save])
    resumed.optimizer.build(resumed.trainable_variables)
    resumed.load_weights(tmp_path / "a.weights.h5")
    expected = fit(model, X, Y, batch_size=8)["anchor_loss"]
    assert fit(resumed, X, Y, batch_size=8)["anchor_loss"] == pytest.approx(expected)
    assert expected[0] > 0
