"""The tables of docs/compare.md, from the measurements of `compare`."""

import numpy as np

from benchmarks import gains
from benchmarks.markdown_tables import table
from benchmarks.measurements import latest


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


def choice_table() -> str:
    found, rows, shares = latest("compare_tables", "table", "seed"), [], []
    for name in dict.fromkeys(record["table"] for record in found):
        records = [record for record in found if record["table"] == name]
        errors = np.array(
            [[r["test_errors"][m] for m in ("plain", "recipe", r["best"])] for r in records]
        ).T
        shares.append(gains.removed(errors[0], errors[1:]))
        cells = [" / ".join(f"{error:.2f}" for error in by_seed) for by_seed in errors]
        chosen = " / ".join(record["best"] for record in records)
        seconds = np.mean([record["cpu_seconds"] for record in records])
        rows.append([f"`{name}`", *cells, chosen, f"{seconds:.0f}"])
    means = (f"**{share:.1f}%**" for share in np.mean(shares, axis=0))
    rows.append(["Plain error removed", "", *means, "", ""])
    return table(["Table", "Plain", "Recipe", "`fit_best()`", "It chose", "`compare`, s"], rows)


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
