"""Tuning Keras's own regularizers on validation data."""

import math
import statistics
from collections.abc import Callable, Sequence

from benchmarks.methods import Method
from benchmarks.records import Record
from benchmarks.workloads import Workload

DROPOUTS = (0.05, 0.1, 0.25, 0.5, 0.7, 0.85)
SMOOTHINGS = (0.01, 0.03, 0.1, 0.3, 0.5, 0.7, 0.85, 0.93)
WEIGHT_DECAYS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100)


def tune(workload: Workload, record: Callable[[Method, int], Record]) -> dict[str, Method]:
    """Returns each rival at its best setting, given the `record` of a method and a seed."""

    def error(method: Method) -> float:
        seeds = range(workload.tuning_seeds)
        return statistics.mean(record(method, seed)["validation_error"] for seed in seeds)

    dropouts = [Method(dropout=value) for value in DROPOUTS]
    smoothings = [Method(label_smoothing=value) for value in SMOOTHINGS]
    decays = [Method(weight_decay=value) for value in WEIGHT_DECAYS]
    # Keras multiplies the decay by the rate; start where a whole run shrinks a weight by about e.
    reach = workload.learning_rate * workload.steps
    first_decay = min(decays, key=lambda method: abs(math.log(method.weight_decay * reach)))

    dropout = climb(dropouts, Method(dropout=0.5), error)
    smoothing = climb(smoothings, Method(label_smoothing=0.1), error)
    # Together they may want less of each, so the ladder leads down from the two winners.
    pairs = zip(
        DROPOUTS[dropouts.index(dropout) :: -1],
        SMOOTHINGS[smoothings.index(smoothing) :: -1],
        strict=False,
    )
    both = [Method(dropout=rate, label_smoothing=amount) for rate, amount in pairs]
    return {
        "Dropout": dropout,
        "Label smoothing": smoothing,
        "Weight decay": climb(decays, first_decay, error),
        "Dropout and smoothing": climb(both, both[0], error),
    }


def climb(ladder: Sequence[Method], start: Method, error: Callable[[Method], float]) -> Method:
    """Walks up the ladder while the error falls or, if the first step fails, down."""
    best = first = ladder.index(start)
    for direction in (1, -1):
        while 0 <= best + direction < len(ladder):
            if error(ladder[best + direction]) >= error(ladder[best]):
                break
            best += direction
        if best != first:
            break
    return ladder[best]
