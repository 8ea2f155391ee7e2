"""`compare` from end to end. Most models here are one layer, which compiles quickly."""

import gc
import random
import subprocess
import sys
import weakref

import keras
import numpy as np
import pandas as pd
import pytest
import support
from keras import layers

import keras_fc
from keras_fc.comparing import training
from keras_fc.comparing.model_source import ModelSource
from keras_fc.comparing.plan import Plan

X, Y = support.learnable(24)
LOSS = "sparse_categorical_crossentropy"


def build(kind=keras.Sequential):
    return kind([keras.Input((5,)), layers.Dense(3, "softmax")])


def compile(model, rate=0.5):
    model.compile(keras.optimizers.SGD(rate), LOSS)


def same(model):
    return model


def compare(build=build, x=X, y=Y, **options):
    defaults = {"compile": compile, "methods": {"a": same}, "folds": 2, "verbose": 0}
    return keras_fc.compare(build, x, y, **defaults | options)


@pytest.fixture
def spy():
    """A `build` whose models note each call of `fit` in `spy.fits`, and can be interrupted."""

    class Spy(keras.Sequential):
        def fit(self, **arguments):
            if len(make.fits) == make.interrupt_at:
                make.interrupt_at = None
                raise KeyboardInterrupt
            make.fits.append({**arguments, "start": self.get_weights()[0]})
            return super().fit(**arguments)

    def make():
        return build(Spy)

    make.fits, make.interrupt_at = [], None
    return make


def rows_of(x):
    return {int(np.flatnonzero((row == X).all(axis=1))[0]) for row in x}


def test_from_a_dataframe_to_a_model(capsys):
    names = np.array(["<b>", "cat", "dog"])
    result = compare(
        support.plain_net,
        pd.DataFrame(X),
        pd.Series(names[Y]),
        compile=lambda model: model.compile(
            keras.optimizers.SGD(0.3), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        ),
        methods=dict(list(keras_fc.default_methods().items())[:2]),
        class_weight={"cat": 1.5},
        epochs=8,
        verbose=1,
    )
    assert list(result.scores) == ["plain", "recipe"]
    for name, scores in result.scores.items():
        is_wrong = result.classes[result.predictions[name].argmax(axis=1)] != names[Y]
        assert scores.error == pytest.approx(is_wrong.mean())
        assert scores.class_errors["cat"] == pytest.approx(is_wrong[Y == 1].mean())
        change = scores.log_loss - result.scores["plain"].log_loss
        assert scores.differences["log_loss"].value == pytest.approx(change)
    assert result.scores[result.best].error == min(s.error for s in result.scores.values()) < 0.5
    assert str(result).endswith(result.verdict)
    assert "100%" in capsys.readouterr().err


def test_a_planted_difference_is_reported_and_its_winner_fitted(spy):
    def untrained(model):
        compile(model, rate=0.0)
        return model

    x, y = support.learnable(120)
    name = "<i>$x^$"
    methods = {name: untrained, "trained": same}
    result = compare(spy, x, y, methods=methods, folds=4, epochs=6, batch_size=120)
    assert result.scores["trained"].differences["error"].high < 0
    assert result.verdict.startswith("The lowest error is with trained")
    assert result.verdict.endswith("too large to be chance.")
    assert "&lt;i&gt;$x^$" in result._repr_html_()
    assert "<i>" not in result._repr_html_()
    figure = result.plot()
    figure.draw_without_rendering()
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == list(methods)
    model = result.fit_best()
    assert len(spy.fits[-1]["x"]) == 120
    assert np.mean(model.predict_on_batch(x).argmax(axis=1) == y) > 0.7


def test_methods_get_the_same_folds_starts_and_order(spy):
    def draws_numbers(model):
        random.random(), np.random.rand(), keras.random.normal((1,))
        return model

    weights = np.arange(24.0) / 12
    methods = {"a": same, "b": draws_numbers}
    result = compare(spy, methods=methods, batch_size=6, sample_weight=weights)
    np.testing.assert_array_equal(*result.predictions.values())
    assert result.verdict.endswith("but the difference is within the noise.")
    first, second = spy.fits[:2]
    assert rows_of(first["x"]) | rows_of(second["x"]) == set(range(24))
    assert not np.allclose(first["start"], second["start"])
    np.testing.assert_array_equal(X[np.round(first["sample_weight"] * 12).astype(int)], first["x"])


def test_the_callers_random_numbers_do_not_repeat():
    draws = []
    for _ in range(2):
        compare(epochs=0)
        draws.append([random.random(), np.random.rand(), float(keras.random.uniform(()))])
    assert (np.diff(draws, axis=0) != 0).all()


@pytest.mark.release
def test_a_reused_model_trains_exactly_as_a_fresh_one():
    def build():
        scaling = layers.Normalization(mean=X.mean(axis=0), variance=X.var(axis=0))
        head = layers.Dense(3, "softmax", use_bias=False)
        hidden = [layers.Dense(8, "relu"), layers.Dropout(0.5)]
        return keras.Sequential([keras.Input((5,)), scaling, *hidden, head])

    def compile(model):
        model.compile(keras.optimizers.Adam(0.01), LOSS, metrics=["accuracy"])

    plan = Plan(X, Y, folds=2)
    halving = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
    arguments = {"epochs": 3, "batch_size": 6, "callbacks": [halving]}
    source, models = ModelSource(build, compile, X), []
    for split in plan.splits:
        models.append(source.ready(keras_fc.regularize, split.seed))
        reused = training.run(models[-1], plan, split, arguments)
    fresh = training.run(source.fresh(keras_fc.regularize, split.seed), plan, split, arguments)
    assert models[0] is models[1]
    np.testing.assert_allclose(reused.probabilities, fresh.probabilities, atol=1e-6)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.layers[1], "trainable", False),
        lambda model: setattr(model.layers[0], "rate", 0.1),
        lambda model: setattr(model.optimizer, "nesterov", True),
    ],
)
def test_a_model_that_a_callback_has_changed_is_not_reused(change):
    def build():
        return keras.Sequential([keras.Input((5,)), layers.Dropout(0.5), layers.Dense(3)])

    source = ModelSource(build, compile, X)
    model = source.ready(same, 0)
    assert source.ready(same, 1) is model
    change(model)
    assert source.ready(same, 2) is not model


def test_a_model_with_other_constants_is_not_reused():
    def build():
        scaling = layers.Normalization(mean=np.random.rand(5), variance=np.ones(5))
        return keras.Sequential([keras.Input((5,)), scaling, layers.Dense(3)])

    source = ModelSource(build, compile, X)
    assert source.ready(same, 0) is not source.ready(same, 1)


@pytest.mark.release
def test_early_stopping_starts_afresh_and_never_sees_the_scored_samples(spy):
    stop = keras.callbacks.EarlyStopping(restore_best_weights=True)
    stop.set_params({})
    stop.set_model(build())
    stop.best = -1.0  # As an earlier `fit` leaves it.
    compare(spy, callbacks=[stop]).fit_best()
    *folds, whole = [(rows_of(f["x"]), rows_of(f["validation_data"][0])) for f in spy.fits]
    seen = [train | watched for train, watched in folds]
    assert not seen[0] & seen[1]
    assert all(watched and not train & watched for train, watched in [*folds, whole])
    assert whole[0] | whole[1] == set(range(24))
    copies = [c for fit in spy.fits for c in fit["callbacks"] if isinstance(c, type(stop))]
    assert len({copy.best for copy in copies} - {-1.0}) == 3
    assert stop.best == -1.0


class Shuffling(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.rows, self.random = np.arange(24), np.random.default_rng()

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return X[self.rows[index::2]], Y[self.rows[index::2]]

    def on_epoch_end(self):
        self.random.shuffle(self.rows)


def test_a_stream_has_the_same_order_for_all_and_its_callbacks_half_the_validation_data(spy):
    result = compare(
        spy,
        Shuffling(),
        None,
        methods={"a": same, "b": same},
        validation_data=(batch for batch in support.batches(X, Y, 10)),
        callbacks=lambda: [keras.callbacks.EarlyStopping()],
        repeats=1,
    )
    np.testing.assert_array_equal(*result.predictions.values())
    unscored = set(np.flatnonzero(np.isnan(result.predictions["a"][:, 0])))
    assert unscored == rows_of(spy.fits[0]["validation_data"][0])
    assert len(unscored) == 12


def test_validation_data_scores_three_seeds_and_never_reaches_fit(spy):
    result = compare(spy, X[:15], Y[:15], validation_data=(X[15:], Y[15:]))
    assert [rows_of(fit["x"]) for fit in spy.fits] == [set(range(15))] * 3
    assert not any("validation_data" in fit for fit in spy.fits)
    assert result.predictions["a"].shape == (9, 3)


def test_methods_that_diverge_or_fail_are_reported_while_the_others_go_on(spy):
    def explodes(model):
        compile(model, rate=float("inf"))
        return model

    def breaks(model):
        model.compile("sgd", lambda y, answers: 1 / 0)
        return model

    result = compare(spy, methods={"a": explodes, "b": breaks, "c": same}, epochs=3)
    assert result.failures["a"] == "diverged in run 1 of 2"
    assert result.failures["b"].startswith("failed with ZeroDivisionError")
    assert (list(result.scores), result.best, len(spy.fits)) == (["c"], "c", 4)
    assert "a: diverged" in str(result)
    with pytest.raises(ZeroDivisionError):
        compare(methods={"b": breaks, "c": same})


def test_missing_inputs_are_named_when_nothing_finishes():
    result = compare(x=np.where(X > 1, np.nan, X))
    assert str(result).endswith("the inputs hold NaN or infinity\n\nNo method finished.")
    with pytest.raises(ValueError, match="none is best"):
        result.fit_best()


def test_ctrl_c_keeps_what_has_finished_and_a_directory_resumes(spy, tmp_path):
    options = {"methods": {"a": same, "b": same}, "directory": tmp_path}
    spy.interrupt_at = 3
    cut = compare(spy, **options)
    assert (list(cut.scores), cut.failures) == (["a"], {"b": "interrupted after 1 of 2 runs"})
    resumed = compare(spy, **options)
    assert len(spy.fits) == 4
    np.testing.assert_array_equal(*resumed.predictions.values())
    assert cut.resume().scores["b"].log_loss == resumed.scores["b"].log_loss


def test_a_directory_serves_no_run_of_another_setting(spy, tmp_path):
    def method(setting):
        return lambda model: model if setting else None

    options = {"directory": tmp_path, "epochs": 0, "methods": {"a": method(1)}}
    changes = [
        {},
        {"x": X + 1},
        {"seed": 1},
        {"batch_size": 5},
        {"methods": {"a": method(2)}},
        {"compile": lambda model: compile(model, rate=0.4)},
        {"callbacks": [keras.callbacks.EarlyStopping("loss", patience=1)]},
        {"callbacks": [keras.callbacks.EarlyStopping("loss", patience=2)]},
    ]
    compare(spy, **options)
    for change in changes:
        spy.interrupt_at = 2
        if change:
            with pytest.raises(KeyboardInterrupt):
                compare(spy, **options | change)
        else:
            assert not compare(spy, **options).failures


def test_no_model_outlives_its_runs():
    models = []

    def noted(model):
        models.append(weakref.ref(model))
        return model

    result = compare(methods={"a": noted, "b": noted})
    gc.collect()
    assert result.scores
    assert [model() for model in models] == [None] * len(models)


def test_an_unbuilt_model_is_built_and_defaults_that_do_not_fit_it_are_left_out():
    result = compare(
        lambda: keras.Sequential([layers.Activation("softmax")]), methods=None, epochs=0
    )
    assert list(result.scores) == ["plain"]
    assert not result.failures
    assert "recipe: skipped. The model does not end in a Dense" in str(result)


def test_shared_state_is_refused_before_any_training(spy):
    model, trunk, optimizer = spy(), layers.Dense(4), keras.optimizers.SGD()

    def on_trunk():
        return keras.Sequential([keras.Input((5,)), trunk, layers.Dense(3, "softmax")])

    for methods in (None, {"a": same}):
        for bad in (lambda: model, on_trunk):
            with pytest.raises(ValueError, match="`build` must return a new model"):
                compare(bad, methods=methods)
    with pytest.raises(ValueError, match="new optimizer"):
        compare(spy, compile=lambda model: model.compile(optimizer, LOSS))
    assert not spy.fits
    trunk.trainable = False
    assert compare(on_trunk).best == "a"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 1}, "`folds` must be a whole number, 2 or more"),
        ({"folds": 9}, "each class needs at least 9 samples"),
        ({"level": 95}, "`level` must lie between"),
        ({"score": "accuracy"}, "`score` must be one of"),
        ({"epoch": 3}, r"Received: \['epoch'\]"),
        ({"y": Y + 1}, "4 outputs. If your classes are counted from 1"),
        ({"methods": [same]}, "`methods` must be a dict"),
        ({"methods": {"a": same, "b": lambda model: None}}, "must return a `keras.Model`"),
        ({"methods": {"a": same, "b": lambda model: model.get_layer("absent")}}, "absent"),
        ({"compile": "adam"}, "`compile` must be a function"),
        ({"compile": same}, "`compile` must call `compile`"),
        ({"callbacks": [keras.callbacks.BackupAndRestore("unused")]}, "`directory`"),
    ],
)
def test_bad_arguments_are_refused_before_any_training(spy, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        compare(spy, **options)
    assert not spy.fits


@pytest.mark.parametrize("name", ["logit contraction", "recipe+selection"])
def test_the_alternatives_take_the_step_of_their_formulas(name):
    part = keras_fc.default_methods()[name](support.plain_net()).parts[-1]
    net = build()
    net.layers[0].activation = keras.activations.linear
    kernel, bias = net.get_weights()
    if name == "logit contraction":
        gradient = X.T @ (X @ kernel + bias) / (24 * 3)
    else:
        gradient = 0.01 * kernel / np.linalg.norm(kernel, axis=1, keepdims=True)
    model = keras_fc.regularize(net, parts=[type(part).from_config(part.get_config())])
    model.compile(keras.optimizers.SGD(1.0), lambda y, logits: 0 * logits[:, 0])
    model.train_on_batch(X, Y)
    np.testing.assert_allclose(kernel - net.get_weights()[0], gradient, atol=1e-5)


def test_the_defaults_leave_out_what_would_do_nothing():
    def frozen():
        net = support.plain_net()
        net.get_layer("fc").trainable = False
        return net

    def convolutional():
        body = [layers.Reshape((5, 1)), layers.Conv1D(2, 2, activation="relu"), layers.Flatten()]
        return keras.Sequential([keras.Input((5,)), *body, layers.Dense(3, "softmax")])

    methods = keras_fc.default_methods()
    for name, network in [("contraction", frozen), ("recipe+selection", convolutional)]:
        assert methods[name](support.plain_net()).parts
        with pytest.raises(ValueError, match="train"):
            methods[name](network())


def test_a_ladder_sets_each_pair_of_strengths():
    methods = keras_fc.ladder(contraction=np.array([0.5, 2]), consistency=0.25, layer="fc")
    assert list(methods)[::2] == ["plain", "contraction=2, consistency=0.25"]
    strengths = methods["contraction=0.5, consistency=0.25"](support.plain_net()).get_strengths()
    assert strengths == {"contraction": {"fc": 0.5}, "consistency": {"fc": 0.25}}
    for bad in ({}, {"contraction": []}, {"consistency": [-1]}):
        with pytest.raises(ValueError, match="Received"):
            keras_fc.ladder(**bad)


@pytest.mark.slow
@support.only_on("jax")
def test_importing_needs_no_extra():
    extras = "sklearn", "scipy", "pandas", "matplotlib", "tqdm"
    code = f"import sys, keras; sys.modules.update(dict.fromkeys({extras})); import keras_fc"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=support.ROOT)
