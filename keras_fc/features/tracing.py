"""A dry run of a model that records which layer feeds which. It computes nothing."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import keras
from keras import ops, tree

from keras_fc.features import layer_tree
from keras_fc.features.feature import call_hook, first_argument
from keras_fc.features.interception import Hook, intercepting
from keras_fc.numerics import Shape, Tensor


@dataclasses.dataclass(eq=False)
class Call:
    """One run of a layer. `input` and `output` are `None` unless they are single tensors."""

    route: layer_tree.Route
    # How many calls had ended when this one began.
    begins_after: int
    input: Tensor | None
    output: Tensor | None = None
    input_shape: Shape = ()
    output_shape: Shape = ()
    fuses_activation: bool = False

    @property
    def layer(self) -> keras.Layer:
        return self.route[-1]


class Trace:
    """The calls of one forward pass, in the order in which they ended.

    Running the model, rather than reading its graph, serves subclassed models and layers too.
    """

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        self.routes = list(layer_tree.walk(model))
        self._reset()
        self.output_specs, shapes = run_symbolically(_Probe(self._run).compute_output_spec, model)
        for index, call in enumerate(self.calls):
            call.input_shape = _for_any_batch(shapes.get(f"in{index}"))
            call.output_shape = _for_any_batch(shapes.get(f"out{index}"))
        self._runs = collections.Counter(id(call.layer) for call in self.calls)

    def runs(self, layer: keras.Layer) -> int:
        """Returns how often `layer` ran."""
        return self._runs[id(layer)]

    def producer(self, tensor: Tensor, consumer: Call | None = None) -> Call | None:
        """Returns the call that made `tensor`, or `None` for an input or a bare operation."""
        earlier = self.calls[: None if consumer is None else consumer.begins_after]
        makers = [call for call in earlier if tensor is not None and call.output is tensor]
        # An activation may be a layer of its own inside the layer that fuses it.
        fusing = [call for call in makers if call.fuses_activation]
        return next(iter(fusing or makers), None)

    def _reset(self) -> None:
        self.calls: list[Call] = []
        self.outputs: Any = None
        self._casts: dict[int, tuple[Tensor, Tensor]] = {}
        self._model_inputs: dict[int, Tensor] = {}
        self._activated: dict[int, list[Tensor]] = collections.defaultdict(list)

    def _run(self, inputs: Any) -> tuple[Any, dict[str, Tensor]]:
        self._reset()  # JAX and PyTorch run twice where a size is unknown.
        layers = [route for route in self.routes if layer_tree.enclosing_loop(route) is None]
        policies = {id(route[-1].dtype_policy): route[-1].dtype_policy for route in layers}
        hooks = [Hook(policy, "convert_input", self._on_cast) for policy in policies.values()]
        for route in layers:
            layer = route[-1]
            hooks.append(call_hook(layer, functools.partial(self._on_call, route)))
            hooks.append(Hook(layer, "rematerialized_call", lambda _, call, *a, **k: call))
            if _may_fuse_activation(layer):
                hooks.append(Hook(layer, "activation", functools.partial(self._on_activate, layer)))
        with intercepting(hooks):
            outputs = self.model(inputs)
        self.outputs = tree.map_structure(self._source, outputs)
        tensors = {}
        for index, call in enumerate(self.calls):
            tensors.update({f"in{index}": call.input, f"out{index}": call.output})
        # Keras works out the shapes of what is returned, unknown sizes included.
        return outputs, {key: tensor for key, tensor in tensors.items() if tensor is not None}

    def _source(self, x: Any) -> Tensor | None:
        """Returns a tensor as it was before any automatic cast."""
        while id(x) in self._casts:
            _, x = self._casts[id(x)]
        return x if ops.is_tensor(x) else None

    def _note_cast(self, before: Any, after: Any) -> None:
        if ops.is_tensor(before) and ops.is_tensor(after) and after is not before:
            self._casts[id(after)] = (after, before)  # Kept alive, so that its id stays its own.

    def _on_cast(self, convert: Callable, x: Any, *args: Any, **kwargs: Any) -> Any:
        cast = convert(x, *args, **kwargs)
        self._note_cast(x, cast)
        return cast

    def _on_activate(self, layer: keras.Layer, activation: Callable, x: Tensor) -> Tensor:
        result = activation(x)
        self._activated[id(layer)].append(None if result is x else result)
        return result

    def _on_call(self, route: layer_tree.Route, run: Callable, *args: Any, **kwargs: Any) -> Any:
        layer = route[-1]
        inputs = first_argument(args, kwargs)
        self._note_cast(self._model_inputs.pop(id(layer), None), self._source(inputs))
        call = Call(route, len(self.calls), self._source(inputs))
        if (first := _first_operation(layer)) is not None:
            # A nested model casts its input out of sight, on the way to its first operation.
            self._model_inputs[id(first)] = call.input
        outputs = run(*args, **kwargs)
        activated = self._activated.pop(id(layer), [])
        call.fuses_activation = len(activated) == 1 and activated[0] is outputs
        call.output = self._source(outputs)
        self.calls.append(call)
        return outputs


class _Probe(keras.Operation):
    """Has Keras run a function on the back end's own placeholders."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        super().__init__(name="probe")
        self._function = function

    def call(self, inputs: Any) -> Any:
        return self._function(inputs)


def _for_any_batch(spec: keras.KerasTensor | None) -> Shape:
    return () if spec is None else (None, *spec.shape[1:])


def _first_operation(layer: keras.Layer) -> keras.Operation | None:
    if isinstance(layer, keras.Sequential):
        return layer.layers[0]
    if isinstance(layer, keras.Function) and len(layer.inputs) == 1:
        return next(iter(layer.operations[1:]), None)
    return None


def _may_fuse_activation(layer: keras.Layer) -> bool:
    is_separate = isinstance(layer, keras.layers.Activation | keras.Model)
    is_settable = not isinstance(getattr(type(layer), "activation", None), property)
    return not is_separate and is_settable and callable(getattr(layer, "activation", None))


def run_symbolically(function: Callable[[Any], Any], model: keras.Model) -> Any:
    """Returns `function(inputs)` for the first placeholders of `model`'s inputs that it takes."""
    errors = []
    # Position tables refuse an unknown or large length, and Keras notes no subclass's input type.
    dtypes = ["float32"] if getattr(model, "inputs", None) else ["float32", "int32", "string"]
    for dtype, unknown_size in itertools.product(dtypes, (None, 2, 64)):
        inputs = _placeholders(model, dtype, unknown_size)
        try:
            return function(inputs)
        except Exception as error:
            errors.append(error)
    raise ValueError(
        "keras_fc could not run the model on symbolic inputs, to find its layers. A subclassed "
        "model must accept inputs of one type, in the shapes that it was built with. "
        f"Received: model {model.name!r}"
    ) from errors[0]


def _placeholders(model: keras.Model, dtype: str, unknown_size: int | None) -> Any:
    def placeholder(like: keras.KerasTensor) -> keras.KerasTensor:
        # With a known batch size, JAX and PyTorch need one run instead of two.
        shape = (like.shape[0] or 2, *(size or unknown_size for size in like.shape[1:]))
        return keras.KerasTensor(shape, like.dtype, sparse=like.sparse, ragged=like.ragged)

    def from_shapes(shapes: Any) -> Any:
        # Into plain containers, because JAX does not know Keras's tracked ones.
        if isinstance(shapes, Mapping):
            return {key: from_shapes(value) for key, value in shapes.items()}
        if all(size is None or isinstance(size, int) for size in shapes):
            return placeholder(keras.KerasTensor(shapes, dtype))
        return [from_shapes(part) for part in shapes]

    if specs := getattr(model, "inputs", None):
        structure = specs[0] if isinstance(model, keras.Sequential) else model.input
        return tree.map_structure(placeholder, structure)
    shapes = (model.get_build_config() or {}).get("input_shape")
    if not model.built or shapes is None:
        raise ValueError(
            "The model must be built, so that its layers can be found: give it a `keras.Input`, "
            f"or call it once on data. Received: {model.name!r}, whose input shape is unknown"
        )
    return from_shapes(shapes)
