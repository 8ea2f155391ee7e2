"""Which feature `regularize` takes, on each kind of model."""

import keras
import numpy as np
import oracle
import pytest
import support
from keras import layers, ops
from support import ALPHA, ETA_C, numpy

import keras_fc
from keras_fc import regularize


def fc(activation="relu"):
    return layers.Dense(7, activation=activation, bias_initializer="random_normal", name="fc")


def head(units=3, **options):
    return layers.Dense(units, name="head", **options)


def chain(*steps, shape=(5,), name=None):
    x = inputs = keras.Input(shape)
    for step in steps:
        x = step(x)
    return keras.Model(inputs, x, name=name)


@keras.saving.register_keras_serializable("tests")
class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.fc, self.relu, self.head = fc(None), layers.ReLU(), head()

    def call(self, x):
        return self.head(self.relu(self.fc(x)))


def built(model):
    model(support.data()[0])
    return model


def reloaded(model, tmp_path):
    model.save(tmp_path / "model.keras")
    return keras.models.load_model(tmp_path / "model.keras")


def chosen(model, **options):
    parts = regularize(model, contraction=1.0, consistency=1.0, **options).parts
    return [(part.features[0].layer.name, part.features[0].point) for part in parts]


KINDS = {
    "functional": lambda _: chain(fc(), layers.Dropout(0.0), head()),
    "separate activation": lambda _: chain(fc(None), layers.Activation("relu"), head()),
    "activation layer fused": lambda _: chain(fc(layers.ReLU()), head()),
    "reshaped": lambda _: chain(fc(), layers.Reshape((7, 1)), layers.Flatten(), head()),
    "nested": lambda _: chain(chain(keras.Sequential([fc()]), name="backbone"), head()),
    "nested head": lambda _: chain(fc(), chain(layers.Dropout(0.0), head(), shape=(7,))),
    "subclassed": lambda _: built(Subclassed()),
    "loaded": lambda path: reloaded(support.plain_net(), path),
}


def layer_named(model, name):
    pending = [model]
    while (layer := pending.pop()).name != name:
        pending += getattr(layer, "layers", [])
    return layer


@pytest.mark.release
@pytest.mark.parametrize("kind", KINDS)
def test_the_models_own_weights_train_as_the_oracles_do(kind, tmp_path):
    net = KINDS[kind](tmp_path)
    config = net.to_json()
    model = support.compiled(regularize(net, contraction=ETA_C, consistency=ALPHA))
    model.get_layer = lambda name: layer_named(net, name)
    x, y = support.data()
    expected = support.expected_after(model, [(x, y)])
    support.assert_trained_as(model, support.fit(model, x, y), expected)
    assert net.to_json() == config


def test_a_step_runs_the_model_once():
    runs = []
    counter = layers.Lambda(lambda x: runs.append(1) or x + 0, output_shape=(5,))
    model = support.compiled(regularize(chain(counter, fc(), head())), run_eagerly=True)
    model.train_on_batch(*support.data())
    runs.clear()
    model.train_on_batch(*support.data())
    assert runs == [1]


def test_the_recipe_and_single_strengths():
    net = support.plain_net()
    assert regularize(net).get_strengths()["consistency"] == {"fc": 30}
    assert regularize(net, contraction=2).get_strengths() == {"contraction": {"fc": 2}}
    assert regularize(net, consistency=2).get_strengths() == {"consistency": {"fc": 2}}


@pytest.mark.release
@pytest.mark.parametrize("nested", [False, True])
def test_casts_under_mixed_precision_do_not_hide_the_feature(nested):
    keras.config.set_dtype_policy("mixed_float16")
    top = [layers.Dropout(0.5), head(dtype="float32")]
    net = chain(fc(), chain(*top, shape=(7,))) if nested else chain(fc(), *top)
    assert chosen(net) == [("fc", "preactivation"), ("fc", "output")]


def test_contraction_steps_back_over_one_activation_only_and_never_through_pooling():
    twice = chain(fc(), layers.ReLU(name="relu"), head())
    assert chosen(twice) == [("fc", "output"), ("relu", "output")]
    conv = layers.Conv2D(4, 3, activation="relu")
    pooled = chain(conv, layers.GlobalAveragePooling2D(name="pool"), head(), shape=(None, None, 1))
    assert chosen(pooled) == [("pool", "output")] * 2


def test_a_map_that_the_head_takes_flattened_needs_no_units():
    steps = (layers.Conv2D(2, 3, name="conv"), layers.Dropout(0.5), layers.Flatten(), head())
    model = support.compiled(regularize(chain(*steps, shape=(4, 4, 1)), consistency=0.05))
    x, y = np.random.default_rng(0).normal(size=(3, 4, 4, 1)).astype("float32"), np.arange(3)
    kernel = numpy(model.parts[0].mapping.kernel)
    expected = oracle.consistency(numpy(steps[0](x)), kernel, y, [3, 3, 2], 0.05)
    logs = model.test_on_batch(x, y, return_dict=True)
    assert logs["consistency_loss"] == pytest.approx(expected, rel=1e-5)


def test_a_head_that_is_pooled_afterwards_has_a_feature_map():
    steps = (layers.Conv2D(4, 3, name="conv"), layers.Conv2D(3, 1), layers.GlobalAvgPool2D())
    net = chain(*steps, shape=(5, 5, 1))
    with pytest.raises(ValueError, match="`units` must be given for a feature map"):
        regularize(net, consistency=0.05)
    assert keras_fc.feature_extractor(regularize(net)).mapping.kernel.shape == (36, 3)
    code = keras_fc.LabelConsistent(3, units=6)
    assert regularize(net, consistency=code).get_strengths() == {"consistency": {"conv": 0.05}}
    assert code.kernel.shape == (36, 6)


def test_bare_operations_around_the_head():
    net = chain(fc(), lambda x: x * 2, head(), ops.softmax)
    assert chosen(net) == [("head", "input")] * 2
    x, y = support.data()
    logs = support.compiled(regularize(net, contraction=1.0)).test_on_batch(x, y, return_dict=True)
    expected = oracle.contraction(2 * numpy(net.get_layer("fc")(x)), 1.0)
    assert logs["contraction_loss"] == pytest.approx(expected, rel=1e-5)


def test_strengths_by_layer_are_summed_and_naming_the_head_contracts_its_logits():
    net = chain(fc(), head(activation="softmax"))
    model = regularize(net, contraction={"fc": 1.0, "head": 2.0})
    support.compiled(model, "sparse_categorical_crossentropy")
    x, y = support.data()
    w1, b1, w2, b2 = net.get_weights()
    z = x @ w1 + b1
    expected = oracle.contraction(z, 1.0) + oracle.contraction(np.maximum(z, 0) @ w2 + b2, 2.0)
    logs = model.test_on_batch(x, y, return_dict=True)
    assert logs["contraction_loss"] == pytest.approx(expected, rel=1e-5)


def test_a_sigmoid_head_has_two_classes():
    net = chain(fc(), head(1, activation="sigmoid"))
    model = support.compiled(regularize(net, consistency=0.05), "binary_crossentropy")
    x, y = support.data()[0], np.arange(8) % 2
    kernel = numpy(model.parts[0].mapping.kernel)
    expected = oracle.consistency(numpy(net.get_layer("fc")(x)), kernel, y, [4, 3], 0.05)
    assert support.fit(model, x, y)["consistency_loss"] == pytest.approx([expected], rel=1e-5)


@pytest.mark.release
@pytest.mark.parametrize(("outputs", "labels"), [(list, list), (list, dict), (dict, dict)])
def test_several_outputs(outputs, labels):
    inputs = keras.Input((5,))
    named = {"size": layers.Dense(1, name="size")(inputs), "head": head()(fc()(inputs))}

    def packed(kind, values):
        return values if kind is dict else list(values.values())

    net = keras.Model(inputs, packed(outputs, named))
    with pytest.raises(ValueError, match="`output` must name .*'head'"):
        regularize(net)
    model = regularize(net, contraction=ETA_C, consistency=ALPHA, output="head")
    assert model.output_names == net.output_names
    net.get_layer("size").trainable = False
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=-1)
    losses = {"size": "mse", "head": loss}
    support.compiled(model, packed(labels, losses))
    x, y = support.data()
    y[0] = -1
    weights, _ = support.expected_after(model, [(x, y)], ignore_class=-1)
    targets = packed(labels, {"size": x[:, 0], "head": y})
    support.fit(model, x, targets)
    support.assert_weights(model, weights)
    support.compiled(net, packed(labels, losses))
    assert model.evaluate(x, targets, verbose=0)[1:] == pytest.approx(
        net.evaluate(x, targets, verbose=0)[1:]
    )


def test_subclassed_model_with_dicts_in_and_out():
    class TwoTasks(keras.Model):
        def __init__(self):
            super().__init__()
            self.fc, self.head, self.size = fc(), head(), layers.Dense(1)

        def call(self, inputs):
            hidden = self.fc(inputs["left"] + inputs["right"])
            return {"class": ops.softmax(self.head(hidden)), "size": self.size(hidden)}

    x, y = support.data()
    net, inputs = TwoTasks(), {"left": x, "right": x}
    net(inputs)
    model = regularize(net, consistency=0.05, output="class")
    model.compile("sgd", {"class": "sparse_categorical_crossentropy", "size": "mse"})
    kernel = numpy(model.parts[0].mapping.kernel)
    expected = oracle.consistency(numpy(net.fc(2 * x)), kernel, y, [3, 2, 2], 0.05)
    history = support.fit(model, inputs, {"class": y, "size": x[:, 0]})
    assert history["consistency_loss"] == pytest.approx([expected], rel=1e-5)


def test_a_contracted_model_trains_as_a_layer_of_another():
    inner = regularize(support.plain_net(), contraction=ETA_C)
    model = support.compiled(keras.Sequential([keras.Input((5,)), inner]))
    x, y = support.data()
    weights, _ = support.expected_after(inner, [(x, y)])
    support.fit(model, x, y)
    support.assert_weights(inner, weights)
    np.testing.assert_allclose(numpy(keras_fc.strip(model)(x)), numpy(model(x)), atol=1e-6)


def test_text_model_with_masks():
    net = keras.Sequential(
        [
            keras.Input((None,), dtype="int32"),
            layers.Embedding(9, 4, mask_zero=True),
            layers.Dense(4, "tanh", bias_initializer="ones", name="steps"),
            layers.GlobalAveragePooling1D(name="pool"),
            head(),
        ]
    )
    model = support.compiled(regularize(net, contraction={"steps": 1.0}, consistency=1.0))
    assert model.get_strengths()["consistency"] == {"pool": 1.0}
    tokens, y = np.array([[3, 1, 4], [2, 7, 1]]), np.array([0, 2])
    padded = np.pad(tokens, [(0, 0), (0, 4)])
    logs = model.evaluate(tokens, y, return_dict=True, verbose=0)
    assert model.evaluate(padded, y, return_dict=True, verbose=0) == pytest.approx(logs, rel=1e-5)


def test_nested_names():
    net = chain(chain(fc(), name="left"), chain(fc(), shape=(7,), name="right"), head())
    assert regularize(net, layer="left/fc").get_strengths()["consistency"] == {"left/fc": 30}
    with pytest.raises(ValueError, match=r"\['left/fc', 'right/fc'\]"):
        regularize(net, layer="fc")
    with pytest.raises(ValueError, match="no such layer.*'left/fc'.* Received: layer='fx'"):
        regularize(net, layer="fx")


def test_a_layer_that_runs_twice_is_refused():
    shared = layers.Dense(5, activation="relu", name="shared")
    net = chain(shared, shared, head())
    for layer in ("shared", None):
        with pytest.raises(ValueError, match=r"runs 2 times. The candidates are \['head'\]"):
            regularize(net, contraction=1.0, layer=layer)


def test_one_activation_layer_used_twice():
    relu = layers.ReLU()
    net = chain(layers.Dense(4), relu, fc(None), relu, head())
    assert chosen(net) == [("fc", "output"), ("head", "input")]


def test_time_distributed_is_right_or_refused():
    steps = layers.TimeDistributed(fc(), name="steps")
    net = chain(steps, layers.TimeDistributed(head()), shape=(2, 5))
    for layer in ("fc", "steps", None):
        with pytest.raises(ValueError, match="inside a `TimeDistributed`"):
            regularize(net, contraction=1.0, layer=layer)
    net = chain(layers.TimeDistributed(fc(None), name="steps"), layers.ReLU(), head(), shape=(2, 5))
    x = support.data()[0].reshape(4, 2, 5)
    model = support.compiled(regularize(net, contraction=1.0))
    logs = model.test_on_batch(x, np.zeros((4, 2)), return_dict=True)
    expected = oracle.contraction(numpy(net.get_layer("steps")(x)), 1.0)
    assert logs["contraction_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (Subclassed, {}, "must be built"),
        (lambda: keras.Sequential([head()]), {}, "must be built"),
        (lambda: chain(layers.Conv1D(3, 2), shape=(4, 1)), {}, "`layer` must name the feature"),
        (support.net_with_layers, {}, "has a `LabelConsistent` layer already"),
        (support.plain_net, {"contraction": -1}, "Received: contraction=-1"),
        (support.plain_net, {"consistency": {"fc": np.nan}}, "Received: consistency=nan"),
        (support.plain_net, {"contraction": {}}, "at least one layer"),
        (support.plain_net, {"contraction": {"fc": 1}, "layer": "head"}, "no effect"),
        (support.plain_net, {"num_classes": 1}, "Received: num_classes=1"),
    ],
)
def test_bad_requests_are_refused(make, options, message):
    with pytest.raises(ValueError, match=message):
        regularize(make(), **options)
