"""The result of `compare`."""

from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from keras_fc.comparing import summarizing
from keras_fc.comparing.report import Report
from keras_fc.comparing.study import Study

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Comparison:
    """How each method did. It prints as a table and a sentence.

    Attributes:
        scores: The `Scores` of each method that finished, by name.
        failures: What became of each other method, such as `"diverged in run 2 of 5"`.
        skipped: Why each default method that was not tried does not suit the model.
        best: The name of the method with the lowest score, or `None` if none finished.
        predictions: Each method's probabilities for each sample, from the run that did not train
            on it. With repeats they are the first's. A sample that no run scored has NaN.
        classes: The label of each column of the predictions, and of the models' outputs.
    """

    def __init__(self, study: Study, score: str, level: float) -> None:
        self._study, self._score, self._level = study, score, level
        self.skipped = study.skipped
        self._summarize()

    @property
    def verdict(self) -> str:
        """The answer in one sentence."""
        return self._report.verdict()

    def fit_best(self, **fit_arguments: Any) -> keras.Model:
        """Returns a new model, trained by the best method on all of `x` and `y`.

        Callbacks that watch validation data get their share of it, as they did in the runs.

        Args:
            **fit_arguments: Arguments of `fit` to change, such as `verbose` or `epochs`.
        """
        if self.best is None:
            raise ValueError(f"No method finished, so none is best. Received: {self.failures}")
        return self._study.fit_whole(self.best, fit_arguments)

    def resume(self) -> "Comparison":
        """Trains the runs that Ctrl-C cut off, and returns this result with them in it."""
        self._study.run()
        self._summarize()
        return self

    def plot(self) -> "Figure":
        """Draws each method's differences from the first, with their intervals."""
        from keras_fc.comparing.plotting import plot_differences

        if not self.scores:
            raise ValueError(f"No method finished, so none can be drawn. Received: {self.failures}")
        return plot_differences(self.scores, self._report.caption())

    def __repr__(self) -> str:
        return self._report.text()

    def _repr_html_(self) -> str:
        return self._report.html()

    def _summarize(self) -> None:
        plan, runs = self._study.plan, self._study.runs
        self.failures = self._study.failures()
        finished = {name: runs[name] for name in runs if name not in self.failures}
        self.scores = summarizing.summarize(plan, finished, self._level)
        ranks = {name: (getattr(s, self._score), s.log_loss) for name, s in self.scores.items()}
        self.best = min(ranks, key=ranks.__getitem__, default=None)
        self.predictions = {name: summarizing.predictions(plan, runs[name])[0] for name in runs}
        width = max(answers.shape[1] for answers in self.predictions.values())
        self.classes = np.arange(width) if plan.names is None else plan.names
        notes = self.failures | {name: f"skipped. {why}" for name, why in self.skipped.items()}
        self._report = Report(self.scores, notes, self.best, self._score, self._level, plan)
