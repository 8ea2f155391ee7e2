"""The options of a fine-tuning run, and their defaults."""

import dataclasses
import math
import numbers
from collections.abc import Callable
from pathlib import Path
from typing import Any

from keras_fc.vision.data.preparation import FRAMINGS
from keras_fc.vision.hardware import fastest_precision
from keras_fc.vision.training.backbones import APPLICATIONS, Backbone

DEFAULT_NETWORK = "hf://facebook/dinov2-small"
DEFAULT_MINUTES = 20
OPTIMIZERS = ("sgd", "rmsprop", "adam")
PRECISIONS = ("float32", "mixed_float16", "mixed_bfloat16", "float16", "bfloat16", "float64")
REGULARIZERS = ("weight_decay", "dropout", "contraction", "consistency")
# Li and Maki's Table 4, for Flowers-102. The consistency is this project's choice.
TABLE_4: dict[str, dict[str, Any]] = {
    "vgg": {
        "optimizer": "sgd",
        "learning_rate": 1e-3,
        "batch_size": 64,
        "head_epochs": 0,
        "epochs": 1000,
        "weight_decay": 5e-4,
        "dropout": 0.5,
        "contraction": 1e-2,
        "consistency": 0.05,
    },
    "resnet": {
        "optimizer": "rmsprop",
        "learning_rate": 1e-5,
        "batch_size": 32,
        "head_epochs": 60,
        "epochs": 200,
        "weight_decay": 1e-5,
        "dropout": 0.5,
        "contraction": 1e-3,
        "consistency": 0.05,
    },
}
# The default of a setting that always gets a value, from the other settings and the machine.
FILLED_IN: Any = None
_POSITIVE = ("batch_size", "image_size", "learning_rate", "head_learning_rate", "epsilon")
_WHOLE = ("batch_size", "image_size", "epochs", "head_epochs", "seed")


@dataclasses.dataclass
class Settings:
    """The options of `finetune`, which docs/finetuning.md describes.

    None leaves the choice to `finetune`, which may need the network and the data to make it.
    """

    network: str | Callable[[int | None], Backbone] | None = None
    weights: str | None = "imagenet"
    paper: bool = False
    minutes: float = FILLED_IN
    epochs: int | None = None
    head_epochs: int | None = None
    recipe: bool = FILLED_IN
    # True stands for the paper's strength.
    weight_decay: float | bool | None = None
    dropout: float | bool | None = None
    contraction: float | bool | None = None
    consistency: float | bool | None = None
    both_stages: bool = FILLED_IN
    last_stage: bool | None = None
    cache: str | Path | None = None
    optimizer: str = FILLED_IN
    learning_rate: float | None = None
    head_learning_rate: float = 1e-4
    epsilon: float | None = None
    batch_size: int = FILLED_IN
    image_size: int | None = None
    framing: str = FILLED_IN
    precision: str = FILLED_IN
    tfds_dir: str | Path | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        self.network = self.network or ("resnet50" if self.paper else DEFAULT_NETWORK)
        table = TABLE_4["vgg" if self.is_vgg else "resnet"]
        for name in REGULARIZERS:
            if isinstance(value := getattr(self, name), bool):
                setattr(self, name, table[name] if value else None)
        self._check()
        if self.paper:
            defaults = {name: value for name, value in table.items() if name not in REGULARIZERS}
            defaults |= {
                "framing": "pad",
                "recipe": False,
                "both_stages": False,
                "minutes": math.inf,
            }
            defaults["last_stage"] = self.cache is not None
        else:
            defaults = {"optimizer": "adam", "batch_size": 32, "framing": "crop"}
            defaults["recipe"] = self.contraction is None and self.consistency is None
            defaults["both_stages"] = defaults["recipe"]
            defaults["minutes"] = DEFAULT_MINUTES if self.epochs is None else math.inf
            defaults["last_stage"] = True if self.cache is not None else None
        for name, value in (defaults | {"precision": fastest_precision()}).items():
            if getattr(self, name) is None:
                setattr(self, name, value)
        if self.epochs == 0 and self.head_epochs == 0:
            raise ValueError("`epochs` and `head_epochs` leave nothing to train. Received: 0 and 0")
        self.weights = None if self.weights in (None, "none") else str(self.weights)

    @property
    def network_name(self) -> str:
        return getattr(self.network, "__qualname__", None) or str(self.network)

    @property
    def is_vgg(self) -> bool:
        return "vgg" in self.network_name.lower()

    def identity(self) -> dict[str, Any]:
        """Returns the settings that a resumed run must share with the first."""
        free_to_change = ("minutes", "epochs", "tfds_dir")
        fields = {name: value for name, value in vars(self).items() if name not in free_to_change}
        return fields | {"network": self.network_name, "cache": self.cache is not None}

    def _check(self) -> None:
        for name in (*REGULARIZERS, *_POSITIVE, *_WHOLE, "minutes"):
            if (value := getattr(self, name)) is not None:
                _check_number(name, value)
        choices = {"optimizer": OPTIMIZERS, "framing": FRAMINGS, "precision": PRECISIONS}
        for name, allowed in choices.items():
            if (value := getattr(self, name)) not in (None, *allowed):
                raise ValueError(f"`{name}` must be one of {allowed}. Received: {name}={value!r}")
        if self.recipe and (self.contraction, self.consistency) != (None, None):
            raise ValueError(
                "`recipe` sets its own strengths, so `contraction` and `consistency` must be left "
                f"out. Received: contraction={self.contraction}, consistency={self.consistency}"
            )
        if self.cache is not None and self.last_stage is False:
            raise ValueError("`cache` needs frozen early stages. Received: last_stage=False")
        if self.weights != "imagenet" and self.network not in APPLICATIONS:
            raise ValueError(
                f"`weights` needs a `network` of {list(APPLICATIONS)}; a preset brings its own. "
                f"Received: network={self.network_name!r}, weights={self.weights!r}"
            )


def _check_number(name: str, value: Any) -> None:
    is_whole, is_positive = name in _WHOLE, name in _POSITIVE
    limit = {"dropout": 1, "seed": 2**32}.get(name, math.inf)
    is_number = isinstance(value, numbers.Integral if is_whole else numbers.Real)
    is_unlimited = name == "minutes" and value == math.inf
    if not (is_number and (0 <= value < limit or is_unlimited)) or (is_positive and value == 0):
        expected = f"a {'whole' if is_whole else 'finite'} number "
        expected += "above 0" if is_positive else "of 0 or more"
        expected += f", below {limit}" if limit < math.inf else ""
        raise ValueError(f"`{name}` must be {expected}. Received: {name}={value!r}")
