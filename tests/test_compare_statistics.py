"""The scores, intervals and splits of `compare`. Nothing here trains a Keras model."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from benchmarks import compare_honesty
from keras_fc.comparing import intervals, scoring
from keras_fc.comparing.plan import Plan
from keras_fc.comparing.summarizing import summarize
from keras_fc.comparing.training import Run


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
    assert scoring.scores(labels, answers) == pytest.approx(expected)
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
    plan = Plan(y, y)
    runs = {n: [Run(rng.dirichlet([1, 1], 12), rng.random()) for _ in range(5)] for n in "abcd"}
    two = summarize(plan, {name: runs[name] for name in "ab"}, 0.95)["b"].differences
    four = summarize(plan, runs, 0.95)["b"].differences
    assert four["error"].low < two["error"].low < two["error"].high < four["error"].high
    test = stats.ttest_rel(*([run.seconds for run in runs[name]] for name in "ba"))
    assert two["seconds"][1:] == pytest.approx(test.confidence_interval(0.95))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("group_size", [1, 3])
def test_splits_are_stratified_and_keep_their_parts_apart(seed, group_size):
    ids = np.arange(90 * group_size) // group_size
    y = np.repeat([0, 1, 2], [50, 25, 15])[ids]
    groups = [f"patient {n}" for n in ids] if group_size > 1 else None
    plan = Plan(ids, y, groups=groups, repeats=2, seed=seed, watched_share=0.25)
    for split in plan.splits:
        parts = [split.train, split.watched, split.scored]
        assert sorted(np.concatenate(parts)) == list(range(len(y)))
        assert sum(len(set(ids[part])) for part in parts) == 90
        assert np.bincount(y[split.scored]).tolist() == [n * group_size for n in (10, 5, 3)]
        assert np.bincount(y[split.watched]) / group_size == pytest.approx([10, 5, 3], abs=1)
    first, second = plan.scoring_runs()
    assert min(first) == 0
    assert (first != second - 5).any()
    assert len({split.seed for split in plan.splits}) == 10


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
    samples = Plan({"table": table, "id": np.arange(4)}, y, folds=2).training
    assert samples.labels.tolist() == [0, 1, 1, 0]
    assert samples.inputs([1])["table"].tolist() == [[2, 0]]


X, Y = np.zeros((10, 2)), np.arange(10) % 2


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
        Plan(**{"x": X, "y": Y, **arguments})
