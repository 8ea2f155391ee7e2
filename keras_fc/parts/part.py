"""The interface between a method and the model that it regularizes."""

import dataclasses
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import keras

from keras_fc.features.feature import Feature, Reading
from keras_fc.features.interception import Hook
from keras_fc.features.network import Network
from keras_fc.labels import Labels, LabelSpace
from keras_fc.numerics import Shape, Tensor, check_strength
from keras_fc.parts.label_reader import LabelAlarm
from keras_fc.parts.strength import add_strength, read_strength, write_strength


@dataclasses.dataclass(frozen=True)
class Batch:
    """What a part sees of one step.

    Attributes:
        readings: The `value` and `mask` of each of its features, as they ran, before any change.
        labels: The `probabilities`, `weights` and `count` of the labels, if the part needs them.
        outputs: The classifier's output, if the part needs labels.
        task_scale: Returns the compiled loss's size against a mean cross-entropy. A loss that is
            multiplied by it keeps its balance under any `loss_weights` and reduction.
        training: Whether the step trains.
    """

    readings: Sequence[Reading]
    labels: Labels
    outputs: Tensor
    task_scale: Callable[[], Tensor]
    training: bool

    @property
    def feature(self) -> Tensor:
        """The value of the part's first feature."""
        return self.readings[0].value


class Part(keras.layers.Layer):
    """One method of regularizing. A subclass overrides only the methods that it needs.

    It keeps each argument of its constructor in an attribute of that name, which makes its
    config, and creates its weights in `build`. A part serves one model.

    Args:
        strength: A number that `set_strengths` can change, if the part has one. A step reads it
            as `self.strength_weight`.
        layer: The layer to listen to. The default is the head's input.
        num_classes: The number of classes. The default is the width of the head.
        name: What it logs under, as `{name}_loss`. Parts with one name log their sum.

    Attributes:
        needs_labels: Whether it reads `batch.labels`. They are then checked before each step.
        training_only: Whether it is off in `evaluate` and validation, as dropout is.
        log_names: The keys that `update` returns, which are logged as `{name}_{key}`.
    """

    needs_labels: ClassVar[bool] = False
    training_only: ClassVar[bool] = False
    log_names: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self,
        strength: float | None = None,
        layer: str | None = None,
        num_classes: int | None = None,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(name=name or type(self).__name__.lower(), autocast=False, **kwargs)
        self._given_strength = None if strength is None else check_strength(strength)
        self.layer = layer
        self.num_classes = num_classes
        self.features: Sequence[Feature] = ()
        self.strength_weight: keras.Variable | None = None

    def join(self, parts: Sequence["Part"]) -> list["Part"]:
        """Meets the model's parts, and returns any more that it needs."""
        return []

    def listen(self, network: Network) -> Sequence[Feature]:
        """Returns the features to act on."""
        return [network.feature(self.layer)]

    def build(self, input_shape: Shape | Sequence[Shape]) -> None:
        """Creates the weights, given the feature's shape, or a list if there are several."""

    def transform(self, value: Tensor, index: int) -> Tensor:
        """Returns what later layers get in training, in place of the feature at that index."""
        return value

    def measure(self, batch: Batch) -> Any:
        """Returns what `loss` and `update` get, so that they can share their work."""
        return batch

    def loss(self, batch: Any, /) -> Tensor:
        """Returns a scalar to add to the task's loss. It must change no state."""
        raise NotImplementedError

    def update(self, batch: Any, /) -> Mapping[str, Tensor] | None:
        """Assigns the part's own state, once in each training step, after `loss`."""

    def on_fit_begin(self, run: Any) -> None:
        """Acts before the first step of each `fit`, once any checkpoint has been restored."""

    def on_epoch_end(self, run: Any, epoch: int) -> None:
        """Acts after an epoch's last step, before validation and checkpoints."""

    def add_state(self, name: str, shape: Shape = ()) -> keras.Variable:
        """Returns a new weight of zeros, for `update` to assign. Replicas average it."""
        options = {"trainable": False, "autocast": False, "aggregation": "mean"}
        return self.add_weight(name=name, shape=shape, initializer="zeros", **options)

    def overrides(self, method: str) -> bool:
        """Whether the part's class has a `method` of its own."""
        return getattr(type(self), method) is not getattr(Part, method)

    def is_active(self) -> bool:
        """Whether steps involve it for now. The answer may change in `on_fit_begin`."""
        return True

    def takes_part_in_steps(self) -> bool:
        """Whether a step has anything to hand it."""
        return self.overrides("loss") or self.overrides("update")

    def hooks(self, readings: list[Reading]) -> list[Hook]:
        """Returns the hooks that fill `readings` during a forward pass."""
        return [hook for feature in self.features for hook in feature.hooks(readings)]

    def batches(self, readings: list[Reading]) -> list[list[Reading]]:
        """Returns the readings of a pass, in a list for each call of `measure`."""
        if len(readings) != len(self.features):
            raise ValueError(
                f"Each layer of {self.name!r} must give one tensor in a forward pass. "
                f"Received: {len(readings)} tensors from {self.place}"
            )
        return [readings]

    def transforms(self) -> bool:
        """Whether `transform` changes anything."""
        return self.overrides("transform")

    def label_space(self, task: LabelSpace) -> LabelSpace:
        """Returns the labels that the part accepts, given those of the compiled loss."""
        return dataclasses.replace(task, num_classes=self.num_classes or task.num_classes)

    def check_place(self, feature: Feature, trains_before: bool, trains_after: bool) -> None:
        """Objects, when training starts, if frozen layers leave the part nothing to do."""
        if not trains_before and self.overrides("loss") and not self.training_only:
            warnings.warn(
                f"The {self.name} loss at {feature.name!r} can't change the network, because "
                "everything before that feature is frozen. Unfreeze earlier layers, or "
                "regularize a later feature.",
                stacklevel=2,
            )

    @property
    def strength(self) -> float | None:
        """The part's strength, if it has one. A new value is in force from the next step."""
        weight = self.strength_weight
        return self._given_strength if weight is None else read_strength(weight)

    @strength.setter
    def strength(self, value: float) -> None:
        if self.strength_weight is None:
            self._given_strength = check_strength(value)
        else:
            write_strength(self.strength_weight, value)

    @property
    def place(self) -> str:
        """Where the part acts, as `get_strengths` names it."""
        count = len(self.features)
        return self.features[0].name if count == 1 else f"{count} features"

    def describe(self) -> str:
        """Returns the part's line in a summary."""
        line = f"{self.name.replace('_', ' ').capitalize()} at {self.place}"
        if [feature.point for feature in self.features] == ["preactivation"]:
            line += ", before its activation"
        return line if self.strength is None else f"{line}: strength {self.strength:g}"

    def attach(self, features: Sequence[Feature]) -> None:
        """Gives the part its features, and builds it for them."""
        self.features = tuple(features)
        shapes = [tuple(feature.shape) for feature in features]
        self.build_from_config({"input_shape": shapes[0] if len(shapes) == 1 else shapes})

    def build_from_config(self, config: dict[str, Any]) -> None:
        if self._given_strength is not None:
            self.strength_weight = add_strength(self, self._given_strength)
        if self.needs_labels and self.takes_part_in_steps():
            self.alarm = LabelAlarm(self)
        self.build(config["input_shape"])

    def load_own_variables(self, store: Any) -> None:
        # A part may have gained state, at the end of its weights, since a file was saved.
        for index, weight in enumerate(self.weights[: len(store.keys())]):
            weight.assign(store[str(index)])

    def get_config(self) -> dict[str, Any]:
        parameters = inspect.signature(self.__init__).parameters.values()  # type: ignore[misc]
        named = [p.name for p in parameters if p.kind is not p.VAR_KEYWORD]
        config = {name: getattr(self, name) for name in named}
        if len(named) == len(parameters):
            return config
        shared = {"strength": self.strength, "layer": self.layer, "num_classes": self.num_classes}
        return super().get_config() | {k: v for k, v in shared.items() if v is not None} | config

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Part":
        return cls(**keras.saving.deserialize_keras_object(config))
