"""Holding a solved head near its solution while nothing else trains."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_fc.features.feature import Feature
from keras_fc.features.network import Network
from keras_fc.features.rows import as_rows, fixed_width
from keras_fc.heads import fitting
from keras_fc.numerics import Shape, Tensor, as_array, check_strength, widen
from keras_fc.parts.part import Batch, Part
from keras_fc.parts.solved_head import SolvedHead, trains_alone


@keras.saving.register_keras_serializable(package="keras_fc")
class Anchor(Part):
    """Contracts the logits toward those of the head that `SolvedHead` found.

    On frozen features that head is already the best that held-out answers could choose, and more
    training only makes it overconfident, or at a high rate erratic. So under cross-entropy each
    epoch also ends by putting the solution back. The anchor holds only a head that saw all of the
    data, and lets go once an earlier layer trains, the head is replaced, or `fit` may have other
    data.

    Args:
        max_weight: The weight of each logit's Huber loss is one over their number, and at most
            this, which keeps SGD stable with few classes.
    """

    needs_labels = True
    training_only = True

    def __init__(self, max_weight: float = 0.1, name: str = "anchor", **kwargs: Any) -> None:
        super().__init__(name=name, **kwargs)
        self.max_weight = check_strength(max_weight, "max_weight")
        self._holds = self._is_just_solved = False

    def join(self, parts: Sequence[Part]) -> list[Part]:
        for part in parts:
            if isinstance(part, SolvedHead):
                part.call_after_solving(self._take_hold)
        return []

    def listen(self, network: Network) -> Sequence[Feature]:
        return network.around_head()[:1]

    def build(self, input_shape: Shape) -> None:  # type: ignore[override]
        if self.features and hasattr(head := self.features[0].layer, "use_bias"):
            # The solved kernel and bias, and then the signature as this part last saw it.
            width = head.units if hasattr(head, "units") else head.filters
            self._solution = self.add_state("solution", (fixed_width(input_shape) + 3, width))

    def is_active(self) -> bool:
        return self._holds

    def _head(self) -> Tensor:
        """Returns the kernel, with the bias as its last row."""
        head, width = self.features[0].layer, self._solution.shape[1]
        bias = widen(head.bias) if head.use_bias else ops.zeros((width,), self._solution.dtype)
        return ops.concatenate([ops.reshape(widen(head.kernel), (-1, width)), bias[None]])

    def _take_hold(self, run: Any) -> None:
        if run.data.was_read_whole and trains_alone(self.features[0]):
            self._solution.assign(np.vstack([as_array(self._head()), self._signature(run)]))
            self._holds = self._is_just_solved = True

    def _signature(self, run: Any) -> np.ndarray:
        """Returns two rows that tell the head's present weights, and the data, from others."""
        sizes = np.abs(as_array(self._head())).sum(axis=0, dtype="float64")
        return np.stack([sizes, np.full_like(sizes, 1 + (run.data.fingerprint or 0))])

    def on_fit_begin(self, run: Any) -> None:
        if self._is_just_solved:
            self._is_just_solved = False
            return
        self._holds = False
        if hasattr(self, "_solution") and (noted := as_array(self._solution)[-2:]).any():
            is_same = np.allclose(noted, self._signature(run), rtol=1e-6, atol=0)
            # Streams can't be told apart, so only a run that resumes is taken to have the same.
            is_known = run.data.fingerprint is not None or run.epochs.start > 0
            self._holds = is_same and is_known and trains_alone(self.features[0])

    def on_epoch_end(self, run: Any, epoch: int) -> None:
        self._is_just_solved = False  # Where this part comes before the one that solves.
        if not self._holds:
            return
        solution = as_array(self._solution)[:-2]
        if run.task.is_cross_entropy:
            fitting.assign(self.features[0].layer, solution[:-1], solution[-1])
        can_go_on = run.data.fingerprint is not None or epoch + 1 < run.epochs.stop
        self._solution.assign(np.vstack([solution, can_go_on * self._signature(run)]))

    def loss(self, batch: Batch) -> Tensor:
        (reading,), labels = batch.readings, batch.labels
        change = self._head() - widen(self._solution)[:-2]
        x = as_rows(reading.value, reading.mask, change.shape[0] - 1, self.name)
        drift = ops.abs(ops.stop_gradient(x) @ change[:-1] + change[-1])
        near = ops.minimum(drift, 1)
        errors = ops.sum(near * (drift - near / 2), axis=1)
        errors = errors if labels.weights is None else errors * labels.weights
        weight = min(1 / change.shape[1], self.max_weight)
        return batch.task_scale() * weight * ops.sum(errors) / labels.count

    def describe(self) -> str:
        return "Anchor on the solved head, while nothing else trains"
