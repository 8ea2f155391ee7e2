"""A model that returns a regularized feature."""

from typing import Any

import keras

from keras_fc import layer_tree
from keras_fc.feature import Feature, Reading
from keras_fc.feature_search import FeatureSearch
from keras_fc.interception import intercepting
from keras_fc.label_consistent import LabelConsistent
from keras_fc.numerics import Tensor
from keras_fc.regularized_model import RegularizedModel
from keras_fc.stand_in import StandIn, check_model, load_inner_model
from keras_fc.terms import Term, terms_inside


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
        terms, model = list(model.terms), model.model
    else:
        terms = terms_inside(model)
    term = _choose(terms, layer)
    if term is None:
        feature, _ = FeatureSearch(model).find(layer, before_activation=False)
        return FeatureExtractor(model, feature)
    mapping = term.loss if transformed and isinstance(term.loss, LabelConsistent) else None
    return FeatureExtractor(model, term.feature, mapping)


def _choose(terms: list[Term], layer: str | None) -> Term | None:
    if layer is not None:
        paths = layer_tree.matching_paths(layer, {term.feature.name for term in terms})
        terms = [term for term in terms if term.feature.name in paths]
    terms = [term for term in terms if term.kind == "consistency"] or terms
    names = sorted({term.feature.name for term in terms})
    if len(names) > 1:
        raise ValueError(
            f"`layer` must choose among the regularized layers {names}. Received: layer={layer!r}"
        )
    return terms[0] if terms else None


@keras.saving.register_keras_serializable(package="keras_fc")
class FeatureExtractor(StandIn):
    """Runs `model` and returns `feature`, through the `A` of `mapping` if there is one."""

    predicts_as_model = False

    def __init__(
        self,
        model: keras.Model,
        feature: Feature,
        mapping: LabelConsistent | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, **kwargs)
        self.feature = feature
        self.mapping = mapping

    def call(self, inputs: Any) -> Tensor:
        readings: list[Reading] = []
        with intercepting(self.feature.hooks(readings)):
            self.model(inputs, training=False)
        reading = self.feature.single(readings)
        if self.mapping is None:
            return reading.value
        return self.mapping.transform(reading.value, reading.mask)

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
            mapping = keras.saving.deserialize_keras_object(config["mapping"], custom_objects)
        return cls(model, feature, mapping, name=config["name"])
