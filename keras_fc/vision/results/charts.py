"""The report's curves."""

import io

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from keras_fc.vision.results.scoring import Outcomes
from keras_fc.vision.training.schedule import Log, best


def confidence_chart(test: Outcomes) -> bytes:
    """Draws the accuracy of the surest predictions against their share of all."""
    figure, axes = _panel()
    kept = np.arange(1, len(test.labels) + 1)
    right = np.cumsum(test.is_right[np.argsort(-test.confidence, kind="stable")])
    axes.plot(kept / kept[-1], right / kept)
    axes.set(xlabel="Test photos taken, surest first", ylabel="Accuracy", xlim=(0, 1))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    _as_percent(axes)
    return _svg(figure)


def training_chart(log: Log, measure: str) -> bytes:
    """Draws the "accuracy" or the "loss" of each epoch, and marks the one that was kept."""
    figure, axes = _panel()
    for split, name in (("Training", measure), ("Validation", f"val_{measure}")):
        # The task's loss, where it is logged, leaves out the regularizers as validation's does.
        rows = [row for row in log if name in row]
        values = [row.get(f"task_{name}") or row[name] for row in rows]
        axes.plot([row["epoch"] for row in rows], values, marker=".", label=split)
    axes.axvline(best(log)["epoch"], color="grey", linestyle=":", label="Kept")
    axes.set(xlabel="Epoch", ylabel=measure.capitalize())
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(frameon=False)
    if measure == "accuracy":
        _as_percent(axes)
    return _svg(figure)


def _panel() -> tuple[Figure, Axes]:
    figure = Figure(figsize=(4.2, 3), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return figure, axes


def _as_percent(axes: Axes) -> None:
    low, high = axes.get_ylim()
    axes.set_ylim(low, min(high, 1 + (1 - low) / 30))
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _svg(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="svg")
    return file.getvalue()
