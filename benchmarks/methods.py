"""A way to regularize, written as text such as "dropout=0.5,label_smoothing=0.1"."""

import dataclasses
import math
from typing import Any

import keras_fc

_EXCLUSIVE = (
    {"recipe", "consistency", "consistency_alone"},
    {"recipe", "logit_contraction", "relu_contraction"},
    {"contraction", "logit_contraction", "relu_contraction"},
    {"kernel_term", "cross_term", "bias_term"},
)


@dataclasses.dataclass(frozen=True)
class Method:
    dropout: float = 0
    label_smoothing: float = 0
    weight_decay: float = 0
    contraction: float = 0
    consistency: float = 0
    recipe: bool = False
    # The papers' weight decay, which is a term of the loss; `weight_decay` is the optimizer's.
    l2: float = 0
    # Contraction at other places, and each term of Li and Maki's equation 6.
    logit_contraction: float = 0
    relu_contraction: float = 0
    kernel_term: float = 0
    cross_term: float = 0
    bias_term: float = 0
    # LCNN-1: consistency at this strength, with the task's gradient stopped at the feature.
    consistency_alone: float = 0
    # Keras's `use_ema`, over this share of the steps, and images moved by up to so many pixels.
    ema: float = 0
    shift: float = 0
    # A factor on the workload's rate, and a phase for the head alone, as a share of the steps.
    rate: float = 0
    head_first: float = 0
    # The optimizer's epsilon, where it isn't Keras's.
    epsilon: float = 0
    # In place of training: scikit-learn's logistic regression on the feature, with this C.
    logistic: float = 0
    # Names of parts that are taken out of the recipe.
    without: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "Method":
        numbers = [field.name for field in dataclasses.fields(cls) if field.type is float]
        values: dict[str, Any] = {}
        for setting in filter("plain".__ne__, map(str.strip, text.split(","))):
            name, _, value = setting.partition("=")
            if setting == "recipe":
                values[name] = True
            elif name == "without" and "recipe" in values:
                values[name] = tuple(sorted({*values.get(name, ()), *value.split("+")}))
            elif name in numbers and 0 <= float(value or "nan") < math.inf:
                values[name] = float(value)
            else:
                raise ValueError(
                    f"A method is plain, recipe, NAME=NUMBER for any of {numbers}, or without=PART "
                    f"after recipe, joined by commas. Received: {text!r}"
                )
        for group in _EXCLUSIVE:
            if len(group & {*values}) > 1:
                raise ValueError(f"A method takes one of {sorted(group)}. Received: {text!r}")
        return cls(**values)

    def __str__(self) -> str:
        def setting(name: str, value: Any) -> str:
            if isinstance(value, tuple):
                return f"{name}={'+'.join(value)}"
            return name if value is True else f"{name}={value:g}"

        return ",".join(setting(*pair) for pair in vars(self).items() if pair[1]) or "plain"

    def __or__(self, other: "Method") -> "Method":
        return dataclasses.replace(self, **{name: v for name, v in vars(other).items() if v})

    def parts(self) -> list[keras_fc.parts.Part]:
        """Returns fresh parts for `regularize`; none unless the method has the recipe."""
        parts = keras_fc.recipe() if self.recipe else []
        if self.recipe and self.contraction:
            parts.append(keras_fc.parts.Contraction(self.contraction))
        names = [part.name for part in parts]
        if not set(self.without) <= set(names):
            raise ValueError(f"without= takes parts among {names}. Received: {str(self)!r}")
        return [part for part in parts if part.name not in self.without]


PLAIN, RECIPE = Method(), Method(recipe=True)
