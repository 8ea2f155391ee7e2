"""Descriptions that are equal for things that train alike, in this process or the next.

They leave out names that Keras makes up, addresses, and the values of variables.
"""

import contextlib
import functools
import hashlib
import types
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_fc.features import layer_tree

_PLAIN = (bool, int, float, complex, str, bytes, np.generic, type(None))
# These count by their class alone: a layer is described on its own, and the others have done
# their work once a model is built.
_OPAQUE = (keras.Layer, keras.KerasTensor, keras.Initializer, types.ModuleType)
_MADE_UP_NAMES = {"name", "output_names"}
_SET_BY_RUNNING = {
    *("built", "history", "params", "training"),
    *("stop_training", "stop_evaluating", "stop_predicting"),
    *("train_function", "test_function", "predict_function"),
}
_DEPTH = 6


def describe_model(model: keras.Model) -> list[Any]:
    """Returns all that a compiled step may hold as a constant: settings, shapes and tables."""
    layers = [route[-1] for route in layer_tree.walk(model)]
    return [
        [(_attributes(layer), layer.trainable, layer.dtype_policy.name) for layer in layers],
        [type(step).__name__ for layer in layers for step in getattr(layer, "operations", ())],
        describe([*model.variables, *model.optimizer.variables]),
        _attributes(model.optimizer),
    ]


def describe_start(model: keras.Model) -> list[Any]:
    """Returns `describe_model`, the schedule, and a summary of the starting values."""
    # Three digits, so that another device's rounding gives the same summary.
    variables = [*model.variables, *model.optimizer.variables]
    sizes = [f"{np.abs(v.numpy().astype('float64')).sum():.3g}" for v in variables]
    optimizer, rate = getattr(model.optimizer, "inner_optimizer", model.optimizer), None
    with contextlib.suppress(NotImplementedError):  # A user's schedule needs no config to train.
        rate = optimizer.get_config()["learning_rate"]
    return [keras.backend.backend(), describe_model(model), sizes, describe(rate)]


def describe(value: Any, depth: int = _DEPTH) -> Any:
    """Returns nested lists of plain values that stand for `value`."""
    if isinstance(value, _PLAIN):
        return repr(value)
    if isinstance(value, keras.Variable):
        return [tuple(value.shape), value.dtype, value.trainable, _attributes(value.regularizer)]
    if isinstance(value, np.ndarray) or keras.ops.is_tensor(value):
        return _contents(value)
    if not depth or isinstance(value, _OPAQUE):
        return type(value).__name__
    if isinstance(value, Mapping):
        return [(str(key), describe(item, depth - 1)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [describe(item, depth - 1) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(repr(describe(item, depth - 1)) for item in value)
    if isinstance(value, functools.partial):
        return describe([value.func, value.args, value.keywords], depth)
    if isinstance(value, types.MethodType):
        return describe(value.__func__, depth)
    if isinstance(value, types.FunctionType):
        return describe([value.__code__, value.__defaults__, _constants(value)], depth)
    if isinstance(value, types.CodeType):
        return describe([value.co_code, value.co_names, value.co_consts], depth)
    return value.__name__ if isinstance(value, type) else _attributes(value, depth - 1)


def digest(description: Any) -> str:
    return hashlib.sha256(repr(description).encode()).hexdigest()[:24]


def _attributes(value: Any, depth: int = _DEPTH) -> list[Any]:
    public = {
        name: item
        for name, item in sorted(getattr(value, "__dict__", {}).items())
        if not name.startswith("_") and name not in _SET_BY_RUNNING | _MADE_UP_NAMES
    }
    return [type(value).__name__, describe(public, depth)]


def _constants(function: types.FunctionType) -> list[Any]:
    """Returns the plain values that a function reads from outside, such as a strength."""
    values = [function.__globals__.get(name) for name in function.__code__.co_names]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The cell is still empty.
            values.append(cell.cell_contents)
    return [value for value in values if isinstance(value, _PLAIN)]


def _contents(values: Any) -> Any:
    try:
        array = values if isinstance(values, np.ndarray) else keras.ops.convert_to_numpy(values)
    except (TypeError, AttributeError, NotImplementedError):  # A layer kept a traced tensor.
        return type(values).__name__
    if array.dtype.kind == "O":
        return digest(array.tolist())
    data = np.ascontiguousarray(array).reshape(-1).view("uint8")
    return [array.shape, str(array.dtype), hashlib.sha256(data.data).hexdigest()]
