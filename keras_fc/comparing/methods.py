"""The methods to compare: functions from a model to a model."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import keras

from keras_fc.comparing.alternatives import (
    HeadDropout,
    InputSelection,
    LabelSmoothing,
    LogitContraction,
)
from keras_fc.numerics import check_strength
from keras_fc.recipe import recipe
from keras_fc.regularizing import regularize

Method = Callable[[keras.Model], keras.Model]


def plain(model: keras.Model) -> keras.Model:
    """Leaves the model as it is."""
    return model


def default_methods() -> dict[str, Method]:
    """Returns what `compare` tries unless it is told otherwise, as a dict to extend or shorten."""
    return {
        "plain": plain,
        "recipe": regularize,
        "dropout": lambda model: regularize(model, parts=[HeadDropout(0.5)]),
        "label smoothing": lambda model: regularize(model, parts=[LabelSmoothing(0.1)]),
        "logit contraction": lambda model: regularize(model, parts=[LogitContraction(1.0)]),
        "recipe+selection": lambda model: regularize(model, parts=[*recipe(), InputSelection()]),
    }


def ladder(
    *,
    contraction: float | Iterable[float] | None = None,
    consistency: float | Iterable[float] | None = None,
    **options: Any,
) -> dict[str, Method]:
    """Returns `methods` for `compare`: the plain model, and one for each strength.

    Args:
        contraction: The strengths of feature contraction to try.
        consistency: The strengths of label consistency. With both, every pair is tried.
        **options: Other arguments of `regularize`, such as `layer`.

    Example:

    >>> list(keras_fc.ladder(contraction=[0.1, 1, 10], layer="fc2"))
    ['plain', 'contraction=0.1', 'contraction=1', 'contraction=10']
    """
    given = {"contraction": contraction, "consistency": consistency}
    lists = {name: _strengths(name, values) for name, values in given.items() if values is not None}
    if not lists or not all(lists.values()):
        raise ValueError(f"A ladder needs at least one strength of each loss. Received: {given}")
    methods: dict[str, Method] = {"plain": plain}
    for values in itertools.product(*lists.values()):
        strengths: dict[str, Any] = dict(zip(lists, values, strict=True))
        name = ", ".join(f"{loss}={strength:g}" for loss, strength in strengths.items())
        methods[name] = functools.partial(regularize, **strengths, **options)
    return methods


def _strengths(name: str, values: Any) -> list[float]:
    values = values if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    return [check_strength(value, name) for value in values]
