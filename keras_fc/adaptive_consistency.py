"""The recipe: label consistency that fits its own map and sets its own strength."""

from typing import Any

import keras
from keras import ops

from keras_fc.label_consistent import Batch, LabelConsistent, Shape
from keras_fc.numerics import Tensor, as_loss, widen

# About what cross-entropy gives a misclassified sample through a new head. A learning rate that
# suits the task can bear that much.
MAX_GRADIENT = 1.5
# Keeps `A` a little short of a perfect fit, so that the pull outlasts the task's gradient.
RIDGE = 2e-4
MOMENTUM = 0.9
_TINY = 1e-12


@keras.saving.register_keras_serializable(package="keras_fc")
class AdaptiveConsistency(LabelConsistent):
    """Label consistency with one unit a class, on the batch's centred and scaled feature.

    `A` starts at zero and takes one least-squares step a batch, apart from the optimizer. The
    loss is weighted by `strength` times the share of the labels' variance that `A x` explains,
    or by less where its gradient at the feature would exceed `MAX_GRADIENT` a sample.

    Args:
        num_classes: The number of classes.
        strength: The most that the weight can be.
    """

    _kernel_options = {"trainable": False, "aggregation": "mean"}

    def __init__(self, num_classes: int, strength: float = 30.0, **kwargs: Any) -> None:
        super().__init__(num_classes, strength, num_classes, "zeros", **kwargs)

    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        # Running means of the error and of the labels' variance, and the last step's weight.
        self._progress = self.add_weight(
            name="progress", shape=(3,), initializer="zeros", autocast=False, **self._kernel_options
        )

    def last_strength(self) -> Tensor:
        """Returns the weight that the loss had in the last training step."""
        return self._progress[2]

    def _loss(self, batch: Batch) -> Tensor:
        weights = batch.weights
        weights = ops.ones_like(batch.x[:, 0]) if weights is None else ops.relu(weights)
        total = ops.sum(weights)
        shares = weights / (total + _TINY)
        x, codes = _centred(batch.x, shares), _centred(batch.codes, shares)
        spread = (_square_norm(x) + _TINY) ** 0.5
        x = x / spread
        # A copy, because PyTorch needs the old values for the gradient after `assign`.
        kernel = ops.cast(self.kernel, x.dtype) * 1
        residuals = codes - x @ kernel
        error = _square_norm(residuals)

        x, residuals, spread = map(ops.stop_gradient, (x, residuals, spread))
        before = ops.cast(self._progress, x.dtype)
        mean_error = MOMENTUM * before[0] + (1 - MOMENTUM) * ops.stop_gradient(error)
        variance = MOMENTUM * before[1] + (1 - MOMENTUM) * _square_norm(codes)
        explained = ops.relu(variance - mean_error) / (variance + _TINY)
        gradient = 2 * _square_norm(residuals @ ops.transpose(kernel)) ** 0.5 / spread
        strength = ops.minimum(widen(self._strength) * explained, MAX_GRADIENT / (gradient + _TINY))

        # A step that overflows in 16 bits, or has a bad label, must leave no trace.
        is_sound = ops.isfinite(error)
        if batch.invalid is not None:
            is_sound = ops.logical_and(is_sound, ops.logical_not(batch.invalid))
        fitted = kernel + _least_squares_step(kernel, x, residuals, _square_norm(shares))
        progress = ops.stack([mean_error, variance, strength])
        self.kernel.assign(ops.where(is_sound, fitted, kernel))
        self._progress.assign(ops.where(is_sound, progress, before))
        return as_loss(strength * error * total / batch.labelled_count)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        del config["units"], config["kernel_initializer"]
        return config


def _centred(rows: Tensor, shares: Tensor) -> Tensor:
    """Returns the rows less their mean, scaled so that a sum of their squares is a mean."""
    return (rows - shares[None] @ rows) * shares[:, None] ** 0.5


def _square_norm(x: Tensor) -> Tensor:
    return ops.sum(x * x)


def _least_squares_step(kernel: Tensor, x: Tensor, residuals: Tensor, damping: Tensor) -> Tensor:
    """Returns a step of steepest descent with an exact line search, which can't diverge.

    `damping` is one over the batch's size, since a small batch says less about the best `A`.
    """
    direction = ops.transpose(x) @ residuals - RIDGE * kernel
    size = _square_norm(direction)
    return direction * (size / (_square_norm(x @ direction) + (RIDGE + damping) * size + _TINY))
