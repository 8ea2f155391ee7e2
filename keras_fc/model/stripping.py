"""A copy of a model with no trace of keras_fc."""

import functools
import inspect
import numbers
import tempfile
from typing import Any

import keras
import numpy as np
from keras.layers import Layer

from keras_fc.features import layer_tree
from keras_fc.features.feature import first_argument
from keras_fc.features.tracing import run_symbolically
from keras_fc.model.stand_in import StandIn, check_model
from keras_fc.parts.contraction import FeatureContraction
from keras_fc.parts.label_consistent import LabelConsistent

_PLAIN = (numbers.Number, str, np.ndarray, type(None))
_STATE = (Layer, keras.Variable, keras.Metric, keras.Optimizer, keras.random.SeedGenerator)


def strip(model: keras.Model) -> keras.Model:
    """Returns a plain, uncompiled copy of `model` that makes the same predictions.

    The copy has weights of its own, and loads and exports where keras_fc is not installed. It
    has no `LabelConsistent` layer, no input that only gave labels to one, and no
    `FeatureContraction`.

    Args:
        model: A `RegularizedModel`, or any model that uses keras_fc's losses.

    Example:

    >>> net = keras.Sequential([
    ...     keras.Input((4,)),
    ...     keras.layers.Dense(16, name="hidden"),
    ...     keras_fc.LabelConsistent(num_classes=3),
    ...     keras.layers.Dense(3, name="head"),
    ... ])
    >>> [layer.name for layer in keras_fc.strip(keras_fc.RegularizedModel(net)).layers]
    ['hidden', 'head']
    """
    check_model(model)
    if not model.built:
        raise ValueError(
            "`strip` needs a built model: train it or call it once. "
            f"Received: the unbuilt model {model.name!r}"
        )
    copier = _Copier()
    plain = copier.copy(model)
    run_symbolically(plain, plain)  # Keras exports only a model that has been called.
    copier.copy_state()
    return plain


class _Copier:
    def __init__(self) -> None:
        self._copies: dict[int, Layer] = {}
        self._containers: list[tuple[Layer, Layer]] = []
        self._rebuilt: list[tuple[Layer, Layer]] = []

    def copy(self, layer: Any) -> Any:
        if not isinstance(layer, Layer) or isinstance(layer, LabelConsistent):
            return layer
        if id(layer) not in self._copies:
            self._copies[id(layer)] = self._new_copy(layer)
        return self._copies[id(layer)]

    def _new_copy(self, layer: Layer) -> Layer:
        if isinstance(layer, StandIn):
            if not layer.predicts_as_model:
                raise ValueError(
                    "A feature extractor has no plain form; strip the classifier instead. "
                    f"Received: {layer.name!r}"
                )
            return self.copy(layer.model)
        if type(layer) is keras.Sequential:
            copy = self._copy_sequential(layer)
        elif type(layer).__name__ == "Functional":
            copy = self._copy_functional(layer)
        elif type(layer) is keras.layers.Lambda and not _is_drop_in(layer):
            return layer  # It has no state, and a copy of its function would lose its globals.
        else:
            return self._rebuild(layer)
        copy.dtype_policy = layer.dtype_policy
        self._containers.append((layer, copy))
        return copy

    def _copy_sequential(self, model: keras.Sequential) -> keras.Sequential:
        layers = [self.copy(x) for x in model.layers if not isinstance(x, LabelConsistent)]
        if inputs := getattr(model, "inputs", None):
            layers.insert(0, _input_like(inputs[0]))
        return keras.Sequential(layers, name=model.name)

    def _copy_functional(self, model: keras.Model) -> keras.Model:
        sources: dict[int, set[int]] = {}
        alive = []  # So that no id is used twice.

        def sources_of(structure: Any) -> set[int]:
            leaves = keras.tree.flatten(structure)
            return set().union(*(sources.get(id(leaf), {id(leaf)}) for leaf in leaves))

        def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
            if isinstance(layer, LabelConsistent):
                return first_argument(args, kwargs)
            outputs = layer(*args, **kwargs)
            alive.append(outputs)
            found = sources_of((args, kwargs))
            sources.update({id(output): found for output in keras.tree.flatten(outputs)})
            return outputs

        # The inputs go out as well, because Keras refuses a label input that leads nowhere.
        echoes = [keras.layers.Identity()(x) for x in model.inputs]
        extended = keras.Model(model.input, [*model.outputs, *echoes])
        inputs = keras.tree.map_structure(_input_like, model.input)
        clone = keras.models.clone_model(extended, inputs, self.copy, call)
        outputs = keras.tree.pack_sequence_as(model.output, clone.outputs[: len(model.outputs)])
        used = sources_of(outputs)
        inputs = clone.input
        if any(id(x) not in used for x in clone.inputs):
            if isinstance(inputs, dict):
                inputs = {key: x for key, x in inputs.items() if sources_of(x) & used}
            else:
                inputs = [x for x in inputs if sources_of(x) & used]
                inputs = inputs[0] if len(inputs) == 1 else inputs
        return keras.Model(inputs, outputs, name=model.name)

    def _rebuild(self, layer: Layer) -> Layer:
        """Copies a layer or a subclassed model from its config."""
        parts = _parts(layer)
        for part in parts:
            if isinstance(part, LabelConsistent | StandIn):
                raise ValueError(
                    f"A `{type(part).__name__}` can't be removed from the code of a subclassed "
                    "layer or model. Leave it out of the class, and use `keras_fc.regularize`. "
                    f"Received: {part.name!r} inside a `{type(layer).__name__}`"
                )
        config = keras.saving.serialize_keras_object(layer)
        config.pop("compile_config", None)
        # The config comes from a live object, so there is nothing unsafe to refuse.
        copy = keras.saving.deserialize_keras_object(
            config, custom_objects=_custom_objects(parts), safe_mode=False
        )
        if isinstance(copy, keras.Model) and copy.compiled:  # KerasHub tasks compile themselves.
            copy = type(layer).from_config({**layer.get_config(), "compile": False})
        self._rebuilt.append((layer, copy))
        return copy

    def copy_state(self) -> None:
        """Copies weights, vocabularies and what is frozen, once every copy is built."""
        # Parents first, because setting `trainable` reaches all that is inside.
        for container, copy in reversed(self._containers):
            copy.trainable = container.trainable
        for original, rebuilt in self._rebuilt:
            for source, target in zip(_parts(original), _parts(rebuilt), strict=True):
                target.trainable = source.trainable
                if _is_drop_in(target):
                    target.activity_regularizer = None
                _copy_settings(source, target)
                variables: dict[str, Any] = {}
                source.save_own_variables(variables)
                target.load_own_variables(keras.tree.map_structure(_as_saved, variables))
                if hasattr(source, "save_assets"):
                    with tempfile.TemporaryDirectory() as assets:
                        source.save_assets(assets)
                        target.load_assets(assets)


def _input_like(x: keras.KerasTensor) -> keras.KerasTensor:
    kind = {"dtype": x.dtype, "sparse": x.sparse, "ragged": x.ragged}
    return keras.Input(batch_shape=x.shape, name=x.name, **kind)


def _copy_settings(source: Layer, target: Layer) -> None:
    """Copies the attributes that a config leaves out, or that were set after it was made."""
    is_keras = type(source).__module__.startswith("keras")
    for name, value in vars(source).items():
        if name in _base_attributes() or name.startswith("_" if is_keras else "_self_"):
            continue
        leaves = keras.tree.flatten(value)
        if any(isinstance(leaf, _STATE) for leaf in leaves):
            continue
        if any(map(_is_bound, leaves)):
            if _codes(value) != _codes(vars(target).get(name)):
                raise ValueError(
                    "`strip` can't copy a function that was set on a layer after it was made. Put "
                    f"it in the layer's class or config. Received: {name!r} of {source.name!r}"
                )
        elif not is_keras or all(isinstance(leaf, _PLAIN) for leaf in leaves):
            vars(target)[name] = value


@functools.cache
def _base_attributes() -> set[str]:
    """Returns the attributes that Keras manages on any layer or model."""
    model = keras.Sequential([keras.Input((1,), name="x"), Layer(name="layer")], name="model")
    model.compile()
    return {*vars(model), *vars(model.layers[0]), *vars(keras.Model(name="model")), "history"}


def _is_bound(value: Any) -> bool:
    """Whether `value` is a function that may reach the original's layers and weights."""
    is_closure = inspect.isfunction(value) and value.__closure__ is not None
    return is_closure or inspect.ismethod(value) or isinstance(value, functools.partial)


def _codes(functions: Any) -> list[Any]:
    leaves = keras.tree.flatten(functions)
    return [getattr(getattr(leaf, "func", leaf), "__code__", None) for leaf in leaves]


def _parts(layer: Layer) -> list[Layer]:
    """Returns `layer` and all that is in it, with the preprocessor that KerasHub hides."""
    roots = [layer, getattr(layer, "preprocessor", None)]
    return [
        route[-1] for root in roots if isinstance(root, Layer) for route in layer_tree.walk(root)
    ]


def _custom_objects(layers: list[Layer]) -> dict[str, Any]:
    """Returns the classes and functions that the layers use, registered with Keras or not."""
    found = {}
    for layer in layers:
        for value in (layer, *vars(layer).values()):
            if callable(value) and not value.__module__.startswith(("keras.", "functools")):
                named = value if hasattr(value, "__name__") else type(value)
                found[named.__name__] = named
    return found


def _as_saved(value: Any) -> Any:
    is_variable = isinstance(value, keras.Variable) or keras.ops.is_tensor(value)
    return keras.ops.convert_to_numpy(value) if is_variable else value


def _is_drop_in(layer: Layer) -> bool:
    return isinstance(layer.activity_regularizer, FeatureContraction)
