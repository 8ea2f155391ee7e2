"""`regularize(model)` with no arguments, against its oracle and in the cases that it guards."""

import keras
import numpy as np
import pytest
import recipe_oracle
import support
from keras import layers
from support import assert_trained_as, fit, learnable, numpy, only_on, weights_of, with_recipe

import keras_fc

ATOL = 2e-5


@pytest.fixture(autouse=True)
def seed():
    keras.utils.set_random_seed(0)


def expected_after(model, steps, **settings):
    weights, logs = recipe_oracle.sgd(weights_of(model), steps, **settings)
    assert logs["consistency_strength"] > 0.01
    return weights, logs


@pytest.mark.release
@pytest.mark.parametrize(
    "options",
    [
        {"run_eagerly": True},
        {"jit_compile": False},
        pytest.param({"jit_compile": True}, marks=only_on("tensorflow", "jax")),
        pytest.param({"steps_per_execution": 2}, marks=only_on("tensorflow", "jax")),
    ],
    ids=str,
)
def test_updates_and_logs(options):
    model = with_recipe(**options)
    x, y = learnable(64)
    expected = expected_after(model, support.batches(x, y, 8))
    assert_trained_as(model, fit(model, x, y, batch_size=8), expected, ATOL)


def test_a_lower_limit_holds_the_strength_down():
    model = with_recipe()
    model.set_strengths(consistency=1.0)
    x, y = learnable()
    expected = expected_after(model, support.batches(x, y, 8), most=1.0)
    unlimited = expected_after(model, support.batches(x, y, 8))
    assert expected[1]["consistency_strength"] < unlimited[1]["consistency_strength"] / 2
    assert_trained_as(model, fit(model, x, y, batch_size=8), expected, ATOL)


def test_soft_labels():
    model = with_recipe(loss=keras.losses.CategoricalCrossentropy(from_logits=True))
    x, y = learnable()
    soft = 0.7 * np.eye(3)[y] + 0.3 * np.random.default_rng(0).dirichlet([1, 1, 1], len(y))
    expected = expected_after(model, support.batches(x, soft, 8))
    assert_trained_as(model, fit(model, x, soft, batch_size=8), expected, ATOL)


@pytest.mark.parametrize(
    "loss",
    ["bce", "mse", keras.losses.hinge, keras.losses.BinaryCrossentropy(name="tags")],
    ids=["bce", "mse", "function", "object"],
)
def test_a_task_loss_that_is_a_mean_over_classes_is_not_drowned(loss):
    x, y = learnable()
    tags = np.eye(3)[y]
    model = with_recipe(loss=loss, optimizer=keras.optimizers.SGD(0.0))
    _, logs = expected_after(model, support.batches(x, tags, 8), learning_rate=0)
    history = fit(model, x, tags, batch_size=8)
    assert history["consistency_loss"] == pytest.approx([logs["consistency_loss"] / 3], rel=1e-4)


def test_sample_weights_and_unlabelled_samples():
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=-1)
    model = with_recipe(loss=loss)
    x, y = learnable(48)
    y[::5] = -1
    weights = np.random.default_rng(0).choice([0, 0.5, 2], len(y), p=[0.1, 0.5, 0.4])
    steps = list(zip(*(np.split(part, 4) for part in (x, y, weights)), strict=True))
    expected = expected_after(model, steps, ignore_class=-1)
    history = fit(model, x, y, sample_weight=weights, batch_size=12)
    assert_trained_as(model, history, expected, ATOL)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision(policy):
    keras.config.set_dtype_policy(policy)
    # At the default scale, the optimizer may skip its first steps.
    sgd = keras.optimizers.SGD(support.LEARNING_RATE)
    model = with_recipe(optimizer=keras.optimizers.LossScaleOptimizer(sgd, initial_scale=256.0))
    x, y = learnable()
    expected = expected_after(model, support.batches(x, y, 8))
    fit(model, x, y, batch_size=8)
    support.assert_weights(model, expected[0], atol=0.02)


def test_a_call_with_labels_serves_a_loop_of_ones_own():
    model = with_recipe()
    x, y = learnable()
    _, logs = expected_after(model, [(x, y)] * 3, learning_rate=0)
    losses = []
    for _ in range(3):
        model(x, labels=y, training=True)
        losses.append(numpy(sum(model.losses)))
    assert np.mean(losses) == pytest.approx(logs["consistency_loss"], rel=1e-4)


def test_evaluation_reports_the_plain_loss_and_changes_nothing():
    model = with_recipe(metrics=["accuracy"])
    x, y = learnable()
    fit(model, x, y, batch_size=8)
    before = model.get_weights()
    plain = support.compiled(model.model, metrics=["accuracy"]).evaluate(x, y, verbose=0)
    assert model.evaluate(x, y, verbose=0) == pytest.approx(plain)
    for old, new in zip(before, model.get_weights(), strict=True):
        np.testing.assert_array_equal(old, new)


@pytest.mark.parametrize("seed", range(3))
def test_the_features_scale_and_offset_do_not_change_the_fit(seed):
    x, y = learnable(seed=seed)
    rng = np.random.default_rng(seed)
    kernels = []
    for scale, offset in [(1, 0), (10 ** rng.uniform(-3, 3), rng.uniform(-9, 9))]:
        net = keras.Sequential([keras.Input((5,)), layers.Rescaling(scale, scale * offset)])
        net.add(layers.Dense(3))
        model = keras_fc.regularize(net, parts=[keras_fc.parts.AdaptiveConsistency()])
        for _ in range(3):
            model(x, labels=y, training=True)
        kernels.append(numpy(model.parts[0].kernel))
    assert np.abs(kernels[0]).max() > 0.1
    np.testing.assert_allclose(*kernels, atol=1e-4)


@pytest.mark.parametrize("case", ["one sample", "one class", "equal inputs", "no weight"])
def test_batches_with_nothing_to_learn_train_as_the_plain_model(case):
    x, y = learnable(8)
    options = {"batch_size": 1 if case == "one sample" else 4}
    if case == "no weight":
        options["sample_weight"] = np.zeros(8)
    x = np.ones_like(x) if case == "equal inputs" else x
    y = np.ones_like(y) if case == "one class" else y
    model = with_recipe()
    plain = support.compiled(keras_fc.strip(model))
    fit(model, x, y, **options)
    fit(plain, x, y, **options)
    for ours, theirs in zip(model.model.get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("case", ["unlabelled", "no weight"])
def test_a_batch_with_nothing_in_it_changes_no_state(case):
    model = with_recipe(loss=keras.losses.SparseCategoricalCrossentropy(True, ignore_class=-1))
    x, y = learnable()
    fit(model, x, y, batch_size=8)
    before = model.get_weights()
    model.train_on_batch(*((x, 0 * y - 1) if case == "unlabelled" else (x, y, np.zeros(len(y)))))
    np.testing.assert_equal(model.get_weights(), before)


def test_a_rare_class_weakens_the_pull():
    x, y = learnable(96)
    kept = (y != 2) | (np.arange(96) < 24)
    x, y = x[kept][:64], y[kept][:64]
    model = with_recipe()
    expected = recipe_oracle.sgd(weights_of(model), support.batches(x, y, 16))
    assert_trained_as(model, fit(model, x, y, batch_size=16), expected, ATOL)


def test_an_overflow_that_the_optimizer_skips_leaves_no_trace():
    keras.config.set_dtype_policy("mixed_float16")
    model = with_recipe()
    x, y = learnable()
    fit(model, x, y, batch_size=8)
    before = model.get_weights()
    assert np.isnan(model.train_on_batch(x * 1e6, y))
    for old, new in zip(before, model.get_weights(), strict=True):
        np.testing.assert_array_equal(old, new)


def test_large_features_under_a_new_head_are_not_crushed():
    rng = np.random.default_rng(0)
    y = np.arange(400) % 20
    x = (rng.normal(size=(20, 64))[y] + rng.normal(size=(400, 64))).astype("float32")
    pretrained = layers.Dense(64, "relu", kernel_initializer=keras.initializers.Identity(5))
    net = keras.Sequential([keras.Input((64,)), pretrained, layers.Dense(20)])
    model = support.compiled(keras_fc.regularize(net), optimizer=keras.optimizers.SGD(0.01, 0.9))
    fit(model, x[:200], y[:200], batch_size=20, epochs=10)
    assert np.mean(numpy(net(x[200:])).argmax(axis=1) == y[200:]) > 0.85


def test_the_summary_says_that_the_strength_is_a_limit():
    lines = []
    with_recipe().summary(print_fn=lambda line, **_: lines.append(line))
    assert "Consistency at fc: strength set in training, up to 30, 3 classes" in lines[-2]
