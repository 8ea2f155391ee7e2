"""Where the recipe's noise goes, and what it is like. Its updates are in test_recipe.py."""

import keras
import numpy as np
import pytest
import support
from keras import layers
from networks import functional
from support import numpy

import keras_fc
from keras_fc.parts import Noise


def places(net, count=9):
    (noise, _) = keras_fc.regularize(net, parts=[Noise(places=count)]).parts
    return [(feature.name, feature.point) for feature in noise.features]


def test_it_finds_each_kind_of_hidden_activation_at_any_depth():
    steps = [layers.Dense(5, "relu", name="fused"), layers.Dense(5), layers.ReLU(name="separate")]
    net = functional(
        [
            keras.Sequential(steps, name="body"),
            layers.Activation("linear"),
            layers.Softmax(),
            layers.Dense(4, layers.LeakyReLU(), name="layer"),
            layers.Dense(3),
            layers.Softmax(),
        ]
    )
    expected = [
        ("body/fused", "preactivation"),
        ("body/separate:input", "input"),
        ("layer", "preactivation"),
    ]
    assert places(net) == expected
    assert places(net, 2) == expected[1:]
    assert places(functional([layers.Dense(3, "softmax")])) == []


def factors(shape, explained, frozen=False, samples=512):
    """Returns what the noise multiplies a map of ones by."""
    first = layers.Dense(shape[-1], kernel_initializer="identity", trainable=not frozen)
    seen = []
    spy = layers.Lambda(lambda x: seen.append(x) or x, output_shape=shape)
    steps = [first, layers.LeakyReLU(1.0), spy, layers.Flatten(), layers.Dense(2)]
    model = keras_fc.regularize(keras.Sequential([keras.Input(shape), *steps]), parts=[Noise()])
    model.parts[1].weights[-1].assign([1 - explained, 1, 4000])
    model(np.ones((samples, *shape), "float32"), labels=np.arange(samples) % 2, training=True)
    return numpy(seen[-1])


@pytest.mark.parametrize("explained", [0.25, 1.0])
def test_it_is_unbiased_and_grows_with_the_fit(explained):
    drawn = factors((64,), explained)
    assert np.median(np.abs(drawn.mean(axis=0) - 1)) < 0.01
    assert drawn.std() == pytest.approx(0.4 * explained, rel=0.02)
    assert np.mean(np.abs(np.corrcoef(drawn.T) - np.eye(64))) < 0.05


def test_the_positions_of_a_map_are_uncorrelated():
    drawn = factors((3, 2, 4), 1.0).reshape(-1, 24)
    assert drawn.std() == pytest.approx(0.4, rel=0.02)
    assert np.mean(np.abs(np.corrcoef(drawn.T) - np.eye(24))) < 0.05


def test_there_is_none_before_the_model_fits_or_where_nothing_trains():
    np.testing.assert_array_equal(factors((8,), 0.0), 1)
    np.testing.assert_array_equal(factors((8,), 1.0, frozen=True), 1)


def test_one_activation_layer_at_several_widths():
    relu = layers.ReLU()
    net = functional([layers.Dense(4), relu, layers.Dense(6), relu, layers.Dense(3)])
    model = support.compiled(keras_fc.regularize(net))
    first, last = support.fit(model, *support.learnable(), epochs=2, batch_size=8)["task_loss"]
    assert last < first
