"""`RegularizedModel` as a stand-in for its model."""

import threading
import warnings

import keras
import numpy as np
import oracle
import pytest
import support
from keras import layers
from support import fit, regularized

import keras_fc
from keras_fc.features.interception import Hook, intercepting


@pytest.mark.release
def test_results_unpack_as_the_inner_models_do():
    model = regularized(metrics=["accuracy"])
    x, y = support.data()
    logs = model.evaluate(x, y, return_dict=True, verbose=0)
    assert set(logs) == {"loss", "accuracy", "task_loss", "contraction_loss", "consistency_loss"}
    expected = pytest.approx([logs["loss"], logs["accuracy"]])
    assert model.evaluate(x, y, verbose=0) == expected
    assert model.test_on_batch(x, y) == expected
    assert model.train_on_batch(x, y) == expected
    assert model.metrics_names == ["loss", "compile_metrics"]
    assert isinstance(regularized().evaluate(x, y, verbose=0), float)


def test_history_holds_only_the_losses_in_use():
    model = support.compiled(keras_fc.regularize(support.plain_net(), contraction=1.0))
    names = {"loss", "task_loss", "contraction_loss"}
    history = fit(model, *support.data(), validation_split=0.25)
    assert set(history) == names | {f"val_{name}" for name in names}


def test_it_has_the_inner_models_interface_and_predicts_without_labels():
    net = support.net_with_layers()
    model = keras_fc.RegularizedModel(net)
    assert model.model is net
    assert model.get_layer("fc") is net.get_layer("fc")
    assert (model.inputs, model.outputs) == (net.inputs, net.outputs)
    assert (model.input_shape, model.output_shape) == ((None, 5), (None, 3))
    x, _ = support.data()
    np.testing.assert_array_equal(model.predict(x, verbose=0), net.predict(x, verbose=0))


class LateLayers(keras.Model):
    def build(self, input_shape):
        self.stack = support.net_with_layers().layers

    def call(self, x):
        for layer in self.stack:
            x = layer(x)
        return x


@pytest.mark.parametrize(
    "make", [LateLayers, lambda: keras.Sequential([keras_fc.LabelConsistent(3), layers.Dense(3)])]
)
def test_unbuilt_model_is_built_by_fit(make):
    model = support.compiled(keras_fc.RegularizedModel(make()))
    first, last = fit(model, *support.data(), epochs=2)["consistency_loss"]
    assert 0 < last < first


@pytest.mark.parametrize("method", ["train_step", "test_step", "compute_loss", "fit"])
def test_a_models_own_training_logic_is_refused(method):
    custom = type("Custom", (keras.Sequential,), {method: lambda self, *args, **kwargs: None})
    with pytest.raises(ValueError, match=f"would skip the model's own `{method}`"):
        keras_fc.RegularizedModel(custom([layers.Dense(2)]))


def test_wrapping_twice_is_refused():
    model = regularized()
    for wrap in (keras_fc.RegularizedModel, keras_fc.regularize):
        with pytest.raises(ValueError, match="regularized already"):
            wrap(model)


@pytest.mark.parametrize(
    "inner",
    [
        lambda: layers.Dense(2, activity_regularizer=keras_fc.FeatureContraction()),
        lambda: keras_fc.LabelConsistent(2),
    ],
)
def test_a_loss_inside_time_distributed_is_refused(inner):
    net = keras.Sequential([keras.Input((4, 3)), layers.TimeDistributed(inner())])
    with pytest.raises(ValueError, match="inside a `TimeDistributed`"):
        keras_fc.RegularizedModel(net)


@pytest.mark.release
@pytest.mark.parametrize("interface", support.INTERFACES)
def test_a_strength_set_from_a_callback_is_in_force_at_the_next_step(interface):
    model = regularized(interface)
    changes = {"consistency": 1.5} | ({"contraction": {"fc": 3}} if interface != "layers" else {})
    x, y = support.data()
    first, second = support.batches(x, y, 4)
    weights, _ = support.expected_after(model, [first])
    eta_c = 3 if "contraction" in changes else support.ETA_C
    weights, _ = oracle.sgd(weights, [second], support.LEARNING_RATE, eta_c=eta_c, alpha=1.5)
    # Without `self.model`, whose getter would bring JAX's state up to date.
    change = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: model.set_strengths(**changes)
    )
    fit(model, x, y, batch_size=4, callbacks=[change])
    support.assert_weights(model, weights)


@pytest.mark.release
@support.only_on("jax")
def test_a_strength_set_behind_the_back_of_jax_is_refused():
    model = regularized("layers")
    code = model.get_layer("code")
    change = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: setattr(code, "strength", 1.0)
    )
    with pytest.raises(RuntimeError, match="set_strengths"):
        fit(model, *support.data(), callbacks=[change])
    assert code.strength == support.ALPHA


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"consistency": -1}, "zero or more"),
        ({"consistency": {"nowhere": 1}}, r"\['code'\]"),
        ({"consistency": 1, "contraction": 1}, "is fixed"),
    ],
)
def test_a_refused_change_of_strengths_changes_nothing(changes, error):
    model = regularized("layers")
    with pytest.raises((ValueError, AttributeError), match=error):
        model.set_strengths(**changes)
    assert model.get_strengths() == {
        "contraction": {"fc:activity_regularizer": support.ETA_C},
        "consistency": {"code": support.ALPHA},
    }


def test_a_regularizer_set_after_fit_is_in_force_at_once():
    net = support.plain_net()
    model = support.compiled(keras_fc.RegularizedModel(net))
    x, y = support.data()
    fit(model, x, y)
    model.evaluate(x, y, verbose=0)
    net.get_layer("head").activity_regularizer = keras_fc.FeatureContraction(2.0)
    expected = pytest.approx(oracle.contraction(net.predict_on_batch(x), 2.0), rel=1e-5)
    assert model.evaluate(x, y, return_dict=True, verbose=0)["contraction_loss"] == expected
    assert fit(model, x, y)["contraction_loss"][0] == expected


def test_a_frozen_feature_is_reported_when_training_starts():
    model = regularized()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*frozen")
        fit(model, *support.data())
    model.get_layer("fc").trainable = False
    with pytest.warns(UserWarning, match="contraction loss at 'fc' can't change the network"):
        fit(support.compiled(model), *support.data())


def test_summary_shows_each_loss():
    lines = []
    regularized().summary(print_fn=lambda line, **_: lines.append(line))
    assert "head (Dense)" in "".join(lines)
    assert lines[-2:] == [
        " Contraction at fc, before its activation: strength 0.7",
        " Consistency at fc: strength 0.2, 3 classes, A of shape (7, 7)",
    ]


def test_layers_are_left_as_they_were_after_a_failed_pass():
    model = regularized()
    fc = model.get_layer("fc")
    with pytest.raises(ValueError, match="shape"):
        model(np.ones((2, 9), "float32"), labels=np.zeros(2), training=True)
    assert fc.activation is keras.activations.relu
    assert not {"call", "rematerialized_call"} & set(vars(fc))


def test_overlapping_threads_each_hear_their_own_calls():
    layer = layers.Identity()
    both_inside, first_left = threading.Barrier(2, timeout=60), threading.Event()
    heard = {}

    def listen(name):
        with intercepting([Hook(layer, "call", lambda call, x: (name, call(x)))]):
            both_inside.wait()
            if name == "second":
                first_left.wait(60)
            heard[name] = layer.call(1)
        first_left.set()

    threads = [threading.Thread(target=listen, args=(name,)) for name in ("first", "second")]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert heard == {"first": ("first", 1), "second": ("second", 1)}
    assert "call" not in vars(layer)
