"""`compare(...).fit_best()` on the benchmark's tables, beside the plain model and the recipe.

    KERAS_BACKEND=jax python -m benchmarks.compare_tables --seeds 0 1

`compare` gets the training split alone. The three final models have the same starting weights and
order of data, and are scored on the test split. A run that has a record is skipped.
"""

import argparse
import math
import time
from pathlib import Path
from typing import Any

import keras
import numpy as np

import keras_fc
from benchmarks import measurements, scoring, training
from benchmarks.methods import PLAIN
from benchmarks.workloads import TABLES, WORKLOADS

NAMES = [name for name, workload in WORKLOADS.items() if workload.family == TABLES]


def measure(name: str, seed: int, folder: Path) -> dict[str, Any]:
    workload = WORKLOADS[name]
    data = workload.load(folder)
    x, labels = data.train
    y = labels[:, None] if data.num_classes == 2 else np.eye(data.num_classes)[labels]
    epochs = round(workload.steps / math.ceil(len(labels) / workload.batch_size))

    start = time.process_time()
    result = keras_fc.compare(
        lambda: training.build(workload, data.num_classes),
        x,
        y.astype("float32"),
        compile=lambda model: training.compile_model(model, workload, PLAIN, workload.steps),
        seed=seed,
        epochs=epochs,
        batch_size=workload.batch_size,
        verbose=0,
    )
    seconds, errors = time.process_time() - start, {}
    for method in dict.fromkeys(["plain", "recipe", result.best]):
        logits = scoring.predict(result.fit_best(method), data.test.x)
        errors[method] = round(scoring.head_scores(logits, data.test.y)["error"], 2)
    return {
        "best": result.best,
        "test_errors": errors,
        "cpu_seconds": round(seconds, 1),
        "fold_errors": {name: round(100 * s.error, 2) for name, s in result.scores.items()},
        "failures": result.failures,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tables", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--data", type=Path, default="runs/data", help="default: %(default)s")
    args = parser.parse_args()
    keras.utils.set_random_seed(0)  # On any back end, the first call imports TensorFlow.
    recorded = measurements.latest("compare_tables", "table", "seed")
    done = {(record["table"], record["seed"]) for record in recorded}
    for seed in args.seeds:
        for name in (name for name in args.tables if (name, seed) not in done):
            record = {"table": name, "seed": seed, **measure(name, seed, args.data)}
            measurements.append("compare_tables", record)


if __name__ == "__main__":
    main()
