"""The base class of regularization methods."""

import dataclasses
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import keras
import numpy as np

from keras_fc.data.label_reader import LabelAlarm
from keras_fc.data.labels import Labels
from keras_fc.data.run import Run
from keras_fc.features.feature import Feature, Reading
from keras_fc.features.network import Network
from keras_fc.numerics import Tensor, check_strength, to_host, wide_dtype


@dataclasses.dataclass(frozen=True)
class Batch:
    """What a part sees of one step.

    Attributes:
        readings: The `value` and `mask` of each of its features, before any `transform`.
        labels: The `probabilities`, `weights` and `count` of the labels, if the part needs them.
        outputs: The classifier's output, if the part needs labels.
        task_scale: Returns the size of the compiled loss, relative to a mean cross-entropy. A loss
            that is multiplied by it keeps its balance under any `loss_weights` and reduction.
        training: Whether this is a training step.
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
    """A regularization method. A subclass overrides only the hooks that it needs.

    Keep each constructor argument in an attribute of the same name, and it is saved. Create
    weights in `build`, which also runs when a saved model is loaded. A part serves one model.

    Args:
        strength: A number that `set_strengths` can change, if the part has one. In a step, read
            it as `self.strength_weight`.
        layer: The layer whose output to use. The default is the head's input.
        num_classes: The number of classes. The default is the width of the head.
        name: The part's loss is logged as `{name}_loss`. Parts with one name log their sum.

    Attributes:
        needs_labels: Whether it reads `batch.labels`, which are then checked before each step.
        training_only: Whether it is off in `evaluate` and validation, as dropout is.
        skips_frozen: Whether to skip `transform` at a feature that only frozen layers precede.
        log_names: The keys that `update` returns, which are logged as `{name}_{key}`.
        ignore_class: The label of unlabelled samples. The default is the compiled loss's.
        network: From `listen` on, `network.model` is the plain model.
        features: From `build` on, what `listen` returned.
    """

    needs_labels: ClassVar[bool] = False
    training_only: ClassVar[bool] = False
    skips_frozen: ClassVar[bool] = False
    log_names: ClassVar[tuple[str, ...]] = ()
    ignore_class: int | None = None
    network: Network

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

    def dependencies(self, parts: Sequence["Part"]) -> list["Part"]:
        """Given all of the model's parts, returns new ones that this part depends on."""
        return []

    def listen(self, network: Network) -> Sequence[Feature]:
        """Returns the features to act on. They are saved, so this does not run again on loading."""
        return [network.feature(self.layer)]

    def build(self, input_shape: Any) -> None:
        """Creates the weights, given the feature's shape, or a list of shapes for several."""

    def is_active(self) -> bool:
        """Returns whether steps run this part. It is asked again after `on_fit_begin`."""
        return True

    def check_frozen(self, feature: Feature, trains_before: bool, trains_after: bool) -> None:
        """Warns or raises, when training starts, if frozen layers make the part useless."""
        if not trains_before and overrides(self, "loss") and not self.training_only:
            warnings.warn(
                f"The {self.name} loss at {feature.name!r} can't change the network, because "
                "everything before that feature is frozen. Unfreeze earlier layers, or "
                "regularize a later feature.",
                stacklevel=2,
            )

    def transform(self, value: Tensor, index: int) -> Tensor:
        """Returns what later layers get in training, in place of `features[index]`."""
        return value

    def measure(self, batch: Batch) -> Any:
        """Returns what `loss` and `update` get, so that they can share their work."""
        return batch

    def loss(self, measured: Any, /) -> Tensor:
        """Returns a scalar to add to the compiled loss. It must change no state."""
        raise NotImplementedError

    def update(self, measured: Any, /) -> Mapping[str, Tensor] | None:
        """Assigns the part's own state, once in each training step, after `loss`."""

    def on_fit_begin(self, run: Run) -> None:
        """Runs before the first step of each `fit`, after any checkpoint has been restored."""

    def on_epoch_end(self, run: Run, epoch: int) -> None:
        """Runs after an epoch's last step, before validation and checkpoints."""

    def on_fit_end(self, run: Run) -> None:
        """Runs when `fit` ends, after `EarlyStopping` has restored its weights."""

    def describe(self) -> str:
        """Returns the part's line in `summary()`."""
        line = f"{self.name.replace('_', ' ').capitalize()} at {self._place}"
        if [feature.point for feature in self.features] == ["preactivation"]:
            line += ", before its activation"
        return line if self.strength is None else f"{line}: strength {self.strength:g}"

    def add_state(self, name: str, shape: Sequence[int | None] = ()) -> keras.Variable:
        """Returns a new non-trainable weight of zeros. Replicas average what they assign."""
        options = {"trainable": False, "autocast": False, "aggregation": "mean"}
        return self.add_weight(name=name, shape=shape, initializer="zeros", **options)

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
    def _place(self) -> str:
        """The part's key in `get_strengths`."""
        count = len(self.features)
        return self.features[0].name if count == 1 else f"{count} features"

    def build_from_config(self, config: dict[str, Any]) -> None:
        if self._given_strength is not None:
            self.strength_weight = add_strength(self, self._given_strength)
        if self.needs_labels and overrides(self, "loss", "update"):
            self._alarm = LabelAlarm(self)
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


def overrides(part: Part, *hooks: str) -> bool:
    """Returns whether the part's class implements any of these hooks."""
    return any(getattr(type(part), hook) is not getattr(Part, hook) for hook in hooks)


def add_strength(layer: keras.Layer, strength: float) -> keras.Variable:
    """Returns a weight for a strength, so that compiled steps and checkpoints see it change."""
    return layer.add_weight(
        name="strength",
        shape=(),
        # `initializers.Constant` would round a float64 strength to float32.
        initializer=lambda shape, dtype: np.full(shape, strength, dtype),
        dtype=wide_dtype(layer.variable_dtype),
        trainable=False,
        autocast=False,
    )


def read_strength(weight: keras.Variable) -> float:
    if (value := to_host(weight)) is None:
        raise RuntimeError(
            f"{weight.path!r} can't be read during a training step on JAX. In a callback, use "
            "`self.model.get_strengths()` and `self.model.set_strengths(...)`."
        )
    return float(str(value))  # Through text, or 0.05 would come back as 0.05000000074505806.


def write_strength(weight: keras.Variable, strength: float) -> None:
    read_strength(weight)
    weight.assign(np.asarray(check_strength(strength), weight.dtype))
