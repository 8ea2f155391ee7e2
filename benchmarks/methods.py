"""A way to regularize, written as text such as "dropout=0.5,label_smoothing=0.1"."""

import dataclasses
import math


@dataclasses.dataclass(frozen=True)
class Method:
    dropout: float = 0
    label_smoothing: float = 0
    weight_decay: float = 0
    contraction: float = 0
    consistency: float = 0
    recipe: bool = False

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
        if "recipe" in parts and {"contraction", "consistency"} & set(values):
            raise ValueError(f"The recipe sets its own strengths. Received: {text!r}")
        return cls(**values, recipe="recipe" in parts)

    def __str__(self) -> str:
        values = {name: value for name, value in dataclasses.asdict(self).items() if value}
        parts = [name if value is True else f"{name}={value:g}" for name, value in values.items()]
        return ",".join(parts) or "plain"
