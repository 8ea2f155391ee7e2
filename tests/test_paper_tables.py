"""From records to the papers' tables, and the command that completes them."""

import functools

import pytest

from benchmarks import measurements, missing_runs, paper_tables, records, runner, speed_tables
from benchmarks.paper_tables import Column, Row, Table

ROWS = [Row("Best", "1.00", ("dropout=0.1", "dropout=0.5"))]
COLUMNS = [Column("paper_digits", False, seeds=(0, 2)), Column("paper_mnist", True, seeds=(0,))]
TABLE = Table("Title", ROWS, COLUMNS, as_accuracy=True)


@pytest.fixture
def trained(monkeypatch):
    """Stands in for training, in which the better method on validation is the worse on test."""
    done = []

    def train(workload, data, method, seed, steps):
        done.append((str(method), seed, steps))
        return {"validation_error": 1 - method.dropout, "test_error": 2 * method.dropout + seed}

    monkeypatch.setattr(runner.training, "train", train)
    monkeypatch.setattr(runner.Runner, "splits", None)
    monkeypatch.setattr(runner.vision, "has_gpu", lambda: False)
    return done


def written(folder, table=TABLE):
    return paper_tables.written(table, functools.partial(runner.Runner, folder=folder)).splitlines()


def test_validation_chooses_a_method_and_only_missing_runs_are_made(trained, tmp_path):
    for _ in range(2):
        missing_runs.complete(TABLE, False, tmp_path, tmp_path)
    assert trained == [("dropout=0.1", 0, 600), ("dropout=0.5", 0, 600), ("dropout=0.5", 2, 600)]
    assert written(tmp_path)[::2] == [
        "| Title | Paper | `paper_digits`, CPU | Method |",
        "| Best | 1.00 | 98.00 (97.00–99.00) | `dropout=0.5` |",
    ]


def test_a_gpu_column_appears_with_its_records_and_a_cpu_column_needs_its_own(
    trained, tmp_path, monkeypatch
):
    gpu_alone = Table("Title", ROWS, COLUMNS[1:])
    assert written(tmp_path, gpu_alone) == []
    monkeypatch.setattr(runner.vision, "has_gpu", lambda: True)
    missing_runs.complete(TABLE, True, tmp_path, tmp_path)
    assert written(tmp_path, gpu_alone)[::2] == [
        "| Title | Paper | `paper_mnist`, GPU | Method |",
        "| Best | 1.00 | 1.00 | `dropout=0.5` |",
    ]
    with pytest.raises(LookupError, match="paper_digits has no record of dropout=0.1"):
        written(tmp_path)


def test_a_gpu_runs_speed_then_tests_then_tables_and_repeats_none(trained, tmp_path, monkeypatch):
    def time_step(network, *_, **__):
        trained.append(network)
        step = {"network": network, "contender": "recipe", "call": "fit", "rival": "plain"}
        measurements.append("steps", step | {"ratio": 1.02, "low": 1, "high": 1.1})

    monkeypatch.setattr(runner.vision, "has_gpu", lambda: True)
    monkeypatch.setattr(measurements, "FOLDER", tmp_path / "measured")
    measurements.FOLDER.mkdir()
    monkeypatch.setattr(records, "FOLDER", tmp_path)
    monkeypatch.setattr(paper_tables, "TABLES", {"only": Table("", ROWS[:1], COLUMNS)})
    monkeypatch.setattr(missing_runs.speed, "run", time_step)
    monkeypatch.setattr(
        missing_runs.subprocess, "call", lambda *_, **__: trained.append("tests") or 0
    )
    monkeypatch.setattr(missing_runs.tables, "write", lambda: trained.append("write"))
    missing_runs.main([])
    missing_runs.main([])
    runs = [("dropout=0.1", 0, 20_000), ("dropout=0.5", 0, 20_000)]
    assert trained == ["mnist_net", "resnet50", "tests", *runs, "write", "write"]
    header, _, first_row, *_ = speed_tables.steps_table().splitlines()
    assert header.endswith(", GPU |")
    assert first_row == "| ResNet50, the recipe | 1.02 (1.00–1.10) |"


def test_the_full_runs_are_refused_without_a_gpu(trained, capsys):
    with pytest.raises(SystemExit):
        missing_runs.main([])
    assert "Keras finds no GPU" in capsys.readouterr().err
    assert not trained
