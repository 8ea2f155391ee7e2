"""`compare`. Its first call imports scikit-learn, SciPy and tqdm: the extra `compare`."""

import inspect
import numbers
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from keras_fc.comparing.callbacks import fresh_callbacks, need_validation_data
from keras_fc.comparing.methods import Method, default_methods
from keras_fc.comparing.model_source import ModelSource

if TYPE_CHECKING:
    from keras_fc.comparing.comparison import Comparison

_WATCHED_SHARE = 0.2
_DATA_ARGUMENTS = ("sample_weight", "validation_data", "validation_steps")


def compare(
    build: Callable[[], keras.Model],
    x: Any,
    y: Any = None,
    *,
    compile: Callable[[keras.Model], object],
    methods: Mapping[str, Method] | None = None,
    folds: int = 5,
    groups: Any = None,
    seed: int = 0,
    repeats: int | None = None,
    score: str = "error",
    level: float = 0.95,
    directory: str | os.PathLike | None = None,
    verbose: int | str = 1,
    **fit_arguments: Any,
) -> "Comparison":
    """Trains a classifier by several methods, and tells whether any beats the first.

    Every method gets the same folds, starting weights and order of data, and is scored on samples
    that neither it nor its callbacks have seen. A method that diverges is reported while the
    others go on, and Ctrl-C returns what has finished.

    Args:
        build: Returns a new model, pretrained or not, each time that it is called.
        x: The inputs: arrays, a DataFrame, or a list or dict of them. With `validation_data`,
            also a stream of batches, or a function that returns one.
        y: One class for each sample: ids, one-hot rows or text. `None` for a stream.
        compile: Compiles the model that it is given, with a new optimizer.
        methods: Functions from a model to a model, by name. The first is the one to beat. The
            default is `default_methods()`; `ladder` makes them from strengths.
        folds: The number of stratified folds. `validation_data` takes their place.
        groups: A label for each sample, such as its patient. A group stays in one fold.
        seed: Decides the folds, the starting weights and the order of the data.
        repeats: How often to do it all, with new seeds and folds. The default is 1 with folds
            and 3 with `validation_data`, where one run would hide the seed's luck.
        score: What chooses the best: `"error"`, `"error_per_class"`, `"log_loss"` or
            `"calibration_error"`.
        level: How often a score's intervals should all hold the true differences.
        directory: A folder that keeps each finished run, so that the same call resumes.
        verbose: Whether to show progress and the time left.
        **fit_arguments: Passed to `fit`. Every run gets its own copy of `callbacks`.

    Returns:
        A `Comparison`, with `scores`, `best`, `fit_best()`, `plot()` and `predictions`.
    """
    from keras_fc.comparing.comparison import Comparison
    from keras_fc.comparing.plan import Plan
    from keras_fc.comparing.report import TITLES
    from keras_fc.comparing.study import Study

    _check_functions(build, compile, methods)
    _check_count("folds", folds, least=2)
    _check_count("seed", seed, least=0)
    _check_count("repeats", 1 if repeats is None else repeats, least=1)
    _check_share("level", level)
    if score not in TITLES:
        raise ValueError(f"`score` must be one of {list(TITLES)}. Received: score={score!r}")
    if unknown := sorted(set(fit_arguments) - set(inspect.signature(keras.Model.fit).parameters)):
        raise TypeError(f"Neither `compare` nor `fit` takes these arguments. Received: {unknown}")

    watched_share = fit_arguments.pop("validation_split", None) or 0
    if watched_share:
        _check_share("validation_split", watched_share)
    if need_validation_data(fresh_callbacks(fit_arguments.get("callbacks"))):
        watched_share = watched_share or _WATCHED_SHARE
    data = {name: fit_arguments.pop(name, None) for name in _DATA_ARGUMENTS}
    plan = Plan(
        x,
        y,
        folds=folds,
        repeats=repeats,
        groups=groups,
        seed=seed,
        watched_share=watched_share,
        **data,
    )
    if plan.names is not None and fit_arguments.get("class_weight"):
        fit_arguments["class_weight"] = _by_id(fit_arguments["class_weight"], plan.names.tolist())

    models = ModelSource(build, compile, example=plan.scoring.inputs(np.arange(1)))
    study = Study(models, dict(methods or default_methods()), plan, fit_arguments, bool(verbose))
    study.prepare(directory, skip_unfit=methods is None)
    study.run()
    return Comparison(study, score, level)


def _check_functions(build: Any, compile: Any, methods: Any) -> None:
    if methods is not None and not (
        isinstance(methods, Mapping) and methods and all(isinstance(n, str) for n in methods)
    ):
        raise TypeError(
            "`methods` must be a dict of at least one function by name, such as "
            f"`keras_fc.ladder` returns. Received: methods={methods!r}"
        )
    expected = {
        "build": (build, "returns a new model"),
        "compile": (compile, "takes a model and compiles it"),
        **{
            f"methods[{n!r}]": (m, "takes a model and returns one")
            for n, m in (methods or {}).items()
        },
    }
    for name, (function, job) in expected.items():
        is_bound = isinstance(getattr(function, "__self__", None), keras.Model)
        if not callable(function) or isinstance(function, keras.Model) or is_bound:
            raise TypeError(f"`{name}` must be a function that {job}. Received: {function!r}")


def _check_count(name: str, value: Any, least: int) -> None:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < least:
        raise ValueError(
            f"`{name}` must be a whole number, {least} or more. Received: {name}={value!r}"
        )


def _check_share(name: str, value: Any) -> None:
    if not isinstance(value, numbers.Real) or not 0 < float(value) < 1:
        raise ValueError(f"`{name}` must lie between 0 and 1. Received: {name}={value!r}")


def _by_id(class_weight: Mapping[Any, float], names: list[str]) -> dict[int, float]:
    if not set(class_weight) <= set(names):
        raise ValueError(
            f"The keys of `class_weight` must be labels of `y`, which are {names}. "
            f"Received: class_weight={class_weight!r}"
        )
    return {names.index(name): weight for name, weight in class_weight.items()}
