"""Picking the classification output among a model's outputs, labels, weights and losses."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import keras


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


def _choices(model: keras.Model) -> list[ClassifierOutput]:
    layer_names = getattr(model, "output_names", None)
    if not layer_names:
        return []
    keys = sorted(model.output) if isinstance(model.output, Mapping) else layer_names
    return [
        ClassifierOutput(names, index)
        for index, names in enumerate(zip(keys, layer_names, strict=False))
    ]
