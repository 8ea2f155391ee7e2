"""A regularized model takes the inputs, labels and losses that its classifier takes."""

import functools

import keras
import numpy as np
import oracle
import pytest
import support
from keras import layers, losses, ops
from networks import METHODS, functional
from support import compiled, fit, learnable, numpy, only_on

import keras_fc


class Positions(layers.Layer):
    """Refuses a length that is unknown or past its table, as BERT does."""

    def build(self, input_shape):
        self.table = self.add_weight(shape=(6, input_shape[-1]))

    def call(self, x):
        return x + ops.slice(ops.convert_to_tensor(self.table), (0, 0), ops.shape(x)[1:])

    def compute_output_shape(self, input_shape):
        return input_shape


class Lookup(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.table, self.head = self.add_weight(shape=(9, 4)), layers.Dense(3)

    def call(self, ids):
        rows = ops.convert_to_tensor(self.table)
        return self.head(ops.mean(ops.take(rows, ops.bitwise_and(ids, 7), axis=0), axis=1))


def text_net(**options):
    steps = [layers.Embedding(9, 4), layers.GlobalAveragePooling1D(), layers.Dense(3)]
    return keras.Sequential([keras.Input((None,), dtype="int32", **options), *steps])


def with_positions():
    embedding, *rest = text_net().layers
    return keras.Sequential([keras.Input((None,), dtype="int32"), embedding, Positions(), *rest])


def trains_and_strips(net, x, y):
    net.predict(x, verbose=0)
    model = compiled(keras_fc.regularize(net))
    history = fit(model, x, y, epochs=3)
    assert history["task_loss"][-1] < history["task_loss"][0]
    expected = net.predict(x, verbose=0)
    for same in (model, keras_fc.strip(model)):
        np.testing.assert_allclose(same.predict(x, verbose=0), expected, atol=1e-6)
    return keras_fc.strip(model)


@pytest.mark.release
@pytest.mark.parametrize("make", [with_positions, Lookup])
def test_token_inputs(make):
    y = np.arange(12) % 3
    trains_and_strips(make(), np.stack([y, y + 3, 0 * y], axis=1).astype("int32"), y)


@only_on("tensorflow", "jax")
@pytest.mark.parametrize("kind", [keras.Sequential, keras.Model])
def test_sparse_inputs(kind):
    x, y = learnable()
    inputs, steps = keras.Input((5,), sparse=True), support.plain_net().layers
    net = (
        kind([inputs, *steps])
        if kind is keras.Sequential
        else kind(inputs, steps[1](steps[0](inputs)))
    )
    matrix = pytest.importorskip("scipy.sparse").csr_matrix(np.maximum(x, 0))
    assert trains_and_strips(net, matrix, y).inputs[0].sparse


class RowMeans(layers.Layer):
    def call(self, x):
        return pytest.importorskip("tensorflow").reduce_mean(x, axis=1)

    def compute_output_spec(self, x):
        return keras.KerasTensor((x.shape[0], x.shape[2]))


@only_on("tensorflow")
def test_ragged_inputs():
    x, y = learnable(12)
    rows = [np.tile(row, (1 + n % 3, 1)).tolist() for n, row in enumerate(x)]
    ragged = pytest.importorskip("tensorflow").ragged.constant(rows, ragged_rank=1)
    steps = [keras.Input((None, 5), ragged=True), RowMeans(), *support.plain_net().layers]
    assert trains_and_strips(keras.Sequential(steps), ragged, y).inputs[0].ragged


def trained(method, loss, x, y, classes=3, rate=0.05, **options):
    keras.utils.set_random_seed(0)
    net = functional([layers.Dense(7, "relu"), layers.Dense(classes)])
    model = METHODS[method](net)
    model.compile(keras.optimizers.SGD(rate), loss, **options)
    fit(model, x, y, batch_size=8, epochs=3)
    return np.concatenate([weight.ravel() for weight in net.get_weights()])


@pytest.mark.parametrize("method", METHODS)
def test_a_hinge_takes_minus_one_as_it_takes_zero(method):
    x, y = learnable()
    zero_one = (y == 0).astype("float32")
    results = [trained(method, "hinge", x, labels, 1) for labels in (zero_one, 2 * zero_one - 1)]
    np.testing.assert_allclose(*results, atol=1e-5)


def test_labels_in_lists_and_tables():
    x, y = learnable()
    loss, one_hot = losses.CategoricalCrossentropy(from_logits=True), np.eye(3)[y]
    table = pytest.importorskip("pandas").DataFrame
    expected = trained("recipe", loss, x, one_hot)
    np.testing.assert_allclose(
        trained("recipe", loss, table(x), table(one_hot)), expected, atol=1e-5
    )
    model = support.regularized()
    plain = compiled(keras_fc.strip(model))
    for labels in (y.tolist(), y[:, None].tolist()):
        try:
            task_loss = plain.evaluate(x, labels, verbose=0)
        except (AttributeError, ValueError):  # Not every release takes every list.
            continue
        logs = model.evaluate(x, labels, verbose=0, return_dict=True)
        assert logs["task_loss"] == pytest.approx(task_loss)


SPARSE = functools.partial(losses.SparseCategoricalCrossentropy, from_logits=True)


def own_mean(y, logits):
    return 0.01 * losses.sparse_categorical_crossentropy(y, logits, from_logits=True)


def own_sum(y, logits):
    return ops.sum(losses.sparse_categorical_crossentropy(y, logits, from_logits=True))


@pytest.mark.parametrize(
    ("loss", "weights", "factor"),
    [
        (SPARSE(), 0.01, 0.01),
        ([SPARSE()], [100.0], 100),
        (SPARSE(reduction="sum"), 0.5, 4),
        pytest.param(SPARSE(reduction=None), None, 8, marks=only_on("tensorflow")),
        (own_mean, None, 0.01),
        (own_sum, None, 8),
    ],
    ids=["weight", "list", "sum", "none", "own mean", "own sum"],
)
def test_the_recipe_keeps_its_balance_with_a_loss_of_any_scale(loss, weights, factor):
    x, y = learnable()
    scaled = trained("recipe", loss, x, y, rate=0.05 / factor, loss_weights=weights)
    np.testing.assert_allclose(scaled, trained("recipe", SPARSE(), x, y), atol=2e-4)


@only_on("tensorflow")  # Elsewhere Keras can't train on a vector.
def test_an_unreduced_loss_counts_a_given_strength_once():
    x, y = learnable()
    results = [trained("both", SPARSE(reduction=r), x, y, rate=0.01) for r in (None, "sum")]
    np.testing.assert_allclose(*results, atol=1e-5)


def per_token():
    return keras.Sequential([keras.Input((None, 5)), layers.Dense(4, "relu"), layers.Dense(3)])


@pytest.mark.parametrize(
    ("make", "loss", "x", "y"),
    [
        (
            lambda: functional([layers.Dense(4), layers.Dense(1)]),
            "mse",
            (8, 5),
            np.linspace(0, 1, 8),
        ),
        (lambda: functional([layers.Dense(4), layers.Dense(1)]), "mae", (8, 5), np.arange(8)),
        (support.plain_net, losses.Huber(), (8, 5), np.full((8, 3), 0.5)),
        (per_token, SPARSE(), (8, 3, 5), np.ones((8, 3))),
    ],
    ids=["fractions", "counts", "several targets", "tokens"],
)
def test_other_tasks_get_one_message_and_contraction_works_there(make, loss, x, y):
    x = np.random.default_rng(0).normal(size=x).astype("float32")
    for wrap in METHODS.values():
        with pytest.raises(ValueError, match="are for classifiers.*`contraction=` works"):
            fit(compiled(wrap(make()), loss), x, y)
    net = make()
    kernel, bias = net.layers[-2].get_weights()
    history = fit(compiled(keras_fc.regularize(net, contraction=1.0), loss), x, y)
    expected = oracle.contraction(x @ kernel + bias, 1.0)
    assert history["contraction_loss"] == pytest.approx([expected], rel=1e-5)


def test_diagnostics_skips_the_samples_that_the_loss_ignores():
    x, y = learnable()
    partly = np.where(np.arange(len(y)) % 4, y, -1)
    model = compiled(support.plain_net(), SPARSE(ignore_class=-1))
    callbacks = [
        keras_fc.Diagnostics(x, partly),
        keras_fc.Diagnostics(x[partly >= 0], y[partly >= 0], prefix="labelled_"),
    ]
    history = fit(model, x, partly, callbacks=callbacks)
    assert history["head_gradient"] == pytest.approx(history["labelled_head_gradient"], rel=1e-5)


class Temperature(layers.Layer):
    value = 1.0

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self._shift = np.zeros(3, "float32")

    def call(self, logits):
        return ops.softmax(ops.add(logits, self._shift) / self.value)


def test_strip_keeps_what_a_config_leaves_out_or_refuses():
    x, _ = learnable()
    net = functional([support.plain_net(), last := Temperature()])
    last.value, last._shift = 3.0, np.arange(3, dtype="float32")
    plain = keras_fc.strip(keras_fc.regularize(net))
    np.testing.assert_allclose(numpy(plain(x)), numpy(net(x)), atol=1e-6)
    last.call = lambda logits: logits * last.value
    with pytest.raises(ValueError, match="can't copy a function.*'call'"):
        keras_fc.strip(net)
