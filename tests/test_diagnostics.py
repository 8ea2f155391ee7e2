import csv
import io

import keras
import numpy as np
import oracle
import pytest
import support
from keras import layers
from scipy import special, stats
from support import fit

import keras_fc
from keras_fc import Diagnostics, plots

MODELS = {
    "plain": lambda: support.compiled(support.plain_net()),
    "layers": lambda: support.regularized("layers"),
    "recipe": support.with_recipe,
}


def forward(model, x):
    w = support.weights_of(model)
    z = x @ w["w1"] + w["b1"]
    return z, special.softmax(np.maximum(z, 0) @ w["w2"] + w["b2"], axis=1)


@pytest.mark.release
@pytest.mark.parametrize("kind", MODELS)
def test_the_logs_hold_what_numpy_finds(kind, tmp_path):
    model, (x, y) = MODELS[kind](), support.data(11)
    logger = keras.callbacks.CSVLogger(tmp_path / "log.csv")
    history = fit(model, x, y, epochs=2, callbacks=[Diagnostics(x, y, batch_size=4), logger])
    z, probabilities = forward(model, x)
    weights = {name: w for name, w in support.weights_of(model).items() if name != "a"}
    steps = [oracle.two_layer_net(weights, *one) for one in support.batches(x, y, 1)]
    expected = {
        "feature_size": np.sqrt(np.mean(z**2)),
        "feature_skew": stats.skew(z.ravel()),
        "feature_sparsity": np.mean(z <= 0),
        "softmax_entropy": stats.entropy(probabilities, axis=1).mean(),
        "head_gradient": np.mean([np.linalg.norm(step.gradients["w2"]) for step in steps]),
    }
    *_, last_row = csv.DictReader((tmp_path / "log.csv").read_text().splitlines())
    for logged in ({name: history[name][-1] for name in expected}, last_row):
        assert {name: float(logged[name]) for name in expected} == pytest.approx(expected, abs=1e-4)


def test_training_is_the_same_with_the_callback():
    x, y = support.data()
    model = support.regularized()
    weights, _ = support.expected_after(model, [(x, y)] * 3)
    fit(model, x, y, epochs=3, callbacks=[Diagnostics(x, y)], validation_data=(x, y))
    support.assert_weights(model, weights)


def test_a_masked_layer_and_a_sigmoid_head():
    embedding, head = (
        layers.Embedding(5, 4, mask_zero=True, name="words"),
        layers.Dense(1, "sigmoid"),
    )
    net = keras.Sequential([keras.Input((3,)), embedding, layers.GlobalAveragePooling1D(), head])
    net.compile("sgd", "binary_crossentropy")
    x, y = np.array([[1, 2, 0], [3, 0, 0], [4, 4, 1]]), np.array([0, 1, 1])
    history = fit(net, x, y, callbacks=[Diagnostics(x, y, layer="words", prefix="words_")])
    table, p = embedding.get_weights()[0], support.numpy(net(x))[:, 0]
    norms = [np.linalg.norm(table[row[row > 0]].mean(axis=0)) for row in x]
    assert history["words_feature_size"] == pytest.approx([np.sqrt(np.mean(table[x[x > 0]] ** 2))])
    assert history["words_head_gradient"] == pytest.approx([np.mean(norms * abs(p - y))], rel=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": np.arange(7)}, "same number of samples"),
        ({"y": np.arange(8)}, "Received: label=3"),
        ({"y": np.ones((8, 3))}, "sums to 3"),
        ({"x": iter([])}, "must be arrays"),
        ({"layer": "fx"}, "no such layer"),
    ],
)
def test_bad_arguments_are_refused_before_training(change, message):
    model, (x, y) = MODELS["plain"](), support.data()
    before = support.weights_of(model)
    with pytest.raises((TypeError, ValueError), match=message):
        fit(model, x, y, callbacks=[Diagnostics(**{"x": x, "y": y, **change})])
    support.assert_weights(model, before, atol=0)


def test_class_means_are_drawn_and_names_stay_text():
    model, (x, y) = support.regularized(), support.data(12)
    names = ["_first", r"$\nomaths$", "third"]
    z, probabilities = forward(model, x)

    figure = plots.mean_softmax({names[1]: model}, x, y, classes=[0, 1], class_names=names)
    figure.savefig(io.BytesIO())
    (axes,) = figure.axes
    assert [text.get_text() for text in axes.get_legend().get_texts()] == names[:2]
    np.testing.assert_allclose(axes.lines[1].get_ydata(), probabilities[y == 1].mean(0), rtol=1e-4)

    figure = plots.codes(model, x, y, names)
    figure.savefig(io.BytesIO())
    mapped = np.maximum(z, 0) @ support.weights_of(model)["a"]
    np.testing.assert_allclose(
        figure.axes[0].images[0].get_array()[2], mapped[y == 2].mean(0), atol=1e-5
    )


def test_curves_show_the_task_loss_and_name_a_missing_log():
    logs = {"val_accuracy": [0.5, 0.6], "loss": [9, 8], "head_gradient": [1, 0.1]}
    figure = plots.training({"plain": logs, "ours": {**logs, "task_loss": [3, 2]}})
    assert [list(line.get_ydata()) for line in figure.axes[1].lines] == [[9, 8], [3, 2]]
    figure = plots.sparsity({"plain": {"conv_feature_sparsity": [0.2, 0.4]}}, ["conv_"])
    assert list(figure.axes[0].lines[0].get_ydata()) == [0.2, 0.4]
    with pytest.raises(ValueError, match="'plain' must log 'feature_sparsity'"):
        plots.sparsity({"plain": logs})


def test_codes_need_label_consistency():
    with pytest.raises(ValueError, match="must use label consistency"):
        plots.codes(keras_fc.regularize(support.plain_net(), contraction=1.0), *support.data())


def test_mean_softmax_draws_the_output_that_is_named():
    net, (x, y) = support.plain_net(), support.data()
    other = layers.Dense(5, name="other")(net.get_layer("fc").output)
    model = keras.Model(net.inputs[0], {"other": other, "class": net.outputs[0]})
    (axes,) = plots.mean_softmax({"two": model}, x, y, output="class").axes
    _, probabilities = forward(net, x)
    np.testing.assert_allclose(axes.lines[0].get_ydata(), probabilities[y == 0].mean(0), rtol=1e-4)
