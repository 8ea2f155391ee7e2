"""Write every measured table into the docs, from the records.

python -m benchmarks.tables
"""

import functools
import math
import re
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from benchmarks import (
    compare_results,
    gains,
    markdown_tables,
    paper_tables,
    photo_checks,
    photo_results,
    predict_speed,
    records,
    speed_tables,
)
from benchmarks.accuracy import GROUPS
from benchmarks.markdown_tables import table
from benchmarks.methods import PLAIN, RECIPE
from benchmarks.runner import SEEDS, Runner
from benchmarks.workloads import FAMILIES, TABLES, WORKLOADS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# For the ablation, the shortened runs, and the recipe on top of the toolbox.
FEWER_SEEDS = SEEDS[:1]
# With no tuning, a user picks either. The column has the mean of the two.
USUAL = ("dropout=0.5", "label_smoothing=0.1")
COLUMNS = {
    "Untuned": "usual",
    "Regularizer": "regularizer",
    "Rival": "rival",
    "Toolbox": "toolbox",
    "Recipe": "recipe",
}
Rows = Sequence[Runner]


def removed_table(rows: Rows) -> str:
    return _shares(rows, COLUMNS, SEEDS)


def scores_table(rows: Rows) -> str:
    def errors(family: Rows, rival: str = "rival") -> list[gains.Errors]:
        return [
            gains.Errors(*(_test(row, m) for m in ("plain", "recipe", rival))) for row in family
        ]

    def score(family: list[gains.Errors]) -> str:
        low, high = gains.score_interval(family)
        return f"{gains.score(family):.2f} ({low:.2f} to {high:.2f})"

    lines = []
    for title, family in _families(rows).items():
        held_out = [row for row in family if row.workload.held_out]
        shares = (f"{_removed(held_out, method):.1f}%" for method in ("recipe", "rival"))
        whole, regularizers = errors(family), errors(family, "regularizer")
        scores = map(score, (whole, gains.steadiest(whole), regularizers))
        lines.append([title, *scores, " and ".join(shares)])
    header = ["Score", "Without the noisiest quarter", "Against the regularizer"]
    return table(["Family", *header, "Held out: recipe and rival remove"], lines)


def errors_table(rows: Rows) -> str:
    lines = []
    for row in rows:
        errors = [_test(row, method) for method in ("plain", *COLUMNS.values())]
        least = min(e.mean() for e in errors)
        cells = [_bold(f"{e.mean():.2f} ± {e.std(ddof=1):.2f}", e.mean() == least) for e in errors]
        lines.append([_title(row), *cells])
    return table(["Workload", "Plain", *COLUMNS], lines)


def on_toolbox_table(rows: Rows) -> str:
    methods = {"Toolbox": "toolbox", "Recipe": "recipe", "Toolbox and recipe": "toolbox,recipe"}
    return _shares(_trials(rows), methods, FEWER_SEEDS)


def harm_table(rows: Rows) -> str:
    def change(row: Runner, score: str, digits: int) -> str:
        plain, ours = (_test(row, method, score) for method in ("plain", "recipe"))
        text = f"{plain.mean():.{digits}f} → {ours.mean():.{digits}f}"
        return _bold(text, gains.is_harm(plain, ours))

    columns = {
        "Error": ("error", 2),
        "Error per class": ("class_errors", 2),
        "Log loss": ("log_loss", 3),
        "Calibration error": ("calibration_error", 1),
    }
    lines = [[_title(row), *(change(row, *column) for column in columns.values())] for row in rows]
    return table(["Plain → recipe", *columns], lines)


def time_table(rows: Rows) -> str:
    lines, ratios = [], []
    for row in (r for r in rows if r.workload.family != TABLES and not r.workload.held_out):
        length = row.shortest(RECIPE, FEWER_SEEDS)
        plain = [row.record(PLAIN, seed) for seed in FEWER_SEEDS]
        ours = [row.record(RECIPE, seed, length or 1) for seed in FEWER_SEEDS]
        errors = (f"{records.values(done, 'test_error').mean():.2f}" for done in (plain, ours))
        whole = [records.values(done, "cpu_seconds") for done in (plain, ours)]
        first = [records.values(done, "first_step_cpu_seconds") for done in (plain, ours)]
        before, after = np.median(whole, axis=1)
        later_before, later_after = np.median(np.subtract(whole, first), axis=1)
        ratios.append((after / before, later_after / later_before) if length else (math.inf,) * 2)
        cells = [f"{length:.0%}" if length else "not reached", " → ".join(errors)]
        cells += [f"{before:.1f} → {after:.1f}", *(f"{ratio:.2f}" for ratio in ratios[-1])]
        lines.append([_title(row), *cells])
    medians = (f"**{statistics.median(column):.2f}**" for column in zip(*ratios, strict=True))
    header = ["Plain → recipe", "Steps", "Test error", "Seconds", "Ratio", "Without tracing"]
    return table(header, [*lines, ["Median", "", "", "", *medians]])


def ablation_table(rows: Rows) -> str:
    methods = {"The recipe": "recipe"}
    methods |= {f"Without `{part.name}`": f"recipe,without={part.name}" for part in RECIPE.parts()}
    return _shares(_trials(rows), methods, FEWER_SEEDS)


def settings_table(rows: Rows) -> str:
    lines = [
        [
            _title(row),
            *(f"`{method}`" for method in row.tuned.values()),
            f"{row.tuning_seconds:.0f}",
        ]
        for row in rows
    ]
    return table(
        ["Workload", "Regularizer", "Rival", "Toolbox", "Seconds to tune the rival"], lines
    )


def _test(
    row: Runner, method: str, score: str = "error", seeds: Sequence[int] = SEEDS
) -> np.ndarray:
    if method == "usual":
        return np.mean([_test(row, either, score, seeds) for either in USUAL], axis=0)
    return records.values([row.record(row.method(method), seed) for seed in seeds], f"test_{score}")


def _removed(family: Rows, method: str, seeds: Sequence[int] = SEEDS) -> float:
    errors = (np.array([_test(row, m, seeds=seeds) for row in family]) for m in ("plain", method))
    return gains.removed(*errors).mean()


def _shares(rows: Rows, methods: dict[str, str], seeds: Sequence[int]) -> str:
    families = _families(rows)
    lines = [
        [title, *(f"{_removed(family, method, seeds):.1f}%" for family in families.values())]
        for title, method in methods.items()
    ]
    return table(["Plain error removed", *families], lines)


def _trials(rows: Rows) -> Rows:
    return [row for row in rows if row.name in GROUPS["trials"]]


def _families(rows: Rows) -> dict[str, Rows]:
    return {
        title: [row for row in rows if row.workload.family == family]
        for family, title in FAMILIES.items()
    }


def _title(row: Runner) -> str:
    return f"`{row.name}`" + (" †" if row.workload.held_out else "")


def _bold(text: str, wanted: bool) -> str:
    return f"**{text}**" if wanted else text


WRITERS = (
    removed_table,
    scores_table,
    errors_table,
    on_toolbox_table,
    harm_table,
    time_table,
    ablation_table,
    settings_table,
)


def writers() -> dict[str, Callable[[], str]]:
    """Returns what writes each table, by the name in its marker."""
    runners = functools.cache(Runner)
    rows = [runners(name) for name in WORKLOADS]
    others = (
        *speed_tables.WRITERS,
        *compare_results.WRITERS,
        photo_results.finetune_table,
        photo_checks.photo_checks_table,
        predict_speed.predict_speed_table,
    )
    return {
        **{write.__name__: functools.partial(write, rows) for write in WRITERS},
        **{write.__name__: write for write in others},
        **{
            name: functools.partial(paper_tables.written, paper_table, runners)
            for name, paper_table in paper_tables.TABLES.items()
        },
    }


def fresh_pages() -> dict[Path, str]:
    """Returns each page with a fresh table after each marker such as `<!-- errors_table -->`."""
    pages = {page: page.read_text(encoding="utf-8") for page in PAGES}
    for name, write in writers().items():
        for page, text in pages.items():
            if markdown_tables.marker(name) in text:
                signed = re.sub(r"\binf\b", "∞", re.sub(r"(?<=[ (])-(?=\w)", "−", write()))
                pages[page] = markdown_tables.filled(text, name, signed)
    return pages


def write() -> None:
    try:
        for page, text in fresh_pages().items():
            page.write_text(text, encoding="utf-8")
    except LookupError as missing:
        raise SystemExit(missing) from None


if __name__ == "__main__":
    write()
