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

X, Y = support.learnable(24)
LOSS = "sparse_categorical_crossentropy"
EAGER = support.BACKEND == "jax"  # There, compiling takes longer than these few steps.


def build(kind=keras.Sequential):
    return kind([keras.Input((5,)), layers.Dense(3, "softmax")])


def compile(model, rate=0.5):
    model.compile(keras.optimizers.SGD(rate), LOSS, run_eagerly=EAGER)


def same(model):
    return model


def compare(build=build, x=X, y=Y, **options):
    defaults = {"compile": compile, "methods": {"a": same}, "folds": 2, "verbose": 0}
    if "train" in options:
        del defaults["compile"]
    return keras_fc.compare(build, x, y, **defaults | options)


@pytest.fixture
def spy():
    """A `build` whose models note each call of `fit` in `spy.fits`, and can be interrupted."""

    class Spy(keras.Sequential):
        def fit(self, x, y, **arguments):
            if len(make.fits) == make.interrupt_at:
                make.interrupt_at = None
                raise KeyboardInterrupt
            make.fits.append({**arguments, "x": x, "start": self.get_weights()[0]})
            return super().fit(x, y, **arguments)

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
    assert result.scores[result.best].error < 0.5
    assert str(result).endswith(result.verdict)
    assert "4/4" in capsys.readouterr().out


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


def test_a_script_of_two_phases_is_scored_and_fitted_as_it_trains():
    calls = []

    def train(model, x, y, validation_data, rate):
        seen = [rows_of(x), rows_of(validation_data[0])]
        for trainable in (False, True):
            model.get_layer("fc").trainable = trainable
            before = model.get_layer("fc").kernel.numpy()
            support.compiled(model, optimizer=keras.optimizers.SGD(rate))
            model.fit(x, y, epochs=2, verbose=0)
            assert (model.get_layer("fc").kernel.numpy() != before).any() == trainable
        calls.append((*seen, model, rate))

    result = compare(support.plain_net, train=train, methods={"a": keras_fc.regularize}, rate=0.1)
    assert not result.failures
    for trained, validated, model, _ in calls:
        unseen = sorted(set(range(24)) - trained - validated)
        assert (len(unseen), len(trained), len(validated)) == (12, 9, 3)
        expected = support.numpy(keras.ops.softmax(model(X[unseen])))
        np.testing.assert_allclose(result.predictions["a"][unseen], expected, atol=1e-5)
    final = result.fit_best(rate=0.2)
    trained, validated, *rest = calls[-1]
    assert (trained | validated, rest) == (set(range(24)), [final, 0.2])


def set_head(model, x, y, scale=1.0):
    """A `train` that compiles nothing: each class gets the mean of its samples."""
    means = np.array([x[y == label].mean(axis=0) for label in range(3)])
    model.set_weights([scale * means.T, np.zeros(3)])


def test_a_model_that_train_returns_is_the_one_scored():
    def train(model, x, y):
        set_head(other := build(), x, y)
        return other

    returned, in_place = (compare(train=f).predictions["a"] for f in (train, set_head))
    np.testing.assert_array_equal(returned, in_place)


def test_train_must_train_its_own_model_with_its_own_optimizer():
    def compiled(model):
        compile(model)
        return model

    with pytest.raises(ValueError, match="must train the model that it is given"):
        compare(train=lambda model, x, y: set_head(build(), x, y))
    with pytest.raises(ValueError, match="a method must not compile"):
        compare(train=set_head, methods={"a": same, "b": compiled})
    with pytest.raises(TypeError, match="`train` must take.*sample_weight"):
        compare(train=set_head, sample_weight=np.ones(24))


def test_a_parts_python_state_does_not_reach_the_next_fold():
    class Counting(keras_fc.parts.Part):
        def on_fit_begin(self, run):
            self.fits = getattr(self, "fits", 0) + 1
            counts.append(self.fits)

    counts, methods = [], {"a": lambda model: keras_fc.regularize(model, parts=[Counting()])}
    compare(support.plain_net, methods=methods, epochs=1)
    assert counts == [1, 1]


def test_copies_do_not_flatter_a_model_of_meaningless_labels():
    x = np.float32(np.repeat(np.random.default_rng(0).normal(size=(40, 64)), 5, axis=0))
    options = {"x": x, "y": np.arange(200) // 5 % 2, "epochs": 8}

    def build():
        return keras.Sequential([keras.Input((64,)), layers.Dense(2, "softmax")])

    result = compare(build, **options)
    assert result.scores["a"].error > 0.25
    assert "Copies stay in one fold: 200 samples have one" in str(result)
    assert compare(build, group_copies=False, **options).scores["a"].error < 0.1


@pytest.mark.parametrize("cause", ["one run", "a fixed start"])
def test_no_difference_is_claimed_that_the_seed_may_explain(cause):
    def fixed(model):
        model.set_weights([np.eye(5, 3), np.zeros(3)])
        return model

    def train(model, x, y):
        set_head(model, x, y, scale=1 if model.name == "good" else -1)

    def good(model):
        model.name = "good"
        return model

    x, y = support.learnable(90)
    options = {"x": x, "y": y, "train": train, "methods": {"good": good, "bad": same}}
    assert compare(**options).verdict.endswith("too large to be chance.")
    if cause == "one run":
        options |= {"validation_data": support.learnable(90, seed=1), "repeats": 1}
    else:
        options["methods"]["bad"] = fixed
    result = compare(**options)
    difference = result.scores["bad"].differences["error"]
    assert difference.value > 0.5
    assert difference.within_noise
    assert "may be due to the seed" in result.verdict
    assert "±?" in str(result)
    result.plot().draw_without_rendering()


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
    assert len(spy.fits) == 3 + 2 + 1  # One run of each method is repeated.
    np.testing.assert_array_equal(*resumed.predictions.values())
    assert cut.resume().scores["b"].log_loss == resumed.scores["b"].log_loss


@pytest.mark.parametrize("change", ["constant", "strength", "schedule", "patience"])
def test_a_directory_serves_no_run_of_other_code(change, tmp_path, recwarn):
    values = {"constant": 1.0, "strength": 1.0, "schedule": 0.5, "patience": 1}

    def build():
        inputs, penalty = keras.Input((5,)), keras_fc.FeatureContraction(values["strength"])
        logits = layers.Dense(3, activity_regularizer=penalty)(inputs * values["constant"])
        return keras.Model(inputs, logits)

    def train(model, x, y):
        # Only the first epoch counts as progress, so patience changes no restored weight.
        stop = {"min_delta": 9, "patience": values["patience"], "restore_best_weights": True}
        callbacks = [
            keras.callbacks.LearningRateScheduler(lambda epoch: values["schedule"]),
            keras.callbacks.EarlyStopping("loss", **stop),
        ]
        support.compiled(model, run_eagerly=EAGER).fit(
            x, y, epochs=4, callbacks=callbacks, verbose=0
        )

    compare(build, train=train, directory=tmp_path)
    values[change] *= 2
    result = compare(build, train=train, directory=tmp_path)
    assert any("came out differently" in str(warning.message) for warning in recwarn)
    if change == "constant":  # The others take the same way from here.
        expected = compare(build, train=train).predictions["a"]
        np.testing.assert_allclose(result.predictions["a"], expected, atol=1e-5)
    assert len(list(tmp_path.glob("*.old"))) == 1


def test_a_directory_runs_again_what_is_damaged_or_has_other_settings(tmp_path):
    def count_runs(**options):
        calls = []

        def train(model, x, y, **arguments):
            calls.append(set_head(model, x, y))

        compare(train=train, directory=tmp_path, recheck=False, **options)
        return len(calls)

    assert [count_runs(), count_runs()] == [2, 0]
    (path,) = tmp_path.iterdir()
    for length in (0, 3, 200, -10):
        path.write_bytes(path.read_bytes()[:length])
        assert count_runs() == 2
    stops = [{"callbacks": [keras.callbacks.EarlyStopping("loss", patience=n)]} for n in (1, 2)]
    for change in [{"x": X + 1}, {"seed": 1}, {"epochs": 5}, *stops]:
        assert count_runs(**change) == 2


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
    with pytest.raises(ValueError, match="`build` must return a new model"):
        compare(on_trunk, train=set_head)  # It could unfreeze the trunk.
    change = keras.callbacks.LambdaCallback(on_train_end=lambda logs: trunk.bias.assign_add(1.0))
    with pytest.raises(ValueError, match="a layer that all runs share"):
        compare(on_trunk, callbacks=[change], epochs=0)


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
        ({"compile": None}, "either `train`"),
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


@pytest.mark.parametrize("units", [1, 3])
@pytest.mark.parametrize("name", ["dropout", "label smoothing"])
def test_dropout_and_smoothing_take_the_step_of_kerass_own(name, units, tmp_path):
    def network(*before_head):
        keras.utils.set_random_seed(0)
        hidden, head = layers.Dense(6, "tanh", trainable=units > 1), layers.Dense(units)
        return keras.Sequential([keras.Input((5,)), hidden, *before_head, head])

    def step(model, **options):
        kind = "BinaryCrossentropy" if units == 1 else "CategoricalCrossentropy"
        support.compiled(model, getattr(keras.losses, kind)(from_logits=True, **options))
        keras.utils.set_random_seed(1)  # On PyTorch, dropout draws from the global generator.
        for _ in range(2):
            model.train_on_batch(X, np.eye(3, dtype="float32")[Y, :units], np.arange(24.0) / 12)

    ours, dropout = keras_fc.default_methods()[name](network()), layers.Dropout(0.5)
    ours.save(tmp_path / "model.keras")
    ours = keras.models.load_model(tmp_path / "model.keras")
    if name == "dropout":
        dropout.seed_generator.state.assign(ours.parts[0].seed_generator.state.numpy())
        step(theirs := network(dropout))
    else:
        step(theirs := network(), label_smoothing=0.1)
    step(ours)
    for actual, expected in zip(ours.model.get_weights(), theirs.get_weights(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_input_selection_needs_a_dense_layer_first():
    body = [layers.Reshape((5, 1)), layers.Conv1D(2, 2, activation="relu"), layers.Flatten()]
    network = keras.Sequential([keras.Input((5,)), *body, layers.Dense(3, "softmax")])
    with pytest.raises(ValueError, match="must be a Dense"):
        keras_fc.default_methods()["recipe+selection"](network)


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
    extras = "pandas", "matplotlib", "tqdm"
    code = f"import sys, keras; sys.modules.update(dict.fromkeys({extras})); import keras_fc"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=support.ROOT)
