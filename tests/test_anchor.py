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


def test_updates_over_several_calls_of_fit_match_the_oracle():
    model, weights = frozen(), np.linspace(0.5, 2, 24)
    fit(model, support.Batches([(X, Y, weights)]))
    w1, b1, *solved = model.model.get_weights()
    h = np.c_[np.maximum(X @ w1 + b1, 0), np.ones(24)]
    head = solved = np.vstack(solved).astype("float64")
    model.optimizer.learning_rate = 0.5
    others = (Y + 1) % 3  # They draw the head well away.
    for _ in range(4):
        history = fit(model, support.Batches([(X, others, weights)]))
        odds, drift = np.exp(h @ head), h @ (head - solved)
        errors = (
            odds / odds.sum(axis=1, keepdims=True) - np.eye(3)[others] + 0.1 * np.clip(drift, -1, 1)
        )
        head = head - 0.5 * h.T @ (weights[:, None] * errors) / 24
    assert np.abs(drift).max() > 1 > np.abs(drift).min()
    np.testing.assert_allclose(np.vstack(model.model.get_weights()[2:]), head, atol=2e-4)
    huber = np.where(np.abs(drift) < 1, drift**2 / 2, np.abs(drift) - 0.5).sum(axis=1)
    assert history["anchor_loss"] == pytest.approx([0.1 * np.mean(weights * huber)], rel=1e-3)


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
