"""`fit_head` hands the solver what `fit` would train on, and the recipe calls it when it should."""

import itertools

import keras
import numpy as np
import pytest
import support
from keras import layers, losses
from networks import functional
from support import compiled, fit, learnable, numpy

import keras_fc
from keras_fc.data import training_data
from keras_fc.heads.solving import solve_head
from keras_fc.parts import SolvedHead

X, Y = learnable(48)


def classifier(units=3, activation=None, *after, **options):
    fc = layers.Dense(7, "tanh", name="fc", trainable=False)
    head = layers.Dense(units, activation, name="head", **options)
    return functional([fc, layers.Dropout(0.5), head, *after])


def assert_solved(net, x, targets, weights=None, exclusive=True):
    kernel, bias = net.get_layer("fc").get_weights()
    weights = np.ones(len(x)) if weights is None else weights
    head, batch = net.get_layer("head"), (np.tanh(x @ kernel + bias), targets, weights)
    expected = solve_head([batch], exclusive=exclusive, use_bias=head.use_bias)
    for ours, theirs in zip(head.get_weights(), expected[:2], strict=False):
        np.testing.assert_allclose(ours, theirs, atol=0.02 * np.abs(expected.kernel).max())


def generated(batches):
    """Fills the same arrays again for each batch, as some generators do."""
    x, y = (np.empty_like(part) for part in batches[0])
    for batch in batches:
        x[:], y[:] = batch
        yield x, y


@pytest.mark.parametrize("kind", ["arrays", "generator", "PyDataset", "tf.data", "DataLoader"])
def test_any_form_of_data(kind):
    if kind == "arrays":
        data = X, Y
    else:
        data = [
            generated(support.batches(X, Y, 8))
            if kind == "generator"
            else support.stream(kind, X, Y, 20)
        ]
    net = classifier()
    assert keras_fc.fit_head(net, *data, batch_size=10).samples == 48
    assert_solved(net, X, np.eye(3)[Y])


def test_weights_and_unlabelled_samples():
    weights = np.array([3.0, 1.0, 0.5])[Y]
    for options in ({"sample_weight": weights}, {"class_weight": {0: 3.0, 2: 0.5}}):
        keras_fc.fit_head(net := classifier(3, "softmax", use_bias=False), X, Y, **options)
        assert_solved(net, X, np.eye(3)[Y], weights)
    net = compiled(classifier(), losses.SparseCategoricalCrossentropy(True, ignore_class=-1))
    assert keras_fc.fit_head(net, X, np.where(np.arange(48) < 40, Y, -1)).samples == 40
    assert_solved(net, X[:40], np.eye(3)[Y[:40]])


TAGS = (X[:, :3] > 1).astype("float32")


@pytest.mark.parametrize(
    ("net", "loss", "y", "exclusive"),
    [
        (lambda: classifier(3, None, layers.Softmax()), None, np.eye(3)[Y], True),
        (lambda: classifier(3, "log_softmax"), None, np.eye(3)[Y], True),
        (lambda: classifier(3, "sigmoid"), None, np.eye(3)[Y], False),
        (classifier, losses.BinaryCrossentropy(from_logits=True), np.eye(3)[Y], False),
        (classifier, None, TAGS, False),
        (lambda: classifier(1, "sigmoid"), None, TAGS[:, :1], False),
    ],
    ids=["softmax", "log_softmax", "sigmoids", "binary loss", "multi-hot", "one unit"],
)
def test_each_kind_of_head(net, loss, y, exclusive):
    net = net() if loss is None else compiled(net(), loss)
    keras_fc.fit_head(net, X, y)
    assert_solved(net, X, y, exclusive=exclusive)


def with_lora():
    net = classifier()
    net.get_layer("head").enable_lora(2)
    return net


@pytest.mark.parametrize(
    ("make", "x", "options", "message"),
    [
        (lambda: classifier(3, None, layers.Rescaling(9.0)), X, {}, "another function of 'head'"),
        (with_lora, X, {}, "no LoRA"),
        (classifier, np.where(X > 3, np.nan, X), {}, "finite"),
        (classifier, X, {"sample_weight": np.zeros(48)}, "weight above zero"),
        (lambda: classifier(2), X, {}, "Received: label=2"),
    ],
)
def test_a_refusal_changes_nothing(make, x, options, message):
    net = make()
    before = net.get_weights()
    with pytest.raises(ValueError, match=message):
        keras_fc.fit_head(net, x, Y, **options)
    np.testing.assert_equal(net.get_weights(), before)


def unmoving(net, **options):
    """Returns the recipe's model under an optimizer that leaves its weights alone."""
    return compiled(keras_fc.regularize(net), optimizer=keras.optimizers.SGD(0.0), **options)


@pytest.mark.release
def test_the_recipe_solves_on_the_training_share_and_says_so_once(capsys):
    model = unmoving(net := classifier())
    for _ in range(2):
        model.fit(X, Y, validation_split=0.25, class_weight={0: 2.0}, epochs=2, verbose=2)
    assert_solved(net, X[:36], np.eye(3)[Y[:36]], np.where(Y[:36] == 0, 2.0, 1.0))
    assert capsys.readouterr().out.count("keras_fc solved the head 'head' on 36 samples.\n") == 1


@pytest.mark.release
def test_a_copy_of_an_untrained_model_is_solved_too():
    net = classifier()
    net.set_weights(classifier().get_weights())
    fit(unmoving(net), X, Y)
    assert_solved(net, X, np.eye(3)[Y])


def one_step(net):
    compiled(net, optimizer=keras.optimizers.SGD(1e-6)).train_on_batch(X, Y)


def by_hand(net):
    net.get_layer("head").kernel.assign(5 * np.eye(7, 3))


def frozen(net):
    net.get_layer("head").trainable = False
    net.get_layer("fc").trainable = True


@pytest.mark.parametrize("change", [one_step, by_hand, frozen])
@pytest.mark.parametrize("use_bias", [True, False])
def test_a_head_that_has_learned_or_may_not_is_left_alone(change, use_bias):
    change(net := classifier(use_bias=use_bias))
    before = net.get_weights()
    fit(unmoving(net), X, Y)
    np.testing.assert_equal(net.get_weights(), before)


@pytest.mark.filterwarnings("ignore:Skipping variable loading")
def test_a_head_that_a_callback_restores_is_left_alone(tmp_path, capsys):
    one_step(trained := classifier())
    saved = keras_fc.strip(trained)
    saved.save_weights(tmp_path / "a.weights.h5")
    model = unmoving(classifier())
    restore = keras.callbacks.LambdaCallback(
        on_train_begin=lambda _: model.load_weights(tmp_path / "a.weights.h5")
    )
    model.fit(X, Y, callbacks=[restore], verbose=2)
    np.testing.assert_equal(model.model.get_weights(), saved.get_weights())
    assert "solved" not in capsys.readouterr().out


def test_features_behind_an_untrained_batch_norm_are_not_solved_on():
    net = functional([layers.BatchNormalization(), layers.Dense(3, name="head")])
    before = net.get_layer("head").get_weights()
    fit(unmoving(net), X, Y)
    np.testing.assert_equal(net.get_layer("head").get_weights(), before)


def on_a_far_domain(trainable=True):
    """A BatchNorm whose statistics are those of other data, behind dropout that training has on."""
    norm = layers.BatchNormalization(momentum=0.999, name="norm", trainable=trainable)
    net = functional([norm, layers.ReLU(), layers.Dropout(0.5), layers.Dense(3, name="head")])
    norm.moving_mean.assign(np.full(5, 9.0))
    norm.moving_variance.assign(np.full(5, 4.0))
    return net


@pytest.mark.release
@pytest.mark.parametrize("kind", ["arrays", "tensors", "generator"])
def test_a_head_is_solved_for_the_statistics_that_batch_norm_will_train_with(kind):
    net, order = on_a_far_domain(), np.argsort(Y)
    data = {
        "arrays": (X[order], Y[order]),
        "tensors": tuple(map(keras.ops.convert_to_tensor, (X[order], Y[order]))),
        "generator": [(batch for batch in support.batches(X, Y, 16))],
    }[kind]
    fit(unmoving(net), *data, batch_size=16)
    norm = net.get_layer("norm")
    assert norm.momentum == 0.999
    np.testing.assert_allclose(numpy(norm.moving_mean), X.mean(axis=0), atol=0.02)
    np.testing.assert_allclose(numpy(norm.moving_variance), X.var(axis=0), rtol=0.25)
    assert np.mean(numpy(net(X)).argmax(axis=1) == Y) > 0.8


@pytest.mark.parametrize("why", ["frozen", "a class is missing", "a bad label"])
def test_batch_norm_keeps_its_statistics_where_it_is_frozen_or_no_head_is_solved(why):
    net = on_a_far_domain(trainable=why != "frozen")
    if why == "a bad label":
        with pytest.raises(ValueError, match="7"):
            fit(unmoving(net), (batch for batch in support.batches(X, Y + 7 * (Y == 0), 16)))
    else:
        fit(unmoving(net), X, Y if why == "frozen" else Y % 2)
    np.testing.assert_allclose(numpy(net.get_layer("norm").moving_mean), 9, atol=0.2)


@pytest.mark.release
@pytest.mark.parametrize("budget", [2**30, 300])
def test_a_generator_loses_no_batch(budget, monkeypatch):
    monkeypatch.setattr(training_data, "MAX_LOOK_AHEAD_BYTES", budget)
    batches = support.batches(X, Y, 8)
    stream = (batch for batch in itertools.chain(batches, batches))
    net, twin = classifier(), classifier()
    twin.set_weights(net.get_weights())
    for model in (net, twin):
        model.layers[2].rate = 0.0
    fit(
        compiled(keras_fc.regularize(net, parts=[SolvedHead()])),
        stream,
        steps_per_epoch=6,
        epochs=2,
    )
    seen = 48 if budget > 300 else 16
    keras_fc.fit_head(twin, X[:seen], Y[:seen])
    fit(compiled(twin), X, Y, batch_size=8, epochs=2)
    for ours, theirs in zip(net.get_weights(), twin.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=0.02)


def test_no_head_is_solved_on_a_share_of_a_stream_that_lacks_a_class():
    order = np.argsort(Y)
    stream = (batch for batch in support.batches(X[order], Y[order], 8))
    before = (net := classifier()).get_weights()
    fit(unmoving(net), stream, steps_per_epoch=3, epochs=2)
    np.testing.assert_equal(net.get_weights(), before)


@pytest.mark.parametrize(
    ("rows", "options"),
    [(np.argsort(Y), {"validation_split": 0.4}), (np.unique(Y, return_index=True)[1], {})],
    ids=["a hidden class", "one sample a class"],
)
def test_a_solution_that_cannot_be_trusted_is_not_used(rows, options):
    before = (net := classifier()).get_weights()
    fit(unmoving(net), X[rows], Y[rows], **options)
    np.testing.assert_equal(net.get_weights(), before)


KERNEL = np.random.default_rng(0).uniform(-0.7, 0.7, (7, 3)).astype("float32")


@pytest.mark.parametrize(
    "initializer", [keras.initializers.Constant(KERNEL), lambda shape, dtype: KERNEL]
)
def test_a_head_that_is_given_as_an_initializer_is_left_alone(initializer):
    fit(unmoving(net := classifier(kernel_initializer=initializer)), X, Y)
    np.testing.assert_array_equal(net.get_weights()[2], KERNEL)


def test_the_heads_own_penalty_shrinks_the_solution():
    net = classifier(kernel_regularizer=keras.regularizers.L2(0.1))
    full = keras_fc.fit_head(keras_fc.strip(net), X, Y)
    share = (full.prior_log_loss - full.log_loss) / (2 * 0.1 * np.sum(full.kernel**2))
    assert 0 < share < 0.5
    fit(unmoving(net), X, Y)
    np.testing.assert_allclose(net.get_weights()[2], share * full.kernel, atol=1e-3)


@pytest.mark.release
def test_a_data_loader_that_reads_once_trains_as_it_does_the_plain_model():
    torch = pytest.importorskip("torch")

    class Once(torch.utils.data.IterableDataset):
        def __init__(self):
            self.batches = iter(support.batches(X, Y, 8))

        def __iter__(self):
            return self.batches

    steps = []
    for model in (compiled(classifier()), unmoving(classifier())):
        fit(model, torch.utils.data.DataLoader(Once(), batch_size=None))
        steps.append(int(numpy(model.optimizer.iterations)))
    assert steps[0] == steps[1] > 0


def test_a_large_solution_is_drawn_in_where_earlier_layers_train():
    nets = [functional([layers.Rescaling(0.01), *support.plain_net().layers]) for _ in range(2)]
    nets[1].set_weights(nets[0].get_weights())
    x, y = X[Y + np.arange(48) % 2 != 2], Y[Y + np.arange(48) % 2 != 2]
    fit(unmoving(nets[0]), x, y)
    full = keras_fc.fit_head(nets[1], x, y)
    share = 1.5 / (np.linalg.norm(full.kernel) / 3**0.5)
    assert share < 0.2
    kernel, bias = nets[0].get_layer("head").get_weights()
    np.testing.assert_allclose(kernel, share * full.kernel, atol=1e-3)
    prior = numpy(keras.ops.softmax((bias - share * full.bias) / (1 - share)))
    np.testing.assert_allclose(prior, (np.bincount(y) + 0.5) / (len(y) + 1.5), atol=1e-3)


def test_under_trained_layers_the_solution_stands_and_under_untrained_ones_rare_classes_veto_it():
    rare = (Y != 2) | (np.arange(48) <= np.flatnonzero(Y == 2)[1])
    for is_trained in (True, False):
        net = classifier()
        net.get_layer("fc").trainable = True
        net.get_layer("fc").bias.assign(np.full(7, 0.1 * is_trained))
        before = net.get_weights()
        model = keras_fc.regularize(net, parts=[SolvedHead(max_norm=100)])
        fit(compiled(model, optimizer=keras.optimizers.SGD(0.0)), X[rare], Y[rare])
        if is_trained:
            assert_solved(net, X[rare], np.eye(3)[Y[rare]])
        else:
            np.testing.assert_equal(net.get_weights(), before)


@pytest.mark.parametrize(
    ("make_optimizer", "share"),
    [
        (lambda size: keras.optimizers.Adam(size / 100), 1),
        (lambda size: keras.optimizers.Adam(size / 15), 0.5),
        (lambda size: keras.optimizers.LossScaleOptimizer(keras.optimizers.RMSprop(size)), 0.25),
        (keras.optimizers.SGD, 1),
    ],
    ids=["slow Adam", "fast Adam", "very fast RMSprop", "SGD"],
)
def test_a_head_that_the_optimizer_would_soon_regrow_starts_smaller(make_optimizer, share):
    net, starts = classifier(), []
    full = keras_fc.fit_head(keras_fc.strip(net), X, Y).kernel
    model = compiled(keras_fc.regularize(net), optimizer=make_optimizer(float(full.std())))
    note = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: starts.append(numpy(net.get_layer("head").kernel))
    )
    fit(model, X, Y, callbacks=[note])
    np.testing.assert_allclose(starts[0], share * full, atol=1e-3)


def test_under_untrained_layers_labels_that_the_features_hardly_explain_veto_the_solution():
    net = classifier()
    net.get_layer("fc").trainable = True
    before = net.get_weights()
    fit(unmoving(net), X, np.random.default_rng(0).permutation(Y))
    np.testing.assert_equal(net.get_weights(), before)


def test_mixed_precision():
    keras.config.set_dtype_policy("mixed_bfloat16")
    fit(unmoving(net := classifier(3, "softmax")), X, Y)
    assert np.mean(numpy(net(X)).argmax(axis=1) == Y) > 0.7
