"""The result of `compare`."""

from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from keras_fc.comparing import summarizing
from keras_fc.comparing.experiment import Experiment
from keras_fc.comparing.report import ComparisonReport
from keras_fc.regularizing import regularize

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Comparison:
    """How each method did. It prints as a table and a sentence.

    Attributes:
        scores: The `MethodScores` of each method that finished, by name.
        failures: What became of each other method, such as `"diverged in run 2 of 5"`.
        skipped: Why each default method that was not tried does not suit the model.
        best: The name of the method to use: the recipe, or else the first method, unless another
            beats it by more than chance. `None` if none finished.
        predictions: Each method's probabilities for each sample, from the run that did not train
            on it. With repeats they are the first's. A sample that no run scored has NaN.
        classes: The label of each column of the predictions, and of the models' outputs.
    """

    def __init__(self, experiment: Experiment, score: str, level: float) -> None:
        self._experiment, self._score, self._level = experiment, score, level
        self.skipped = experiment.skipped
        self._summarize()

    @property
    def verdict(self) -> str:
        """Whether the lowest score differs from the first method's, in one sentence."""
        return self._report.verdict()

    def fit_best(self, method: str | None = None, **arguments: Any) -> keras.Model:
        """Returns a new model, trained by the best method on all of `x` and `y`.

        Where the runs held samples out for validation, it holds out as large a share.

        Args:
            method: The name of another method to train.
            **arguments: Arguments of `train` or `fit` to change, such as `epochs`.
        """
        name = self.best if method is None else method
        if name is None:
            raise ValueError(f"No method finished, so none is best. Received: {self.failures}")
        if name not in (names := list(self._experiment.methods)):
            raise ValueError(f"`method` must be one of {names}. Received: method={method!r}")
        return self._experiment.fit_on_all(name, **arguments)

    def resume(self) -> "Comparison":
        """Trains the runs that Ctrl-C cut off, and returns this result with them in it."""
        self._experiment.run()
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
        data, runs = self._experiment.data, self._experiment.runs
        self.failures = self._experiment.failures()
        self.scores: dict[str, summarizing.MethodScores] = {}
        self.best: str | None = None
        if finished := {name: runs[name] for name in runs if name not in self.failures}:
            first, methods = next(iter(finished)), self._experiment.methods
            self.scores = summarizing.summarize(data, finished, first, self._level)
            usual = next((n for n in finished if n == "recipe" or methods[n] is regularize), first)
            against_usual = summarizing.summarize(data, finished, usual, self._level)
            self.best = summarizing.choose(against_usual, usual, self._score)
        self.predictions = {name: summarizing.predictions(data, runs[name])[0] for name in runs}
        width = max(predicted.shape[1] for predicted in self.predictions.values())
        self.classes = np.arange(width) if data.names is None else data.names
        notes = self.failures | {name: f"skipped. {why}" for name, why in self.skipped.items()}
        self._report = ComparisonReport(
            self.scores, notes, self.best, self._score, self._level, data
        )
