"""The difference between two methods, and how much of it may be chance.

The interval has two parts: the variance between samples, which is known well since there are many,
and the variance between runs, as far as it exceeds what their samples explain.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

# Folds share most of their training samples, so their errors are correlated, and a few runs can
# agree by luck. In `benchmarks/compare_honesty.py` this factor on the variance makes up for both.
_ALLOWANCE = 1.4


class Difference(NamedTuple):
    """A method's score less the first method's, with its interval. Below zero is better."""

    value: float
    low: float
    high: float

    @property
    def within_noise(self) -> bool:
        return self.low <= 0 <= self.high


def paired_difference(
    differences: np.ndarray,
    runs: np.ndarray,
    level: float,
    groups: np.ndarray | None = None,
    counts_errors: bool = False,
) -> Difference:
    """Returns the mean of `differences`, with an interval.

    Args:
        differences: One method's score less the other's, of shape (repeats, samples).
        runs: Which of two or more runs scored each of them, counted from 0.
        level: How often the interval should hold the true difference.
        groups: Each sample's group, counted from 0. A group's samples may err together.
        counts_errors: Whether a score is a count of errors. A few samples on which two methods
            happen to agree then do not prove that they always do.
    """
    repeats, samples = differences.shape
    groups = np.arange(samples) if groups is None else groups
    run_means = np.bincount(runs.ravel(), differences.ravel()) / np.bincount(runs.ravel())
    folds = len(run_means) / repeats

    from_samples = _variance_of_mean(differences.mean(axis=0), groups) + counts_errors / samples**2
    if folds > 1:
        explained = folds * np.mean([_variance_of_mean(row, groups) for row in differences])
    else:  # Every run has the same samples, so only their changes from run to run explain any.
        changes = differences - differences.mean(axis=0)
        explained = sum(_variance_of_mean(row, groups) for row in changes) / (repeats - 1)

    squared_width = _quantile(level, int(groups.max()) + 1) ** 2 * _ALLOWANCE * from_samples
    from_runs = max(run_means.var(ddof=1) - explained, 0) / len(run_means)
    squared_width += _quantile(level, len(run_means)) ** 2 * from_runs
    return _around(differences.mean(), math.sqrt(squared_width))


def independent_difference(differences: np.ndarray, level: float) -> Difference:
    """Returns Student's interval, for differences that are independent of each other."""
    count = len(differences)
    width = _quantile(level, count) * math.sqrt(_variance_of_mean(differences, np.arange(count)))
    return _around(differences.mean(), width)


def _variance_of_mean(values: np.ndarray, groups: np.ndarray) -> float:
    totals = np.bincount(groups, values - values.mean())
    if (count := len(totals)) < 2:
        return math.inf
    return count / (count - 1) * float(totals @ totals) / len(values) ** 2


def _quantile(level: float, count: int) -> float:
    return special.stdtrit(max(count - 1, 1), (1 + level) / 2)


def _around(value: float, width: float) -> Difference:
    return Difference(float(value), float(value - width), float(value + width))
