"""Regularizing a model that exists already."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras

from keras_fc.model.regularized_model import RegularizedModel
from keras_fc.model.stand_in import check_model
from keras_fc.numerics import check_strength
from keras_fc.parts import AdaptiveConsistency, Consistency, Contraction, Part
from keras_fc.parts.inside import regularizers_inside
from keras_fc.parts.label_consistent import LabelConsistent
from keras_fc.recipe import recipe


def regularize(
    model: keras.Model,
    *,
    parts: Sequence[Part] | None = None,
    contraction: float | Mapping[str, float] | None = None,
    consistency: float | LabelConsistent | Mapping[str, float | LabelConsistent] | None = None,
    layer: str | None = None,
    num_classes: int | None = None,
    output: str | int | None = None,
    stop_task_gradient: bool = False,
) -> RegularizedModel:
    """Puts the recipe, or the methods that you choose, on a built model.

    `model` keeps its config, and the result trains that model's own weights, in one forward pass
    a step. With a strength or `parts` given, nothing else is applied. `summary()` shows what is
    in use.

    The default feature is the input of the head (the last Dense or 1×1 convolution), before any
    dropout and reshapes. Contraction also steps back over one activation, fused or separate,
    but never through pooling.

    Args:
        model: A built Sequential, Functional or subclassed model.
        parts: The methods to apply, from `keras_fc.parts` or of your own. The default is
            `keras_fc.recipe()`, and `contraction` and `consistency` are short for such a list.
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
    >>> keras_fc.regularize(net).get_strengths()["consistency"]
    {'hidden': 30.0}
    >>> keras_fc.regularize(net, contraction=1.0).get_strengths()
    {'contraction': {'hidden': 1.0}}
    """
    check_model(model)
    if stop_task_gradient and consistency is None:
        raise ValueError(
            "`stop_task_gradient` needs a `consistency` strength. Received: consistency=None"
        )
    if parts is not None:
        if any(value is not None for value in (contraction, consistency, layer, num_classes)):
            raise ValueError(
                "With `parts`, give strengths, layers and `num_classes` to the parts themselves. "
                f"Received: contraction={contraction!r}, consistency={consistency!r}, "
                f"layer={layer!r}, num_classes={num_classes!r}"
            )
    elif contraction is None and consistency is None:
        parts = _recipe_for(model, layer, num_classes)
    else:
        contractions = _by_layer("contraction", contraction, layer)
        consistencies = _by_layer("consistency", consistency, layer)
        if layer is not None and layer not in (*contractions, *consistencies):
            raise ValueError(
                "`layer` has no effect where every strength is a dict by layer name. "
                f"Received: layer={layer!r}"
            )
        parts = [
            *(Contraction(strength, name) for name, strength in contractions.items()),
            *(
                Consistency(strength, name, stop_task_gradient, num_classes=num_classes)
                for name, strength in consistencies.items()
            ),
        ]
    return RegularizedModel(model, output, parts=parts)


def _recipe_for(model: keras.Model, layer: str | None, num_classes: int | None) -> list[Part]:
    is_plain = not isinstance(model, RegularizedModel)
    if is_plain and any(isinstance(x, LabelConsistent) for _, x in regularizers_inside(model)):
        raise ValueError(
            "The model has a `LabelConsistent` layer already, and the recipe would add a "
            f"second. Use `keras_fc.RegularizedModel(model)`. Received: model {model.name!r}"
        )
    parts = recipe()
    for part in parts:
        part.num_classes = num_classes
        if isinstance(part, AdaptiveConsistency):
            part.layer = layer
    return parts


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
