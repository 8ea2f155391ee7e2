"""From runs to each method's scores."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from keras_fc.comparing import intervals, scoring
from keras_fc.comparing.intervals import Difference
from keras_fc.comparing.plan import Plan
from keras_fc.comparing.training import Run


@dataclasses.dataclass(frozen=True)
class Scores:
    """One method's scores on samples that it did not train on. Errors are fractions.

    Attributes:
        error: The share of wrong answers.
        error_per_class: The mean of `class_errors`, in which a rare class counts like any other.
        log_loss: The cross-entropy of the predicted probabilities.
        calibration_error: The mean gap between confidence and accuracy.
        seconds: The mean wall time of a run's `fit`. The first run includes compiling.
        class_errors: The error on each class, by its label.
        differences: For each of the first five, its `Difference` from the first method's.
    """

    error: float
    error_per_class: float
    log_loss: float
    calibration_error: float
    seconds: float
    class_errors: dict[str | int, float]
    differences: dict[str, Difference]


def predictions(plan: Plan, runs: Sequence[Run]) -> np.ndarray:
    """Returns probabilities of shape (repeats, samples, classes), with NaN where no run scored."""
    answers = [run.probabilities for run in runs if run.probabilities is not None]
    width = answers[0].shape[1] if answers else plan.num_classes
    found = np.full((plan.repeats, len(plan.scoring), width), np.nan)
    for split, probabilities in zip(plan.splits, answers, strict=False):
        found[split.repeat, split.scored] = probabilities
    return found


def summarize(plan: Plan, finished: Mapping[str, Sequence[Run]], level: float) -> dict[str, Scores]:
    """Scores methods whose runs have all finished, each against the first."""
    run_of = plan.scoring_runs()
    is_scored = run_of[0] >= 0
    labels, run_of = plan.scoring.labels[is_scored], run_of[:, is_scored]
    groups = plan.groups if plan.has_folds else None
    level = intervals.level_of_each(level, len(finished))

    found: dict[str, Scores] = {}
    for name, runs in finished.items():
        repeats = predictions(plan, runs)[:, is_scored]
        terms = _stacked([scoring.sample_terms(labels, answers) for answers in repeats])
        seconds = np.array([run.seconds for run in runs])
        if not found:
            first_terms, first_seconds = terms, seconds
            differences = dict.fromkeys([*terms, "seconds"], Difference(0.0, 0.0, 0.0))
        else:
            differences = {
                score: intervals.paired_difference(
                    values - first_terms[score], run_of, level, groups, score.startswith("error")
                )
                for score, values in terms.items()
            }
            differences["seconds"] = intervals.independent_difference(
                (seconds - first_seconds).tolist(), level
            )
        scores = _stacked([scoring.scores(labels, answers) for answers in repeats])
        guesses = repeats.argmax(axis=2).ravel()
        errors = scoring.class_errors(np.tile(labels, plan.repeats), guesses).tolist()
        found[name] = Scores(
            **{score: float(values.mean()) for score, values in scores.items()},
            seconds=float(seconds.mean()),
            class_errors=dict(zip(map(plan.class_name, np.unique(labels)), errors, strict=True)),
            differences=differences,
        )
    return found


def _stacked(repeats: Sequence[Mapping]) -> dict[str, np.ndarray]:
    return {score: np.array([repeat[score] for repeat in repeats]) for score in repeats[0]}
