import keras
import numpy as np
import oracle
import pytest
import support
from keras import layers
from support import numpy

from keras_fc import FeatureContraction

pytestmark = pytest.mark.release


def fixture(**options):
    """Fed 2, its penalty is 2.0 and its kernel's gradient 4.0."""
    regularizer = FeatureContraction(1.0)
    dense = layers.Dense(1, kernel_initializer="ones", activity_regularizer=regularizer, **options)
    return keras.Sequential([keras.Input((1,)), dense])


def no_loss(y, y_pred):
    return 0 * keras.ops.sum(y_pred, axis=-1)


@pytest.mark.parametrize("batch", [1, 8, 32])
def test_loss_and_update_are_the_same_at_every_batch_size(batch):
    model = support.compiled(fixture(), no_loss)
    loss = model.train_on_batch(np.full((batch, 1), 2.0, "float32"), np.zeros(batch))
    assert loss == pytest.approx(2.0)
    assert model.get_weights()[0].item() == pytest.approx(1 - support.LEARNING_RATE * 4.0)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_plain_model_trains_as_the_oracle_does(jit_compile):
    net = support.net_with_layers()
    model = keras.Sequential([keras.Input((5,)), *(x for x in net.layers if x.name != "code")])
    support.compiled(model, jit_compile=jit_compile)
    x, y = support.data(10)
    weights, logs = support.expected_after(model, support.batches(x, y, 4))
    history = support.fit(model, x, y, batch_size=4)
    support.assert_weights(model, weights)
    assert history["loss"] == pytest.approx([logs["loss"]], rel=1e-5)


def test_equation_6_splits_the_penalty_into_three_terms():
    x, _ = support.data()
    layer = layers.Dense(4, bias_initializer="normal", activity_regularizer=FeatureContraction(3))
    layer(x)
    w, b = layer.get_weights()
    terms = sum(np.sum((r @ w) ** 2) + 2 * (r @ w) @ b + b @ b for r in x)
    assert numpy(layer.losses[0]) == pytest.approx(3 / (2 * 8 * 4) * terms, rel=1e-5)


def test_equation_7_gives_each_weight_its_update():
    x = support.data(1)[0]
    # A strength of 2 · batch · units makes η one.
    layer = layers.Dense(4, use_bias=False, activity_regularizer=FeatureContraction(8))
    model = support.compiled(keras.Sequential([keras.Input((5,)), layer]), no_loss)
    (before,) = layer.get_weights()
    model.train_on_batch(x, np.zeros(1))
    expected = [[2 * x[0, j] * (before[:, i] @ x[0]) for i in range(4)] for j in range(5)]
    gradient = (before - layer.get_weights()[0]) / support.LEARNING_RATE
    np.testing.assert_allclose(gradient, expected, atol=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_order_and_repetition_of_samples_do_not_change_the_loss(seed):
    rng = np.random.default_rng(seed)
    z = rng.normal(size=rng.integers(1, 6, size=rng.integers(2, 5))).astype("float32")
    strength = rng.uniform(0.01, 10)
    layer = layers.Identity(activity_regularizer=FeatureContraction(strength))
    for batch in (z, rng.permutation(z), np.concatenate([z] * 3)):
        layer(batch)
        assert numpy(layer.losses[0]) == pytest.approx(oracle.contraction(z, strength), rel=1e-5)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16", "float64"])
def test_a_wide_feature_does_not_overflow(policy):
    regularizer = FeatureContraction(1.0)
    dense = layers.Dense(4096, None, True, "ones", activity_regularizer=regularizer, dtype=policy)
    model = support.compiled(keras.Sequential([keras.Input((1,)), dense]), no_loss)
    assert model.train_on_batch(np.full((32, 1), 2.0), np.zeros(32)) == pytest.approx(2.0)
    step = 1 - dense.get_weights()[0]
    np.testing.assert_allclose(step, support.LEARNING_RATE * 4 / 4096, rtol=1e-2)


def test_saved_model_keeps_the_strength_and_nothing_else(tmp_path):
    fixture().save(tmp_path / "model.keras")
    model = keras.models.load_model(tmp_path / "model.keras")
    assert model.layers[0].activity_regularizer.get_config() == {"strength": 1.0}
    model(np.full((8, 1), 2.0))
    assert numpy(model.losses[0]) == pytest.approx(2.0)


@pytest.mark.parametrize("strength", [-1, float("nan"), float("inf"), "1", None, True])
def test_bad_strength_is_refused(strength):
    with pytest.raises(ValueError, match=f"zero or more. Received: strength={strength!r}"):
        FeatureContraction(strength)


def test_changing_the_strength_is_refused():
    with pytest.raises(AttributeError, match="set_strengths"):
        FeatureContraction().strength = 2.0


def test_use_on_weights_is_refused():
    dense = layers.Dense(3, kernel_regularizer=FeatureContraction())
    model = support.compiled(keras.Sequential([keras.Input((5,)), dense]))
    before = model.get_weights()
    with pytest.raises(Exception, match="pass it as `activity_regularizer`"):
        support.fit(model, *support.data())
    np.testing.assert_array_equal(model.get_weights()[0], before[0])
