"""What the errors of several seeds and workloads say: a gain, a family's score, and harm."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

RESAMPLES = 4000
# A difference is beyond the seeds' noise at this many of its standard errors.
STANDARD_ERRORS = 2


class Errors(NamedTuple):
    """One workload's errors, with the seeds on the last axis."""

    plain: np.ndarray
    ours: np.ndarray
    rival: np.ndarray


def removed(plain: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Returns the share of the plain model's error that a method removes, in percent."""
    return 100 * (1 - errors.mean(axis=-1) / plain.mean(axis=-1))


def score(family: Sequence[Errors]) -> float:
    """Returns our mean share of the error removed, over the rival's."""
    return float(_scores(np.array(family)))


def score_interval(family: Sequence[Errors]) -> tuple[float, float]:
    """Returns a 95% interval, by resampling the workloads, and the seeds within each."""
    errors, rng = np.array(family), np.random.default_rng(0)
    workloads, _, seeds = errors.shape
    drawn = errors[rng.integers(workloads, size=(RESAMPLES, workloads))]
    drawn = np.take_along_axis(drawn, rng.integers(seeds, size=(RESAMPLES, workloads, 1, seeds)), 3)
    low, high = np.percentile(_scores(drawn), [2.5, 97.5], method="nearest")
    return float(low), float(high)


def steadiest(family: Sequence[Errors]) -> list[Errors]:
    """Leaves out the quarter of the workloads whose gains differ most between seeds."""

    def variance(row: Errors) -> float:
        return np.var((row.plain - [row.ours, row.rival]) / row.plain.mean(), axis=1).sum()

    return sorted(family, key=variance)[: len(family) - len(family) // 4]


def is_harm(plain: np.ndarray, ours: np.ndarray) -> bool:
    """Says whether our mean is above the plain one, beyond the seeds' noise."""
    if not np.isfinite(ours).all():
        return True
    standard_error = math.sqrt(sum(np.var(x, ddof=1) / len(x) for x in (plain, ours)))
    return bool(ours.mean() - plain.mean() > STANDARD_ERRORS * standard_error)


def _scores(errors: np.ndarray) -> np.ndarray:
    plain, *others = np.moveaxis(errors, -2, 0)
    ours, theirs = (removed(plain, other).mean(axis=-1) for other in others)
    # Where the rival gains nothing, any gain is infinitely more, and any loss infinitely less.
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(theirs > 0, ours / theirs, np.copysign(np.inf, ours))
