"""A comparison in words and tables."""

import dataclasses
import html
import textwrap
from collections.abc import Mapping

from keras_fc.comparing.intervals import Difference
from keras_fc.comparing.plan import Plan
from keras_fc.comparing.summarizing import Scores

TITLES = {
    "error": "error",
    "error_per_class": "error per class",
    "log_loss": "log loss",
    "calibration_error": "calibration error",
}
_LONGEST_NOTE = 300


def is_percent(score: str) -> bool:
    return score != "log_loss"


def show(score: str, value: float, sign: str = "") -> str:
    return f"{value:{sign}.1%}" if is_percent(score) else f"{value:{sign}.3f}"


@dataclasses.dataclass(frozen=True)
class Report:
    scores: Mapping[str, Scores]
    notes: Mapping[str, str]
    best: str | None
    score: str
    level: float
    plan: Plan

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
        plan, runs = self.plan, len(self.plan.splits)
        samples = sum(len(split.scored) for split in plan.splits) // plan.repeats
        if plan.has_folds:
            how = f"{runs // plan.repeats} folds over {samples:,} samples"
            how += f", {plan.repeats} times" * (plan.repeats > 1)
        else:
            how = f"{runs} run{'s' * (runs > 1)} each, scored on {samples:,} validation samples"
        if len(self.scores) < 2:
            return f"{how}."
        return f"{how}. Changes are from {self._first}, with {100 * self.level:g}% intervals."

    def verdict(self) -> str:
        if self.best is None:
            return "No method finished."
        title, best, first = TITLES[self.score], self.best, self._first
        value = {name: getattr(scores, self.score) for name, scores in self.scores.items()}
        ranking = [name for name in sorted(value, key=value.__getitem__) if name != best]
        if not ranking:
            return f"Only {best} has a score: its {title} is {show(self.score, value[best])}."

        other = ranking[0] if best == first else first
        difference = self.scores[other if best == first else best].differences[self.score]
        figures = f"{show(self.score, value[best])} against {show(self.score, value[other])}"
        lead = f"The lowest {title} is with {best}, {figures} with {other}"
        if difference.within_noise:
            return f"{lead}, but the difference is within the noise."
        if len(self.plan.splits) == 1:
            return f"{lead}, but one run each can't show how much of that is the seed's luck."
        return f"{lead}, and the difference is too large to be chance."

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
        return [
            f"{name}: {textwrap.shorten(note, _LONGEST_NOTE)}" for name, note in self.notes.items()
        ]


def _change(score: str, difference: Difference) -> str:
    value, _, high = difference
    return f"{show(score, value, '+')} ±{show(score, high - value)}".replace("%", "")


def _html_row(cells: list[str], tag: str) -> str:
    return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"
