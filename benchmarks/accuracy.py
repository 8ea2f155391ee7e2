"""Train workloads with methods and seeds, and keep a record of each run.

    python -m benchmarks.accuracy letter cifar --methods plain contraction=10 --data DIR
    python -m benchmarks.accuracy letter --methods plain rivals recipe --seeds 0 1 2

A run that has a record is skipped, so repeat a command to resume it. Only validation errors are
shown here; `tables.py` and `paper_tables.py` report the test errors.
"""

import argparse
import functools
from pathlib import Path

import keras

from benchmarks import records, rivals, training
from benchmarks.methods import Method
from benchmarks.paper_workloads import PAPER_WORKLOADS
from benchmarks.records import Record, Run
from benchmarks.splits import Splits
from benchmarks.workloads import WORKLOADS, Workload
from keras_fc import vision


def all_workloads() -> dict[str, Workload]:
    return WORKLOADS | PAPER_WORKLOADS


class Runner:
    """Runs what has no record yet."""

    def __init__(self, name: str, data: Path, folder: Path) -> None:
        self.name, self.workload = name, all_workloads()[name]
        self.data, self.folder = data, folder

    @functools.cached_property
    def splits(self) -> Splits:
        return self.workload.load(self.data)

    def record(self, method: Method, seed: int, steps: int, redo: bool = False) -> Record:
        run = Run(self.name, method, seed, steps)
        if not redo and (record := records.read(self.folder).get(run)):
            return record
        results: Record = training.train(self.workload, self.splits, method, seed, steps)
        results["keras"] = f"{keras.version()} on {keras.backend.backend()}"
        results["device"] = "gpu" if vision.has_gpu() else "cpu"
        return records.append(self.folder, run, results)

    def tuned_rivals(self) -> list[Method]:
        record = functools.partial(self.record, steps=self.workload.steps)
        return list(rivals.tune(self.workload, record).values())


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("workloads", nargs="+", choices=all_workloads())
    add("--methods", nargs="+", required=True, help="plain, recipe, rivals, or as dropout=0.5")
    add("--seeds", nargs="+", type=int, default=[0])
    add("--length", type=float, default=1.0, help="the share of the workload's steps to run")
    add("--data", type=Path, default="runs/data", help="default: %(default)s")
    add("--records", type=Path, default=records.FOLDER, help="default: benchmarks/records")
    add("--redo", action="store_true", help="run again what has a record, but not the tuning")
    args = parser.parse_args(argv)
    try:
        methods = [Method.parse(text) for text in args.methods if text != "rivals"]
    except ValueError as error:
        parser.error(str(error))
    if not 0 <= args.length < float("inf"):
        parser.error(f"--length must be zero or more. Received: {args.length}")

    for name in args.workloads:
        runner = Runner(name, args.data, args.records)
        steps = round(args.length * runner.workload.steps)
        for method in methods + (runner.tuned_rivals() if "rivals" in args.methods else []):
            done = [runner.record(method, seed, steps, args.redo) for seed in args.seeds]
            errors = " ".join(
                f"{r['validation_error']:.2f}" for r in done if "validation_error" in r
            )
            outcome = f"validation error {errors}" if errors else "done"
            print(f"{name}, {method}, {steps} steps: {outcome}", flush=True)


if __name__ == "__main__":
    main()
