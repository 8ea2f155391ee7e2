"""The default start of `A` is safe at any scale of feature, and a given one is exact."""

import keras
import numpy as np
import oracle
import pytest
import support
from keras import layers
from support import numpy

import keras_fc

X, Y = support.data(8)
NORM = np.sqrt(np.mean(np.sum(X**2, axis=1)))


def loss_of(layer, x):
    layer(x.astype("float32"), labels=Y, training=True)
    return numpy(layer.losses[0])


@pytest.mark.parametrize(("norm", "scale"), [(0.01, 1), (5, 1), (27.5, 0.1), (25_002.5, 1e-4)])
def test_the_first_training_batch_sets_the_scale_for_good(norm, scale):
    layer = keras_fc.LabelConsistent(3)
    x = X * norm / NORM
    layer((9 * x).astype("float32"), labels=Y, training=False)
    a = scale * numpy(layer.kernel)
    for batch in (x, 3 * x):
        expected = oracle.consistency(batch, a, Y, [2, 2, 1], 0.05)
        assert loss_of(layer, batch) == pytest.approx(expected, rel=1e-4)
    np.testing.assert_allclose(numpy(layer.transform(x)), x @ a, rtol=1e-3, atol=1e-6)


def test_a_batch_that_overflows_sets_nothing():
    layer = keras_fc.LabelConsistent(3)
    for bad in (np.inf, np.nan):
        loss_of(layer, np.full_like(X, bad))
    x = X * 27.5 / NORM
    expected = oracle.consistency(x, 0.1 * numpy(layer.kernel), Y, [2, 2, 1], 0.05)
    assert loss_of(layer, x) == pytest.approx(expected, rel=1e-4)


def test_a_given_initializer_is_a_itself():
    layer = keras_fc.LabelConsistent(3, kernel_initializer="glorot_uniform")
    loss = loss_of(layer, 100 * X)
    expected = oracle.consistency(100 * X, numpy(layer.kernel), Y, [2, 2, 1], 0.05)
    assert loss == pytest.approx(expected, rel=1e-5)


def test_a_large_pretrained_feature_survives_a_new_head():
    rng = np.random.default_rng(0)
    y = np.arange(400) % 20
    x = np.maximum(rng.normal(size=(20, 256))[y] + rng.normal(size=(400, 256)), 0).astype("float32")
    x *= 40 / np.linalg.norm(x, axis=1).mean()
    accuracies = {}
    for initializer in (None, "glorot_uniform"):
        body = [layers.Dense(256, "relu", kernel_initializer="identity") for _ in range(3)]
        net = keras.Sequential([keras.Input((256,)), *body, layers.Dense(20)])
        loss = keras_fc.LabelConsistent(20, kernel_initializer=initializer)
        model = keras_fc.regularize(net, consistency=loss)
        support.compiled(model, optimizer=keras.optimizers.SGD(0.005, 0.9))
        support.fit(model, x[:320], y[:320], epochs=6)
        accuracies[initializer] = np.mean(numpy(net(x[320:])).argmax(axis=1) == y[320:])
    assert accuracies[None] > 0.95 > 0.7 > accuracies["glorot_uniform"]
