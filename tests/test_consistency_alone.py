"""LCNN-1: the task's gradient stops at the feature, and trains only the head."""

import keras
import numpy as np
import pytest
import support
from keras import layers, ops
from support import ALPHA, CLASSES, ETA_C, HIDDEN, INPUTS, compiled, expected_after, fit

import keras_fc

pytestmark = pytest.mark.release


def alone(net, **options):
    return keras_fc.regularize(net, consistency=ALPHA, stop_task_gradient=True, **options)


def fc(**options):
    return layers.Dense(HIDDEN, name="fc", **options)


def head():
    return layers.Dense(CLASSES, name="head")


def code():
    return keras_fc.LabelConsistent(CLASSES, ALPHA, stop_task_gradient=True)


def chain(*steps):
    return keras.Sequential([keras.Input((INPUTS,)), *steps])


def after_a_bare_operation():
    x = keras.Input((INPUTS,))
    net = keras.Model(x, head()(ops.relu(fc()(x))))
    return alone(net, contraction={"fc": ETA_C})


def drop_in():
    return fc(activity_regularizer=keras_fc.FeatureContraction(ETA_C))


MODELS = {
    "regularize": lambda: alone(support.plain_net(), contraction=ETA_C),
    "layer": lambda: keras_fc.RegularizedModel(chain(drop_in(), layers.ReLU(), code(), head())),
    "layer and regularize": lambda: keras_fc.regularize(
        chain(fc(), layers.ReLU(), code(), head()), contraction=ETA_C
    ),
    "the head's input": after_a_bare_operation,
}


@pytest.mark.parametrize("kind", MODELS)
def test_updates_match_the_oracle(kind):
    model = compiled(MODELS[kind]())
    x, y = support.data()
    expected = expected_after(model, support.batches(x, y, 4), lcnn_1=True)
    support.assert_trained_as(model, fit(model, x, y, batch_size=4), expected)


def test_updates_match_the_oracle_with_a_label_input():
    inputs = keras.Input((INPUTS,)), keras.Input((), dtype="int32")
    feature = code()(layers.ReLU()(drop_in()(inputs[0])), labels=inputs[1])
    model = compiled(keras.Model(inputs, head()(feature)))
    x, y = support.data()
    weights, _ = expected_after(model, [(x, y)], lcnn_1=True)
    model.train_on_batch((x, y), y)
    support.assert_weights(model, weights)


@pytest.mark.parametrize("kind", ["drop-in", "attached", "Keras's own"])
def test_other_losses_on_the_same_feature_keep_their_gradient(kind):
    regularizer = {
        "drop-in": keras_fc.FeatureContraction(1.0),
        "Keras's own": keras.regularizers.L2(0.1),
    }.get(kind)
    net = chain(fc(activity_regularizer=regularizer), head())
    contraction = 1.0 if kind == "attached" else None
    model = compiled(alone(net, contraction=contraction))
    model.set_strengths(consistency=0.0)
    x, y = support.data()
    before = support.weights_of(model)["w1"]
    fit(model, x, y)
    change = support.weights_of(model)["w1"] - before
    descent = -x.T @ (x @ before)
    np.testing.assert_allclose(
        change / np.linalg.norm(change), descent / np.linalg.norm(descent), atol=1e-4
    )


def test_a_mask_reaches_the_layers_after_the_feature():
    ids = keras.Input((4,), dtype="int32")
    backbone = keras.Model(ids, layers.Embedding(5, 3, mask_zero=True)(ids), name="backbone")
    net = keras.Sequential([ids, backbone, layers.GlobalAveragePooling1D(), head()])
    loss = keras_fc.LabelConsistent(CLASSES, units=CLASSES, stop_task_gradient=True)
    model = keras_fc.regularize(net, consistency=loss, layer="backbone")
    x = np.array([[1, 2, 0, 0], [3, 0, 0, 0]])
    outputs = model(x, labels=np.array([0, 1]), training=True)
    np.testing.assert_allclose(support.numpy(outputs), support.numpy(net(x)), atol=1e-6)


def test_the_head_learns_to_predict():
    model = compiled(alone(support.plain_net()), optimizer=keras.optimizers.Adam(0.05))
    x, y = support.learnable(120)
    fit(model, x, y, epochs=10)
    assert np.mean(model.predict(x, verbose=0).argmax(axis=1) == y) > 0.75


@pytest.mark.parametrize("fault", ["frozen head", "after the head"])
def test_a_head_that_cannot_learn_is_refused(fault):
    net = support.plain_net()
    net.get_layer("head").trainable = fault != "frozen head"
    model = compiled(alone(net, layer="fc" if fault == "frozen head" else "head"))
    before = net.get_weights()
    for _ in range(2):
        with pytest.raises(ValueError, match="needs a trainable head"):
            fit(model, *support.data())
    np.testing.assert_equal(net.get_weights(), before)


@pytest.mark.parametrize("penalty", [None, "kernel_regularizer", "activity_regularizer"])
def test_no_task_loss_is_refused_with_the_way_to_ask_for_it(penalty):
    net = chain(fc(**{penalty: keras.regularizers.L2()} if penalty else {}), head())
    model = keras_fc.regularize(net, consistency=ALPHA)
    model.compile("sgd")
    with pytest.raises(ValueError, match="stop_task_gradient=True"):
        fit(model, *support.data())


def test_a_task_loss_may_come_from_a_layer():
    class Task(layers.Layer):
        def call(self, logits):
            self.add_loss(ops.mean(logits))
            return logits

    net = chain(fc(kernel_regularizer="l2"), head(), Task())
    model = keras_fc.regularize(net, consistency=ALPHA)
    model.compile(keras.optimizers.SGD(0.3))
    fit(model, *support.data())
    np.testing.assert_allclose(support.weights_of(model)["b2"], -0.3 / CLASSES, rtol=1e-5)


@pytest.mark.parametrize("given", ["nothing", "contraction", "a layer without it"])
def test_the_option_is_never_ignored(given):
    options = {
        "contraction": {"contraction": 1.0},
        "a layer without it": {"consistency": keras_fc.LabelConsistent(CLASSES)},
    }.get(given, {})
    with pytest.raises(ValueError, match="needs a `consistency` strength"):
        keras_fc.regularize(support.plain_net(), stop_task_gradient=True, **options)
