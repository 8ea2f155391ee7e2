"""The running means of the task's loss and of what the parts report."""

from collections.abc import Mapping, Sequence

import keras
from keras import ops

from keras_fc.numerics import Tensor
from keras_fc.parts.part import Part, overrides


def log_names(parts: Sequence[Part], training: bool) -> list[str]:
    """Returns what a model with these parts logs, besides Keras's own."""
    parts = [part for part in parts if training or not part.training_only]
    names = ["task_loss", *(f"{part.name}_loss" for part in parts if overrides(part, "loss"))]
    if training:
        names += [f"{part.name}_{key}" for part in parts for key in part.log_names]
    return list(dict.fromkeys(names))


class PackedLogs(keras.metrics.Metric):
    """Sums the logged values in one variable, which is read when an epoch or evaluation ends.

    A step does not return them, since each returned value slows a short step by some percent.
    """

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(name="parts")
        self.names = tuple(names)
        self._is_read = False
        self._sums = self.add_variable((1 + len(names),), "zeros", name="sums")

    def update_state(self, values: Mapping[str, Tensor], batch_size: Tensor) -> None:
        row = ops.stop_gradient(ops.stack([values.get(name, 0.0) for name in self.names] + [1.0]))
        weight = batch_size if isinstance(batch_size, int) else ops.cast(batch_size, row.dtype)
        self._sums.assign_add(row * weight)

    def result(self) -> dict[str, Tensor]:
        if not self._is_read:
            return {}
        *sums, count = ops.unstack(ops.convert_to_tensor(self._sums))
        return {n: s / ops.maximum(count, 1) for n, s in zip(self.names, sums, strict=True)}

    def means(self, model: keras.Model, names: Sequence[str]) -> dict[str, float]:
        """Returns those of `names`, through `model`, which sums the variable over processes."""
        self._is_read = True
        try:
            results = model.get_metrics_result()
        finally:
            self._is_read = False
        return {name: float(results[name]) for name in names}
