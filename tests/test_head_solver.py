"""The solver behind `fit_head`, against scikit-learn, brute force and known truths."""

import tracemalloc

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import balanced_accuracy_score, log_loss
from sklearn.neural_network import MLPClassifier

from keras_fc.heads import regressions, sampling
from keras_fc.heads.solving import solve_head
from keras_fc.heads.validation import HeadValidation

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def solve(x, targets, weights=None, *, exclusive=True, size=10**6, **options):
    arrays = (x, targets, np.ones(len(x)) if weights is None else weights)
    batches = ([array[i : i + size] for array in arrays] for i in range(0, len(x), size))
    return solve_head(batches, exclusive=exclusive, **options)


def logits(head, x):
    return x @ head.kernel + head.bias


def logistic_world(count, width=6, classes=3, *, exclusive=True, bias=0.0, seed=0):
    """Returns features, labels drawn from a linear model, and that model's probabilities."""
    kernel = np.random.default_rng(99).normal(size=(width, classes)) * 2 / width**0.5
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, width))
    truth = x @ kernel + bias
    if exclusive:
        labels = (truth + rng.gumbel(size=truth.shape)).argmax(axis=1)
        return x, np.eye(classes)[labels], softmax(truth, axis=1)
    return x, (rng.random(truth.shape) < expit(truth)).astype(float), expit(truth)


def prepared(x, targets, weights, groups, use_bias):
    cv = HeadValidation(sampling.Rows(x, targets, weights), groups, True, use_bias)
    return regressions.principal_components(x.astype("float32"), cv.weights, use_bias), cv


def relu_blobs(count, classes, seed=0):
    """Returns random ReLU features of Gaussian classes, and their labels."""
    labels = np.arange(count) % classes
    x = np.random.default_rng(seed).normal(size=(count, 16)) + 3 * np.eye(16)[labels]
    return np.maximum(x @ np.random.default_rng(99).normal(size=(16, 64)) / 4, 0), labels


def scores(probabilities, labels):
    return np.array([np.mean(probabilities.argmax(1) != labels), log_loss(labels, probabilities)])


@pytest.fixture
def small_memory(monkeypatch):
    monkeypatch.setattr(sampling, "_MAX_ROWS", 400)


@pytest.mark.parametrize("use_bias", [True, False])
@pytest.mark.parametrize("width", [5, 40])
def test_ridge_predictions_equal_refits_without_the_group(width, use_bias, monkeypatch):
    monkeypatch.setattr(regressions, "RIDGES", np.array([0.05]))
    x, targets, _ = logistic_world(30, width)
    rng = np.random.default_rng(1)
    weights = rng.uniform(0.5, 2, len(x))
    groups = rng.permutation(np.repeat(np.arange(18), [1, 1, 1, 2, 2, 3] * 3))
    components, cv = prepared(x, targets, weights, groups, use_bias)
    (found,) = regressions.ridge_path(components, cv)

    # The solver scales features of like spread by one number, to a total variance of one.
    variance = np.sum((x - use_bias * x.mean(axis=0)) ** 2 / len(x))
    ridge = Ridge(alpha=0.05 * weights.sum() * variance, fit_intercept=use_bias)
    slopes = ridge.fit(x, targets - 1 / 3, weights).coef_.T
    kernel = components.to_kernel(found.weights)
    scale = np.linalg.norm(kernel, axis=0) / np.linalg.norm(slopes, axis=0)
    np.testing.assert_allclose(kernel / scale, slopes, atol=1e-4)
    assert len(cv.held_out) == len(x)
    for row, predicted in zip(cv.held_out, found.held_out_logits.T / scale, strict=True):
        rest = groups != groups[row]
        ridge.fit(x[rest], targets[rest] - 1 / 3, weights[rest])
        mean = use_bias * np.average(targets[rest] - 1 / 3, axis=0, weights=weights[rest])
        np.testing.assert_allclose(predicted, ridge.predict(x[[row]])[0] - mean, atol=1e-3)


def test_logistic_folds_equal_scikit_learn(monkeypatch):
    monkeypatch.setattr(regressions, "PENALTIES", np.array([0.5]))
    monkeypatch.setattr(regressions, "_TOLERANCE", 1e-8)
    x, targets, _ = logistic_world(60)
    weights = np.random.default_rng(1).uniform(0.5, 2, len(x))
    components, cv = prepared(x, targets, weights, np.arange(60), use_bias=False)
    (found,) = regressions.logistic_path(components, cv)

    x = x / np.sum(x**2 / len(x)) ** 0.5
    oracle = LogisticRegression(alpha=0.5, fit_intercept=False, tol=1e-8)
    for fold in range(5):
        rest = cv.folds != fold
        oracle.fit(x[rest], targets[rest].argmax(axis=1), weights[rest] / weights.mean())
        expected = oracle.decision_function(x[~rest])
        np.testing.assert_allclose(found.held_out_logits.T[~rest], expected, atol=0.01)


def test_digits_come_close_to_a_logistic_regression_tuned_on_the_test_set():
    x, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(x))
    train, test = order[:300], order[300:]
    head = solve(x[train], np.eye(10)[labels[train]])
    chances = softmax(logits(head, x[test]), axis=1)
    rivals = [LogisticRegression(alpha=1 / c, max_iter=500) for c in (3, 30, 300)]
    fitted = [r.fit(x[train] / 16, labels[train]).predict_proba(x[test] / 16) for r in rivals]

    error = np.mean(chances.argmax(axis=1) != labels[test])
    assert error < min(np.mean(a.argmax(axis=1) != labels[test]) for a in fitted) + 0.015
    assert log_loss(labels[test], chances) < 1.2 * min(log_loss(labels[test], a) for a in fitted)
    assert head.samples == 300
    assert head.error == pytest.approx(error, abs=0.03)
    assert head.log_loss == pytest.approx(log_loss(labels[test], chances), abs=0.08)
    assert head.prior_log_loss == pytest.approx(np.log(10), abs=0.03)


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize(
    ("classes", "exclusive", "bias"),
    [(3, True, 0), (3, True, [3, 0, -2]), (1, False, 0), (1, False, -4), (3, False, [-3, 0, 2])],
)
def test_true_probabilities_are_recovered(classes, exclusive, bias, soft):
    x, labels, truth = logistic_world(2000, 6, classes, exclusive=exclusive, bias=np.array(bias))
    targets = truth if soft else labels
    found = logits(solve(x, targets, exclusive=exclusive), x)
    chances = softmax(found, axis=1) if exclusive else expit(found)
    assert np.abs(chances - truth).mean() < (0.012 if soft else 0.03)
    np.testing.assert_allclose(chances.mean(axis=0), targets.mean(axis=0), rtol=0.1)


def test_balancing_weights_help_the_rare_classes():
    x, targets, _ = logistic_world(1000, bias=np.array([4, 0, 0]))
    new_x, new_targets, _ = logistic_world(4000, bias=np.array([4, 0, 0]), seed=1)
    labels, new_labels = targets.argmax(axis=1), new_targets.argmax(axis=1)
    oracle = LogisticRegression(class_weight="balanced").fit(x, labels)
    plain, weighted = (
        balanced_accuracy_score(new_labels, logits(solve(x, targets, weights), new_x).argmax(1))
        for weights in (None, targets @ (1 / targets.sum(axis=0)))
    )
    assert weighted > balanced_accuracy_score(new_labels, oracle.predict(new_x)) - 0.02
    assert weighted > plain + 0.1


@pytest.mark.parametrize("width", [20, 400])
def test_noise_is_not_learned(width):
    x, targets, _ = logistic_world(150, width)
    head = solve(x, np.random.default_rng(2).permutation(targets))
    assert head.log_loss > 0.97 * head.prior_log_loss
    assert softmax(logits(head, logistic_world(500, width, seed=1)[0]), 1).std(axis=0).max() < 0.08


@pytest.mark.parametrize("width", [6, 90])
def test_the_head_does_not_depend_on_how_the_data_is_written(width):
    x, targets, _ = logistic_world(60, width)
    expected = logits(solve(x, targets), x)
    padded = np.vstack([x, np.full((9, width), np.nan)]), np.vstack([targets, np.zeros((9, 3))])
    for same in (
        logits(solve(x, targets, size=7), x),
        logits(solve(x, targets, np.full(60, 1e-9)), x),
        logits(solve(*padded, np.repeat([1, 0], [60, 9])), x),
        logits(solve(np.tile(x, (3, 1)), np.tile(targets, (3, 1))), x),
        logits(solve(x * 1e-12, targets), x * 1e-12),
        logits(solve(x * 1e12, targets), x * 1e12),
        logits(solve(x + 100, targets), x + 100),
        logits(solve(np.c_[x, np.full(60, 0.1)], targets), np.c_[x, np.ones(60)]),
    ):
        np.testing.assert_allclose(same, expected, atol=0.03)


def test_a_feature_in_other_units_does_not_drown_the_rest():
    x, targets, truth = logistic_world(1000)
    x = x * [1e4, 1, 1, 1, 1, 1e-4]
    assert np.abs(softmax(logits(solve(x, targets), x), axis=1) - truth).mean() < 0.03


def test_a_head_without_a_bias_uses_a_constant_feature():
    x, targets, truth = logistic_world(1500, bias=np.array([2, 0, -1]))
    x = np.c_[x, np.ones(len(x))]
    head = solve(x, targets, use_bias=False)
    assert not head.bias.any()
    assert np.abs(softmax(logits(head, x), axis=1) - truth).mean() < 0.03


@pytest.mark.parametrize("noise", [0, 0.03, 0.5])
@pytest.mark.parametrize("exclusive", [True, False])
def test_copies_do_not_flatter_meaningless_labels(noise, exclusive):
    rng = np.random.default_rng(0)
    x = np.repeat(rng.normal(size=(40, 64)), 10, axis=0) + rng.normal(0, noise, (400, 64))
    head = solve(x, np.eye(2)[np.arange(400) // 10 % 2], exclusive=exclusive)
    assert head.error > 0.3
    assert head.log_loss > 0.9 * head.prior_log_loss


@pytest.mark.parametrize(("count", "copies", "noise"), [(64, 8, 0.02), (64, 8, 0.2), (24, 150, 0)])
def test_copies_give_as_good_a_head_as_their_originals(count, copies, noise):
    (x, labels), (new_x, new_labels) = relu_blobs(count, 4), relu_blobs(1000, 4, seed=1)
    rows = np.arange(count * copies) % count
    noisy = x[rows] + np.random.default_rng(2).normal(0, noise, (len(rows), 64))
    heads = solve(x, np.eye(4)[labels]), solve(noisy, np.eye(4)[labels[rows]])
    expected, found = (scores(softmax(logits(head, new_x), axis=1), new_labels) for head in heads)
    assert (found < expected + [0.02, 0.05]).all()
    assert heads[1].error == pytest.approx(heads[0].error, abs=0.06)
    assert heads[1].samples == len(rows)


@pytest.mark.parametrize("copies", [1, 5])
@pytest.mark.parametrize("classes", [2, 4, 12])
def test_one_sample_a_class_is_no_worse_than_a_trained_head(classes, copies):
    new_x, new_labels = relu_blobs(600, classes, seed=50)
    ours, theirs = [], []
    for seed in range(8):
        x, labels = (np.repeat(a, copies, axis=0) for a in relu_blobs(classes, classes, seed))
        x += np.random.default_rng(seed).normal(0, 0.01, x.shape)
        head = solve(x, np.eye(classes)[labels])
        assert np.isnan([head.error, head.log_loss, head.prior_log_loss]).all()
        ours.append(scores(softmax(logits(head, new_x), axis=1), new_labels))
        plain = MLPClassifier((), learning_rate_init=0.01, max_iter=500, random_state=seed)
        theirs.append(scores(plain.fit(x, labels).predict_proba(new_x), new_labels))
    assert (np.mean(ours, axis=0) < np.mean(theirs, axis=0) * 1.03).all()


@pytest.mark.parametrize("use_bias", [True, False])
def test_a_class_that_the_data_lacks_is_not_ruled_out(use_bias):
    (x, labels), (new_x, new_labels) = relu_blobs(400, 4), relu_blobs(400, 4, seed=1)
    head = solve(x[labels != 1], np.eye(4)[labels[labels != 1]], use_bias=use_bias)
    chances = softmax(logits(head, new_x), axis=1)
    assert (chances.argmax(axis=1) != 1).all()
    assert np.median(chances[new_labels == 1, 1]) > 0.02
    assert (chances.argmax(axis=1) == new_labels)[new_labels != 1].mean() > 0.9


def test_a_label_that_never_changes_is_not_certain():
    x, labels = relu_blobs(400, 2)
    head = solve(x, np.c_[labels, np.zeros(400), np.ones(400)], exclusive=False)
    chances = expit(logits(head, x))
    assert ((chances[:, 0] > 0.5) == labels).mean() > 0.9
    np.testing.assert_allclose(chances[:, 1:], np.tile([0.05, 0.95], (400, 1)), atol=0.02)


def test_constant_features_give_the_prior():
    head = solve(np.ones((100, 3)), np.eye(2)[np.repeat([0, 1], [80, 20])])
    assert not head.kernel.any()
    np.testing.assert_allclose(softmax(head.bias), [0.8, 0.2], atol=0.02)


def test_any_tiny_problem_gives_a_finite_head():
    rng = np.random.default_rng(0)
    for _ in range(120):
        count, width, classes = rng.choice([1, 2, 3, 9], 3)
        exclusive, use_bias = map(bool, rng.integers(2, size=2))
        x = rng.integers(rng.choice([1, 2, 50]), size=(count, width)) * rng.choice([1e-6, 1, 1e6])
        targets = np.eye(classes + (not exclusive))[rng.integers(classes, size=count), -classes:]
        weights = rng.choice([1e-6, 1, 1e3], count)
        head = solve(x, targets, weights, exclusive=exclusive, use_bias=use_bias)
        assert head.kernel.shape == (width, classes)
        assert head.kernel.dtype == head.bias.dtype == np.float32
        assert np.abs(logits(head, x)).max() < 100


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (0, np.nan, "features must be finite. Received: nan"),
        (0, 1e300, "features must be finite. Received: inf"),
        (1, -1.0, "targets must be from 0 to 1. Received: -1"),
        (2, -1.0, "weights must be finite, zero or more. Received: -1"),
        (2, 0.0, "weight above zero. Received: none"),
    ],
)
def test_bad_values_are_named(position, value, message):
    arrays = [*logistic_world(10)[:2], np.ones(10)]
    arrays[position][:] = value
    with pytest.raises(ValueError, match=message):
        solve(*arrays)


def test_a_sample_of_long_data_keeps_the_rare_classes_and_their_weights(small_memory):
    x, targets, _ = logistic_world(4000, bias=np.array([5, 0, 0]))
    rows, count = sampling.draw_sample([(np.c_[x, np.arange(4000)], targets, np.ones(4000))], True)
    assert (len(rows.weights), count) == (400, 4000)
    np.testing.assert_allclose(rows.weights @ rows.targets, targets.sum(axis=0))
    assert (rows.targets.sum(axis=0) >= np.minimum(targets.sum(axis=0), 133)).all()
    assert rows.features[:, -1].mean() == pytest.approx(2000, rel=0.1)


@pytest.mark.parametrize("repeats", [1, 80])
def test_long_data_sorted_by_class_is_solved(small_memory, repeats):
    x, targets, truth = logistic_world(3000, bias=np.array([2, 0, 0]))
    x, order = np.tile(x, (1, repeats)), np.argsort(targets.argmax(axis=1))
    head = solve(x[order], targets[order], size=128)
    assert head.samples == 3000
    assert np.abs(softmax(logits(head, x), axis=1) - truth).mean() < 0.05


def test_memory_does_not_grow_with_the_data(small_memory):
    def peak(batches):
        stream = ((*logistic_world(500, 32, seed=s)[:2], np.ones(500)) for s in range(batches))
        tracemalloc.start()
        try:
            solve_head(stream, exclusive=True)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(30) < 1.2 * peak(3)
