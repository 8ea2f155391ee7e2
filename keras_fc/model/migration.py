"""Reading what formats 1 to 3 stored."""

from typing import Any

import keras

from keras_fc.numerics import Shape

# The recipe of those formats, whatever the defaults are now.
_RECIPE = {"max_gradient": 1.5, "gate": 0, "ridge": 2e-4, "momentum": 0.9, "balanced": False}


def upgraded_config(config: dict[str, Any]) -> dict[str, Any]:
    """Returns a `RegularizedModel`'s config with a part for each of its terms."""
    parts = []
    for term in config.pop("terms"):
        shape: Shape = term["loss"].get("build_config", {}).get("input_shape", ())
        loss = upgraded_loss(term["loss"])
        if loss["class_name"] == "LabelConsistent":
            part = {"class_name": "Consistency", "registered_name": "keras_fc>Consistency"}
            loss = {**part, "module": "keras_fc", "config": {"strength": loss}}
        feature = {"address": term["address"], "point": term["point"], "shape": shape}
        parts.append({"part": loss, "features": [feature]})
    return {**config, "parts": parts}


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
    """Returns what a file of those formats has under `layers`, and nothing for any other file.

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
