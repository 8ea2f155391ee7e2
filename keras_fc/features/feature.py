"""A value inside a model, and how to read it during the model's own forward pass."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal

import keras
from keras import tree

from keras_fc.features import layer_tree
from keras_fc.features.interception import Hook, intercepting, unpatched
from keras_fc.features.masks import changed, mask_of
from keras_fc.numerics import Shape, Tensor

Point = Literal["input", "preactivation", "output"]


@dataclasses.dataclass
class Reading:
    """The value of a feature in one call of its layer."""

    value: Tensor
    mask: Tensor | None
    # The labels that the call brought itself, if any.
    targets: Any = None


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
    shape: Shape = dataclasses.field(default=(), compare=False)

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
                for value, mask in zip(tree.flatten(values), masks, strict=True)
                if keras.ops.is_tensor(value)
            )
            return outputs

        hooks = self.without_remat()
        if self.point == "preactivation":
            hooks.append(Hook(self.layer, "activation", on_activation))
        return [*hooks, call_hook(self.layer, on_call)]

    def changes(self, change: Callable[[Tensor], Tensor]) -> list[Hook]:
        """Returns hooks that hand later layers `change(value)` in place of the feature."""
        originals: dict[int, Tensor] = {}

        def on_activation(activation: Callable, x: Tensor) -> Tensor:
            return activation(change(x))

        def on_input(call: Callable, *args: Any, **kwargs: Any) -> Any:
            if not args:
                args = (kwargs.pop(next(iter(kwargs))),)
            return call(changed(args[0], change), *args[1:], **kwargs)

        def on_output(call: Callable, *args: Any, **kwargs: Any) -> Any:
            before = call(*args, **kwargs)
            after = tree.map_structure(lambda x: changed(x, change), before)
            originals.update(zip(map(id, tree.flatten(after)), tree.flatten(before), strict=True))
            return after

        def on_activity(regularizer: Callable, output: Tensor) -> Tensor:
            return regularizer(originals.get(id(output), output))

        hooks = self.without_remat()
        if self.point == "preactivation":
            return [*hooks, Hook(self.layer, "activation", on_activation)]
        if self.point == "input":
            return [*hooks, call_hook(self.layer, on_input)]
        if unpatched(self.layer, "activity_regularizer") is not None:
            hooks.append(Hook(self.layer, "activity_regularizer", on_activity))
        return [*hooks, call_hook(self.layer, on_output)]

    def without_remat(self) -> list[Hook]:
        """Returns hooks that lift rematerialization, inside which a reading has no gradient."""
        return [Hook(layer, "rematerialized_call", _call_directly) for layer in self.route]

    def _output_masks(self, inputs: Any, input_mask: Any, outputs: Any) -> list[Tensor | None]:
        """Returns the masks that Keras is about to give the outputs."""
        masks = [mask_of(output) for output in tree.flatten(outputs)]
        if self.layer.supports_masking and any(mask is None for mask in masks):
            computed = tree.flatten(self.layer.compute_mask(inputs, input_mask))
            for index, mask in enumerate(computed[: len(masks)]):
                masks[index] = mask if masks[index] is None else masks[index]
        return masks

    def get_config(self) -> dict[str, Any]:
        address = layer_tree.address_of(self.route)
        return {"address": address, "point": self.point, "shape": list(self.shape)}

    @classmethod
    def from_config(cls, config: dict[str, Any], model: keras.Model) -> "Feature":
        route = layer_tree.route_at(model, config["address"])
        return cls(route, config["point"], tuple(config.get("shape", ())))


def read_features(
    model: keras.Model, features: Sequence[Feature], inputs: Any
) -> tuple[list[Reading], Any]:
    """Runs `model` as `predict` does, and returns a reading of each feature and the outputs."""
    readings: dict[Feature, list[Reading]] = {feature: [] for feature in features}
    with intercepting([hook for f, found in readings.items() for hook in f.hooks(found)]):
        outputs = model(inputs, training=False)
    for feature, found in readings.items():
        if len(found) != 1:
            raise ValueError(
                f"The layer {feature.name!r} must give one tensor in a forward pass. "
                f"Received: {len(found)} tensors"
            )
    return [readings[feature][0] for feature in features], outputs


def _call_directly(remat: Callable, call: Callable, *args: Any, **kwargs: Any) -> Callable:
    return call
