"""Time a step through each of keras_fc's interfaces against its rival, on a quiet machine.

    KERAS_BACKEND=jax python -m benchmarks.speed mlp mnist_net resnet50

The models take turns in random order. A round gives each a few steps and yields one ratio; the
record has the median ratio over the rounds, and its 95% bootstrap interval.
"""

import argparse
import dataclasses
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers, ops

import keras_fc
from benchmarks import measurements
from examples.mnist import mnist_net

OPERATIONS = ("fit", "evaluate", "predict")


@dataclasses.dataclass
class Workload:
    make: Callable[[], keras.Model]
    contracted: str
    batch_size: int
    steps_a_round: int
    jit_compile: bool | str = "auto"


def mlp() -> keras.Model:
    hidden = layers.Dense(32, name="hidden")
    return keras.Sequential([keras.Input((16,)), hidden, layers.ReLU(), layers.Dense(10)])


def resnet50() -> keras.Model:
    return keras.applications.ResNet50(
        weights=None, input_shape=(64, 64, 3), classes=102, classifier_activation=None
    )


WORKLOADS = {
    "mlp": Workload(mlp, "hidden", 32, 100),
    "mnist_net": Workload(mnist_net, "fc3", 100, 2),
    "resnet50": Workload(resnet50, "avg_pool", 8, 1),
    # PyTorch alone does not compile unless it is asked to.
    "compiled_mlp": Workload(mlp, "hidden", 32, 100, jit_compile=True),
}


class ConsistencyByHand(keras.Model):
    """Label consistency as one would write it for one's own model, with no checks or logs."""

    def __init__(self, net: keras.Model) -> None:
        super().__init__()
        head = net.layers[-1]
        self.net = keras.Model(net.inputs[0], [net.outputs[0], head.input])
        width = head.input.shape[-1]
        self.kernel = self.add_weight(shape=(width, width), initializer="glorot_uniform")
        self.unit_classes = np.arange(width, dtype="int32") * head.units // width

    def call(self, x: Any, training: bool = False) -> Any:
        return self.net(x, training=training)

    def compute_loss(self, x: Any, y: Any, y_pred: Any, *args: Any, **kwargs: Any) -> Any:
        logits, feature = y_pred
        codes = ops.cast(ops.equal(ops.expand_dims(y, 1), self.unit_classes), "float32")
        errors = ops.sum(ops.square(codes - ops.matmul(feature, self.kernel)), axis=1)
        return super().compute_loss(x, y, logits, *args, **kwargs) + 0.05 * ops.mean(errors)


def with_drop_in(net: keras.Model, layer: str) -> keras.Model:
    net.get_layer(layer).activity_regularizer = keras_fc.FeatureContraction(1.0)
    return net


def with_layer(net: keras.Model) -> keras.Model:
    head = net.layers[-1]
    outputs = head(keras_fc.LabelConsistent(head.units)(head.input))
    return keras_fc.RegularizedModel(keras.Model(net.inputs[0], outputs))


RIVALS: dict[str, Callable[[Workload], keras.Model]] = {
    "plain": lambda workload: workload.make(),
    "by hand": lambda workload: ConsistencyByHand(workload.make()),
}
CONTENDERS: dict[str, Callable[[Workload], keras.Model]] = {
    "drop-in": lambda workload: with_drop_in(workload.make(), workload.contracted),
    "contraction": lambda workload: keras_fc.regularize(workload.make(), contraction=1.0),
    "layer": lambda workload: with_layer(workload.make()),
    "consistency": lambda workload: keras_fc.regularize(workload.make(), consistency=0.05),
    "recipe": lambda workload: keras_fc.regularize(workload.make()),
}


def rival_of(name: str, operation: str) -> str:
    is_consistency = name in ("layer", "consistency")
    return "by hand" if is_consistency and operation != "predict" else "plain"


class StepTimer(keras.callbacks.Callback):
    def __init__(self) -> None:
        super().__init__()
        self.seconds: list[float] = []

    def _begin(self, batch: int, logs: Any = None) -> None:
        self.start = time.perf_counter()

    def _end(self, batch: int, logs: Any = None) -> None:
        for value in keras.tree.flatten(logs):
            if hasattr(value, "block_until_ready"):  # JAX returns before a step is done.
                value.block_until_ready()
        self.seconds.append(time.perf_counter() - self.start)

    on_train_batch_begin = on_test_batch_begin = on_predict_batch_begin = _begin
    on_train_batch_end = on_test_batch_end = on_predict_batch_end = _end


def step_seconds(model: keras.Model, operation: str, data: tuple, batch_size: int) -> float:
    timer = StepTimer()
    arguments = data[:1] if operation == "predict" else data
    getattr(model, operation)(*arguments, batch_size=batch_size, callbacks=[timer], verbose=0)
    return float(np.mean(timer.seconds[1:]))  # The first step also waits for the data pipeline.


def summary(ratios: np.ndarray, rng: np.random.Generator) -> dict[str, float]:
    medians = np.median(rng.choice(ratios, (2000, len(ratios))), axis=1)
    low, high = np.percentile(medians, [2.5, 97.5])
    found = {"ratio": np.median(ratios), "low": low, "high": high}
    return {name: round(float(value), 3) for name, value in found.items()}


def run(name: str, contenders: list[str], operations: list[str], seconds: float) -> None:
    workload, rng = WORKLOADS[name], np.random.default_rng(0)
    needed = {"plain", *contenders, *(rival_of(key, "fit") for key in contenders)}
    models = {key: make(workload) for key, make in (RIVALS | CONTENDERS).items() if key in needed}
    samples = workload.batch_size * (workload.steps_a_round + 1)
    x = rng.normal(size=(samples, *models["plain"].input_shape[1:])).astype("float32")
    data = x, rng.integers(10, size=samples, dtype="int32")
    for model in models.values():
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(
            keras.optimizers.SGD(1e-6, momentum=0.9), loss, jit_compile=workload.jit_compile
        )

    for operation in operations:
        times: dict[str, list[float]] = {
            key: [] for key in models if (key, operation) != ("by hand", "predict")
        }
        for key in times:
            step_seconds(models[key], operation, data, workload.batch_size)
        deadline = time.perf_counter() + (seconds if operation == "fit" else seconds / 3)
        while time.perf_counter() < deadline or len(times["plain"]) < 5:
            for key in rng.permutation(list(times)):
                times[key].append(step_seconds(models[key], operation, data, workload.batch_size))
        for key in contenders:
            for rival in dict.fromkeys([rival_of(key, operation), "plain"]):
                record: dict[str, Any] = {
                    "network": name,
                    "call": operation,
                    "contender": key,
                    "rival": rival,
                }
                record |= summary(np.divide(times[key], times[rival]), rng)
                step = {"rounds": len(times[key]), "rival_ms": 1000 * np.median(times[rival])}
                measurements.append("steps", record | {k: round(v, 3) for k, v in step.items()})


def time_regularize() -> None:
    net = keras.applications.ResNet50(weights=None)
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        keras_fc.regularize(net)
        seconds.append(f"{time.perf_counter() - start:.2f} s")
    print(f"regularize(ResNet50), three times: {', '.join(seconds)}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="+", choices=[*WORKLOADS, "regularize"])
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--operations", nargs="+", choices=OPERATIONS, default=OPERATIONS)
    parser.add_argument(
        "--seconds", type=float, default=90, help="for `fit`; the others get a third each"
    )
    args = parser.parse_args(argv)
    for name in args.workloads:
        if name == "regularize":
            time_regularize()
        else:
            run(name, args.contenders, args.operations, args.seconds)


if __name__ == "__main__":
    main()
