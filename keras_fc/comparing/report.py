"""A comparison in words and tables."""

import dataclasses
import html
import math
import textwrap
from collections.abc import Mapping

from keras_fc.comparing.cross_validation import CrossValidation
from keras_fc.comparing.intervals import Difference
from keras_fc.comparing.scoring import TITLES
from keras_fc.comparing.summarizing import MethodScores

_LONGEST_NOTE = 300


def is_percent(score: str) -> bool:
    return score != "log_loss"


def show(score: str, value: float, sign: str = "") -> str:
    return f"{value:{sign}.1%}" if is_percent(score) else f"{value:{sign}.3f}"


@dataclasses.dataclass(frozen=True)
class ComparisonReport:
    scores: Mapping[str, MethodScores]
    notes: Mapping[str, str]
    best: str | None
    score: str
    level: float
    data: CrossValidation

    def text(self) -> str:
        rows = self._rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = [
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
            for name, *cells in rows
        ]
        lines = [*table, self.caption()] if self.scores else []
        return "\n".join([*lines, *self._notes(), "", self.verdict()]).lstrip("\n")

    def html(self) -> str:
        head, *body = self._rows()
        rows = "".join([_html_row(head, "th"), *(_html_row(row, "td") for row in body)])
        table = f"<table>{rows}</table><p>{html.escape(self.caption())}</p>" if body else ""
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self._notes())
        # The classes keep Jupyter from reading a name with dollar signs as maths.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore">{table}{notes}'
            f"<p><b>{html.escape(self.verdict())}</b></p></div>"
        )

    def caption(self) -> str:
        data, runs = self.data, len(self.data.folds)
        samples = sum(len(fold.test) for fold in data.folds) // data.repeats
        if data.has_folds:
            how = f"{runs // data.repeats} folds over {samples:,} samples"
            how += f", {data.repeats} times" * (data.repeats > 1)
            copies = f". Copies stay in one fold: {data.copies:,} samples have one"
        else:
            how = f"{runs} run{'s' * (runs > 1)} each, scored on {samples:,} validation samples"
            copies = f", leaving out {data.copies:,} that are copies of training samples"
        how += copies * bool(data.copies)
        if len(self.scores) < 2:
            return f"{how}."
        return f"{how}. Changes are from {self._first}, with {100 * self.level:g}% intervals."

    def verdict(self) -> str:
        if not self.scores:
            return "No method finished."
        title, first = TITLES[self.score], self._first
        lowest, *others = self._ranking
        figure = {name: show(self.score, getattr(s, self.score)) for name, s in self.scores.items()}
        if not others:
            return f"Only {lowest} has a score: its {title} is {figure[lowest]}."

        other = others[0] if lowest == first else first
        difference = self.scores[other if lowest == first else lowest].differences[self.score]
        lead = f"The lowest {title} is with {lowest}, {figure[lowest]} against {figure[other]}"
        if not difference.within_noise:
            return f"{lead} with {other}, and the difference is too large to be chance."
        if math.isfinite(difference.high):
            return f"{lead} with {other}, but the difference is within the noise."
        return (
            f"{lead} with {other}, but that may be due to the seed: it takes several runs, each "
            "from other starting weights, to tell."
        )

    @property
    def _ranking(self) -> list[str]:
        return sorted(self.scores, key=lambda name: getattr(self.scores[name], self.score))

    @property
    def _first(self) -> str:
        return next(iter(self.scores))

    def _rows(self) -> list[list[str]]:
        """Returns the header, and for each method a row of scores and one of their changes."""
        rows = [["method", *TITLES.values(), "seconds"]]
        for name, scores in self.scores.items():
            values = (show(score, getattr(scores, score)) for score in TITLES)
            rows.append([name, *values, f"{scores.seconds:.1f}"])
            if name != self._first:
                changes = (_change(score, scores.differences[score]) for score in TITLES)
                rows.append(["", *changes, ""])
        return rows

    def _notes(self) -> list[str]:
        notes = [f"{name}: {textwrap.shorten(n, _LONGEST_NOTE)}" for name, n in self.notes.items()]
        if self.scores and self.best != self._ranking[0]:
            notes.append(f"fit_best() trains {self.best}: no lower score is more than chance.")
        return notes


def _change(score: str, difference: Difference) -> str:
    value, _, high = difference
    width = show(score, high - value) if math.isfinite(high) else "?"
    return f"{show(score, value, '+')} ±{width}".replace("%", "")


def _html_row(cells: list[str], tag: str) -> str:
    return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"
