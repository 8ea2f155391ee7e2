"""Train workloads with methods and seeds, and keep a record of each run.

    python -m benchmarks.accuracy letter cifar --methods plain contraction=10 --data DIR
    python -m benchmarks.accuracy development --methods plain rival recipe --seeds 0 1 2

A run that has a record is skipped, so repeat a command to resume it. Only validation scores are
shown here; `benchmarks.tables` reports the test scores.
"""

import argparse
import math
from pathlib import Path

from benchmarks import records
from benchmarks.records import Record, values
from benchmarks.runner import Runner, all_workloads, parse
from benchmarks.workloads import FAMILIES, WORKLOADS

# A family's name stands for its development workloads, so that nothing held out runs by accident.
_DEVELOPMENT = {name: w.family for name, w in WORKLOADS.items() if not w.held_out}
GROUPS = {
    **{family: [n for n, f in _DEVELOPMENT.items() if f == family] for family in FAMILIES},
    "development": [*_DEVELOPMENT],
    # Three quick workloads of each family, for the ablation.
    "trials": [
        *("flowers_frozen", "news_frozen", "caltech_stage"),
        *("digits", "splice", "pen"),
        *("letter", "spam", "letter_rare"),
    ],
    "held_out": [name for name in WORKLOADS if name not in _DEVELOPMENT],
}


def _summary(done: list[Record]) -> str:
    """Returns the validation scores that the records have."""
    texts = {
        "validation_error": "validation error {:.2f}",
        "validation_class_errors": "per class {:.2f}",
        "validation_log_loss": "log loss {:.3f}",
        "knn_validation_error": "k-NN {:.2f}",
        "cpu_seconds": "{:.1f} s",
    }
    held = {name: values(done, name) for name in texts if all(name in record for record in done)}
    seeds = " ".join(f"{error:.2f}" for error in held.get("validation_error", []))
    means = ", ".join(texts[name].format(found.mean()) for name, found in held.items())
    return f"{means}; errors by seed: {seeds}" if seeds else means


def _arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("workloads", nargs="+", choices=[*GROUPS, *all_workloads()])
    add("--methods", nargs="+", required=True, help="plain, recipe, rival, or as dropout=0.5")
    add("--seeds", nargs="+", type=int, default=[0])
    lengths = parser.add_mutually_exclusive_group().add_argument
    lengths("--length", type=float, default=1.0, help="the share of the workload's steps to run")
    lengths("--shortest", action="store_true", help="find the length that matches plain's error")
    add("--data", type=Path, default="runs/data", help="default: %(default)s")
    add("--records", type=Path, default=records.FOLDER, help="default: benchmarks/records")
    add("--redo", action="store_true", help="run again what has a record, but not the searches")
    add("--float32", action="store_true", help="in place of bfloat16, for a CPU that lacks it")
    args = parser.parse_args(argv)
    try:
        for text in args.methods:
            parse(text)[1].parts()
    except ValueError as error:
        parser.error(str(error))
    if not 0 <= args.length < math.inf:
        parser.error(f"--length must be zero or more. Received: {args.length}")
    return args


def main(argv: list[str] | None = None) -> None:
    args = _arguments(argv)
    for name in (name for given in args.workloads for name in GROUPS.get(given, [given])):
        runner = Runner(name, args.records, args.data, args.float32)
        for method in map(runner.method, args.methods):
            length = (runner.shortest(method, args.seeds) or 1) if args.shortest else args.length
            done = [runner.record(method, seed, length, args.redo) for seed in args.seeds]
            print(f"{name}, {method}, {done[0]['steps']} steps: {_summary(done)}", flush=True)


if __name__ == "__main__":
    main()
