"""Write the tables of docs/papers.md from the records of `accuracy.py`.

python -m benchmarks.paper_tables
"""

import statistics
from pathlib import Path
from typing import NamedTuple

from benchmarks import markdown_tables, records
from benchmarks.methods import Method
from benchmarks.paper_workloads import PAPER_WORKLOADS
from benchmarks.records import Record, Run

PAGE = Path(__file__).parents[1] / "docs" / "papers.md"
KNN = "knn_test_error"


class Row(NamedTuple):
    title: str
    paper: str
    workload: str
    method: str
    length: float = 1
    score: str = "test_error"


def _mnist(*rows: tuple[str, str, str]) -> list[Row]:
    return [Row(title, paper, "paper_mnist", method) for title, paper, method in rows]


def _table_5(workload: str, paper: str, length: float = 1) -> list[Row]:
    """`paper` has the figures of rows 0 to 6, with a dash for a row that it lacks."""
    l2, contraction = (5e-4, 1e-2) if "vgg16" in workload else (1e-5, 1e-3)
    methods = {
        "The head alone": Method(),
        "No regularization": Method(),
        "Weight decay": Method(l2=l2),
        "Dropout": Method(dropout=0.5),
        "Contraction": Method(contraction=contraction),
        "Dropout and contraction": Method(dropout=0.5, contraction=contraction),
        "All three": Method(l2=l2, dropout=0.5, contraction=contraction),
    }
    rows = enumerate(zip(methods.items(), paper.split(), strict=True))
    return [
        Row(f"({number}) {title}", figure, workload, str(method), length if number else 0)
        for number, ((title, method), figure) in rows
        if figure != "-"
    ]


def _lcnn(workload: str, baseline: str, alpha: float, paper: list[str], length: float) -> list[Row]:
    lcnn_1, lcnn_2 = f"{baseline},consistency_alone={alpha}", f"{baseline},consistency={alpha}"
    return [
        Row("Baseline", paper[0], workload, baseline, length),
        Row("Baseline, k-NN", "", workload, baseline, length, KNN),
        Row("LCNN-1, k-NN", paper[1], workload, lcnn_1, length, KNN),
        Row("LCNN-1, its head", "", workload, lcnn_1, length),
        Row("LCNN-2, argmax", paper[2], workload, lcnn_2, length),
        Row("LCNN-2, k-NN", paper[3], workload, lcnn_2, length, KNN),
    ]


_TABLE_2 = {10: 0.53, 1: 0.46, 0.1: 0.57, 0.01: 0.62, 0.001: 0.65, 0.0001: 0.69, 0: 0.70}
ERROR_TABLES = {
    "table_2": _mnist(
        *((f"η = {s}", f"{e:.2f}", str(Method(contraction=s))) for s, e in _TABLE_2.items())
    ),
    "table_3": _mnist(
        ("No regularization", "0.70", "plain"),
        ("Dropout", "0.51", "dropout=0.5"),
        ("Contraction", "0.41", "contraction=1"),
        ("Both", "0.46", "dropout=0.5,contraction=1"),
    ),
    "equation_6": _mnist(
        ("‖W x‖²", "0.47", "kernel_term=1"),
        ("2 (W x)ᵀ b", "0.69", "cross_term=1"),
        ("‖b‖²", "0.67", "bias_term=1"),
    ),
    "places": _mnist(
        ("After the ReLU, η = 1", "", "relu_contraction=1"),
        ("The logits, η = 0.1", "", "logit_contraction=0.1"),
    ),
    "mnist_search": [
        Row(f"`{method}`", "", "mark_mnist_search", method, score="validation_error")
        for method in (
            "plain",
            "dropout=0.5,label_smoothing=0.1",
            "contraction=1",
            "contraction=1,l2=0.0005",
            "consistency=0.05",
            "recipe_0_3",
        )
    ],
    "mnist_mark": [Row("The recipe of 0.3", "0.41", "mark_mnist", "recipe_0_3")],
    "few_digits": [
        Row(title, "", "paper_digits", method)
        for title, method in {
            "No regularization": "plain",
            "Before the ReLU, η = 10": "contraction=10",
            "‖W x‖² alone": "kernel_term=10",
            "2 (W x)ᵀ b alone": "cross_term=10",
            "‖b‖² alone": "bias_term=10",
            "After the ReLU, η = 10": "relu_contraction=10",
            "The logits, η = 1": "logit_contraction=1",
            "The logits, η = 0.1": "logit_contraction=0.1",
            "The logits, η = 0.01": "logit_contraction=0.01",
        }.items()
    ],
    "cifar": _lcnn("paper_cifar", "l2=0.0005", 0.05, ["10.41", "", "9.75", ""], 0.2),
    "cifar_augmented": _lcnn("paper_cifar_augmented", "l2=0.0005", 0.05, ["8.81", "", "", ""], 0.2),
}
ACCURACY_TABLES = {
    "flowers_resnet50": _table_5(
        "paper_flowers_resnet50", "86.55 87.59 86.13 89.32 91.49 92.49 92.55", 0.5
    ),
    "flowers_vgg16": _table_5("paper_flowers_vgg16", "- 83.09 83.69 84.78 87.38 85.97 79.61", 0.04),
    "caltech": _lcnn(
        "paper_caltech",
        "dropout=0.5,l2=0.0005",
        0.0005,
        ["87.1, 92.5*", "88.51", "90.11, 93.7*", "89.45, 93.6*"],
        0.5,
    ),
    "flowers_mark": [Row("The recipe of 0.3", "92.55", "mark_flowers", "recipe_0_3")],
}


def cells(row: Row, runs: dict[Run, Record], as_accuracy: bool) -> list[str]:
    """Returns the row with every seed that has a record: their mean, and then their range."""
    steps = round(row.length * PAPER_WORKLOADS[row.workload].steps)
    wanted = Run(row.workload, Method.parse(row.method), 0, steps)
    found = {run.seed: record for run, record in runs.items() if run._replace(seed=0) == wanted}
    arguments = f"{row.workload} --methods {row.method}"
    if row.length != 1:
        arguments += f" --length {row.length:g}"
    if not found:
        raise LookupError(f"There is no record of {arguments}. Run benchmarks.accuracy.")
    if found.keys() - {0}:
        arguments += f" --seeds {' '.join(map(str, sorted(found)))}"

    values = [100 - r[row.score] if as_accuracy else r[row.score] for r in found.values()]
    ours = f"{statistics.mean(values):.2f}"
    if all(record[row.score] == 100 for record in found.values()):
        ours = "diverged"
    elif len(values) > 1:
        ours += f" ({min(values):.2f}–{max(values):.2f})"
    hardware = ", ".join(sorted({record["device"].upper() for record in found.values()}))
    return [row.title, row.paper, ours, str(len(values)), hardware, f"`{arguments}`"]


def filled(page: str, runs: dict[Run, Record]) -> str:
    header = ["", "Paper", "Ours", "Seeds", "On", "Arguments"]
    tables = {
        name: markdown_tables.table(header, [cells(r, runs, name in ACCURACY_TABLES) for r in rows])
        for name, rows in (ERROR_TABLES | ACCURACY_TABLES).items()
    }
    return markdown_tables.filled(page, tables)


if __name__ == "__main__":
    text = filled(PAGE.read_text(encoding="utf-8"), records.read(records.FOLDER))
    PAGE.write_text(text, encoding="utf-8")
