"""A record's key: a digest of its workload, its network and its parts.

It needs no data and is the same on every back end and Keras release, so a test can check it.
"""

import dataclasses
import functools
import hashlib
import inspect
import json
from typing import Any

import keras

from benchmarks import photo_training
from benchmarks.methods import Method
from benchmarks.photo_workloads import PhotoWorkload
from benchmarks.workloads import Workload

# What Keras adds to a config, and differs between its releases or with the global policy.
_NOISE = {"dtype", "module", "shared_object_id", "build_config"}


def key(workload: Workload | PhotoWorkload, method: Method) -> str:
    if isinstance(workload, PhotoWorkload):
        # With the defaults of `finetune`, but for the precision, which is the machine's.
        options = photo_training.settings_of(workload, method, precision="float32").identity()
        description = [options, workload.cached, workload.mean_per_class, workload.load.__name__]
    elif workload.keyed or method.recipe:
        description = _description(workload)
    else:
        return ""
    parts = [_plain(keras.saving.serialize_keras_object(part)) for part in method.parts()]
    text = json.dumps([description, parts], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:12]


@functools.cache
def _description(workload: Workload) -> list[Any]:
    settings = {
        field.name: value
        for field in dataclasses.fields(workload)
        if field.compare and (value := getattr(workload, field.name)) != field.default
    }
    inputs = keras.Input(workload.shape)
    network = keras.Model(inputs, settings.pop("network")(inputs))
    return [_plain(settings), _operations(network)]


def _operations(model: keras.Model) -> list[Any]:
    found = []
    for step in model.operations if hasattr(model, "operations") else model.layers:
        if isinstance(step, keras.Model):
            found.append(_operations(step))
        elif isinstance(step, keras.layers.InputLayer):
            continue
        elif isinstance(step, keras.Layer):
            found.append([type(step).__name__, step.trainable, _arguments(step)])
        else:
            found.append([type(step).__name__, step.output.shape])
    return found


def _arguments(layer: keras.Layer) -> dict[str, Any]:
    """Returns what differs from the defaults, since each Keras release adds arguments.

    Releases also count an axis from different ends.
    """
    parameters = inspect.signature(type(layer).__init__).parameters
    config = {
        name: value["class_name"] if name.endswith("initializer") and value else value
        for name, value in layer.get_config().items()
        if name in parameters and name not in ("name", "trainable", "axis")
    }
    return _plain({name: v for name, v in config.items() if v != parameters[name].default})


def _plain(value: Any) -> Any:
    if isinstance(value, functools.partial):
        return _plain([value.func, value.args, value.keywords])
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items() if name not in _NOISE}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.__name__ if callable(value) else value
