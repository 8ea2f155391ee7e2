"""Keep the measurements of `compare`, and write their tables into docs/compare.md.

python -m benchmarks.compare_results
"""

import json
from pathlib import Path
from typing import Any

import keras
import numpy as np

from benchmarks import gains, markdown_tables, records
from benchmarks.markdown_tables import table
from benchmarks.records import Record
from benchmarks.runner import SEEDS, Runner

FOLDER = Path(__file__).parent / "compare_records"
PAGE = Path(__file__).parents[1] / "docs" / "compare.md"


def read(kind: str) -> list[Record]:
    path = FOLDER / f"{kind}.jsonl"
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    return [json.loads(line) for line in lines]


def append(kind: str, record: Record) -> None:
    line = json.dumps({**record, "keras": keras.version(), "backend": keras.backend.backend()})
    FOLDER.mkdir(exist_ok=True)
    with open(FOLDER / f"{kind}.jsonl", "a", encoding="utf-8") as file:
        print(line, file=file)
    print(line, flush=True)


def honesty_table() -> str:
    rows = [
        [
            record["case"],
            f"{record['trials']:,}",
            *(f"{record[test]:.1%}" if test in record else "" for test in ("compare", "t-test")),
        ]
        for record in _latest("honesty", "case")
    ]
    return table(["Methods", "Trials", "`compare` sees a difference", "A t-test on runs"], rows)


def choice_table(folder: Path = records.FOLDER) -> str:
    found, rows, shares, seconds = _latest("tables", "table", "seed"), [], [], []
    for name in dict.fromkeys(record["table"] for record in found):
        runner, ours = Runner(name, folder), [record for record in found if record["table"] == name]
        theirs = [
            records.values([runner.record(runner.method(m), seed) for seed in SEEDS], "test_error")
            for m in ("plain", "rival")
        ]
        errors = [*theirs, records.values(ours, "test_error")]
        shares.append([gains.removed(errors[0], other) for other in errors[1:]])
        cells = [f"{e.mean():.2f}" for e in errors]
        cells += ["; ".join(dict.fromkeys(record["best"] for record in ours)), "", ""]
        # Only the rivals' back end gives times to set beside theirs.
        if timed := [record for record in ours if record["backend"] == "tensorflow"]:
            seconds.append([runner.tuning_seconds, records.values(timed, "cpu_seconds").mean()])
            cells[-2:] = (f"{value:.0f}" for value in seconds[-1])
        rows.append([f"`{name}`", *cells])
    means = (f"**{share:.1f}%**" for share in np.mean(shares, axis=0))
    totals = (f"**{total:.0f}**" for total in np.sum(seconds, axis=0))
    rows.append(["Plain error removed, and all seconds", "", *means, "", *totals])
    header = ["Plain", "Tuned rival", "`fit_best()`", "It chose", "Tuning, s", "`compare`, s"]
    return table(["Table", *header], rows)


def overhead_table() -> str:
    rows = [
        [
            *(str(record[field]) for field in ("network", "backend", "epochs")),
            str(len(record["methods"])),
            *(f"{record[part]:.1f}" for part in ("training", "compiling", "outside_fit")),
            f"{record['overhead']:.0%}",
        ]
        for record in _latest("overhead", "network", "backend", "epochs")
    ]
    header = ["Epochs", "Methods", "Training, s", "Compiling, s", "Outside `fit`, s", "Own cost"]
    return table(["Network", "Back end", *header], rows)


def _latest(kind: str, *fields: str) -> list[Record]:
    found: dict[Any, Record] = {tuple(map(record.get, fields)): record for record in read(kind)}
    return list(found.values())


if __name__ == "__main__":
    tables = {write.__name__: write() for write in (honesty_table, choice_table, overhead_table)}
    PAGE.write_text(markdown_tables.filled(PAGE.read_text("utf-8"), tables), encoding="utf-8")
