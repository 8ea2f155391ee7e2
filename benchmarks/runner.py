"""A workload's records: found by their key, and made where they are missing."""

import bisect
import dataclasses
import functools
import gc
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras

from benchmarks import keys, photo_training, records, rivals, training
from benchmarks.methods import PLAIN, Method
from benchmarks.paper_workloads import PAPER_WORKLOADS
from benchmarks.photo_workloads import PHOTO_WORKLOADS, PhotoWorkload
from benchmarks.records import Record, Run
from benchmarks.workloads import WORKLOADS
from keras_fc import vision

SEEDS = (0, 1, 2)
# The shares of a workload's steps among which `Runner.shortest` searches.
LENGTHS = (0.05, 0.1, 0.2, 0.35, 0.5, 0.7, 1)


def all_workloads() -> dict[str, Any]:
    return {**WORKLOADS, **PAPER_WORKLOADS, **PHOTO_WORKLOADS}


class Runner:
    """Without a data folder it only reads, and raises `LookupError` for a missing record."""

    def __init__(
        self,
        name: str,
        folder: Path = records.FOLDER,
        data: Path | None = None,
        float32: bool = False,
    ) -> None:
        self.name, self.workload = name, all_workloads()[name]
        self.data, self.folder = data, folder
        self.runs = records.read(folder, name)
        self._key = functools.cache(functools.partial(keys.key, self.workload))
        if float32 and not isinstance(self.workload, PhotoWorkload):
            self.workload = dataclasses.replace(self.workload, precision="float32")

    @functools.cached_property
    def splits(self) -> Any:
        keras.config.set_dtype_policy("float32")
        return self.workload.load(self.data)

    @functools.cached_property
    def tuned(self) -> dict[str, Method]:
        search = rivals.Search(self.workload, self.record)
        return {choice: getattr(search, choice)() for choice in rivals.CHOICES}

    @property
    def tuning_seconds(self) -> float:
        """The CPU time of all the runs that choose the rival."""
        search = rivals.Search(self.workload, self.record)
        search.rival()
        return sum(record["cpu_seconds"] for record in search.tried.values())

    def method(self, text: str) -> Method:
        choice, rest = parse(text)
        return self.tuned[choice] | rest if choice else rest

    def record(self, method: Method, seed: int, length: float = 1, redo: bool = False) -> Record:
        steps = round(length * self.workload.steps)
        run = Run(self.name, method, seed, steps, self._key(method))
        if redo or run not in self.runs:
            if self.data is None:
                raise LookupError(
                    f"{self.name} has no record of {method}, seed {seed}, {steps} steps, for the "
                    "workload and the parts as they are now. Run benchmarks.accuracy."
                )
            gc.collect()  # Else the last run's model is freed in this one's time.
            arguments = self.workload, self.splits, method, seed, steps
            if isinstance(self.workload, PhotoWorkload):
                results = photo_training.train(*arguments, cache=self.data / "cache")
            else:
                results = training.train(*arguments) | {"precision": self.workload.precision}
            results["keras"] = f"{keras.version()} on {keras.backend.backend()}"
            results["device"] = "gpu" if vision.has_gpu() else "cpu"
            self.runs[run] = records.append(self.folder, run, results)
        return self.runs[run]

    def shortest(self, method: Method, seeds: Sequence[int] = SEEDS) -> float | None:
        """Bisects `LENGTHS` for a run that ends at the plain model's validation error, or below."""

        def error(method: Method, length: float) -> float:
            done = [self.record(method, seed, length) for seed in seeds]
            return records.values(done, "validation_error").mean()

        index = bisect.bisect(LENGTHS, False, key=lambda x: error(method, x) <= error(PLAIN, 1))
        return LENGTHS[index] if index < len(LENGTHS) else None


def parse(text: str) -> tuple[str, Method]:
    """Returns the one of `rivals.CHOICES` that a method starts with, if any, and the rest."""
    first, _, rest = text.partition(",")
    if first in rivals.CHOICES:
        return first, Method.parse(rest or "plain")
    return "", Method.parse(text)
