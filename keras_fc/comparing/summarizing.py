"""From runs to each method's scores, and to the best method."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from keras_fc.comparing import intervals, scoring
from keras_fc.comparing.cross_validation import CrossValidation
from keras_fc.comparing.intervals import Difference
from keras_fc.comparing.splitting import renumbered
from keras_fc.comparing.training import RunResult

type Runs = Sequence[RunResult]


@dataclasses.dataclass(frozen=True)
class MethodScores:
    """One method's scores on samples that it did not train on. Errors are fractions.

    Attributes:
        error: The share of wrong predictions.
        error_per_class: The mean of `class_errors`, in which a rare class counts like any other.
        log_loss: The cross-entropy of the predicted probabilities.
        calibration_error: The mean gap between confidence and accuracy.
        seconds: The mean wall time of a run's training, compiling included.
        class_errors: The error on each class, by its label.
        differences: For each of the first five, its `Difference` from the baseline's.
    """

    error: float
    error_per_class: float
    log_loss: float
    calibration_error: float
    seconds: float
    class_errors: dict[str | int, float]
    differences: dict[str, Difference]


def predictions(data: CrossValidation, runs: Runs) -> np.ndarray:
    """Returns probabilities of shape (repeats, samples, classes), with NaN where no run scored."""
    width = runs[0].probabilities.shape[1] if runs else data.num_classes
    found = np.full((data.repeats, len(data.test_samples), width), np.nan)
    for fold, run in zip(data.folds, runs, strict=False):
        found[fold.repeat, fold.test] = run.probabilities
    return found


def summarize(
    data: CrossValidation, finished: Mapping[str, Runs], baseline: str, level: float
) -> dict[str, MethodScores]:
    """Scores methods whose runs have all finished, each against the one named `baseline`."""
    run_of = np.full((data.repeats, len(data.test_samples)), -1)
    for index, fold in enumerate(data.folds):
        run_of[fold.repeat, fold.test] = index
    rows = np.flatnonzero(run_of[0] >= 0)
    labels, groups = data.test_samples.labels[rows], renumbered(data.test_groups[rows])
    level = 1 - (1 - level) / max(len(finished) - 1, 1)  # Bonferroni's correction.

    predicted = {name: predictions(data, runs)[:, rows] for name, runs in finished.items()}
    terms = {name: [scoring.sample_terms(labels, p) for p in predicted[name]] for name in finished}
    values = {
        name: {score: np.array([t[score] for t in terms[name]]) for score in scoring.TITLES}
        | {"seconds": np.array([run.seconds for run in runs])}
        for name, runs in finished.items()
    }

    def difference(name: str, score: str) -> Difference:
        changes = values[name][score] - values[baseline][score]
        if name == baseline:
            return Difference(0.0, 0.0, 0.0)
        if score == "seconds":
            return intervals.independent_difference(changes, level)
        if not _vary_the_seed(data, finished[name], finished[baseline]):
            return Difference(float(changes.mean()), -math.inf, math.inf)
        is_error = score.startswith("error")
        return intervals.paired_difference(changes, run_of[:, rows], level, groups, is_error)

    found, classes = {}, [data.class_name(label) for label in np.unique(labels)]
    for name in finished:
        errors = [scoring.class_errors(labels, p.argmax(axis=1)) for p in predicted[name]]
        found[name] = MethodScores(
            **{score: float(array.mean()) for score, array in values[name].items()},
            class_errors=dict(zip(classes, np.mean(errors, axis=0).tolist(), strict=True)),
            differences={score: difference(name, score) for score in values[name]},
        )
    return found


def choose(scores: Mapping[str, MethodScores], baseline: str, score: str) -> str:
    """Returns the lowest of the methods that beat `baseline` by more than chance, or else that."""
    winners = [name for name in scores if scores[name].differences[score].high < 0]
    return min(winners, key=lambda name: getattr(scores[name], score), default=baseline)


def _vary_the_seed(data: CrossValidation, *pair: Runs) -> bool:
    """Whether two methods' runs can show how much of their difference is due to the seed."""
    starts = [{run.start for run in runs} for runs in pair]
    has_own_fixed_start = starts[0] != starts[1] and min(map(len, starts)) == 1
    is_one_run = not data.has_folds and any(
        all(np.array_equal(run.probabilities, runs[0].probabilities) for run in runs)
        for runs in pair
    )
    return not (has_own_fixed_start or is_one_run)
