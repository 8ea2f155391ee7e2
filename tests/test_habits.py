"""Whatever reads or changes the network through the wrapper does what it does on the model."""

import copy
import signal
import warnings

import keras
import numpy as np
import pytest
import support
from keras import layers
from networks import METHODS, NETWORKS, X, Y, functional, subclassed
from support import compiled, fit, numpy

import keras_fc
from keras_fc.features import layer_tree

pytestmark = pytest.mark.release


def twins(kind):
    nets = NETWORKS[kind](), NETWORKS[kind]()
    nets[1].set_weights(nets[0].get_weights())
    return nets


def freeze_all(model):
    model.trainable = False


def thaw_all(model):
    model.trainable = True


def thaw_the_last(model):
    for layer in model.layers[-2:]:
        layer.trainable = True


def freeze_the_first(model):
    for layer in model.layers[:-1]:
        layer.trainable = False


def freeze_by_index(model):
    model.get_layer(index=1).trainable = False


@pytest.mark.parametrize("kind", NETWORKS)
def test_any_order_of_freezing_and_thawing(kind):
    plain, net = twins(kind)
    model = keras_fc.regularize(net)
    habits = [freeze_all, thaw_all, thaw_the_last, freeze_the_first, freeze_by_index]
    for habit in np.random.default_rng(0).choice(habits, 40):
        habit(plain)
        habit(model)
        flags = [[route[-1].trainable for route in layer_tree.walk(m)] for m in (plain, net)]
        assert flags[0] == flags[1]
        assert model.trainable == plain.trainable
        assert [w.shape for w in model.trainable_weights] == [
            w.shape for w in plain.trainable_weights
        ]


@pytest.mark.parametrize("kind", NETWORKS)
@pytest.mark.parametrize("method", METHODS)
def test_reading_the_network(kind, method):
    net = NETWORKS[kind]()
    model = METHODS[method](net)
    assert model.layers == net.layers
    assert (model.name, model.count_params()) == (net.name, net.count_params())
    if kind != "subclassed":
        assert model.compute_output_shape((4, 5)) == (4, 3)
        features = keras.Model(model.inputs[0], model.layers[-2].output)
        assert features.predict_on_batch(X).shape == (12, 5)
    twin = NETWORKS[kind]()
    model.set_weights(twin.get_weights())
    np.testing.assert_array_equal(numpy(model(X)), numpy(twin(X)))


@pytest.mark.parametrize("kind", ["sequential", "functional", "nested"])
def test_plot_model_draws_the_layers_and_their_edges(kind):
    pytest.importorskip("pydot")

    def drawn(model):
        dot = keras.utils.model_to_dot(model, show_shapes=True)
        nodes = {node.get_label() for node in dot.get_nodes()}
        return nodes, {(edge.get_source(), edge.get_destination()) for edge in dot.get_edges()}

    net = NETWORKS[kind]()
    for ours, theirs in zip(drawn(keras_fc.regularize(net)), drawn(net), strict=True):
        # Keras leaves out the input of a Sequential model.
        assert theirs <= ours
        assert len(ours) == len(theirs) + (kind == "sequential")


def test_a_models_own_attributes_methods_and_arguments():
    net = subclassed()
    model = keras_fc.regularize(net)
    assert model.backbone is net.backbone
    assert {"backbone", "embed"} <= set(dir(model))
    np.testing.assert_array_equal(numpy(model.embed(X)), numpy(net.embed(X)))
    np.testing.assert_array_equal(numpy(model(X, doubled=True)), numpy(net(X, doubled=True)))
    model.offset = 2.0
    assert net.offset == 2.0
    with pytest.raises(AttributeError, match="backbones"):
        _ = model.backbones


def test_the_inner_models_training_is_not_the_wrappers():
    net = compiled(support.plain_net())
    fit(net, X, Y)
    optimizer, model = net.optimizer, keras_fc.regularize(net)
    assert getattr(model, "optimizer", None) is None
    fit(compiled(model), X, Y)
    assert net.optimizer is optimizer
    assert model.history is not net.history


@pytest.mark.parametrize("kind", NETWORKS)
def test_copies_stay_regularized(kind):
    model = METHODS["both"](NETWORKS[kind]())
    for twin in (keras.models.clone_model(model), copy.deepcopy(model)):
        assert type(twin) is keras_fc.RegularizedModel
        assert type(twin.model) is type(model.model)
        assert [part.strength for part in twin.parts] == [1.0, 0.05]
        assert not set(map(id, twin.weights)) & set(map(id, model.weights))


def test_an_outer_model_clones_the_wrapper_in_it():
    outer = functional([keras_fc.regularize(support.plain_net(), contraction=2.0)])
    for recursive in (False, True):
        inner = keras.models.clone_model(outer, recursive=recursive).layers[-1]
        assert inner.get_strengths() == {"contraction": {"fc": 2.0}}


def test_scikit_learns_wrapper_trains_a_regularized_clone():
    pytest.importorskip("sklearn")
    loss = keras.losses.CategoricalCrossentropy(from_logits=True)
    model = compiled(METHODS["both"](support.plain_net()), loss)
    classifier = keras.wrappers.SKLearnClassifier(model).fit(X, Y, verbose=0)
    assert "consistency_loss" in classifier.history_.history


WRAPPERS = {
    **METHODS,
    "layer": lambda net: keras_fc.RegularizedModel(
        keras.Sequential([keras.Input((5,)), keras_fc.LabelConsistent(3), net])
    ),
}


@pytest.mark.parametrize("method", WRAPPERS)
def test_a_training_call_without_labels_is_the_plain_one_wherever_the_wrapper_stands(method):
    net = functional([layers.Dense(5, "relu"), layers.BatchNormalization(), layers.Dense(3)])
    model = WRAPPERS[method](net)
    for _ in range(3):  # So that the parts have something to act with.
        model(X, labels=Y, training=True)
    state = [numpy(weight) for part in model.parts for weight in part.weights]
    expected = numpy(net(X, training=True))
    np.testing.assert_allclose(numpy(model(X, training=True)), expected, atol=1e-6)
    outer = functional([lambda x: model(x, training=True)])
    np.testing.assert_allclose(numpy(outer(X, training=True)), expected, atol=1e-6)
    assert outer.predict(X, verbose=0).shape == expected.shape
    np.testing.assert_equal([numpy(w) for part in model.parts for w in part.weights], state)


@pytest.mark.parametrize("method", ["both", "layer"])
def test_an_outer_fit_that_would_train_a_without_labels_is_refused_and_loses_nothing(method):
    outer = compiled(functional([WRAPPERS[method](support.plain_net())]))
    before = outer.get_weights()
    with pytest.raises(ValueError, match="needs labels to train"):
        fit(outer, X, Y)
    np.testing.assert_equal(outer.get_weights(), before)


def test_an_outer_fit_trains_the_recipes_model_plainly_and_says_so(tmp_path):
    plain, net = support.plain_net(), support.plain_net()
    net.set_weights(plain.get_weights())
    outer = compiled(functional([keras_fc.regularize(net), layers.Identity()]))
    with pytest.warns(UserWarning, match="needs labels to train.* it is off"):
        fit(outer, X, Y)
    fit(compiled(plain), X, Y)
    outer.save(tmp_path / "outer.keras")
    for model in (outer, keras.models.load_model(tmp_path / "outer.keras")):
        np.testing.assert_allclose(numpy(model(X)), numpy(plain(X)), atol=1e-6)


@pytest.mark.parametrize("monitor", ["task_loss", "val_task_loss", "val_contraction_loss"])
def test_callbacks_know_that_a_loss_should_fall(monitor):
    model = compiled(METHODS["both"](support.plain_net()), optimizer=keras.optimizers.SGD(0.01))
    stopping = keras.callbacks.EarlyStopping(monitor, patience=9)
    history = fit(model, X, Y, validation_data=(X, Y), epochs=3, callbacks=[stopping])
    assert stopping.best == min(history[monitor]) < max(history[monitor])


@pytest.mark.parametrize("method", METHODS)
def test_no_log_is_always_zero(method):
    model = compiled(METHODS[method](support.plain_net()))
    x, y = support.learnable(64)
    history = fit(model, x, y, validation_split=0.25, epochs=3, batch_size=8)
    assert [name for name, values in history.items() if not any(values)] == []


def test_a_callback_list_gets_the_logs_and_is_left_as_it_was():
    model = compiled(METHODS["both"](support.plain_net()))
    callbacks = keras.callbacks.CallbackList([], add_history=True, model=model)
    assert "task_loss" in fit(model, X, Y, callbacks=callbacks)
    assert len(callbacks.callbacks) == 1


def test_the_recipe_has_no_cause_to_warn_of_a_frozen_backbone():
    net = support.plain_net()
    net.get_layer("fc").trainable = False
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*frozen")
        fit(compiled(keras_fc.regularize(net)), X, Y)


def test_lora_trains_and_quantizing_reaches_the_network():
    net = support.plain_net()
    model = keras_fc.regularize(net)
    model.get_layer("fc").enable_lora(2)
    fit(compiled(model), X, Y, epochs=2)
    assert np.abs(numpy(net.get_layer("fc").lora_kernel_b)).max() > 0
    model = keras_fc.regularize(support.plain_net())
    model.quantize("int8")
    assert model.get_layer("head").quantization_mode == "int8"


@support.only_on("jax")
def test_an_interrupt_in_a_step_keeps_that_steps_weights(monkeypatch):
    make = keras.Model.make_train_function

    def make_interrupted(model, force=False):
        make(model, force)
        step = model.train_function

        def interrupted(*args):
            result = step(*args)
            signal.raise_signal(signal.SIGINT)
            return result

        model.train_function = interrupted

    monkeypatch.setattr(keras.Model, "make_train_function", make_interrupted)
    monkeypatch.setattr(signal, "getsignal", lambda _: signal.default_int_handler)
    model = support.regularized()
    weights, _ = support.expected_after(model, [(X[:4], Y[:4])])
    with pytest.raises(KeyboardInterrupt):
        fit(model, X, Y, batch_size=4)
    support.assert_weights(model, weights)
