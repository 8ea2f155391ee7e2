import numpy as np
import pytest
import support
from keras import layers

from benchmarks import accuracy, paper_tables, records, rivals, splits, tables, training
from benchmarks.methods import Method
from benchmarks.workloads import WORKLOADS, Workload


@pytest.fixture
def tiny(monkeypatch):
    data = splits.Splits(*splits.deal(splits.Samples(*support.learnable(300)), 60, 90, 150))
    workload = Workload(lambda _: data, lambda x: layers.Dense(16, "relu")(x), "adam", 0.03, 20, 30)
    monkeypatch.setitem(WORKLOADS, "tiny", workload)


def test_a_run_is_recorded_once_and_repeats_exactly(tiny, tmp_path, monkeypatch):
    command = ["tiny", "--methods", "recipe,dropout=0.1", "--records", str(tmp_path)]
    accuracy.main(command)
    ((run, record),) = records.read(tmp_path).items()
    assert run == ("tiny", Method(dropout=0.1, recipe=True), 0, 30)
    assert record["test_error"] < 30  # Guessing gives 67.
    assert record["consistency_strength"] > 0

    accuracy.main([*command, "--redo"])
    first, second = (tmp_path / "tiny.jsonl").read_text().splitlines()
    assert first == second
    monkeypatch.setattr(training, "train", lambda *_: pytest.fail("trained again"))
    accuracy.main(command)


@pytest.mark.parametrize("text", ["dropout", "dropout=-1", "dropuot=0.5", "recipe,contraction=1"])
def test_a_bad_method_is_refused(text):
    with pytest.raises(ValueError, match="Received"):
        Method.parse(text)


@pytest.mark.parametrize("best", range(5))
def test_tuning_finds_the_bottom_of_any_valley(best):
    assert rivals.climb(range(5), 2, lambda step: abs(step - best)) == best


def test_rivals_are_tuned_on_validation_errors():
    def record(method, seed):
        distance = abs(method.dropout - 0.25) + abs(method.label_smoothing - 0.3)
        return {"validation_error": distance, "test_error": -distance}

    tuned = rivals.tune(WORKLOADS["letter"], record)
    assert tuned["Dropout and smoothing"] == Method(dropout=0.25, label_smoothing=0.3)


@pytest.mark.parametrize("per_class", [False, True])
def test_splits_share_no_sample(per_class):
    samples = splits.Samples(np.arange(60), np.arange(60) % 3)
    parts = splits.deal(samples, 4, 6, 100, per_class=per_class)
    assert sorted(np.concatenate([part.x for part in parts])) == list(range(60))
    assert [len(part.y) for part in parts] == ([12, 18, 30] if per_class else [4, 6, 50])
    assert all(np.array_equal(part.y, part.x % 3) for part in parts)


def test_the_interval_is_students():
    assert tables.interval(np.array([1.0, 2.0, 3.0])) == "2.00 ± 2.48"


def test_the_published_tables_are_those_of_the_records():
    page = tables.PAGE.read_text(encoding="utf-8")
    assert tables.filled(page, records.read(records.FOLDER)) == page


def test_the_papers_tables_are_those_of_the_records():
    page = paper_tables.PAGE.read_text(encoding="utf-8")
    assert paper_tables.filled(page, records.read(records.FOLDER)) == page


def test_a_papers_row_has_its_own_runs_and_their_command():
    row = paper_tables.Row("Row", "1.00", "paper_mnist", "dropout=0.5", length=0.5)
    runs = {
        records.Run("paper_mnist", Method(dropout=0.5), seed, steps): {
            "test_error": error,
            "device": "cpu",
        }
        for seed, steps, error in [(0, 10_000, 1.0), (2, 10_000, 4.0), (1, 20_000, 50.0)]
    }
    assert paper_tables.cells(row, runs, as_accuracy=True)[2:] == [
        "97.50 (96.00–99.00)",
        "2",
        "CPU",
        "`paper_mnist --methods dropout=0.5 --length 0.5 --seeds 0 2`",
    ]
    assert paper_tables.cells(row, {}, as_accuracy=True)[2] == "not run"
