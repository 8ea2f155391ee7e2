"""The tables of docs/compare.md, from the measurements of `compare`."""

from pathlib import Path

import numpy as np

from benchmarks import gains, records
from benchmarks.markdown_tables import table
from benchmarks.measurements import latest
from benchmarks.runner import SEEDS, Runner


def honesty_table() -> str:
    rows = [
        [
            record["case"],
            f"{record['trials']:,}",
            *(f"{record[test]:.1%}" if test in record else "" for test in ("compare", "t-test")),
        ]
        for record in latest("compare_honesty", "case")
    ]
    return table(["Methods", "Trials", "`compare` sees a difference", "A t-test on runs"], rows)


def choice_table(folder: Path = records.FOLDER) -> str:
    found, rows, shares, seconds = latest("compare_tables", "table", "seed"), [], [], []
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
        for record in latest("compare_overhead", "network", "backend", "epochs")
    ]
    header = ["Epochs", "Methods", "Training, s", "Compiling, s", "Outside `fit`, s", "Own cost"]
    return table(["Network", "Back end", *header], rows)


WRITERS = (honesty_table, choice_table, overhead_table)
