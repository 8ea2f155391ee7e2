"""The running mean of a loss."""

import keras
from keras import ops

from keras_fc.numerics import Tensor


class LossTracker(keras.metrics.Metric):
    """The mean of one scalar a step, by batch size. `Mean` takes longer in eager steps."""

    def __init__(self, name: str) -> None:
        super().__init__(name=name)
        self.total_and_count = self.add_variable((2,), "zeros", name="total_and_count")

    def update_state(self, loss: Tensor, batch_size: Tensor) -> None:
        count = ops.cast(batch_size, self.dtype)
        total = ops.stop_gradient(ops.cast(loss, self.dtype)) * count
        self.total_and_count.assign_add(ops.stack([total, count]))

    def result(self) -> Tensor:
        state = ops.convert_to_tensor(self.total_and_count)
        return state[0] / (state[1] + 1e-30)  # Zero before the first step.
