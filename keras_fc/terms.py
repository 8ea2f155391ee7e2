"""The loss terms of a model."""

import dataclasses
from collections.abc import Mapping, Sequence

import keras

from keras_fc import layer_tree
from keras_fc.adaptive_consistency import AdaptiveConsistency
from keras_fc.feature import Feature
from keras_fc.feature_contraction import FeatureContraction
from keras_fc.interception import unpatched
from keras_fc.label_consistent import LabelConsistent
from keras_fc.loss_term import Contraction
from keras_fc.numerics import check_strength

KINDS = ("contraction", "consistency")

Strengths = float | Mapping[str, float] | None


@dataclasses.dataclass(frozen=True)
class Term:
    """One loss on one feature."""

    feature: Feature
    loss: FeatureContraction | Contraction | LabelConsistent

    @property
    def kind(self) -> str:
        return "consistency" if isinstance(self.loss, LabelConsistent) else "contraction"

    @property
    def is_drop_in(self) -> bool:
        return isinstance(self.loss, FeatureContraction)

    @property
    def is_recipe(self) -> bool:
        return isinstance(self.loss, AdaptiveConsistency)

    @property
    def stops_task_gradient(self) -> bool:
        return isinstance(self.loss, LabelConsistent) and self.loss.stop_task_gradient

    @property
    def is_attached(self) -> bool:
        """Whether the loss was put on from outside, and is no part of the model itself."""
        return not self.is_drop_in and self.loss is not self.feature.layer

    @property
    def name(self) -> str:
        return self.feature.name + (":activity_regularizer" if self.is_drop_in else "")

    def describe(self) -> str:
        """Returns the term's line in a summary."""
        place = ", before its activation" if self.feature.point == "preactivation" else ""
        strength = f"{'set in training, up to ' if self.is_recipe else ''}{self.loss.strength:g}"
        line = f"{self.kind.capitalize()} at {self.name}{place}: strength {strength}"
        if isinstance(self.loss, LabelConsistent) and self.loss.built:
            line += f", {self.loss.num_classes} classes, A of shape {self.loss.kernel.shape}"
        return line + (", the task's gradient stopped" if self.stops_task_gradient else "")


def terms_inside(model: keras.Model) -> list[Term]:
    """Returns a term for each drop-in regularizer and `LabelConsistent` layer of `model`."""
    terms = []
    for route in layer_tree.walk(model):
        regularizer = unpatched(route[-1], "activity_regularizer")
        if isinstance(regularizer, FeatureContraction):
            terms.append(Term(Feature(route), regularizer))
        if isinstance(route[-1], LabelConsistent):
            terms.append(Term(Feature(route), route[-1]))
    return terms


def count_keras_penalties(model: keras.Model) -> int:
    """Returns how many of the layers' losses come from regularizers that are no terms."""
    layers = [route[-1] for route in layer_tree.walk(model)]
    regularizers = [unpatched(layer, "activity_regularizer") for layer in layers]
    regularizers += [weight.regularizer for weight in model.trainable_weights]
    return sum(not isinstance(x, FeatureContraction | None) for x in regularizers)


def change_strengths(terms: Sequence[Term], by_kind: Mapping[str, Strengths]) -> None:
    """Sets all of the strengths or, if any is refused, none."""
    changes = []
    for kind, strengths in by_kind.items():
        if strengths is None:
            continue
        known = {term.name: term for term in terms if term.kind == kind}
        named = strengths if isinstance(strengths, Mapping) else dict.fromkeys(known, strengths)
        matches = {name: layer_tree.matching_paths(name, known) for name in named}
        if not known or any(len(paths) != 1 for paths in matches.values()):
            raise ValueError(
                f"`{kind}` must address layers that have this loss: {list(known)}. "
                f"Received: {kind}={strengths!r}"
            )
        for name, (path,) in matches.items():
            changes.append((known[path], check_strength(named[name], kind)))
    # A drop-in refuses any change, so it goes first.
    for term, strength in sorted(changes, key=lambda change: not change[0].is_drop_in):
        term.loss.strength = strength
