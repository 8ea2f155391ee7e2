"""Run whatever the tables lack a record of, most wanted first, and then write them.

    python -m benchmarks.missing_runs --data DIR          # On a GPU.
    python -m benchmarks.missing_runs --data DIR --cpu    # The papers' short protocols.

Repeat the command to resume it. A table whose data set is not in the folder is left for later.
"""

import argparse
import functools
import subprocess
import sys
from pathlib import Path

import keras

from benchmarks import measurements, paper_tables, records, speed, tables
from benchmarks.runner import Runner
from keras_fc import vision


def time_steps() -> None:
    for network in ("mnist_net", "resnet50"):
        if not _has_gpu_record("steps", network=network):
            speed.run(network, ["contraction", "recipe"], ["fit", "predict"], seconds=30)


def run_tests() -> None:
    if not _has_gpu_record("tests", passed=True):
        status = subprocess.call([sys.executable, "-m", "pytest", "-q"], cwd=tables.ROOT)
        measurements.append("tests", {"passed": status == 0})


def complete(table: paper_tables.Table, on_gpu: bool, data: Path, folder: Path) -> None:
    runners = functools.cache(lambda name: Runner(name, folder, data))
    for column in (column for column in table.columns if column.on_gpu == on_gpu):
        for row in table.rows:
            method, _ = paper_tables.runs(row, column, runners)
            print(f"{column.workload}, {row.title}: {method}", flush=True)


def _has_gpu_record(kind: str, **wanted: object) -> bool:
    wanted |= {"device": "gpu", "backend": keras.backend.backend()}
    return any(wanted.items() <= record.items() for record in measurements.latest(kind, *wanted))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, default="runs/data", help="default: %(default)s")
    parser.add_argument("--cpu", action="store_true", help="run the short protocols")
    args = parser.parse_args(argv)
    if args.cpu == vision.has_gpu():
        parser.error("--cpu needs the GPU hidden." if args.cpu else "Keras finds no GPU.")
    if not args.cpu:
        time_steps()
        run_tests()
    for name, table in paper_tables.TABLES.items():
        try:
            complete(table, not args.cpu, args.data, records.FOLDER)
        except FileNotFoundError as error:
            print(f"Left out {name}: {error}", flush=True)
    tables.write()


if __name__ == "__main__":
    main()
