"""Holding a solved head near its solution while nothing else trains."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_fc.features.feature import Feature
from keras_fc.features.network import Network
from keras_fc.features.rows import as_rows, fixed_width
from keras_fc.numerics import Shape, Tensor, as_array, check_strength, widen
from keras_fc.parts.part import Batch, Part
from keras_fc.parts.solved_head import SolvedHead, trains_alone


@keras.saving.register_keras_serializable(package="keras_fc")
class Anchor(Part):
    """Contracts the logits toward those of the head that `SolvedHead` found.

    On frozen features that head is already the best that held-out answers could choose, and more
    training only makes it overconfident. The anchor lets go for good once an earlier layer trains,
    or the head's weights are replaced.

    Args:
        max_weight: The weight of each logit's Huber loss is one over their number, and at most
            this, which keeps SGD stable with few classes.
    """

    needs_labels = True
    training_only = True

    def __init__(self, max_weight: float = 0.1, name: str = "anchor", **kwargs: Any) -> None:
        super().__init__(name=name, **kwargs)
        self.max_weight = check_strength(max_weight, "max_weight")
        self._holds = False

    def join(self, parts: Sequence[Part]) -> list[Part]:
        for part in parts:
            if isinstance(part, SolvedHead):
                part.call_after_solving(self._take_hold)
        return []

    def listen(self, network: Network) -> Sequence[Feature]:
        return network.around_head()[:1]

    def build(self, input_shape: Shape) -> None:  # type: ignore[override]
        if self.features and hasattr(head := self.features[0].layer, "use_bias"):
            # The solved kernel and bias, and a row that tells the head as this part last saw it.
            width = head.units if hasattr(head, "units") else head.filters
            self._solution = self.add_state("solution", (fixed_width(input_shape) + 2, width))

    def is_active(self) -> bool:
        return self._holds

    def _head(self) -> Tensor:
        """Returns the kernel, with the bias as its last row."""
        head, width = self.features[0].layer, self._solution.shape[1]
        bias = widen(head.bias) if head.use_bias else ops.zeros((width,), self._solution.dtype)
        return ops.concatenate([ops.reshape(widen(head.kernel), (-1, width)), bias[None]])

    def _take_hold(self) -> None:
        head = as_array(self._head())
        self._solution.assign(np.vstack([head, _signature(head)]))
        self._holds = trains_alone(self.features[0])

    def on_fit_begin(self, run: Any) -> None:
        self._holds = False
        if self.weights[1:] and (signature := as_array(self._solution)[-1]).any():
            is_same = np.allclose(signature, _signature(as_array(self._head())), rtol=1e-6, atol=0)
            self._holds = is_same and trains_alone(self.features[0])

    def on_epoch_end(self, run: Any, epoch: int) -> None:
        if self._holds:
            solution = as_array(self._solution)[:-1]
            self._solution.assign(np.vstack([solution, _signature(as_array(self._head()))]))

    def loss(self, batch: Batch) -> Tensor:
        (reading,), labels = batch.readings, batch.labels
        change = self._head() - widen(self._solution)[:-1]
        x = as_rows(reading.value, reading.mask, change.shape[0] - 1, self.name)
        drift = ops.abs(ops.stop_gradient(x) @ change[:-1] + change[-1])
        near = ops.minimum(drift, 1)
        errors = ops.sum(near * (drift - near / 2), axis=1)
        errors = errors if labels.weights is None else errors * labels.weights
        weight = min(1 / change.shape[1], self.max_weight)
        return batch.task_scale() * weight * ops.sum(errors) / labels.count

    def describe(self) -> str:
        return "Anchor on the solved head, while nothing else trains"


def _signature(head: np.ndarray) -> np.ndarray:
    return np.abs(head).sum(axis=0, dtype="float64")
