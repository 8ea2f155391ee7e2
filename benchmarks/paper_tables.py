"""The tables of docs/papers.md: the papers' figures, and the runs to set beside them."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from benchmarks import markdown_tables, records
from benchmarks.methods import Method
from benchmarks.records import Record
from benchmarks.runner import SEEDS, Runner

KNN = "knn_test_error"
Runners = Callable[[str], Runner]


class Row(NamedTuple):
    title: str
    paper: str
    # If there are several, the first seed's validation error chooses.
    methods: tuple[str, ...]
    score: str = "test_error"
    # The head's phase alone.
    is_start: bool = False
    # A CPU's time goes to the rows that carry the conclusions.
    cpu_seeds: int = len(SEEDS)


class Column(NamedTuple):
    workload: str
    on_gpu: bool
    length: float = 1
    seeds: tuple[int, ...] = SEEDS
    # The workload that validates, if this one trains on all of the data.
    search: str | None = None
    # Like a GPU's column, it is left out until it has its records.
    is_optional: bool = False


@dataclasses.dataclass
class Table:
    title: str
    rows: list[Row]
    columns: list[Column]
    as_accuracy: bool = False
    shows_feature: bool = False


def runs(row: Row, column: Column, runners: Runners) -> tuple[Method, list[Record]]:
    """Returns a cell's method, and a record for each seed, which a runner with data makes."""
    length = 0 if row.is_start else column.length

    def validation_error(method: Method) -> float:
        record = runners(column.search or column.workload).record(method, SEEDS[0], length)
        return record[row.score.replace("test", "validation")]

    methods = [Method.parse(text) for text in row.methods]
    method = min(methods, key=validation_error) if len(methods) > 1 else methods[0]
    seeds = column.seeds if column.on_gpu else column.seeds[: row.cpu_seeds]
    return method, [runners(column.workload).record(method, seed, length) for seed in seeds]


def written(table: Table, runners: Runners) -> str:
    """Returns the table, without any optional column that lacks a record; or nothing, if all do."""
    columns: dict[str, list[str]] = {}
    for column in table.columns:
        with contextlib.suppress(*[LookupError] * (column.on_gpu or column.is_optional)):
            columns |= _cells(table, column, runners)
    if not columns:
        return ""
    titles, figures = zip(*((row.title, row.paper) for row in table.rows), strict=True)
    columns = {table.title: [*titles], "Paper": [*figures], **columns}
    return markdown_tables.table([*columns], zip(*columns.values(), strict=True))


def _cells(table: Table, column: Column, runners: Runners) -> dict[str, list[str]]:
    methods, done = zip(*(runs(row, column, runners) for row in table.rows), strict=True)
    title = f"`{column.workload}`" + (f" × {column.length:g}" if column.length != 1 else "")
    title += f", {done[0][0]['device'].upper()}"
    pairs = list(zip(table.rows, done, strict=True))
    cells = {title: [_figure(records.values(d, row.score), table.as_accuracy) for row, d in pairs]}
    where = " on a GPU" if column.on_gpu and not table.columns[0].on_gpu else ""
    if table.shows_feature:
        sizes = ([r["test_mean_square"] for r in d if "test_mean_square" in r] for d in done)
        cells[f"Feature's mean square{where}"] = [f"{np.mean(s):.2g}" if s else "" for s in sizes]
    chooses = any(len(row.methods) > 1 for row in table.rows)
    return cells | {f"Method{where * chooses}": [f"`{method}`" for method in methods]}


def _figure(errors: np.ndarray, as_accuracy: bool) -> str:
    if not errors.size:
        return ""
    if (errors == 100).all():
        return "diverged"
    values = 100 - errors if as_accuracy else errors
    spread = f" ({values.min():.2f}–{values.max():.2f})" if len(values) > 1 else ""
    return f"{values.mean():.2f}{spread}"


def _rows(*rows: tuple[str, str, str]) -> list[Row]:
    return [Row(title, paper, (method,)) for title, paper, method in rows]


def _table_5(title: str, paper: str, *columns: Column) -> Table:
    """`paper` has the figures of its rows 0 to 6, with a dash for a row that it lacks."""
    l2, contraction = (5e-4, 1e-2) if "VGG16" in title else (1e-5, 1e-3)
    methods = {
        "The head alone": Method(),
        "No regularization": Method(),
        "Weight decay": Method(l2=l2),
        "Dropout": Method(dropout=0.5),
        "Contraction": Method(contraction=contraction),
        "Dropout and contraction": Method(dropout=0.5, contraction=contraction),
        "All three": Method(l2=l2, dropout=0.5, contraction=contraction),
    }
    numbered = enumerate(zip(methods.items(), paper.split(), strict=True))
    rows = [
        Row(
            f"({n}) {name}",
            figure,
            (str(method),),
            is_start=not n,
            cpu_seeds=(1, 3, 0, 3, 3, 0, 0)[n],
        )
        for n, ((name, method), figure) in numbered
        if figure != "-"
    ]
    rows += [
        Row("Dropout, tuned", "", ("dropout=0.5", "dropout=0.8"), cpu_seeds=1),
        Row("Contraction, tuned", "", (f"contraction={contraction}", "contraction=30")),
        Row("The recipe", "", ("recipe",), cpu_seeds=1),
    ]
    return Table(f"{title}: accuracy", rows, [*columns], as_accuracy=True, shows_feature=True)


def _lcnn(baseline: str, paper: list[str], *alphas: Iterable[float]) -> list[Row]:
    """`alphas` are the strengths to choose from for LCNN-1, and those for LCNN-2."""
    lcnn_1, lcnn_2 = (
        tuple(f"{baseline},{name}={alpha}" for alpha in choices)
        for name, choices in zip(("consistency_alone", "consistency"), alphas, strict=True)
    )
    return [
        Row("Baseline, argmax", paper[0], (baseline,)),
        Row("Baseline, k-NN", "", (baseline,), KNN),
        Row("LCNN-1, k-NN", paper[1], lcnn_1, KNN),
        Row("LCNN-2, argmax", paper[2], lcnn_2),
        Row("LCNN-2, k-NN", paper[3], lcnn_2, KNN),
    ]


def _cpu(workload: str, **more: Any) -> Column:
    return Column(workload, on_gpu=False, **more)


def _gpu(workload: str, **more: Any) -> Column:
    return Column(workload, on_gpu=True, seeds=SEEDS[:1], **more)


_TABLE_2 = {10: 0.53, 1: 0.46, 0.1: 0.57, 0.01: 0.62, 0.001: 0.65, 0.0001: 0.69, 0: 0.70}
_MNIST = [_gpu("paper_mnist"), _gpu("paper_mnist", length=5)]
_MARK = ("dropout=0.5,label_smoothing=0.1", "recipe")

# In the order in which a GPU completes them.
TABLES = {
    "flowers_resnet50": _table_5(
        "Flowers-102, ResNet-50",
        "86.55 87.59 86.13 89.32 91.49 92.49 92.55",
        _cpu("short_flowers_resnet50"),
        _gpu("paper_flowers_resnet50"),
    ),
    "caltech": Table(
        "Caltech-101: accuracy per class",
        _lcnn(
            "dropout=0.5,l2=0.0005",
            ["87.1, 92.5*", "88.51", "90.11, 93.7*", "89.45, 93.6*"],
            *[(0.05, 0.5, 5, 20)] * 2,
        ),
        [_cpu("short_caltech"), _gpu("paper_caltech")],
        as_accuracy=True,
    ),
    "flowers_mark": Table(
        "Flowers-102, ResNet-50: accuracy",
        _rows(("The recipe", "92.55", "recipe")),
        [_gpu("mark_flowers")],
        as_accuracy=True,
    ),
    "mnist_mark": Table(
        "MNIST: error",
        [Row("The best on validation", "0.41", _MARK)],
        [
            _cpu("short_mnist", search="short_mnist_search", is_optional=True),
            Column("mark_mnist", on_gpu=True, search="mark_mnist_search"),
        ],
    ),
    "cifar": Table(
        "CIFAR-10: error",
        _lcnn("l2=0.0005", ["10.41", "", "9.75", ""], (0.05, 0.5, 2), (0.05, 0.5)),
        [_cpu("short_cifar"), _gpu("paper_cifar"), _gpu("paper_cifar_augmented")],
    ),
    "table_2": Table(
        "MNIST: error",
        _rows(*((f"η = {s}", f"{e:.2f}", str(Method(contraction=s))) for s, e in _TABLE_2.items())),
        _MNIST[:1],
    ),
    "table_3": Table(
        "MNIST: error",
        _rows(
            ("No regularization", "0.70", "plain"),
            ("Dropout", "0.51", "dropout=0.5"),
            ("Contraction", "0.41", "contraction=1"),
            ("Both", "0.46", "dropout=0.5,contraction=1"),
            ("‖W x‖² alone", "0.47", "kernel_term=1"),
            ("2 (W x)ᵀ b alone", "0.69", "cross_term=1"),
            ("‖b‖² alone", "0.67", "bias_term=1"),
            ("After the ReLU", "", "relu_contraction=1"),
            ("The logits", "", "logit_contraction=0.1"),
        ),
        _MNIST,
    ),
    "flowers_vgg16": _table_5(
        "Flowers-102, VGG16", "- 83.09 83.69 84.78 87.38 85.97 79.61", _gpu("paper_flowers_vgg16")
    ),
    "birds_resnet50": _table_5(
        "CUB-200-2011, ResNet-50",
        "69.54 74.54 74.85 77.39 82.57 81.08 80.10",
        _gpu("paper_birds_resnet50"),
    ),
    "birds_vgg16": _table_5(
        "CUB-200-2011, VGG16", "- 75.04 73.46 77.10 78.55 79.74 77.74", _gpu("paper_birds_vgg16")
    ),
}
