"""How often `compare` declares a winner among methods that are equally good, and a better one.

    python -m benchmarks.compare_honesty simulated --trials 1000
    KERAS_BACKEND=torch python -m benchmarks.compare_honesty keras --trials 100

`simulated` trains all trials' networks at once in NumPy, and gives their predictions to `compare`'s
splits and intervals. `keras` calls `compare` itself. Every trial draws new data: two Gaussian
classes that differ a little in each column.
"""

import argparse
import collections
import dataclasses
import functools
from typing import Any

import keras
import numpy as np
from scipy import special, stats

import keras_fc
from benchmarks.measurements import append
from keras_fc.comparing.cross_validation import CrossValidation
from keras_fc.comparing.scoring import to_probabilities
from keras_fc.comparing.summarizing import summarize
from keras_fc.comparing.training import RunResult

LEVEL, COLUMNS, UNITS, BATCH_SIZE, STEPS = 0.95, 10, 16, 16, 60


@dataclasses.dataclass(frozen=True)
class Case:
    samples: int = 200
    signal: float = 0.3
    rate: float = 0.2
    methods: int = 2
    # Each method reads columns of its own, so the training samples favour one in every fold.
    own_columns: bool = False
    # Each method starts every fold from the same weights.
    own_start: bool = False
    group_size: int = 1
    validation_runs: int = 0
    hidden_from_first: int = 0


CASES = {
    "Two seeds": Case(),
    "Two seeds, unsteady training": Case(samples=500, rate=1.5),
    "Five seeds": Case(methods=5),
    "Two seeds, groups of five near copies": Case(group_size=5),
    "Equally good columns": Case(signal=0.1, own_columns=True),
    "Two fixed starts": Case(own_start=True),
    "Two fixed starts, hardly trained": Case(own_start=True, rate=0.02),
    "Two seeds, `validation_data`": Case(samples=1000, rate=1.5, validation_runs=3),
    "The same with `repeats=1`": Case(samples=1000, rate=1.5, validation_runs=1),
    "Planted: one method sees half the columns": Case(samples=500, hidden_from_first=5),
}


def simulate(case: Case, trials: int) -> dict[str, float]:
    """Returns the share of trials with a winner, by `compare`'s interval and by a plain t-test."""
    random = np.random.default_rng(0)
    groups = np.arange(case.samples) // case.group_size
    y = groups % 2
    x = _inputs(case, y, groups, trials, random)
    # All trials share the first one's folds. `compare` has to find the copies itself.
    scored, options = x, dict[str, Any]()
    if case.validation_runs:
        scored = _inputs(case, y, groups, trials, random)
        options = {"validation_data": (scored[0], y), "repeats": case.validation_runs}
    data = CrossValidation(x[0], y, **options)

    runs: list[dict[str, list[RunResult]]] = [collections.defaultdict(list) for _ in range(trials)]
    errors = np.zeros((trials, case.methods, len(data.folds)))
    for method in range(case.methods):
        start = COLUMNS * method * case.own_columns
        columns = slice(start + case.hidden_from_first * (method == 0), start + COLUMNS)
        for index, fold in enumerate(data.folds):
            seed = [method, 0 if case.own_start else fold.seed]
            first, second = _train(x[:, fold.train, columns], y[fold.train], case, seed, random)
            logits = np.maximum(scored[:, fold.test, columns] @ first, 0) @ second
            errors[:, method, index] = ((logits[..., 0] > 0) != y[fold.test]).mean(axis=1)
            for trial, outputs in zip(runs, logits, strict=True):
                trial[str(method)].append(RunResult(to_probabilities(outputs, True), 0, str(seed)))

    scores = (summarize(data, trial, "0", LEVEL).values() for trial in runs)
    ours = [not all(s.differences["error"].within_noise for s in trial) for trial in scores]
    differences = errors[:, 1:] - errors[:, :1]
    found = {"compare": float(np.mean(ours)), "difference": float(differences.mean())}
    if len(data.folds) > 1:
        width = stats.t.ppf((1 + LEVEL) / 2, len(data.folds) - 1) * stats.sem(differences, axis=2)
        found["t-test"] = float((abs(differences.mean(axis=2)) > width).any(axis=1).mean())
    return found


def _inputs(
    case: Case, y: np.ndarray, groups: np.ndarray, trials: int, random: np.random.Generator
) -> np.ndarray:
    shape = (trials, len(y), 2 * COLUMNS)
    x = random.standard_normal(shape, "float32")[:, groups]
    if case.group_size > 1:
        x += 0.1 * random.standard_normal(shape, "float32")
    return x + np.float32(case.signal * (2 * y[:, None] - 1))


def _train(
    x: np.ndarray, y: np.ndarray, case: Case, seed: list[int], order: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the two kernels of each trial's network, after SGD on the cross-entropy."""
    (trials, samples, columns), start = x.shape, np.random.default_rng(seed)
    first = start.standard_normal((trials, columns, UNITS), "float32") / columns**0.5
    second = start.standard_normal((trials, UNITS, 1), "float32") / UNITS**0.5
    for rows in order.integers(samples, size=(STEPS, trials, BATCH_SIZE)):
        batch = x[np.arange(trials)[:, None], rows]
        hidden = np.maximum(batch @ first, 0)
        step = special.expit(hidden @ second) - y[rows, None].astype("float32")
        step *= case.rate / BATCH_SIZE
        first -= batch.swapaxes(1, 2) @ ((step @ second.swapaxes(1, 2)) * (hidden > 0))
        second -= hidden.swapaxes(1, 2) @ step
    return first, second


def with_keras(trials: int, planted: bool) -> dict[str, float]:
    """Returns the share of calls of `compare` that declare a winner."""

    def build(hidden: int = 0) -> keras.Model:
        inputs = keras.Input((COLUMNS,))
        feature = keras.layers.Dense(UNITS, "relu")(inputs[:, hidden:])
        return keras.Model(inputs, keras.layers.Dense(1, "sigmoid")(feature))

    def compile(model: keras.Model) -> None:
        model.compile(keras.optimizers.SGD(0.4), "binary_crossentropy")

    def rebuilt(model: keras.Model, hidden: int) -> keras.Model:
        return build(hidden)  # From another seed than the model that it is given.

    other = functools.partial(rebuilt, hidden=COLUMNS // 2 * planted)
    y, differences = np.arange(500 if planted else 200) % 2, []
    for trial in range(trials):
        x = np.random.default_rng(trial).normal(0.3 * (2 * y[:, None] - 1), 1, (len(y), COLUMNS))
        methods: dict[str, Any] = {"other": other, "plain": lambda model: model}
        options: dict[str, Any] = {"epochs": 4, "batch_size": len(y) // 5, "verbose": 0}
        result = keras_fc.compare(
            build, x, y, compile=compile, methods=methods, seed=trial, **options
        )
        differences.append(result.scores["plain"].differences["error"])
    return {
        "compare": float(np.mean([not difference.within_noise for difference in differences])),
        "difference": float(np.mean([difference.value for difference in differences])),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kind", choices=["simulated", "keras"])
    parser.add_argument("--trials", type=int, default=100)
    args = parser.parse_args()
    if args.kind == "simulated":
        for name, case in CASES.items():
            append(
                "compare_honesty",
                {"case": name, "trials": args.trials, **simulate(case, args.trials)},
            )
        return
    for name, planted in (("Keras: two seeds", False), ("Keras: planted", True)):
        trials = max(args.trials // 4, 1) if planted else args.trials
        append("compare_honesty", {"case": name, "trials": trials, **with_keras(trials, planted)})


if __name__ == "__main__":
    main()
