"""Time the solving of a head on synthetic features, and measure its memory.

python -m benchmarks.solver_speed 1000 2048 100
"""

import argparse
import time
import tracemalloc
from collections.abc import Iterator

import numpy as np

from benchmarks import measurements
from keras_fc.heads.solving import solve_head

BATCH_SIZE = 250


def measure(samples: int, features: int, classes: int) -> dict[str, float]:
    rng, making = np.random.default_rng(0), []
    centres = rng.standard_normal((classes, features), "float32") * (3 / features**0.5)

    def batches() -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        for start in range(0, samples, BATCH_SIZE):
            began = time.process_time()
            y = np.arange(start, min(start + BATCH_SIZE, samples)) % classes
            x = np.maximum(centres[y] + rng.standard_normal((len(y), features), "float32"), 0)
            making.append(time.process_time() - began)
            yield x, (y[:, None] == np.arange(classes)).astype("float32"), np.ones(len(y))

    solve_head([(np.eye(4), np.eye(4), np.ones(4))], exclusive=True)  # Imports are not timed.
    tracemalloc.start()  # It sees the solver's arrays, which are all NumPy's.
    began = time.process_time()
    solve_head(batches(), exclusive=True)
    seconds = time.process_time() - began - sum(making)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return {"cpu_seconds": round(seconds, 2), "gibibytes": round(peak / 2**30, 3)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("samples", "features", "classes"):
        parser.add_argument(name, type=int)
    sizes = vars(parser.parse_args())
    measurements.append("solver", sizes | measure(**sizes))
