"""Choosing the feature to regularize: by a layer's name, or the input of the head."""

import dataclasses
import difflib
import functools
import math
from collections.abc import Sequence

import keras
from keras import layers

from keras_fc.data.labels import not_a_classifier
from keras_fc.features import layer_tree
from keras_fc.features.feature import Feature
from keras_fc.features.outputs import ClassifierOutput
from keras_fc.features.tracing import Call, Trace
from keras_fc.numerics import is_vector

_CONVOLUTIONS = (layers.Conv1D, layers.Conv2D, layers.Conv3D)
_ACTIVATIONS = (
    layers.Activation,
    layers.ELU,
    layers.LeakyReLU,
    layers.PReLU,
    layers.ReLU,
    layers.Softmax,
)
_DROPOUTS_AND_RESHAPES = (
    layers.AlphaDropout,
    layers.Dropout,
    layers.Flatten,
    layers.GaussianDropout,
    layers.Reshape,
)
_MOST_CANDIDATES = 30


class Network:
    """Finds the features of `model`, from one symbolic run of it."""

    def __init__(self, model: keras.Model, output: str | int | None = None) -> None:
        self.model = model
        self._output = output

    @functools.cached_property
    def _trace(self) -> Trace:
        return Trace(self.model)

    def feature(self, layer: str | None = None, before_activation: bool = False) -> Feature:
        """Returns the output of the layer with that name or, by default, the head's input."""
        if layer is None:
            return self._default(before_activation)
        return self._output_of(self._named(layer), before_activation)

    def preactivations(self) -> list[Feature]:
        """Returns the input of each hidden activation, in the order in which they run."""
        head, trace = self._head(), self._trace
        found = []
        for call in trace.calls[: None if head is None else head.begins_after]:
            if call.fuses_activation:
                found.append(Feature(call.route, "preactivation", call.output_shape))
            elif _is_separate_activation(call):
                found.append(Feature(call.route, "input", call.input_shape))
        return list(dict.fromkeys(found))

    def around_head(self, required: bool = False) -> Sequence[Feature]:
        """Returns the head's input and its logits, or nothing unless it takes a vector a sample."""
        head = self._head()
        if head is None or not is_vector(head.input_shape) or self._trace.runs(head.layer) != 1:
            if required:
                raise ValueError(
                    "The model must end in a Dense or 1×1 convolution head that takes one vector "
                    f"a sample. Received: model {self.model.name!r}"
                )
            return ()
        return Feature(head.route, "input", head.input_shape), self._output_of(head, True)

    def num_classes(self) -> int:
        """Returns the width of the classifier; a single sigmoid unit has two classes."""
        head = self._head()
        shape = self._classifier().pick(self._trace.output_specs).shape
        if not is_vector(shape):
            raise not_a_classifier(f"an output of shape {(None, *shape[1:])}")
        width = _head_width(head.layer) if head else shape[-1] if len(shape) > 1 else 1
        if width is None:
            raise ValueError(f"`num_classes` must be given. Received: output shape {shape}")
        return max(width, 2)

    def _classifier(self) -> ClassifierOutput:
        return ClassifierOutput.of(self.model, self._output)

    def _head(self) -> Call | None:
        trace = self._trace
        call = trace.producer(self._classifier().pick(trace.outputs))
        while call is not None and not _has_matrix(call.layer):
            call = trace.producer(call.input, call)
        if call is None:
            # A bare operation, such as `ops.softmax`, has hidden the way back.
            candidates = [call for call in trace.calls if _has_matrix(call.layer)]
            if len(keras.tree.flatten(trace.outputs)) == 1:
                candidates = candidates[-1:]
            shape = self._classifier().pick(trace.output_specs).shape
            candidates = [c for c in candidates if _head_width(c.layer) in (shape[1:] or (1,))]
            call = candidates[0] if len(candidates) == 1 else None
        return call if call is not None and _head_width(call.layer) else None

    def _default(self, before_activation: bool) -> Feature:
        head = self._head()
        if head is None:
            raise ValueError(
                "The model does not end in a Dense or 1×1 convolution head, so `layer` must name "
                f"the feature. {self._candidates()} Received: layer=None"
            )
        consumer, source = self._step_back(head)
        if before_activation and source is not None and isinstance(source.layer, _ACTIVATIONS):
            consumer, source = self._step_back(source)
            before_activation = False

        if source is not None and (
            self._trace.runs(source.layer) == 1
            or (before_activation and _ends_in_activation(source))
        ):
            found = self._output_of(self._run_once(source), before_activation)
        else:
            # No layer gives this value alone, so take it where it goes in.
            found = Feature(self._run_once(consumer).route, "input", consumer.input_shape)
        if is_vector(head.input_shape) and None not in found.shape[1:]:
            # The head takes a flattened map as a vector, and so does label consistency.
            width = math.prod(filter(None, found.shape[1:]))
            return dataclasses.replace(found, shape=(None, width))
        return found

    def _step_back(self, consumer: Call) -> tuple[Call, Call | None]:
        """Passes dropout and reshapes. Returns the last call passed, and the one that fed it."""
        while True:
            source = self._trace.producer(consumer.input, consumer)
            if source is None or not (
                isinstance(source.layer, _DROPOUTS_AND_RESHAPES) or source.output is source.input
            ):
                return consumer, source
            consumer = source

    def _output_of(self, call: Call, before_activation: bool) -> Feature:
        if call.output is None:
            raise ValueError(
                "`layer` must name a layer with one output tensor. "
                f"Received: layer={layer_tree.path_of(call.route)!r}"
            )
        if before_activation and _ends_in_activation(call):
            route = call.route
            if isinstance(call.layer, layers.TimeDistributed):
                route = (*route, call.layer.layer)  # Which `Feature` refuses, with the reason.
            return Feature(route, "preactivation", call.output_shape)
        return Feature(call.route, "output", call.output_shape)

    def _named(self, name: str) -> Call:
        if not isinstance(name, str):
            raise TypeError(f"`layer` must be a layer's name. Received: layer={name!r}")
        routes = {layer_tree.path_of(route): route for route in self._trace.routes[1:]}
        paths = layer_tree.matching_paths(name, routes)
        if len(paths) > 1:
            raise ValueError(
                f"Several layers have this name; give one of the paths {paths}. "
                f"Received: layer={name!r}"
            )
        if not paths:
            raise ValueError(
                f"The model has no such layer. {self._candidates(name)} Received: layer={name!r}"
            )
        layer = Feature(routes[paths[0]]).layer
        call = next((call for call in self._trace.calls if call.layer is layer), None)
        return self._run_once(call or Call(routes[paths[0]], 0, None))

    def _run_once(self, call: Call) -> Call:
        if (runs := self._trace.runs(call.layer)) != 1:
            raise ValueError(
                f"A regularized layer must run once in a forward pass, and this one runs {runs} "
                f"times. {self._candidates()} Received: layer={layer_tree.path_of(call.route)!r}"
            )
        return call

    def _candidates(self, misspelt: str = "") -> str:
        trace = self._trace
        calls = [c for c in trace.calls[:-1] if trace.runs(c.layer) == 1 and c.output is not None]
        paths = {layer_tree.path_of(call.route): call.layer.name for call in calls}
        if len(paths) <= _MOST_CANDIDATES:
            return f"The candidates are {list(paths)}."
        close = difflib.get_close_matches(misspelt.split("/")[-1], paths.values())
        shown = [path for path, name in paths.items() if name in close]
        shown += [path for path in list(paths)[-_MOST_CANDIDATES:] if path not in shown]
        return f"The {len(paths)} candidates include {shown}."


def _stepped(layer: keras.Layer) -> keras.Layer:
    return layer.layer if isinstance(layer, layers.TimeDistributed) else layer


def _head_width(layer: keras.Layer) -> int | None:
    """Returns the number of outputs of a layer that can be a head."""
    layer = _stepped(layer)
    if isinstance(layer, layers.Dense):
        return layer.units
    if isinstance(layer, _CONVOLUTIONS) and set(layer.kernel_size) == {1}:
        return layer.filters
    return None


def _has_matrix(layer: keras.Layer) -> bool:
    """Whether a layer mixes its features, so that the head can't lie before it."""
    if isinstance(layer, layer_tree.LOOPS):
        return any(len(weight.shape) > 1 for weight in layer.weights)
    is_side_branch = getattr(layer, "is_side_branch", False)
    return not is_side_branch and any(len(w.shape) > 1 for w in layer_tree.own_weights(layer))


def _is_separate_activation(call: Call) -> bool:
    """Whether a call is one of an activation layer that no other layer fuses."""
    is_fused = getattr(call.route[-2], "activation", None) is call.layer if call.route[1:] else True
    changes = call.input is not None and call.output is not call.input
    # A softmax inside a network is attention, which acts on no unit of its own.
    is_activation = isinstance(call.layer, _ACTIVATIONS) and type(call.layer) is not layers.Softmax
    return is_activation and changes and not is_fused


def _ends_in_activation(call: Call) -> bool:
    if isinstance(call.layer, layers.TimeDistributed):
        inner = call.layer.layer
        activation = getattr(inner, "activation", keras.activations.linear)
        return not isinstance(inner, _ACTIVATIONS) and activation is not keras.activations.linear
    return call.fuses_activation
