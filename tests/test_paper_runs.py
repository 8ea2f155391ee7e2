"""What the runner does for the papers' protocols, on a small network."""

import dataclasses

import keras
import numpy as np
import pytest
import support
from keras import layers

from benchmarks import scoring, splits, training
from benchmarks.methods import Method
from benchmarks.workloads import Workload

DATA = splits.Splits(*splits.deal(splits.Samples(*support.learnable(150)), 30, 60, 60))
RATE = support.LEARNING_RATE


def network(x):
    dense = layers.Dense(6, bias_initializer="random_normal", name="fc")
    return layers.ReLU()(dense(x))


WORKLOAD = Workload(
    lambda _: DATA, (support.INPUTS,), network, "sgd", RATE, 30, 1, cosine_decay=False
)


@pytest.fixture
def trained(monkeypatch):
    """Runs a method, and returns the weights that were scored."""

    def weights_only(model, *_):
        named = ("fc", "head")
        return {name: model.get_layer(name).get_weights() for name in named}

    def run(method, steps=1, **changes):
        workload = dataclasses.replace(WORKLOAD, **changes)
        record = training.train(workload, DATA, Method.parse(method), 0, steps)
        return {name: record[name] for name in ("fc", "head")}

    monkeypatch.setattr(scoring, "scores", weights_only)
    return run


@pytest.mark.parametrize(
    "method",
    ["kernel_term", "cross_term", "bias_term", "relu_contraction", "logit_contraction", "l2"],
)
def test_each_variant_adds_its_own_gradient(trained, method):
    start, plain, ours = trained("plain", 0), trained("plain"), trained(f"{method}=2")
    (kernel, bias), (head, head_bias), x = start["fc"], start["head"], DATA.train.x
    product = x @ kernel
    z = product + bias
    logits = np.maximum(z, 0) @ head + head_bias
    # The gradients for W x and for b of the sum that `strength / 2 * mean` turns into the loss.
    by_product, by_bias = {
        "kernel_term": (2 * product, 0 * z),
        "cross_term": (2 * bias + 0 * z, 2 * product),
        "bias_term": (0 * z, 2 * bias + 0 * z),
        "relu_contraction": [2 * np.maximum(z, 0)] * 2,
        "logit_contraction": [2 * logits @ head.T * (z > 0) * z.size / logits.size] * 2,
        "l2": (0 * z, 0 * z),
    }[method]
    decay = 2 * kernel if method == "l2" else 0
    expected = x.T @ by_product / z.size + decay, by_bias.sum(axis=0) / z.size
    for before, after, gradient in zip(plain["fc"], ours["fc"], expected, strict=True):
        np.testing.assert_allclose((before - after) / RATE, gradient, atol=1e-5)


def test_the_head_trains_alone_and_then_with_the_rest(trained):
    phase = {"head_steps": 2, "head_learning_rate": 0.1}
    start, head_only = trained("plain", 0), trained("l2=1,contraction=5", 0, **phase)
    np.testing.assert_equal(head_only["fc"], start["fc"])
    np.testing.assert_equal(head_only, trained("plain", 0, **phase))
    assert not np.allclose(head_only["head"][0], start["head"][0])
    assert not np.allclose(trained("plain", **phase)["fc"][0], start["fc"][0])


def test_errors_of_the_head_and_of_the_neighbours():
    feature = keras.Input((1,))
    # The head always answers 0, while the feature holds the class.
    model = keras.Model(feature, layers.Dense(3, kernel_initializer="zeros")(feature))
    labels = np.repeat([0, 1, 2], [60, 30, 15])
    samples = splits.Samples(labels[:, None].astype("float32"), labels)
    data = splits.Splits(samples, samples.take(np.arange(0)), samples)
    found = scoring.scores(model, data, knn=True)
    assert (found["test_error"], found["knn_test_error"]) == pytest.approx((100 * 45 / 105, 0))
    per_class = scoring.head_scores(np.zeros((105, 3)), labels, per_class=True)
    assert per_class["error"] == pytest.approx(100 * 2 / 3)


def test_a_run_that_diverges_gets_everything_wrong():
    workload = dataclasses.replace(WORKLOAD, score_knn=True)
    record = training.train(workload, DATA, Method(consistency=1e30), 0, 10)
    assert (record["test_error"], record["knn_test_error"]) == (100, 100)


def test_a_method_sets_the_optimizer():
    model, method = training.build(WORKLOAD, 3), Method.parse("epsilon=1e-10,rate=2,ema=0.1")
    training.compile_model(model, dataclasses.replace(WORKLOAD, optimizer="rmsprop"), method, 100)
    config = model.optimizer.get_config()
    wanted = {"epsilon": 1e-10, "learning_rate": 2 * RATE, "use_ema": True, "ema_momentum": 0.9}
    assert {name: config[name] for name in wanted} == wanted
