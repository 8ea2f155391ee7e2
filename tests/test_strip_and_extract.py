import keras
import numpy as np
import pytest
import support
from keras import layers
from support import numpy
from test_regularize import Subclassed, built, chain, fc, head

import keras_fc


def swish_twice(x):
    return 2 * keras.ops.silu(x)


class Unregistered(layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense = layers.Dense(5, activity_regularizer=keras_fc.FeatureContraction())

    def build(self, input_shape):
        self.dense.build(input_shape)

    def call(self, x):
        return self.dense(x)


def with_state():
    normalization = layers.Normalization()
    normalization.adapt(3 * support.data()[0] + 1)
    steps = (layers.Lambda(lambda x: x * support.ALPHA), Unregistered(), fc(swish_twice))
    return keras_fc.regularize(chain(normalization, *steps, layers.BatchNormalization(), head()))


def shared_across_nesting():
    shared = layers.Dense(5)
    inner = keras.Sequential([shared, keras_fc.LabelConsistent(3)])
    return keras_fc.RegularizedModel(chain(shared, inner, head()))


MODELS = {
    "layers": lambda: support.regularized("layers"),
    "regularize": support.regularized,
    "subclassed": lambda: keras_fc.regularize(built(Subclassed())),
    "state": with_state,
    "shared": shared_across_nesting,
}


@pytest.mark.release
@pytest.mark.parametrize("kind", MODELS)
def test_strip_gives_an_independent_plain_copy(kind):
    model = support.compiled(MODELS[kind]())
    x, y = support.data()
    model.train_on_batch(x, y)
    expected = numpy(model(x))
    plain = keras_fc.strip(model)
    np.testing.assert_allclose(numpy(plain(x)), expected, atol=1e-6)
    assert not plain.compiled
    assert plain.losses == []
    assert "keras_fc" not in plain.to_json()
    trainable_maps = sum(len(part.trainable_weights) for part in model.parts)
    assert len(plain.trainable_weights) == len(model.trainable_weights) - trainable_maps
    plain.set_weights([0 * weight for weight in plain.get_weights()])
    np.testing.assert_array_equal(numpy(model(x)), expected)


def test_strip_drops_a_label_input():
    net = support.label_input_model()
    x, y = support.data()
    plain = keras_fc.strip(net)
    assert plain.input.name == "x"
    np.testing.assert_array_equal(numpy(plain(x)), numpy(net([x, y])))


def test_strip_keeps_frozen_layers_frozen_and_the_policy():
    keras.config.set_dtype_policy("mixed_float16")
    backbone = chain(fc(), layers.Dense(3, name="thawed"))
    backbone.trainable = False
    backbone.get_layer("thawed").trainable = True
    model = keras_fc.regularize(chain(backbone, head()))
    keras.config.set_dtype_policy("float32")
    plain = keras_fc.strip(model)
    assert [w.trainable for w in plain.weights] == [w.trainable for w in model.model.weights]
    assert [x.trainable for x in plain.layers] == [x.trainable for x in model.model.layers]
    assert plain.dtype_policy.name == "mixed_float16"


@support.only_on("tensorflow")
def test_strip_keeps_an_adapted_vocabulary():
    texts = keras.ops.convert_to_tensor(["b a a", "c a"])
    words = layers.TextVectorization(output_sequence_length=3)
    words.adapt(texts)
    steps = [words, layers.Embedding(9, 4), layers.GlobalAveragePooling1D(), head()]
    model = keras_fc.regularize(keras.Sequential([keras.Input((), dtype="string"), *steps]))
    np.testing.assert_array_equal(keras_fc.strip(model)(texts), model(texts))


def test_strip_refuses_a_layer_that_a_class_creates():
    net = Subclassed()
    net.relu = keras_fc.LabelConsistent(3)
    with pytest.raises(ValueError, match="can't be removed from the code"):
        keras_fc.strip(built(net))


@pytest.mark.slow
def test_a_stripped_model_loads_where_keras_fc_cannot_be_imported(tmp_path):
    x, _ = support.data()
    for interface in support.INTERFACES:
        model = support.regularized(interface)
        support.fit(model, *support.data())
        keras_fc.strip(model).save(tmp_path / f"{interface}.keras")
        np.savez(tmp_path / f"{interface}.npz", x=x, expected=numpy(model(x)))
    script = """
import pathlib, sys
sys.modules["keras_fc"] = None
import keras, numpy as np
for path in pathlib.Path(sys.argv[1]).glob("*.keras"):
    case = np.load(path.with_suffix(".npz"))
    predicted = keras.models.load_model(path).predict_on_batch(case["x"])
    np.testing.assert_allclose(predicted, case["expected"], atol=1e-6)
    print("matches")
"""
    assert support.finish(support.start_python("-c", script, tmp_path)).count("matches") == 2


@pytest.mark.parametrize("interface", support.INTERFACES)
def test_extractor_returns_a_x_with_the_current_weights(interface, tmp_path):
    model = support.regularized(interface)
    extractor = keras_fc.feature_extractor(model)
    x, y = support.data()
    model.train_on_batch(x, y)
    w = support.weights_of(model)
    hidden = np.maximum(x @ w["w1"] + w["b1"], 0)
    np.testing.assert_allclose(extractor.predict(x, verbose=0), hidden @ w["a"], atol=1e-5)
    untransformed = keras_fc.feature_extractor(model, transformed=False)
    np.testing.assert_allclose(numpy(untransformed(x)), hidden, atol=1e-5)
    extractor.save(tmp_path / "extractor.keras")
    loaded = keras.models.load_model(tmp_path / "extractor.keras")
    np.testing.assert_allclose(numpy(loaded(x)), hidden @ w["a"], atol=1e-5)


def test_extractor_without_a():
    net = support.plain_net()
    x, _ = support.data()
    w1, b1, _, _ = net.get_weights()
    contracted = keras_fc.feature_extractor(keras_fc.regularize(net, contraction=1.0))
    np.testing.assert_allclose(numpy(contracted(x)), x @ w1 + b1, atol=1e-5)
    hidden = keras_fc.feature_extractor(net)
    np.testing.assert_allclose(numpy(hidden(x)), np.maximum(x @ w1 + b1, 0), atol=1e-5)


def test_extractor_needs_a_choice_among_several_layers():
    model = keras_fc.regularize(support.plain_net(), consistency={"fc": 1, "head": 1})
    with pytest.raises(ValueError, match=r"\['fc', 'head'\]"):
        keras_fc.feature_extractor(model)
    assert keras_fc.feature_extractor(model, "head")(support.data()[0]).shape == (8, 3)


def test_strip_refuses_an_extractor():
    with pytest.raises(ValueError, match="no plain form"):
        keras_fc.strip(keras_fc.feature_extractor(support.regularized()))
