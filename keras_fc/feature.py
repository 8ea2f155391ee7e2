"""A value inside a model, and how to read it during the model's own forward pass."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import keras

from keras_fc import layer_tree
from keras_fc.interception import Hook
from keras_fc.masks import mask_of, without_gradient
from keras_fc.numerics import Tensor

Point = Literal["input", "preactivation", "output"]


@dataclasses.dataclass
class Reading:
    """The value of a feature in one call of its layer."""

    value: Tensor
    mask: Tensor | None


def call_hook(layer: keras.Layer, handler: Callable[..., Any]) -> Hook:
    """Returns a hook on the method that computes the layer's output."""
    return Hook(layer, "quantized_call" if layer.quantization_mode else "call", handler)


def first_argument(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Returns the input of a layer's call."""
    return args[0] if args else next(iter(kwargs.values()), None)


@dataclasses.dataclass(frozen=True)
class Feature:
    """A layer's input, its value before a fused activation, or its output."""

    route: layer_tree.Route
    point: Point = "output"

    def __post_init__(self) -> None:
        if (loop := layer_tree.enclosing_loop(self.route)) is not None:
            raise ValueError(
                f"A layer inside a `{type(loop).__name__}` can't be regularized, because it runs "
                f"once a time step. Regularize {loop.name!r} itself, or apply the layer to the "
                f"whole sequence, as `Dense` allows. Received: layer {self.name!r}"
            )

    @property
    def layer(self) -> keras.Layer:
        return self.route[-1]

    @property
    def name(self) -> str:
        """The layer's path, such as "backbone/fc2"; for an input, such as "head:input"."""
        return layer_tree.path_of(self.route) + (":input" if self.point == "input" else "")

    def hooks(self, readings: list[Reading]) -> list[Hook]:
        """Returns hooks that append to `readings` whenever the layer runs."""
        preactivations = []

        def on_activation(activation: Callable, x: Tensor) -> Tensor:
            preactivations.append(x)
            return activation(x)

        def on_call(call: Callable, *args: Any, **kwargs: Any) -> Any:
            inputs = first_argument(args, kwargs)
            # Read first, because some layers remove their input's mask.
            input_mask = mask_of(inputs)
            if self.point == "input":
                readings.append(Reading(inputs, input_mask))
                return call(*args, **kwargs)
            outputs = call(*args, **kwargs)
            values = preactivations.pop() if self.point == "preactivation" else outputs
            masks = self._output_masks(inputs, kwargs.get("mask", input_mask), outputs)
            readings.extend(
                Reading(value, mask)
                for value, mask in zip(keras.tree.flatten(values), masks, strict=True)
                if keras.ops.is_tensor(value)
            )
            return outputs

        # A value that is read inside a rematerialized call has no gradient.
        hooks = [Hook(layer, "rematerialized_call", _without_remat) for layer in self.route]
        if self.point == "preactivation":
            hooks.append(Hook(self.layer, "activation", on_activation))
        return [*hooks, call_hook(self.layer, on_call)]

    def gradient_stops(self, readings: list[Reading]) -> list[Hook]:
        """Returns hooks that keep the gradient of later layers from passing the feature.

        Every reading keeps its gradient if these wrap the hooks on an output, and lie inside
        those on an input.
        """

        def on_call(call: Callable, *args: Any, **kwargs: Any) -> Any:
            if self.point != "input":
                return without_gradient(call(*args, **kwargs))
            if not args:
                args = (kwargs.pop(next(iter(kwargs))),)
            return call(without_gradient(args[0]), *args[1:], **kwargs)

        def on_activity(regularizer: Callable, stopped: Tensor) -> Tensor:
            return regularizer(readings[-1].value)

        hooks = [call_hook(self.layer, on_call)]
        if self.point != "input" and self.layer.activity_regularizer is not None:
            hooks.append(Hook(self.layer, "activity_regularizer", on_activity))
        return hooks

    def _output_masks(self, inputs: Any, input_mask: Any, outputs: Any) -> list[Tensor | None]:
        """Returns the masks that Keras is about to give the outputs."""
        masks = [mask_of(output) for output in keras.tree.flatten(outputs)]
        if self.layer.supports_masking and any(mask is None for mask in masks):
            computed = keras.tree.flatten(self.layer.compute_mask(inputs, input_mask))
            for index, mask in enumerate(computed[: len(masks)]):
                masks[index] = mask if masks[index] is None else masks[index]
        return masks

    def single(self, readings: list[Reading]) -> Reading:
        """Returns the one reading that a pass must have made."""
        if len(readings) != 1:
            raise ValueError(
                f"The layer {self.name!r} must give one tensor in a forward pass. "
                f"Received: {len(readings)} tensors"
            )
        return readings[0]

    def get_config(self) -> dict[str, Any]:
        return {"address": layer_tree.address_of(self.route), "point": self.point}

    @classmethod
    def from_config(cls, config: dict[str, Any], model: keras.Model) -> "Feature":
        return cls(layer_tree.route_at(model, config["address"]), config["point"])


def _without_remat(remat: Callable, call: Callable, *args: Any, **kwargs: Any) -> Callable:
    return call
