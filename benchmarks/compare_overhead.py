"""What `compare` costs on top of its training, with the default methods.

    python -m benchmarks.compare_overhead mlp --epochs 100
    python -m benchmarks.compare_overhead mnist --epochs 5

Each run's training counts as its median epoch times its epochs. All else is `compare`'s own cost:
building, compiling, solving heads, predicting and scoring. Times are the process's CPU seconds,
after its imports.
"""

import argparse
import time
from typing import Any

import keras
import numpy as np

import keras_fc
from benchmarks.measurements import append
from examples import mnist


def tiny_mlp() -> keras.Model:
    layers = [keras.layers.Dense(32, "relu"), keras.layers.Dense(10)]
    return keras.Sequential([keras.Input((16,)), *layers])


def compile(model: keras.Model) -> None:
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))


def measure(network: str, epochs: int, methods: list[str]) -> dict[str, Any]:
    build: Any
    if network == "mnist":
        build, (x, y) = mnist.mnist_net, mnist.few_digits()[0]
    else:
        build, y = tiny_mlp, np.arange(1000) % 10
        x = np.random.default_rng(0).normal(2 * np.eye(16)[y]).astype("float32")

    runs: list[list[float]] = []
    clock = keras.callbacks.LambdaCallback(
        on_train_begin=lambda logs: runs.append([time.process_time()]),
        on_epoch_end=lambda epoch, logs: runs[-1].append(time.process_time()),
    )
    chosen = {name: keras_fc.default_methods()[name] for name in methods}
    keras.utils.set_random_seed(0)  # On any back end, the first call imports TensorFlow.
    start = time.process_time()
    result = keras_fc.compare(
        build,
        x,
        y,
        compile=compile,
        methods=chosen,
        epochs=epochs,
        batch_size=50,
        callbacks=[clock],
    )
    total = time.process_time() - start
    if result.failures:
        raise RuntimeError(f"Every method must finish. Received: {result.failures}")
    lengths = np.diff(runs)
    medians = np.median(lengths, axis=1)
    training = epochs * medians.sum()
    return {
        "training": round(training, 2),
        "compiling": round((lengths[:, 0] - medians).sum(), 2),
        "outside_fit": round(total - lengths.sum(), 2),
        "total": round(total, 2),
        "overhead": round(total / training - 1, 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    methods = list(keras_fc.default_methods())
    parser.add_argument("network", choices=["mlp", "mnist"])
    parser.add_argument("--epochs", type=int, default=100, help="at least 3")
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods)
    args = parser.parse_args()
    append("compare_overhead", vars(args) | measure(**vars(args)))


if __name__ == "__main__":
    main()
