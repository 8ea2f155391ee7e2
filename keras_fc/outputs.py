"""Finding the classifier's share of a model's outputs, labels, weights and losses."""

import dataclasses
import functools
import numbers
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_fc.forward_pass import Targets
from keras_fc.numerics import Tensor, widen

_MEANS_OVER_OUTPUTS = {
    *("binarycrossentropy", "binaryfocalcrossentropy", "hinge", "squaredhinge"),
    *("huber", "logcosh", "meanabsoluteerror", "meansquarederror", "poisson"),
}


@dataclasses.dataclass(frozen=True)
class ClassifierOutput:
    """One output of a model. Keras accepts lists by position, and dicts by key or layer name."""

    names: tuple[str, ...] = ()
    index: int | None = None

    @classmethod
    def of(cls, model: keras.Model, output: str | int | None) -> "ClassifierOutput":
        """Looks `output` up among the model's outputs."""
        choices = _choices(model)
        if not choices:  # A subclassed model shows its outputs only when it runs.
            if isinstance(output, str):
                return cls(names=(output,))
            return cls(index=output)
        if output is None and len(choices) == 1:
            return choices[0]
        for choice in choices:
            if output in (*choice.names, choice.index):
                return choice
        raise ValueError(
            "`output` must name the classifier's output, one of "
            f"{[choice.names[0] for choice in choices]}. Received: output={output!r}"
        )

    def pick(self, structure: Any) -> Any:
        """Returns this output's entry. Anything but a dict or a list serves all outputs."""
        if not isinstance(structure, Mapping | list | tuple):
            return structure
        if isinstance(structure, list | tuple) and all(map(_is_number, structure)):
            return np.asarray(structure)
        keys = list(structure) if isinstance(structure, Mapping) else range(len(structure))
        for key in (*self.names, self.index):
            if key in keys:
                return structure[key]  # type: ignore[index]
        if isinstance(structure, Mapping) and self.names and self.index is not None:
            return None  # Keras lets a dict leave an output out.
        if len(keys) == 1 and not self.names and self.index is None:
            return structure[keys[0]]
        asked = self.names[0] if self.names else self.index
        raise ValueError(
            f"`output` must name the classifier's output, one of {list(keys)}. "
            f"Received: output={asked!r}"
        )

    def targets(self, labels: Any, sample_weight: Any, loss: Any) -> Targets:
        """Returns this output's labels, weighted and skipped as its `loss` treats them."""
        settings = _settings(self.pick(loss))
        labels, weights = self.pick(labels), self.pick(sample_weight)
        ignore_class = settings.get("ignore_class")
        if weights is not None and settings.get("reduction") == "mean_with_sample_weight":
            weights = _with_mean_one(weights, labels, ignore_class)
        shape: Any = getattr(labels, "shape", ())
        is_mean = len(shape) == 2 and _name_of(self.pick(loss)) in _MEANS_OVER_OUTPUTS
        return Targets(labels, weights, ignore_class, (shape[1] or 1) if is_mean else 1)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Number)


def _choices(model: keras.Model) -> list[ClassifierOutput]:
    layer_names = getattr(model, "output_names", None)
    if not layer_names:
        return []
    keys = sorted(model.output) if isinstance(model.output, Mapping) else layer_names
    return [
        ClassifierOutput(names, index)
        for index, names in enumerate(zip(keys, layer_names, strict=False))
    ]


def _name_of(loss: Any) -> str:
    """Returns one name for a loss, whether it is given as text, a function or an object."""
    loss = keras.losses.get(loss) if isinstance(loss, str) else getattr(loss, "func", loss)
    return getattr(loss, "__name__", type(loss).__name__).replace("_", "").lower()


def _settings(loss: Any) -> Mapping[str, Any]:
    if isinstance(loss, functools.partial):
        return loss.keywords
    return loss.get_config() if isinstance(loss, keras.losses.Loss) else {}


def _with_mean_one(weights: Tensor, labels: Tensor, ignore_class: int | None) -> Tensor:
    weights = widen(weights)
    counted = ops.ones_like(weights)
    if ignore_class is not None:
        labelled = ops.reshape(ops.not_equal(labels, ignore_class), ops.shape(weights))
        counted = ops.cast(labelled, weights.dtype)
    return weights * ops.divide_no_nan(ops.sum(counted), ops.sum(weights * counted))
