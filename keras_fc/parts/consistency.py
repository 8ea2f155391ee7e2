"""Label consistency as a part."""

from typing import Any

import keras
from keras import ops

from keras_fc.features.feature import Feature
from keras_fc.numerics import Tensor, check_strength
from keras_fc.parts.label_consistent import LabelConsistent
from keras_fc.parts.part import Batch, Part


@keras.saving.register_keras_serializable(package="keras_fc")
class Consistency(Part):
    """Adds the loss of a `LabelConsistent`, which it keeps as `mapping`, to a feature.

    Args:
        strength: The paper's α, or a `LabelConsistent` that you have configured.
        layer: The layer whose output to use. The default is the head's input.
        stop_task_gradient: As for `LabelConsistent`, which takes the argument itself.
    """

    needs_labels = True

    def __init__(
        self,
        strength: float | LabelConsistent = 0.05,
        layer: str | None = None,
        stop_task_gradient: bool = False,
        **kwargs: Any,
    ) -> None:
        is_layer = isinstance(strength, LabelConsistent)
        super().__init__(None if is_layer else check_strength(strength), layer, **kwargs)
        self.stop_task_gradient = stop_task_gradient
        if not isinstance(strength, LabelConsistent):
            return
        if self.num_classes not in (None, strength.num_classes):
            raise ValueError(
                f"`num_classes` must match the {strength.num_classes} of the `LabelConsistent`. "
                f"Received: num_classes={self.num_classes!r}"
            )
        if stop_task_gradient and not strength.stop_task_gradient:
            raise ValueError(
                "`stop_task_gradient` needs a `consistency` strength; a `LabelConsistent` takes "
                f"the argument itself. Received: consistency={strength!r}"
            )
        self._adopt(strength)

    def _adopt(self, mapping: LabelConsistent) -> None:
        self.mapping = mapping
        self.strength_weight, self._alarm = mapping.strength_weight, mapping.alarm
        self.ignore_class = mapping.ignore_class
        self.num_classes, self.stop_task_gradient = mapping.num_classes, mapping.stop_task_gradient

    def build_from_config(self, config: dict[str, Any]) -> None:
        if not hasattr(self, "mapping"):
            options = {"stop_task_gradient": self.stop_task_gradient, "dtype": self.dtype_policy}
            self._adopt(LabelConsistent(self.num_classes, self.strength, **options))  # type: ignore[arg-type]
        if not self.mapping.built:
            self.mapping.build(config["input_shape"])
        self.build(config["input_shape"])

    def transform(self, value: Tensor, index: int) -> Tensor:
        return ops.stop_gradient(value) if self.stop_task_gradient else value

    def loss(self, batch: Batch) -> Tensor:
        (reading,) = batch.readings
        return self.mapping.loss(reading.value, reading.mask, batch.labels, batch.training)

    def update(self, batch: Batch) -> None:
        self.mapping.settle_scale(batch.feature, batch.readings[0].mask)

    def check_frozen(self, feature: Feature, trains_before: bool, trains_after: bool) -> None:
        if self.stop_task_gradient and not trains_after:
            raise ValueError(
                "`stop_task_gradient` needs a trainable head after the feature, or nothing "
                f"would learn to predict the classes. Received: feature {feature.name!r}"
            )
        super().check_frozen(feature, trains_before, trains_after)

    def describe(self) -> str:
        line = super().describe()
        if self.mapping.built:
            line += f", {self.num_classes} classes, A of shape {self.mapping.kernel.shape}"
        return line + (", the task's gradient stopped" if self.stop_task_gradient else "")

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "strength": getattr(self, "mapping", self.strength)}
