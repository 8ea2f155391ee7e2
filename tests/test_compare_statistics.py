"""The scores, intervals and splits of `compare`. Nothing here trains a Keras model."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from benchmarks import compare_honesty
from keras_fc.comparing import intervals, scoring
from keras_fc.comparing.comparison import Comparison
from keras_fc.comparing.cross_validation import CrossValidation
from keras_fc.comparing.experiment import Experiment
from keras_fc.comparing.summarizing import summarize
from keras_fc.comparing.training import RunResult


def table(count, seed=0):
    return np.random.default_rng(seed).normal(size=(count, 8))


def test_scores_match_a_loop_over_the_samples():
    rng = np.random.default_rng(0)
    labels = rng.choice([0, 1, 3], 200, p=[0.7, 0.2, 0.1])  # Class 2 is only ever guessed.
    answers = rng.dirichlet([0.4] * 4, 200)
    wrong = [np.argmax(row) != label for row, label in zip(answers, labels, strict=True)]
    gaps = [0.0] * 15
    for row, is_wrong in zip(answers, wrong, strict=True):
        gaps[int(max(row) * 15)] += max(row) - (not is_wrong)
    expected = {
        "error": np.mean(wrong),
        "error_per_class": np.mean([np.mean(np.array(wrong)[labels == c]) for c in (0, 1, 3)]),
        "log_loss": np.mean([-np.log(row[c]) for row, c in zip(answers, labels, strict=True)]),
        "calibration_error": sum(map(abs, gaps)) / 200,
    }
    assert scoring.class_errors(labels, answers.argmax(axis=1)).mean() == pytest.approx(
        expected["error_per_class"]
    )
    terms = scoring.sample_terms(labels, answers)
    assert {name: values.mean() for name, values in terms.items()} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("outputs", "from_logits"),
    [([np.log(3)], True), ([0.75], False), ([5, 5 + np.log(3)], True), ([0.2, 0.6], False)],
)
def test_every_kind_of_head_gives_probabilities(outputs, from_logits):
    np.testing.assert_allclose(scoring.to_probabilities([outputs], from_logits), [[0.25, 0.75]])


@pytest.mark.parametrize("name", ["Two seeds", "Equally good columns"])
def test_equal_methods_have_a_winner_about_as_rarely_as_the_level_says(name):
    assert 0 < compare_honesty.simulate(compare_honesty.CASES[name], 150)["compare"] <= 0.07


def test_a_planted_difference_is_found():
    case = dataclasses.replace(compare_honesty.Case(), samples=600, hidden_from_first=7)
    assert compare_honesty.simulate(case, 30)["compare"] >= 0.9


@pytest.mark.parametrize(("folds", "repeats"), [(5, 1), (5, 3), (1, 3)])
@pytest.mark.parametrize("run_noise", [0, 0.3])
def test_intervals_cover_a_known_difference(folds, repeats, run_noise):
    rng = np.random.default_rng(0)
    runs = np.arange(100) % folds + folds * np.arange(repeats)[:, None]
    misses = []
    for _ in range(400):
        luck = run_noise * rng.normal(size=folds * repeats)[runs]
        values = 0.5 + rng.normal(size=100) + 0.5 * rng.normal(size=runs.shape) + luck
        _, low, high = intervals.paired_difference(values, runs, 0.9)
        misses.append(not low <= 0.5 <= high)
    assert 0.03 < np.mean(misses) < 0.14


def test_copies_within_a_group_count_once():
    values, runs = np.random.default_rng(0).normal(size=(1, 40)), np.arange(40)[None] % 5
    groups = np.arange(40).repeat(6)
    copied = intervals.paired_difference(values[:, groups], runs[:, groups], 0.95, groups)
    assert copied == pytest.approx(intervals.paired_difference(values, runs, 0.95))


def test_a_lead_of_three_samples_is_within_the_noise():
    values, runs = -1.0 * (np.arange(100)[None] < 3), np.arange(100)[None] % 5
    assert intervals.paired_difference(values, runs, 0.95, counts_errors=True).within_noise


def test_more_methods_widen_the_intervals_and_seconds_get_students():
    y, rng = np.arange(60) % 2, np.random.default_rng(0)
    data = CrossValidation(table(60), y)
    runs = {
        name: [RunResult(rng.dirichlet([1, 1], 12), rng.random(), str(n)) for n in range(5)]
        for name in "abcd"
    }
    two = summarize(data, {name: runs[name] for name in "ab"}, "a", 0.95)["b"].differences
    four = summarize(data, runs, "a", 0.95)["b"].differences
    assert four["error"].low < two["error"].low < two["error"].high < four["error"].high
    test = stats.ttest_rel(*([run.seconds for run in runs[name]] for name in "ba"))
    assert two["seconds"][1:] == pytest.approx(test.confidence_interval(0.95))


@pytest.mark.parametrize(
    ("mistakes", "best"),
    [
        ({"plain": 60, "recipe": 62, "other": 58}, "recipe"),
        ({"plain": 60, "other": 58}, "plain"),
        ({"plain": 20, "recipe": 60, "other": 59}, "plain"),
        ({"plain": 90, "recipe": 60, "good": 30, "better": 28}, "better"),
        ({"plain": 90, "recipe": 60, "other": 58}, "recipe"),
    ],
)
def test_the_best_is_the_recipe_or_the_first_unless_another_wins_clearly(mistakes, best):
    y = np.arange(300) % 2
    data = CrossValidation(table(300), y)
    experiment = Experiment(None, dict.fromkeys(mistakes), data, verbose=False)
    for name, count in mistakes.items():
        predicted = 0.1 + 0.8 * np.eye(2)[y ^ (np.arange(300) < count)]
        experiment.runs[name] = [RunResult(predicted[f.test], 1, str(f.seed)) for f in data.folds]
    result = Comparison(experiment, "error", 0.95)
    assert result.best == best
    assert (f"fit_best() trains {best}" in str(result)) == (mistakes[best] > min(mistakes.values()))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("group_size", [1, 3])
def test_splits_are_stratified_and_keep_their_parts_apart(seed, group_size):
    ids = np.arange(90 * group_size) // group_size
    y = np.repeat([0, 1, 2], [50, 25, 15])[ids]
    groups = [f"patient {n}" for n in ids] if group_size > 1 else None
    x, options = table(len(y)), {"repeats": 2, "seed": seed, "validation_split": 0.25}
    folds = CrossValidation(x, y, groups=groups, **options).folds
    for fold in folds:
        parts = [fold.train, fold.validation, fold.test]
        assert sorted(np.concatenate(parts)) == list(range(len(y)))
        assert sum(len(set(ids[part])) for part in parts) == 90
        assert np.bincount(y[fold.test]).tolist() == [n * group_size for n in (10, 5, 3)]
        assert np.bincount(y[fold.validation]) / group_size == pytest.approx([10, 5, 3], abs=1)
    assert sorted(np.concatenate([fold.test for fold in folds[:5]])) == list(range(len(y)))
    assert len({fold.seed for fold in folds}) == len({tuple(fold.test) for fold in folds}) == 10


def test_each_repeat_deals_unequal_groups_anew():
    groups = np.repeat(np.arange(20), np.arange(5, 25))
    y = np.random.default_rng(0).integers(3, size=len(groups))
    folds = CrossValidation(table(len(y)), y, groups=groups, repeats=5).folds
    assert len({frozenset(tuple(f.test) for f in folds if f.repeat == n) for n in range(5)}) == 5
    assert all(len(fold.test) == pytest.approx(len(y) / 5, abs=24) for fold in folds)


@pytest.mark.parametrize("kind", ["exact", "near", "text", "two inputs", "across groups"])
def test_copies_stay_in_one_fold(kind):
    ids = np.arange(180) // 3
    x, groups = table(60)[ids], (np.arange(180) + 1) // 2 if kind == "across groups" else None
    x = {
        "near": x + 0.002 * table(180, seed=1),
        "text": np.array([f"review {n}" for n in ids]),
        "two inputs": {"row": x, "text": np.array(["same"] * 180)},
    }.get(kind, x)
    data = CrossValidation(x, ids % 2, groups=groups, validation_split=0.2)
    assert data.copies == 180
    for fold in data.folds:
        for units in (ids, ids if groups is None else groups):
            parts = [fold.train, fold.validation, fold.test]
            assert sum(len(set(units[part])) for part in parts) == len(set(units))


def test_validation_samples_that_copy_a_training_sample_are_not_scored():
    x, y = table(60), np.arange(60) % 2
    data = CrossValidation(x[:40], y[:40], validation_data=(x[30:], y[30:]))
    assert (data.copies, data.folds[0].test.tolist()) == (10, list(range(10, 30)))
    narrower = CrossValidation(x[:40], y[:40], validation_data=(x[30:, :5], y[30:]))
    assert len(narrower.folds[0].test) == 30


@pytest.mark.parametrize(
    "y",
    [
        [0, 1, 1, 0],
        np.array([[0.0], [1.0], [1.0], [0.0]]),
        np.array([[0.9, 0.1], [0, 1], [0.4, 0.6], [1, 0]]),
        np.array([-1, 1, 1, -1]),
        pd.Series([False, True, True, False], index=[9, 7, 5, 3]),
        pd.Series(["no", "yes", "yes", "no"], dtype="category"),
        pd.DataFrame({"label": ["no", "yes", "yes", "no"]}),
    ],
)
def test_labels_come_in_any_form(y):
    table = pd.DataFrame({"a": [1.5, 2, 3, 4], "b": [True, False] * 2}, index=[9, 7, 5, 3])
    samples = CrossValidation({"table": table, "id": np.arange(4)}, y, folds=2).samples
    assert samples.labels.tolist() == [0, 1, 1, 0]
    assert samples.inputs([1])["table"].tolist() == [[2, 0]]


X, Y = table(10), np.arange(10) % 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": ["cat"] * 7 + ["dog"] * 3}, "at least 5 samples.*'dog': 3"),
        ({"y": [1] * 10}, "two classes"),
        ({"y": Y[:9]}, r"same number of samples.*\[10, 9\]"),
        ({"y": Y + 0.5}, "whole numbers.*0.5"),
        ({"y": np.where(Y, 1, np.nan)}, "none missing"),
        ({"y": pd.Series(["a", "b"] * 4 + ["a", None])}, "missing"),
        ({"y": np.ones((10, 3))}, "sum to 1"),
        ({"y": [Y, Y]}, "one output"),
        ({"x": pd.DataFrame({"age": Y, "city": "Oslo"})}, r"get_dummies.*\['city'\]"),
        ({"validation_data": (X, Y)}, "not in `x`"),
        ({"validation_split": 0.01}, "too few samples"),
        ({"groups": Y[:5]}, "one entry for each"),
        ({"groups": Y}, "5 folds need at least as many `groups`"),
        ({"groups": np.arange(10) * Y}, "several `groups`.*class 0"),
        ({"x": lambda: [], "y": None}, "can't be cut into folds"),
        ({"x": iter([]), "y": None, "validation_data": (X, Y)}, "only once"),
        ({"validation_data": iter([(X, Y), (X[:, :1], Y)])}, "one shape"),
        ({"y": ["a", "b"] * 5, "validation_data": (X[:1], ["c"])}, r"occur in `y`.*\['c'\]"),
    ],
)
def test_bad_data_gets_a_clear_error(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        CrossValidation(**{"x": X, "y": Y, **arguments})
