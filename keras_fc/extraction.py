"""A model that returns a regularized feature."""

from typing import Any

import keras

from keras_fc.features import layer_tree
from keras_fc.features.feature import Feature, read_features
from keras_fc.features.network import Network
from keras_fc.model import saving
from keras_fc.model.regularized_model import RegularizedModel
from keras_fc.model.stand_in import StandIn, check_model, load_inner_model
from keras_fc.numerics import Tensor
from keras_fc.parts.inside import as_part, regularizers_inside
from keras_fc.parts.part import Part, overrides


def feature_extractor(
    model: keras.Model, layer: str | None = None, transformed: bool = True
) -> keras.Model:
    """Returns a model from the inputs of `model` to its label-consistent code `A x`.

    Where there is no `A`, or `transformed` is false, it returns the regularized feature itself.
    On a model with no regularizer that is the input of the head, so runs can be compared. The
    extractor shares the weights of `model`.

    Args:
        model: A `RegularizedModel`, or any built model.
        layer: The name of a regularized layer, where there are several, or of any other layer.
        transformed: Whether to apply `A`.

    Example:

    >>> net = keras.Sequential([
    ...     keras.Input((4,)), keras.layers.Dense(16, activation="relu"), keras.layers.Dense(3)
    ... ])
    >>> model = keras_fc.regularize(net, consistency=keras_fc.LabelConsistent(3, units=6))
    >>> keras_fc.feature_extractor(model).predict(np.ones((5, 4)), verbose=0).shape
    (5, 6)
    """
    check_model(model)
    if isinstance(model, RegularizedModel):
        parts, model = list(model.parts), model.model
    else:
        parts = [as_part(*found) for found in regularizers_inside(model)]
    part = _choose([p for p in parts if overrides(p, "loss") and len(p.features) == 1], layer)
    if part is None:
        return FeatureExtractor(model, Network(model).feature(layer))
    return FeatureExtractor(model, part.features[0], _mapping(part) if transformed else None)


def _mapping(part: Part) -> keras.Layer | None:
    """Returns the layer that holds a part's `A`, if it has one."""
    layer = getattr(part, "mapping", part)
    return layer if hasattr(layer, "encode") else None


def _choose(parts: list[Part], layer: str | None) -> Part | None:
    if layer is not None:
        paths = layer_tree.matching_paths(layer, {part.features[0].name for part in parts})
        parts = [part for part in parts if part.features[0].name in paths]
    parts = [part for part in parts if _mapping(part) is not None] or parts
    names = sorted({part.features[0].name for part in parts})
    if len(names) > 1:
        raise ValueError(
            f"`layer` must choose among the regularized layers {names}. Received: layer={layer!r}"
        )
    return parts[0] if parts else None


@keras.saving.register_keras_serializable(package="keras_fc")
class FeatureExtractor(StandIn):
    """Runs `model` and returns `feature`, through the `A` of `mapping` if there is one."""

    predicts_as_model = False

    def __init__(
        self,
        model: keras.Model,
        feature: Feature,
        mapping: keras.Layer | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, **kwargs)
        self.feature = feature
        self.mapping = mapping

    def call(self, inputs: Any) -> Tensor:
        (reading,), _ = read_features(self.model, [self.feature], inputs)
        if self.mapping is None:
            return reading.value
        return self.mapping.encode(reading.value, reading.mask)

    def get_config(self) -> dict[str, Any]:
        config = {**super().get_config(), "feature": self.feature.get_config()}
        if self.mapping is self.feature.layer:
            return {**config, "mapping": "layer"}
        return {**config, "mapping": keras.saving.serialize_keras_object(self.mapping)}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "FeatureExtractor":
        model = load_inner_model(config["model"], custom_objects)
        feature = Feature.from_config(config["feature"], model)
        if config["mapping"] == "layer":
            mapping = feature.layer
        else:
            saved = config["mapping"] and saving.upgraded_loss(config["mapping"])
            mapping = keras.saving.deserialize_keras_object(saved, custom_objects)
        return cls(model, feature, mapping, name=config["name"])
