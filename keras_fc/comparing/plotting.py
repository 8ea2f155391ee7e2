"""The picture of a comparison."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from keras_fc.comparing.report import is_percent, show
from keras_fc.comparing.scoring import TITLES
from keras_fc.comparing.summarizing import MethodScores


def plot_differences(scores: Mapping[str, MethodScores], caption: str) -> Figure:
    """Draws a panel for each score. A filled point is a difference beyond the noise."""
    figure = Figure(figsize=(12, 1.5 + 0.35 * len(scores)), layout="constrained")
    panels = figure.subplots(1, len(TITLES), sharey=True)
    first = next(iter(scores.values()))
    for axes, (score, title) in zip(panels, TITLES.items(), strict=True):
        axes.axvline(0, color="grey", linewidth=1)
        for row, method in enumerate(scores.values()):
            difference = method.differences[score]
            value, low, high = np.multiply(difference, 100 if is_percent(score) else 1)
            is_noise = difference.within_noise
            color = "grey" if is_noise else "tab:blue" if value < 0 else "tab:red"
            axes.hlines(row, low, high, color=color)
            axes.plot(value, row, "o", color=color, markerfacecolor="white" if is_noise else color)
        axes.set_title(f"{title.capitalize()}, from {show(score, getattr(first, score))}")
        axes.set_xlabel(f"Change{' in points' * is_percent(score)}; left is better")
    panels[0].set_yticks(range(len(scores)), list(scores), parse_math=False)
    panels[0].set_ylim(len(scores) - 0.5, -0.5)
    figure.supxlabel(caption, parse_math=False, fontsize="medium")
    return figure
