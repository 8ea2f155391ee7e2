"""Saving the parts' weights, and reading the files of earlier releases."""

import collections
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from keras_fc import parts as built_in
from keras_fc.numerics import Shape
from keras_fc.parts.part import Part

_OWN_PARTS = {*built_in.__all__, "Anchor"}
# The recipe of formats 1 to 3, whatever the defaults are now.
_RECIPE = {"max_gradient": 1.5, "gate": 0, "ridge": 2e-4, "momentum": 0.9, "balanced": False}


class PartStore(keras.layers.Layer):
    """Saves the parts' weights by class and position. A part that a file lacks keeps its own."""

    def __init__(self, parts: Sequence[Part]) -> None:
        super().__init__(name="parts")
        self._parts = lambda: parts  # So that Keras does not save them as sublayers too.

    def _keyed_parts(self) -> Iterator[tuple[str, Part]]:
        counts: collections.Counter[str] = collections.Counter()
        for part in self._parts():
            kind = type(part).__name__
            yield f"{kind}.{counts[kind]}", part
            counts[kind] += 1

    def save_own_variables(self, store: Any) -> None:
        for key, part in self._keyed_parts():
            for index, weight in enumerate(part.variables):
                store[f"{key}.{index}"] = weight

    def load_own_variables(self, store: Any) -> None:
        counts = collections.Counter(name.rpartition(".")[0] for name in list(store.keys()))
        stored = {key: [store[f"{key}.{n}"] for n in range(count)] for key, count in counts.items()}
        parts = dict(self._keyed_parts())
        for key in sorted(stored.keys() - parts.keys()):
            if (kind := key.rpartition(".")[0]) in _OWN_PARTS:
                continue
            # A user's class may have been renamed since the file was saved.
            shapes = [tuple(value.shape) for value in stored[key]]
            matches = (
                other
                for other, part in parts.items()
                if other not in stored
                and type(part).__name__ not in _OWN_PARTS
                and [tuple(weight.shape) for weight in part.variables] == shapes
            )
            if match := next(matches, None):
                stored[match] = stored[key]
                outcome = f"They were loaded into its `{type(parts[match]).__name__}`, which fits."
            else:
                outcome = "No part has weights of their shapes, so they were not loaded."
            warnings.warn(
                f"The file has the weights of a part of class `{kind}`, which the model lacks. "
                + outcome,
                stacklevel=2,
            )
        for key, part in parts.items():
            for weight, value in zip(part.variables, stored.get(key, ()), strict=False):
                weight.assign(value)


def upgraded_config(config: dict[str, Any], version: int) -> dict[str, Any]:
    """Returns the config of a `RegularizedModel` in today's format."""
    parts = config["parts"] if version >= 4 else map(_part_of_term, config["terms"])
    # Format 4's anchor held a copy of the head, and nothing that the model has learned.
    kept = [entry for entry in parts if entry["part"]["registered_name"] != "keras_fc>Anchor"]
    for part in (entry["part"] for entry in kept):
        if part["registered_name"] == "keras_fc>SolvedHead":
            part["config"] = {"min_gain": 0, "regrowth_steps": 0} | part["config"]
    return {**config, "parts": kept}


def _part_of_term(term: dict[str, Any]) -> dict[str, Any]:
    shape: Shape = term["loss"].get("build_config", {}).get("input_shape", ())
    loss = upgraded_loss(term["loss"])
    if loss["class_name"] == "LabelConsistent":
        part = {"class_name": "Consistency", "registered_name": "keras_fc>Consistency"}
        loss = {**part, "module": "keras_fc", "config": {"strength": loss}}
    feature = {"address": term["address"], "point": term["point"], "shape": shape}
    return {"part": loss, "features": [feature]}


def upgraded_loss(loss: dict[str, Any]) -> dict[str, Any]:
    """Returns the serialized loss of a term, or of an extractor, with today's arguments."""
    config = loss["config"]
    if loss["class_name"] == "Contraction":
        return {**loss, "config": {**config, "name": "contraction"}}
    if loss["class_name"] == "AdaptiveConsistency" and "ignore_class" in config:
        kept = {key: config[key] for key in ("strength", "num_classes", "dtype")}
        return {**loss, "config": {**kept, **_RECIPE}}
    return loss


def stored_layers(wrapper: keras.Model, store: Any) -> tuple[keras.Layer, ...]:
    """Returns what a file of format 1 to 3 has under `layers`, and nothing for any other file.

    There it has the whole model and each loss, where others have the model's own layers.
    """
    file = getattr(store, "h5_file", {})
    group = file.get(f"{getattr(store, '_h5_entry_path', '')}/layers", {}) if file else {}
    names = {name.replace("_", "") for name in group}
    # A model may hold one of its own class, so follow those down: the file must have one more.
    kind, layer = type(wrapper.model).__name__, wrapper.model
    while layer is not None:
        found = next((name for name in group if name.replace("_", "") == kind.lower()), None)
        if found is None:
            return ()
        group = group[found].get("layers", {})
        layer = next((child for child in layer.layers if type(child).__name__ == kind), None)
    losses = [getattr(part, "mapping", part) for part in wrapper.attached_parts]
    return (wrapper.model, *(loss for loss in losses if type(loss).__name__.lower() in names))
