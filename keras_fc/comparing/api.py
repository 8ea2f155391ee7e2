"""`compare`, and the checks of its arguments."""

import numbers
import os
from collections.abc import Callable, Mapping
from typing import Any

import keras

from keras_fc.comparing.comparison import Comparison
from keras_fc.comparing.cross_validation import CrossValidation
from keras_fc.comparing.experiment import Experiment
from keras_fc.comparing.methods import Method, default_methods
from keras_fc.comparing.scoring import TITLES
from keras_fc.comparing.training import TrainingScript

_DEFAULT_VALIDATION_SPLIT = 0.2
_DATA_ARGUMENTS = ("sample_weight", "validation_data", "validation_steps")


def compare(
    build: Callable[[], keras.Model],
    x: Any,
    y: Any = None,
    *,
    train: Callable[..., object] | None = None,
    compile: Callable[[keras.Model], object] | None = None,
    methods: Mapping[str, Method] | None = None,
    folds: int = 5,
    groups: Any = None,
    group_copies: bool = True,
    seed: int = 0,
    repeats: int | None = None,
    score: str = "error",
    level: float = 0.95,
    directory: str | os.PathLike | None = None,
    recheck: bool = True,
    verbose: int | str = 1,
    **arguments: Any,
) -> Comparison:
    """Trains a classifier by several methods, and tells whether any beats the first.

    Every method gets the same folds, starting weights and order of data, and is scored on samples
    that neither it nor its callbacks have seen. A method that diverges is reported while the
    others go on, and Ctrl-C returns what has finished.

    Args:
        build: Returns a new model, pretrained or not, each time that it is called.
        x: The inputs: arrays, a DataFrame, or a list or dict of them. With `validation_data`,
            also a data set of batches, or a function that returns one.
        y: One class for each sample: ids, one-hot rows or text. `None` for a data set.
        train: Your training script, as `train(model, x, y)`, with any number of `compile` and
            `fit` calls. If it has a parameter `validation_data`, that gets part of the fold.
        compile: In place of `train`: compiles the model that it is given, for one call of `fit`.
        methods: Functions from a model to a model, by name. The first is the one to beat. The
            default is `default_methods()`; `ladder` makes them from strengths.
        folds: The number of stratified folds. `validation_data` takes their place.
        groups: A label for each sample, such as its patient. A group stays in one fold.
        group_copies: Whether copies and near copies of a sample stay in one fold too.
        seed: Decides the folds, the starting weights and the order of the data.
        repeats: How often to do it all, with new seeds and folds. The default is 1 with folds
            and 3 with `validation_data`, where one run can't show how much the seed matters.
        score: What chooses the best: `"error"`, `"error_per_class"`, `"log_loss"` or
            `"calibration_error"`.
        level: How often a score's intervals should all hold the true differences.
        directory: A folder that keeps each finished run, so that the same call resumes.
        recheck: Whether to repeat one stored run of each method, and use the others only if it
            comes out the same. Without that, a change to your code goes unnoticed.
        verbose: Whether to show progress and the time left.
        **arguments: Passed to `train`, or else to `fit`. Each run gets a copy of `callbacks`.

    Returns:
        A `Comparison`, with `scores`, `best`, `fit_best()`, `plot()` and `predictions`.
    """
    _check_functions(build, train, compile, methods)
    _check_count("folds", folds, least=2)
    _check_count("seed", seed, least=0)
    _check_count("repeats", 1 if repeats is None else repeats, least=1)
    _check_fraction("level", level)
    if score not in TITLES:
        raise ValueError(f"`score` must be one of {list(TITLES)}. Received: score={score!r}")
    if validation_split := arguments.pop("validation_split", None) or 0:
        _check_fraction("validation_split", validation_split)

    data = {name: arguments.pop(name, None) for name in _DATA_ARGUMENTS}
    script = TrainingScript(build, train, compile, arguments)
    if script.needs_validation_data():
        validation_split = validation_split or _DEFAULT_VALIDATION_SPLIT
    validation = CrossValidation(
        x,
        y,
        folds=folds,
        repeats=repeats,
        groups=groups,
        group_copies=group_copies,
        seed=seed,
        validation_split=validation_split,
        **data,
    )
    experiment = Experiment(script, methods or default_methods(), validation, bool(verbose))
    experiment.check_methods(skip_unsuitable=methods is None)
    if directory is not None:
        experiment.open_directory(directory, recheck)
    experiment.run()
    return Comparison(experiment, score, level)


def _check_functions(build: Any, train: Any, compile: Any, methods: Any) -> None:
    if (train is None) == (compile is None):
        raise TypeError(
            "Pass either `train`, a function that trains a model, or `compile`, one that compiles "
            f"it for `fit`. Received: train={train!r}, compile={compile!r}"
        )
    if methods is not None and not (
        isinstance(methods, Mapping) and methods and all(isinstance(n, str) for n in methods)
    ):
        raise TypeError(
            "`methods` must be a dict of at least one function by name, such as "
            f"`keras_fc.ladder` returns. Received: methods={methods!r}"
        )
    _check_function("build", build, "returns a new model")
    if train is None:
        _check_function("compile", compile, "takes a model and compiles it")
    else:
        _check_function("train", train, "takes a model, `x` and `y`")
    for name, method in (methods or {}).items():
        _check_function(f"methods[{name!r}]", method, "takes a model and returns one")


def _check_function(name: str, value: Any, job: str) -> None:
    # A model is callable, and so are its `compile` and `fit`.
    if not callable(value) or isinstance(getattr(value, "__self__", value), keras.Model):
        raise TypeError(f"`{name}` must be a function that {job}. Received: {value!r}")


def _check_count(name: str, value: Any, least: int) -> None:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < least:
        raise ValueError(
            f"`{name}` must be a whole number, {least} or more. Received: {name}={value!r}"
        )


def _check_fraction(name: str, value: Any) -> None:
    if not isinstance(value, numbers.Real) or not 0 < float(value) < 1:
        raise ValueError(f"`{name}` must lie between 0 and 1. Received: {name}={value!r}")
