import keras
import numpy as np
import oracle
import pytest
import support
from keras import layers
from support import numpy

from keras_fc import LabelConsistent


def loss_of(layer, x, labels, **options):
    layer(x, labels=labels, **options)
    (loss,) = layer.losses
    return numpy(loss)


def test_the_slides_q_matrix_is_the_target():
    q = np.array(
        [
            [1, 0, 0, 0, 0],
            [0, 1, 1, 0, 0],
            [0, 1, 1, 0, 0],
            [0, 1, 1, 0, 0],
            [0, 0, 0, 1, 1],
            [0, 0, 0, 1, 1],
        ],
        "float32",
    )
    layer = LabelConsistent(3, strength=1.0, units=[1, 3, 2], kernel_initializer="identity")
    labels = np.array([0, 1, 1, 2, 2])
    assert loss_of(layer, q.T, labels) == 0
    assert loss_of(layer, q.T + 1, labels) == pytest.approx(6)


@pytest.mark.parametrize(
    ("classes", "labels"),
    [
        (3, np.array([2, 0, 1, 2])),
        (3, np.array([[2], [0], [1], [2]], "uint8")),
        (3, np.array([2.0, 0.0, 1.0, 2.0])),
        (3, np.eye(3, dtype="int32")[[2, 0, 1, 2]]),
        (3, np.array([[0.7, 0.3, 0], [0, 0.5, 0.5], [0.1, 0.1, 0.8], [1, 0, 0]])),
        (3, np.array([[1, 1, 0], [0, 0, 0], [1, 1, 1], [0, 1, 0]], bool)),
        (2, np.array([True, False, False, True])),
        (2, np.array([[0.25], [1.0], [0.0], [0.5]])),
        (4, np.eye(4)[[3, 1, 0, 0]]),
    ],
)
def test_every_label_form(classes, labels):
    x, _ = support.data(4)
    layer = LabelConsistent(classes, strength=0.3, units=11)
    loss = loss_of(layer, x, labels)
    blocks = oracle.even_blocks(11, classes)
    assert loss == pytest.approx(oracle.consistency(x, numpy(layer.kernel), labels, blocks, 0.3))


@pytest.mark.parametrize("seed", range(5))
def test_order_and_repetition_of_samples_do_not_change_the_loss(seed):
    rng = np.random.default_rng(seed)
    classes, samples = rng.integers(2, 7, size=2)
    blocks = rng.integers(1, 4, size=classes)
    x = rng.normal(size=(samples, 2, 3)).astype("float32")
    y = rng.integers(classes, size=samples)
    layer = LabelConsistent(classes, units=blocks)
    layer.build(x.shape)
    expected = oracle.consistency(x, numpy(layer.kernel), y, blocks, 0.05)
    for rows in (np.arange(samples), rng.permutation(samples), np.tile(np.arange(samples), 3)):
        assert loss_of(layer, x[rows], y[rows]) == pytest.approx(expected, rel=1e-5)


def test_input_passes_unchanged_and_transform_is_a_x():
    x, y = support.data()
    layer = LabelConsistent(3, dtype="mixed_float16")
    np.testing.assert_array_equal(numpy(layer(x, labels=y)), x)
    np.testing.assert_allclose(numpy(layer.transform(x)), x @ numpy(layer.kernel), atol=1e-6)
    layer(x)
    assert layer.losses == []


def test_large_class_ids_stay_exact_in_half_precision():
    layer = LabelConsistent(3000, 1.0, kernel_initializer="zeros", dtype="mixed_float16")
    layer.build((None, 1))
    layer.kernel.assign(np.eye(3000)[[2049]])  # The first integer that float16 lacks.
    assert loss_of(layer, np.ones((1, 1), "float16"), np.array([2049.0], "float32")) == 0


@pytest.mark.parametrize(
    ("shape", "classes", "kernel"),
    [((None, 8), 3, (8, 8)), ((None, 2), 5, (2, 5)), ((None, 1, 1, 8), 3, (8, 8))],
)
def test_default_units(shape, classes, kernel):
    layer = LabelConsistent(classes)
    layer.build(shape)
    assert layer.kernel.shape == kernel


@pytest.mark.parametrize(
    ("shape", "classes", "message"),
    [
        ((None, 7, 7, 512), 10, "`units` must be given for a feature map"),
        ((None, 100_000), 10, "`units` must be given where .* 67,108,864 weights"),
        ((None, 4096), 20_000, "4,096 × 20,000"),
        ((None, None, 8), 3, "whose size is fixed"),
    ],
)
def test_a_default_that_is_too_large_is_refused_before_it_is_allocated(shape, classes, message):
    layer = LabelConsistent(classes)
    with pytest.raises(ValueError, match=message):
        layer.build(shape)
    assert layer.trainable_weights == []


def test_no_table_of_classes_by_units_is_made():
    classes = 2**20  # Such a table would take four terabytes.
    layer = LabelConsistent(classes, strength=1.0, kernel_initializer="zeros")
    assert loss_of(layer, np.ones((2, 4), "float32"), np.array([0, classes - 1])) == 1
    assert max(np.prod(weight.shape) for weight in layer.weights) == 4 * classes


@pytest.mark.parametrize(
    ("arguments", "received"),
    [
        ({"num_classes": 1}, "num_classes=1"),
        ({"num_classes": 2.5}, "num_classes=2.5"),
        ({"strength": -0.1}, "strength=-0.1"),
        ({"strength": float("inf")}, "strength=inf"),
        ({"units": 2}, "units=2"),
        ({"units": [1, 2]}, r"units=\[1, 2\]"),
        ({"units": [1, 0, 2]}, r"units=\[1, 0, 2\]"),
        ({"units": "all"}, "units='all'"),
        ({"ignore_class": "x"}, "ignore_class='x'"),
    ],
)
def test_bad_arguments_are_refused(arguments, received):
    with pytest.raises(ValueError, match=f"must .* Received: {received}"):
        LabelConsistent(**{"num_classes": 3, **arguments})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": np.ones((8, 4))}, r"\(batch, 3\).* Received: labels of shape \(8, 4\)"),
        ({"labels": np.ones(1)}, r"8 samples. Received: labels of shape \(1,\)"),
        ({"labels": np.full(8, 3)}, "counted from 1.* Received: label=3"),
        ({"labels": np.ones(8), "sample_weight": np.ones((8, 2))}, "one weight a sample"),
        ({"training": True}, "RegularizedModel"),
    ],
)
def test_bad_calls_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        LabelConsistent(3)(support.data()[0], **options)


def test_masked_steps_count_as_zero_and_the_mask_passes_through():
    x = np.random.default_rng(0).normal(size=(2, 4, 3)).astype("float32")
    x[:, 2:] = 9
    y = np.array([0, 1])
    layer = LabelConsistent(2, units=2)
    passed = layer(masked(x), labels=y)
    visible = np.where(x == 9, 0, x)
    expected = oracle.consistency(visible, numpy(layer.kernel), y, [1, 1], 0.05)
    assert numpy(layer.losses[0]) == pytest.approx(expected)
    pooled = layers.GlobalAveragePooling1D()(passed)
    np.testing.assert_allclose(numpy(pooled), x[:, :2].mean(axis=1), atol=1e-6)


def masked(x):
    """Masks the steps that hold 9, and unlike `Masking` leaves their values."""
    return layers.Lambda(lambda t: t + 0, mask=lambda t, _: keras.ops.not_equal(t[..., 0], 9))(x)


def test_config_round_trip():
    layer = LabelConsistent(3, 0.05, [1, 3, 2], "zeros", ignore_class=-1, name="code")
    layer.strength = 0.3
    copy = keras.layers.deserialize(keras.layers.serialize(layer))
    assert copy.get_config() == layer.get_config()
    assert (copy.strength, copy.units, copy.ignore_class) == (0.3, [1, 3, 2], -1)
