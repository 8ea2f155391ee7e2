"""Weight updates and logs against the oracle, under every way of feeding and running a step."""

import keras
import numpy as np
import oracle
import pytest
import support
from keras import layers
from support import INTERFACES, assert_trained_as, expected_after, fit, only_on, regularized

import keras_fc
from keras_fc.numerics import KERAS_RELEASE


@pytest.mark.release
@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize(
    "options",
    [
        {"run_eagerly": True},
        {"jit_compile": False},
        {"jit_compile": True},
        pytest.param({"steps_per_execution": 2}, marks=only_on("tensorflow", "jax")),
    ],
    ids=str,
)
def test_fit_with_a_short_last_batch(interface, options):
    model = regularized(interface, **options)
    x, y = support.data(10)
    expected = expected_after(model, support.batches(x, y, 4))
    assert_trained_as(model, fit(model, x, y, batch_size=4), expected)


@pytest.mark.release
@pytest.mark.parametrize("kind", ["PyDataset", "tf.data", "DataLoader"])
@pytest.mark.parametrize("steps", [1, pytest.param(2, marks=only_on("tensorflow", "jax"))])
def test_fit_on_a_stream(kind, steps):
    model = regularized(steps_per_execution=steps)
    x, y = support.data(14)
    expected = expected_after(model, support.batches(x, y, 3) * 2)
    fit(model, support.stream(kind, x, y, 3), epochs=2)
    support.assert_weights(model, expected[0])


@pytest.mark.parametrize(
    "labels",
    [
        np.eye(3)[[0, 1, 2, 1]],
        np.array([[0.7, 0.3, 0], [0, 0.5, 0.5], [0.1, 0.1, 0.8], [1, 0, 0]]),
        np.array([[1, 1, 0], [0, 0, 1], [1, 1, 1], [0, 1, 0]]),
        np.array([[0], [1], [2], [1]]),
    ],
    ids=["one-hot", "soft", "multi-hot", "column"],
)
def test_update_for_each_label_form(labels):
    dense = keras.losses.CategoricalCrossentropy(from_logits=True)
    model = regularized(loss=dense if labels.shape[1] == 3 else None)
    x, _ = support.data(4)
    if labels.sum(axis=1).max() > 1 and labels.shape[1] == 3:
        # TensorFlow's fused cross-entropy has the gradient of labels that sum to one.
        support.compiled(model, lambda y, z: -keras.ops.sum(y * keras.ops.log_softmax(z), axis=1))
    expected = expected_after(model, [(x, labels)])
    assert_trained_as(model, model.train_on_batch(x, labels, return_dict=True), expected)


@pytest.mark.parametrize("weighting", ["sample_weight", "class_weight", "mean_with_sample_weight"])
def test_weights_scale_consistency_but_not_contraction(weighting):
    x, y = support.data()
    class_weight = {0: 3.0, 1: 0.0, 2: 0.5}
    weights = np.array([class_weight[label] for label in y], "float32")
    options = {"sample_weight": weights}
    loss = None
    if weighting == "class_weight":
        options = {"class_weight": class_weight}
    elif weighting == "mean_with_sample_weight":
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, reduction=weighting)
        weights = weights / weights.mean()
    model = regularized(loss=loss)
    expected = expected_after(model, [(x, y, weights)])
    assert_trained_as(model, fit(model, x, y, **options), expected)


@pytest.mark.release
@pytest.mark.parametrize("ignored", [-1, 255])
def test_ignore_class_of_the_loss_is_honoured(ignored):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=ignored)
    model = regularized(loss=loss)
    x, y = support.data()
    y[[1, 4]] = ignored
    expected = expected_after(model, [(x, y)], ignore_class=ignored)
    assert_trained_as(model, fit(model, x, y), expected)


def test_gradient_accumulation_equals_one_large_batch():
    optimizer = keras.optimizers.SGD(support.LEARNING_RATE, gradient_accumulation_steps=2)
    model = regularized(optimizer=optimizer)
    x, y = support.data()
    expected = expected_after(model, [(x, y)])
    assert_trained_as(model, fit(model, x, y, batch_size=4), expected)


@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize(("policy", "atol"), [("mixed_float16", 1e-3), ("mixed_bfloat16", 4e-3)])
def test_mixed_precision(interface, policy, atol):
    keras.config.set_dtype_policy(policy)
    net = support.net_with_layers() if interface == "layers" else support.plain_net()
    keras.config.set_dtype_policy("float32")  # The wrapper must take the policy from the model.
    if interface == "layers":
        model = keras_fc.RegularizedModel(net)
    else:
        model = keras_fc.regularize(net, contraction=support.ETA_C, consistency=support.ALPHA)
    support.compiled(model)
    scales_loss = isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
    assert scales_loss == (policy == "mixed_float16")
    x, y = support.data()
    expected = expected_after(model, [(x, y)])
    assert_trained_as(model, fit(model, x, y), expected, atol)


@pytest.fixture
def float64():
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")
    if support.BACKEND == "jax":
        with pytest.importorskip("jax").enable_x64():
            yield
    else:
        yield


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("interface", INTERFACES)
def test_float64(interface):
    model = regularized(interface)
    x, y = support.data()
    x = x.astype("float64")
    expected = expected_after(model, [(x, y)])
    # Off TensorFlow, Keras's own layers round float64 products to float32.
    atol = 1e-12 if support.BACKEND == "tensorflow" else 1e-7
    assert_trained_as(model, fit(model, x, y), expected, atol)


@pytest.mark.release
@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize("mode", ["full", "activations"])
def test_rematerialization_keeps_the_gradient(interface, mode):
    if (support.BACKEND, interface, mode) == ("jax", "layers", "full") and KERAS_RELEASE < (3, 16):
        pytest.skip("Keras traces `training` here, and fails for any layer that reads it")
    with keras.RematScope(mode=mode):
        # TensorFlow can't compile a rematerialized Dense layer, with or without keras_fc.
        model = regularized(interface, run_eagerly=support.BACKEND == "tensorflow")
    x, y = support.data()
    expected = expected_after(model, [(x, y)])
    assert_trained_as(model, fit(model, x, y), expected)


@pytest.mark.parametrize("wrap", [lambda model: model, keras_fc.RegularizedModel])
def test_model_with_a_label_input(wrap):
    model = support.compiled(wrap(support.label_input_model()))
    x, y = support.data()
    weights, logs = expected_after(model, [(x, y)])
    assert fit(model, [x, y], y)["loss"] == pytest.approx([logs["loss"]], rel=1e-5)
    support.assert_weights(model, weights)


def test_label_input_under_rematerialization_is_refused():
    with keras.RematScope(mode="full"):
        model = support.label_input_model()
    with pytest.raises(ValueError, match="RematScope"):
        model(list(support.data()))


def test_weight_decay_counts_in_the_total_and_not_in_the_task_loss():
    net = support.plain_net()
    net.get_layer("head").kernel.regularizer = keras.regularizers.L2(0.5)
    model = support.compiled(keras_fc.regularize(net, contraction=support.ETA_C))
    x, y = support.data()
    before = support.weights_of(model)["w2"]
    weights, logs = expected_after(model, [(x, y)])
    weights["w2"] -= support.LEARNING_RATE * before
    logs["loss"] += 0.5 * np.sum(before**2)
    assert_trained_as(model, fit(model, x, y), (weights, logs))


@pytest.mark.release
@pytest.mark.parametrize("drop_in", [False, True])
def test_masked_steps_are_left_out_of_contraction(drop_in):
    regularizer = keras_fc.FeatureContraction(1.0) if drop_in else None
    dense = layers.Dense(1, None, False, "ones", activity_regularizer=regularizer, name="steps")
    net = keras.Sequential(
        [keras.Input((8, 1)), layers.Masking(), dense, layers.GlobalAveragePooling1D()]
    )
    if drop_in:
        model = keras_fc.RegularizedModel(net)
    else:
        model = keras_fc.regularize(net, contraction=1.0, layer="steps")
    x = np.zeros((4, 8, 1), "float32")
    x[:, :2] = 2
    np.testing.assert_allclose(model.predict_on_batch(x), 2.0)
    support.compiled(model, lambda y, y_pred: 0 * y_pred)
    assert model.train_on_batch(x, np.zeros(4)) == pytest.approx(2.0)
    assert dense.get_weights()[0].item() == pytest.approx(1 - support.LEARNING_RATE * 4.0)


def test_evaluate_reports_the_oracles_losses_at_any_batch_size():
    model = regularized()
    x, y = support.data(10)
    weights = support.weights_of(model)
    expected = oracle.two_layer_net(weights, x, y, support.ETA_C, support.ALPHA).losses
    for size in (3, 10):
        logs = model.evaluate(x, y, batch_size=size, return_dict=True, verbose=0)
        assert logs == pytest.approx(expected, rel=1e-5)
    support.assert_weights(model, weights, atol=0)
