"""Bad labels get an error that names them, the weights stay whole, and the next `fit` works."""

import numpy as np
import pytest
import support
from support import assert_weights, expected_after, fit, only_on, regularized

import keras_fc

pytestmark = pytest.mark.release


def assert_trains_on(model):
    x, y = support.data()
    expected = expected_after(model, [(x, y)])
    support.assert_trained_as(model, fit(model, x, y), expected)


BAD_LABELS = [
    (np.array([0, 1, 2, 7]), "from 0 to 2.* Received: label=7"),
    (np.array([1, 2, 3, 1]), "counted from 1.* Received: label=3"),
    (np.array([0, -1, 2, 1]), "ignore_class.* Received: label=-1"),
    (np.array([0, np.nan, 2, 1]), "missing.* Received: label=nan"),
    (np.array([0, 1.5, 2, 1]), "whole numbers.* Received: label=1.5"),
    (np.array(["cat", "dog", "cat", "eel"]), "not strings.* Received: 'cat'"),
    (np.array(["cat", "dog", "cat", "eel"], object), "not strings.* Received: 'cat'"),
    (np.ones((4, 2)), r"Received: labels of shape \(4, 2\)"),
    (np.ones((4, 3, 1)), r"Received: labels of shape \(4, 3, 1\)"),
    (np.eye(3)[[0, 1, 2, 0]] * 2, "between 0 and 1.* Received: label=2"),
]


def test_arrays_are_checked_before_any_step():
    model = regularized()
    x, good = support.data(4)
    before = support.weights_of(model)
    for y, message in BAD_LABELS:
        for run in (model.fit, model.evaluate, model.train_on_batch, model.test_on_batch):
            with pytest.raises(ValueError, match=message):
                run(x, y)
        with pytest.raises(ValueError, match=message):
            model.fit(x, good, validation_data=(x, y))
    assert_weights(model, before, atol=0)
    assert_trains_on(model)


def test_a_stream_that_is_bad_from_its_first_batch():
    model = regularized()
    x, _ = support.data(4)
    before = support.weights_of(model)
    for y, message in BAD_LABELS:
        for run in (model.fit, model.evaluate):
            with pytest.raises(ValueError, match=message.replace("'cat'", "b?'cat'")):
                run(support.Batches([(x, y)]), verbose=0)
    assert_weights(model, before, atol=0)
    assert_trains_on(model)


@pytest.mark.parametrize("kind", ["PyDataset", "tf.data", "DataLoader"])
def test_training_stops_just_before_a_bad_batch(kind):
    model = regularized()
    x, y = support.data(16)
    weights, _ = expected_after(model, support.batches(x, y, 4)[:2])
    y[9] = 3
    with pytest.raises(ValueError, match="Received: label=3"):
        fit(model, support.stream(kind, x, y, 4))
    assert_weights(model, weights)
    with pytest.raises(ValueError, match="Received: label=3"):
        model.evaluate(support.stream(kind, x, y, 4), verbose=0)
    assert_weights(model, weights)
    assert_trains_on(model)


@only_on("tensorflow", "jax")
@pytest.mark.parametrize("bad_batch", [3, 4])
def test_a_bad_batch_inside_an_execution_of_several_steps(bad_batch):
    model = regularized(steps_per_execution=2)
    x, y = support.data(20)
    steps = support.batches(x, y, 4)
    # An execution runs either up to the bad batch, or not at all.
    allowed = [expected_after(model, steps[:n])[0] for n in (bad_batch, bad_batch // 2 * 2)]
    y[4 * bad_batch] = -1
    with pytest.raises(ValueError, match="Received: label=-1"):
        fit(model, support.stream("PyDataset", x, y, 4))
    after = support.weights_of(model)["a"]
    assert any(np.allclose(after, weights["a"], atol=1e-6) for weights in allowed)
    assert_trains_on(model)


def test_missing_labels_lose_nothing():
    model = regularized()
    before = support.weights_of(model)
    with pytest.raises(ValueError, match="needs labels"):
        fit(model, support.data()[0])
    assert_weights(model, before, atol=0)
    assert_trains_on(model)


def test_forgetting_the_wrapper_loses_nothing():
    net = support.compiled(support.net_with_layers())
    x, y = support.data()
    before = support.weights_of(net)
    with pytest.raises(ValueError, match="keras_fc.RegularizedModel"):
        fit(net, x, y)
    assert_weights(net, before, atol=0)
    assert net.evaluate(x, y, verbose=0) > 0
    assert_trains_on(support.compiled(keras_fc.RegularizedModel(net)))


@pytest.mark.parametrize("bad", [3, -1])
def test_a_bad_label_input_of_a_plain_model(bad):
    model = support.compiled(support.label_input_model())
    x, y = support.data()
    labels = y.copy()
    labels[5] = bad
    kernel = support.weights_of(model)["a"]
    with pytest.raises(ValueError, match=f"Received: label={bad}"):
        fit(model, [x, labels], y)
    np.testing.assert_array_equal(support.weights_of(model)["a"], kernel)
    weights, _ = expected_after(model, [(x, y)])
    fit(model, [x, y], y)
    assert_weights(model, weights)


@only_on("tensorflow")
def test_text_in_a_tf_dataset():
    x, _ = support.data(4)
    dataset = support.stream("tf.data", x, np.array(["cat", "dog", "cat", "eel"]), 2)
    with pytest.raises(ValueError, match="not strings.* Received: b'cat'"):
        regularized().fit(dataset, verbose=0)


@pytest.mark.parametrize("kind", [support.Batches, lambda batches: (batch for batch in batches)])
@pytest.mark.parametrize(("bad", "message"), [BAD_LABELS[5], BAD_LABELS[7]], ids=["text", "shape"])
def test_labels_that_change_their_kind_in_the_middle_of_a_stream(kind, bad, message):
    model = regularized()
    x, y = support.data(4)
    # Keras may fetch two batches ahead of its steps, and trips over the bad one there.
    allowed = [expected_after(model, [(x, y)] * steps)[0]["a"] for steps in (2, 3, 4)]
    with pytest.raises(ValueError, match=message):
        fit(model, kind([(x, y)] * 4 + [(x, bad)]))
    after = support.weights_of(model)["a"]
    assert any(np.allclose(after, kernel, atol=1e-6) for kernel in allowed)
    assert_trains_on(model)


def test_a_missing_task_loss_is_refused():
    model = keras_fc.regularize(support.plain_net())
    model.compile("sgd")
    before = support.weights_of(model)
    with pytest.raises(ValueError, match="needs a `loss`"):
        fit(model, *support.data())
    assert_weights(model, before, atol=0)
