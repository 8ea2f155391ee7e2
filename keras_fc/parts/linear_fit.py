"""How much of the labels a linear map of a feature explains."""

from typing import Any, NamedTuple

import keras
from keras import ops

from keras_fc.features.rows import as_rows, fixed_width
from keras_fc.numerics import Shape, Tensor, cast, check_strength, widen
from keras_fc.parts.part import Batch, Part

TINY = 1e-12


class Fit(NamedTuple):
    """How `A` fits one batch. Only `error` has a gradient."""

    error: Tensor
    x: Tensor
    spread: Tensor
    residuals: Tensor
    kernel: Tensor
    weights: Tensor | None
    total: Tensor
    # The running means of the error and of the labels' variance, with this batch in them.
    mean_error: Tensor
    variance: Tensor
    explained: Tensor


@keras.saving.register_keras_serializable(package="keras_fc")
class LinearFit(Part):
    """Keeps a least-squares map `A`, its `kernel`, from the feature to the labels.

    Both are centred over the batch, and the feature is scaled to a norm of one. `A` starts at zero
    and takes one step a batch, apart from the optimizer. By itself this part changes nothing.

    Args:
        ridge: Keeps `A` a little short of a perfect fit.
        momentum: That of the running means.
    """

    needs_labels = True
    training_only = True

    def __init__(
        self, ridge: float = 2e-4, momentum: float = 0.9, name: str = "fit", **kwargs: Any
    ) -> None:
        super().__init__(name=name, **kwargs)
        self.ridge = check_strength(ridge, "ridge")
        self.momentum = check_strength(momentum, "momentum")

    def build(self, input_shape: Shape) -> None:  # type: ignore[override]
        self.kernel = self.add_state("kernel", (fixed_width(input_shape), self.num_classes))
        # The two running means, and the share that they say is explained.
        self._progress = self.add_state("progress", (3,))

    def explained(self) -> Tensor:
        """Returns R², the share of the labels' variance that `A x` has lately explained."""
        return ops.minimum(self._progress[2], 1)

    def encode(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Returns `A x`, without the centring and scaling."""
        return ops.matmul(as_rows(x, mask, self.kernel.shape[0], self.name), widen(self.kernel))

    def measure(self, batch: Batch) -> Any:
        (reading,), labels = batch.readings, batch.labels
        x = as_rows(reading.value, reading.mask, self.kernel.shape[0], self.name)
        weights = None if labels.weights is None else ops.relu(labels.weights)
        total = labels.count if weights is None else ops.sum(weights)
        shares = None if weights is None else weights / (total + TINY)
        x, codes = _centred(x, shares, total), _centred(labels.probabilities, shares, total)
        spread = (square_norm(x) + TINY) ** 0.5
        x = x / spread
        # A copy, because PyTorch needs the old values for the gradient after `assign`.
        kernel = cast(widen(self.kernel), x.dtype) * 1
        residuals = codes - x @ kernel
        error = square_norm(residuals)

        before, new = widen(self._progress), 1 - self.momentum
        mean_error = self.momentum * before[0] + new * ops.stop_gradient(error)
        variance = self.momentum * before[1] + new * square_norm(codes)
        explained = ops.relu(variance - mean_error) / (variance + TINY)
        x, spread, residuals = map(ops.stop_gradient, (x, spread, residuals))
        return Fit(
            error, x, spread, residuals, kernel, weights, total, mean_error, variance, explained
        )

    def update(self, fit: Any) -> Any:
        # Steepest descent with an exact line search, which can't diverge. The damping is one over
        # the batch's size, since a small batch says less about the best `A`.
        squares = fit.total if fit.weights is None else square_norm(fit.weights)
        damping = squares / (fit.total * fit.total + TINY)
        direction = ops.transpose(fit.x) @ fit.residuals - self.ridge * fit.kernel
        size = square_norm(direction)
        curvature = square_norm(fit.x @ direction) + (self.ridge + damping) * size
        fitted = fit.kernel + direction * (size / (curvature + TINY))
        progress = ops.stack([fit.mean_error, fit.variance, fit.explained])
        # A step that overflows in 16 bits, or has nothing to learn from, must leave no trace.
        is_sound = ops.logical_and(ops.isfinite(fit.mean_error), ops.greater(fit.total, 0))
        self.kernel.assign(ops.where(is_sound, fitted, fit.kernel))
        self._progress.assign(ops.where(is_sound, progress, widen(self._progress)))


def square_norm(x: Tensor) -> Tensor:
    """Returns the sum of the squares."""
    return ops.sum(x * x)


def _centred(rows: Tensor, shares: Tensor | None, count: Tensor) -> Tensor:
    """Returns the rows less their mean, scaled so that a sum of their squares is a mean."""
    if shares is None:
        return (rows - ops.mean(rows, axis=0)) * count**-0.5
    return (rows - shares[None] @ rows) * shares[:, None] ** 0.5
