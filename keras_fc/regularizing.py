"""Regularizing a model that exists already."""

from collections.abc import Mapping
from typing import Any

import keras

from keras_fc.adaptive_consistency import AdaptiveConsistency
from keras_fc.feature_search import FeatureSearch
from keras_fc.label_consistent import LabelConsistent
from keras_fc.loss_term import Contraction
from keras_fc.numerics import check_strength, wide_dtype
from keras_fc.regularized_model import RegularizedModel, refuse_wrapped
from keras_fc.stand_in import check_model
from keras_fc.terms import Term, terms_inside


def regularize(
    model: keras.Model,
    *,
    contraction: float | Mapping[str, float] | None = None,
    consistency: float | LabelConsistent | Mapping[str, float | LabelConsistent] | None = None,
    layer: str | None = None,
    num_classes: int | None = None,
    output: str | int | None = None,
    stop_task_gradient: bool = False,
) -> RegularizedModel:
    """Puts feature contraction, label consistency or both on a built model.

    `model` keeps its config, and the result trains that model's own weights, in one forward pass
    a step. With a strength given, the other loss is off. With neither, the recipe applies: label
    consistency that sets its own strength in each step, and logs it as `consistency_strength`.
    `get_strengths()` and `summary()` show what is in use; for the recipe, its upper limit.

    The default feature is the input of the head (the last Dense or 1×1 convolution), before any
    dropout and reshapes. Contraction also steps back over one activation, fused or separate,
    but never through pooling.

    Args:
        model: A built Sequential, Functional or subclassed model.
        contraction: The strength of feature contraction, or a dict of them by layer name.
        consistency: The strength of label consistency, a `LabelConsistent` that you have
            configured, or a dict of either by layer name.
        layer: The layer whose output to regularize, such as `"fc2"` or `"backbone/fc2"`.
            Contraction acts before that layer's own activation, and consistency after it.
        num_classes: The number of classes. The default is the width of the head.
        output: The name or position of the classifier's output, where there are several.
        stop_task_gradient: Whether to keep the task's loss from training the layers up to the
            label-consistent feature, as LCNN-1 does. It still trains the head. This needs a
            `consistency` strength.

    Returns:
        An uncompiled `RegularizedModel`.

    Example:

    >>> net = keras.Sequential([
    ...     keras.Input((4,)),
    ...     keras.layers.Dense(16, activation="relu", name="hidden"),
    ...     keras.layers.Dropout(0.5),
    ...     keras.layers.Dense(3, activation="softmax"),
    ... ])
    >>> keras_fc.regularize(net).get_strengths()
    {'consistency': {'hidden': 30.0}}
    >>> keras_fc.regularize(net, contraction=1.0).get_strengths()
    {'contraction': {'hidden': 1.0}}
    """
    check_model(model)
    refuse_wrapped(model)
    is_recipe = contraction is None and consistency is None
    if is_recipe and any(term.kind == "consistency" for term in terms_inside(model)):
        raise ValueError(
            "The model has a `LabelConsistent` layer already, and the recipe would add a "
            f"second. Use `keras_fc.RegularizedModel(model)`. Received: model {model.name!r}"
        )
    contractions = _by_layer("contraction", contraction, layer)
    consistencies = {layer: None} if is_recipe else _by_layer("consistency", consistency, layer)
    if layer is not None and layer not in (*contractions, *consistencies):
        raise ValueError(
            "`layer` has no effect where every strength is a dict by layer name. "
            f"Received: layer={layer!r}"
        )
    strengths = consistencies.values()
    if stop_task_gradient and (
        consistency is None
        or any(isinstance(s, LabelConsistent) and not s.stop_task_gradient for s in strengths)
    ):
        raise ValueError(
            "`stop_task_gradient` needs a `consistency` strength; a `LabelConsistent` takes the "
            f"argument itself. Received: consistency={consistency!r}"
        )

    search = FeatureSearch(model, output)
    dtype = wide_dtype(model.variable_dtype)
    terms = []
    for name, strength in contractions.items():
        feature, _ = search.find(name, before_activation=True)
        terms.append(Term(feature, Contraction(strength, dtype=dtype)))
    for name, loss in consistencies.items():
        feature, shape = search.find(name, before_activation=False)
        if not isinstance(loss, LabelConsistent):
            classes = search.num_classes() if num_classes is None else num_classes
            if loss is None:
                loss = AdaptiveConsistency(classes, dtype=dtype)
            else:
                loss = LabelConsistent(
                    classes, loss, stop_task_gradient=stop_task_gradient, dtype=dtype
                )
        elif num_classes not in (None, loss.num_classes):
            raise ValueError(
                f"`num_classes` must match the {loss.num_classes} of the `LabelConsistent`. "
                f"Received: num_classes={num_classes!r}"
            )
        if not loss.built:
            loss.build((None, *shape[1:]))
        terms.append(Term(feature, loss))

    names = [(term.kind, term.name) for term in terms]
    if len(set(names)) < len(names):
        raise ValueError(f"Each layer may have each loss once. Received: {names}")
    return RegularizedModel(model, output, terms=terms)


def _by_layer(argument: str, value: Any, layer: str | None) -> dict[str | None, Any]:
    """Returns checked strengths by layer name, where `None` is the default feature."""
    if value is None:
        return {}
    by_layer = dict(value) if isinstance(value, Mapping) else {layer: value}
    if not by_layer:
        raise ValueError(f"`{argument}` must name at least one layer. Received: {argument}={{}}")
    for strength in by_layer.values():
        if not (argument == "consistency" and isinstance(strength, LabelConsistent)):
            check_strength(strength, argument)
    return by_layer
