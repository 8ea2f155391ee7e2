"""The difference between two methods, and how much of it may be chance.

Chance enters twice: in which samples there are, and in how each run happens to go. The first
shows in the differences sample by sample, of which there are many, so it is known well. The
second shows only where the runs differ by more than their samples explain.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

# The runs share most of their training samples, so they err together, and a few runs can agree by
# luck. In `benchmarks/compare_honesty.py` this factor on the variance makes up for both.
_ALLOWANCE = 1.25


class Difference(NamedTuple):
    """A method's score less the first method's, with its interval. Below zero is better."""

    value: float
    low: float
    high: float

    @property
    def within_noise(self) -> bool:
        return self.low <= 0 <= self.high


def level_of_each(level: float, methods: int) -> float:
    """Returns Bonferroni's level: the best of many is more often ahead by chance than one is."""
    return 1 - (1 - level) / max(methods - 1, 1)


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
        runs: Which run scored each of them, counted from 0.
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
        explained = sum(_variance_of_mean(row, groups) for row in changes) / max(repeats - 1, 1)

    squared_width = _quantile(level, groups.max() + 1) ** 2 * _ALLOWANCE * from_samples
    if len(run_means) > 1:
        from_runs = max(run_means.var(ddof=1) - explained, 0) / len(run_means)
        squared_width += _quantile(level, len(run_means)) ** 2 * from_runs
    return _around(differences.mean(), math.sqrt(squared_width))


def independent_difference(differences: Sequence[float], level: float) -> Difference:
    """Returns Student's interval, for differences that have no bearing on each other."""
    count = len(differences)
    width = _quantile(level, count) * stats.sem(differences) if count > 1 else math.inf
    return _around(sum(differences) / count, width)


def _variance_of_mean(values: np.ndarray, groups: np.ndarray) -> float:
    totals = np.bincount(groups, values - values.mean())
    count = len(totals)
    return (
        count / (count - 1) * float(totals @ totals) / len(values) ** 2 if count > 1 else math.inf
    )


def _quantile(level: float, count: int) -> float:
    return stats.t.ppf((1 + level) / 2, max(count - 1, 1))


def _around(value: float, width: float) -> Difference:
    return Difference(float(value), float(value - width), float(value + width))
