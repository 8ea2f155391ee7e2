"""Tuning what a user could do without keras_fc, on validation data."""

import math
import statistics
from collections.abc import Callable, Sequence

from benchmarks.methods import PLAIN, Method
from benchmarks.records import Record
from benchmarks.workloads import PRETRAINED, SCRATCH, Workload

DROPOUTS = (0.05, 0.1, 0.25, 0.5, 0.7, 0.85, 0.93)
SMOOTHINGS = (0.01, 0.03, 0.1, 0.3, 0.5, 0.7, 0.85, 0.93)
WEIGHT_DECAYS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)
# Zero stands for the workload's own rate.
RATES = (0.01, 0.03, 0.1, 0.3, 0, 3, 10, 30, 100)
LOGISTIC_CS = (1e-4, 1e-3, 0.01, 0.1, 1, 10, 100)
# Each is a method of `Search`.
CHOICES = ("regularizer", "rival", "toolbox")


class Search:
    """Chooses by validation error, given the `record` of a method and a seed."""

    def __init__(self, workload: Workload, record: Callable[[Method, int], Record]) -> None:
        self.workload, self.record = workload, record
        self.tried: dict[tuple[Method, int], Record] = {}

    def regularizer(self) -> Method:
        """The best of dropout, label smoothing, weight decay, the first two together, and none."""
        return min(*self._regularizers(), PLAIN, key=self._error)

    def rival(self) -> Method:
        """That or, on a pretrained network, another rate, the head first, or a logistic head."""
        candidates = self._trained()
        if self.workload.family == PRETRAINED:
            ladder = [Method(logistic=c) for c in LOGISTIC_CS]
            candidates.append(climb(ladder, Method(logistic=0.1), self._error))
        return min(*candidates, PLAIN, key=self._error)

    def toolbox(self) -> Method:
        """The best rival that trains, with each further tool that lowers the error."""
        has_images = self.workload.family == SCRATCH and len(self.workload.shape) == 3
        tools = [Method(shift=2)] if has_images else []
        best = min(self._trained(), key=self._error)
        for tool in [*tools, Method(ema=0.1), *self._regularizers()[:3]]:
            best = min(best, tool | best, key=self._error)
        return min(best, PLAIN, key=self._error)

    def _error(self, method: Method) -> float:
        runs = [(method, seed) for seed in range(self.workload.tuning_seeds)]
        self.tried |= {run: self.record(*run) for run in runs}
        return statistics.mean(self.tried[run]["validation_error"] for run in runs)

    def _trained(self) -> list[Method]:
        found = self._regularizers()
        if self.workload.family == PRETRAINED:
            starts = [PLAIN]
            if self.workload.weights and not self.workload.head_steps:
                starts.append(Method(head_first=1))
            found += [climb([s | Method(rate=r) for r in RATES], s, self._error) for s in starts]
        return found

    def _regularizers(self) -> list[Method]:
        dropouts = [Method(dropout=value) for value in DROPOUTS]
        smoothings = [Method(label_smoothing=value) for value in SMOOTHINGS]
        decays = [Method(weight_decay=value) for value in WEIGHT_DECAYS]
        # Keras multiplies the decay by the rate; start where a run shrinks a weight by about e.
        reach = self.workload.learning_rate * self.workload.steps
        first_decay = min(decays, key=lambda method: abs(math.log(method.weight_decay * reach)))

        # A pretrained block trains for few steps, and seldom gains from much dropout.
        dropout = climb(
            dropouts, Method(dropout=0.1 if self.workload.weights else 0.5), self._error
        )
        smoothing = climb(smoothings, Method(label_smoothing=0.1), self._error)
        decay = climb(decays, first_decay, self._error)
        # Together they may want less of each, so the ladder leads down from the two winners.
        pairs = zip(
            dropouts[dropouts.index(dropout) :: -1],
            smoothings[smoothings.index(smoothing) :: -1],
            strict=False,
        )
        both = [first | second for first, second in pairs]
        return [dropout, smoothing, decay, climb(both, both[0], self._error)]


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
