import dataclasses
import functools
import math

import keras
import numpy as np
import pytest
import support
from keras import layers
from sklearn import linear_model, metrics, pipeline, preprocessing

import keras_fc
from benchmarks import (
    accuracy,
    batches,
    checkpoints,
    gains,
    keys,
    networks,
    records,
    rivals,
    scoring,
    splits,
    tables,
    training,
)
from benchmarks.methods import PLAIN, RECIPE, Method
from benchmarks.runner import LENGTHS, Runner
from benchmarks.workloads import FAMILIES, WORKLOADS, Workload

DATA = splits.Splits(*splits.deal(splits.Samples(*support.learnable(300)), 60, 90, 150))


def load(_):
    return DATA


def network(x, width=16):
    return layers.Dense(width, "relu")(x)


TINY = Workload(load, (support.INPUTS,), network, "adam", 0.03, 20, 30, family="tables")


@pytest.fixture
def tiny(monkeypatch):
    monkeypatch.setitem(WORKLOADS, "tiny", TINY)


def test_a_run_is_recorded_once_and_repeats_exactly(tiny, tmp_path, monkeypatch):
    command = ["tiny", "--methods", "recipe,dropout=0.1", "--records", str(tmp_path)]
    accuracy.main(command)
    ((run, first),) = records.read(tmp_path).items()
    assert run[:4] == ("tiny", Method(dropout=0.1, recipe=True), 0, 30)
    assert first["test_error"] < 30  # Guessing gives 67.
    assert first["consistency_strength"] > 0
    assert 0 < first["first_step_cpu_seconds"] < first["cpu_seconds"]

    accuracy.main([*command, "--redo"])
    assert len((tmp_path / "tiny.jsonl").read_text().splitlines()) == 2
    assert records.read(tmp_path)[run]["test_log_loss"] == first["test_log_loss"]
    monkeypatch.setattr(training, "train", lambda *_: pytest.fail("trained again"))
    accuracy.main(command)


@pytest.mark.parametrize(
    "change",
    [
        {"learning_rate": 0.02},
        {"load": functools.partial(load, 1)},
        {"network": functools.partial(network, width=17)},
        {"network": lambda x: layers.Dense(16, "gelu")(x)},
    ],
)
def test_a_changed_workload_has_no_record(tiny, tmp_path, monkeypatch, change):
    records.append(tmp_path, records.Run("tiny", PLAIN, 0, 30, keys.key(TINY, PLAIN)), {"x": 1})
    assert Runner("tiny", tmp_path).record(PLAIN, 0)["x"] == 1
    monkeypatch.setitem(WORKLOADS, "tiny", dataclasses.replace(TINY, **change))
    with pytest.raises(LookupError, match="no record of plain, seed 0"):
        Runner("tiny", tmp_path).record(PLAIN, 0)


def test_a_changed_part_has_no_record(tiny, tmp_path, monkeypatch):
    records.append(tmp_path, records.Run("tiny", RECIPE, 0, 30, keys.key(TINY, RECIPE)), {"x": 1})
    assert Runner("tiny", tmp_path).record(RECIPE, 0)["x"] == 1
    changed = keras_fc.parts.AdaptiveConsistency(max_gradient=0.123)
    parts = [changed if part.name == changed.name else part for part in keras_fc.recipe()]
    monkeypatch.setattr(keras_fc, "recipe", lambda: parts)
    with pytest.raises(LookupError, match="no record of recipe, seed 0"):
        Runner("tiny", tmp_path).record(RECIPE, 0)


def test_an_ablation_leaves_out_the_parts_that_it_names():
    first, second, *rest = (part.name for part in keras_fc.recipe())
    method = Method.parse(f"recipe,without={first}+{second}")
    assert [part.name for part in method.parts()] == rest
    assert Method.parse(str(method)) == method


@pytest.mark.parametrize(
    "text", ["dropout", "dropout=-1", "dropuot=0.5", "without=noise", "recipe,without=nois"]
)
def test_a_bad_method_is_refused(text):
    with pytest.raises(ValueError, match="Received"):
        Method.parse(text).parts()


def test_about_a_quarter_of_each_family_is_held_out_and_no_family_name_runs_it():
    for family in FAMILIES:
        held_out = [w.held_out for w in WORKLOADS.values() if w.family == family]
        assert sum(held_out) == round(len(held_out) / 4)
        assert not any(WORKLOADS[name].held_out for name in accuracy.GROUPS[family])


@support.only_on("tensorflow")  # The same on each back end, and it builds every network.
def test_the_published_tables_are_those_of_the_records():
    pages = tables.fresh_pages()
    for page, text in pages.items():
        assert page.read_text(encoding="utf-8") == text
    for name in tables.writers():
        assert any(f"<!-- {name} -->" in text for text in pages.values())


@pytest.mark.parametrize("best", range(5))
def test_tuning_finds_the_bottom_of_any_valley(best):
    assert rivals.climb(range(5), 2, lambda step: abs(step - best)) == best


@pytest.mark.parametrize(
    ("workload", "choice", "best"),
    [
        ("letter", "rival", "dropout=0.25,label_smoothing=0.3"),
        ("letter", "rival", "plain"),
        ("caltech_stage", "rival", "rate=10,head_first=1"),
        ("flowers_frozen", "rival", "logistic=10"),
        ("cifar", "toolbox", "dropout=0.7,ema=0.1,shift=2"),
    ],
)
def test_rivals_are_chosen_on_validation_errors(workload, choice, best):
    best = Method.parse(best)

    def record(method, seed):
        pairs = zip(dataclasses.astuple(method), dataclasses.astuple(best), strict=True)
        distance = sum(abs(a - b) / max(a, b) for a, b in pairs if a != b)
        return {"validation_error": distance, "test_error": -distance}

    assert getattr(rivals.Search(WORKLOADS[workload], record), choice)() == best


@pytest.mark.parametrize("enough", [*LENGTHS, None])
def test_the_shortest_run_is_the_first_to_match_plain(tiny, tmp_path, enough):
    def record(method, seed, length):
        return {"validation_error": 5 if method == PLAIN or length >= (enough or 2) else 6}

    runner = Runner("tiny", tmp_path)
    runner.record = record
    assert runner.shortest(Method(dropout=0.5)) == enough


def test_the_logistic_rival_answers_as_scikit_learn_does():
    frozen = dataclasses.replace(TINY, network=networks.nothing)
    record = training.train(frozen, DATA, Method(logistic=0.1), 0, frozen.steps)
    steps = preprocessing.StandardScaler(), linear_model.LogisticRegression(alpha=10)
    answers = pipeline.make_pipeline(*steps).fit(*DATA.train).predict_proba(DATA.test.x)
    assert record["test_log_loss"] == pytest.approx(metrics.log_loss(DATA.test.y, answers), 1e-4)


def test_the_scores_of_four_answers():
    shares = np.array([0.9, 0.9, 0.9, 0.25])
    found = scoring.head_scores(
        np.log(shares / (1 - shares))[:, None], np.array([1, 1, 0, 0]), False
    )
    assert found.pop("class_errors") == [50, 0]
    assert found == pytest.approx(
        {
            "error": 25,
            "log_loss": -math.log(0.9 * 0.9 * 0.1 * 0.75) / 4,
            "calibration_error": 100 * (abs(3 * 0.9 - 2) + abs(0.75 - 1)) / 4,
        }
    )


def errors(plain, ours, rival):
    return gains.Errors(*(np.broadcast_to(np.asarray(e, float), 3) for e in (plain, ours, rival)))


def test_a_score_is_a_ratio_of_mean_shares():
    family = [errors(10, 7, 9), errors(50, 45, 45)]  # Removed: 30% and 10%, over 10% and 10%.
    assert gains.score(family) == pytest.approx(2)
    assert gains.score_interval(family) == pytest.approx((1, 3))
    assert gains.score_interval([errors(10, [6, 7, 8], 9)]) == pytest.approx((2, 4))
    assert [gains.score([errors(10, ours, 11)]) for ours in (9, 12)] == [math.inf, -math.inf]


def test_the_noisiest_quarter_is_left_out():
    steady, noisy = errors([40, 50, 60], [36, 45, 54], [36, 45, 54]), errors(2, [0, 1, 2], 2)
    assert gains.score(gains.steadiest([steady, noisy, steady, steady])) == pytest.approx(1)


@pytest.mark.parametrize(("rise", "harm"), [(-5, False), (1.6, False), (1.7, True), (np.inf, True)])
def test_harm_is_a_rise_of_two_standard_errors(rise, harm):
    plain = np.array([9.0, 10, 11])  # The difference's standard error is 0.816.
    assert gains.is_harm(plain, plain + rise) is harm


@pytest.mark.parametrize("per_class", [False, True])
def test_splits_share_no_sample(per_class):
    samples = splits.Samples(np.arange(60), np.arange(60) % 3)
    parts = splits.deal(samples, 4, 6, 100, per_class=per_class)
    assert sorted(np.concatenate([part.x for part in parts])) == list(range(60))
    assert [len(part.y) for part in parts] == ([12, 18, 30] if per_class else [4, 6, 50])
    assert all(np.array_equal(part.y, part.x % 3) for part in parts)


def test_rare_classes_and_wrong_labels_have_their_shares():
    samples = splits.Samples(np.arange(8000), np.arange(8000) % 4)
    counts = np.bincount(splits.thinned(samples, 10).y)
    np.testing.assert_allclose(counts, [2000, 200, 2000, 200], atol=40)
    assert np.mean(splits.mislabelled(samples, 0.2).y != samples.y) == pytest.approx(0.2, abs=0.02)


@pytest.mark.parametrize(("whole", "count"), [(False, 10), (True, 8)])
def test_each_epoch_is_one_pass_in_a_new_order(whole, count):
    data = batches.Batches(splits.Samples(np.arange(10), np.arange(10) % 3), 4, whole, [], 0)
    passes = []
    for _ in range(2):
        x, y = map(np.concatenate, zip(*(data[i] for i in range(len(data))), strict=True))
        assert len(set(x)) == len(x) == count
        np.testing.assert_equal(y.argmax(axis=1), x % 3)
        passes.append(list(x))
        data.on_epoch_end()
    assert passes[0] != passes[1]


def test_pytorch_weights_compute_the_same_in_keras(monkeypatch):
    rng = np.random.default_rng(0)
    conv, fc = rng.normal(size=(4, 3, 2, 2)), rng.normal(size=(5, 4, 2, 2))
    weights = {"stem.conv.weight": conv, "fc.weight": fc}
    monkeypatch.setattr(checkpoints, "download", {"repository": weights}.get)
    model = keras.Sequential(
        [
            keras.Input((4, 4, 3)),
            layers.Conv2D(4, 2, 2, use_bias=False, name="stem-conv"),
            layers.Flatten(),
            layers.Dense(5, use_bias=False, name="fc"),
        ]
    )
    x = rng.normal(size=(1, 4, 4, 3))
    expected = np.einsum("nyixjc,mcij,omyx->no", x.reshape(1, 2, 2, 2, 2, 3), conv, fc)
    found = support.numpy(checkpoints.load(model, "repository")(x))
    np.testing.assert_allclose(found, expected, atol=1e-4)
