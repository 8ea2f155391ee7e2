"""Write the tables of docs/results.md from the records of `accuracy.py`.

python -m benchmarks.tables
"""

import math
import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy import stats

from benchmarks import markdown_tables, records, rivals
from benchmarks.methods import Method
from benchmarks.records import Record, Run
from benchmarks.workloads import WORKLOADS

PAGE = Path(__file__).parents[1] / "docs" / "results.md"
SEEDS = (0, 1, 2)
PLAIN, RECIPE = Method(), Method(recipe=True)


class Comparison:
    """One workload's test errors, by seed. It raises `KeyError` for a run with no record."""

    def __init__(self, name: str, runs: dict[Run, Record]) -> None:
        workload = WORKLOADS[name]
        self.title = f"`{name}`" + (", held out" if workload.held_out else "")

        def errors(method: Method, steps: int = workload.steps) -> np.ndarray:
            return np.array([runs[Run(name, method, seed, steps)]["test_error"] for seed in SEEDS])

        self.settings = rivals.tune(workload, lambda m, s: runs[Run(name, m, s, workload.steps)])
        self.rivals = {rival: errors(method) for rival, method in self.settings.items()}
        self.plain, self.recipe = errors(PLAIN), errors(RECIPE)
        self.half_length = errors(RECIPE, round(workload.steps / 2))
        # Chosen on test errors, which favours the rivals.
        self.best_rival = min(self.rivals.values(), key=np.mean)

    @property
    def gain_ratio(self) -> float:
        """The error that the recipe removes, over the error that the best rival removes."""
        ours, theirs = (np.mean(self.plain - errors) for errors in (self.recipe, self.best_rival))
        return ours / theirs if theirs > 0 else math.copysign(math.inf, ours)


def interval(values: np.ndarray) -> str:
    """Returns the mean and the half-width of its 95% interval, by Student's t."""
    half_width = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return f"{values.mean():.2f} ± {half_width:.2f}".replace("-", "−")


def errors_table(comparisons: Sequence[Comparison]) -> str:
    rows = []
    for row in comparisons:
        columns = [row.plain, *row.rivals.values(), row.recipe]
        best = min(columns, key=np.mean)
        cells = [f"**{interval(e)}**" if e is best else interval(e) for e in columns]
        for index, method in enumerate(row.settings.values(), start=1):
            cells[index] += f" ({', '.join(f'{v:g}' for v in vars(method).values() if v)})"
        rows.append([row.title, *cells])
    return markdown_tables.table(["Workload", "Plain", *comparisons[0].rivals, "Recipe"], rows)


def gains_table(comparisons: Sequence[Comparison]) -> str:
    header = [
        "Workload",
        "Removed by the recipe",
        "Removed by the best rival",
        "Ratio",
        "Recipe less rival",
        "The same, in half the steps",
    ]
    rows = [
        [
            row.title,
            interval(row.plain - row.recipe),
            interval(row.plain - row.best_rival),
            f"{row.gain_ratio:.2f}".replace("-", "−").replace("inf", "∞"),
            interval(row.recipe - row.best_rival),
            interval(row.half_length - row.best_rival),
        ]
        for row in comparisons
    ]
    median = statistics.median(row.gain_ratio for row in comparisons)
    return markdown_tables.table(header, [*rows, ["Median", "", "", f"{median:.2f}", "", ""]])


def filled(page: str, runs: dict[Run, Record]) -> str:
    """Returns `page` with a fresh table after each marker such as `<!-- errors_table -->`."""
    comparisons = [Comparison(name, runs) for name in WORKLOADS]
    tables = {table.__name__: table(comparisons) for table in (errors_table, gains_table)}
    return markdown_tables.filled(page, tables)


if __name__ == "__main__":
    try:
        text = filled(PAGE.read_text(encoding="utf-8"), records.read(records.FOLDER))
    except KeyError as missing:
        name, method, seed, steps = missing.args[0]
        raise SystemExit(f"{name} has no record of {method}, seed {seed}, {steps} steps") from None
    PAGE.write_text(text, encoding="utf-8")
