"""A way to regularize, written as text such as "dropout=0.5,label_smoothing=0.1"."""

import dataclasses
import math

_EXCLUSIVE = (
    {"recipe", "consistency", "consistency_alone"},
    {"recipe", "contraction", "logit_contraction", "relu_contraction"},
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

    @classmethod
    def parse(cls, text: str) -> "Method":
        names = [field.name for field in dataclasses.fields(cls) if field.type is float]
        parts = [part.strip() for part in text.split(",") if part.strip() != "plain"]
        values = {}
        for name, _, value in (part.partition("=") for part in parts if part != "recipe"):
            if name not in names or not 0 <= float(value or "nan") < math.inf:
                raise ValueError(
                    f"A method is plain, recipe, or NAME=NUMBER for any of {names}, joined by "
                    f"commas. Received: {text!r}"
                )
            values[name] = float(value)
        for group in _EXCLUSIVE:
            if len(group & {*values, *parts}) > 1:
                raise ValueError(f"A method takes one of {sorted(group)}. Received: {text!r}")
        return cls(**values, recipe="recipe" in parts)

    def __str__(self) -> str:
        values = {name: value for name, value in dataclasses.asdict(self).items() if value}
        parts = [name if value is True else f"{name}={value:g}" for name, value in values.items()]
        return ",".join(parts) or "plain"
