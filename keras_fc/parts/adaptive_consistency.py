"""Label consistency that fits `A` by least squares, and sets its own strength."""

import math
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_fc.features.masks import as_rows, fixed_width
from keras_fc.numerics import Shape, Tensor, cast, check_strength, widen
from keras_fc.parts.part import Batch, Part

TINY = 1e-12
# A prime, so that no epoch keeps step with it, and small enough to be exact in float32.
PERIOD = 4093


class _BatchFit(NamedTuple):
    """How `A` fits one batch, with no gradient. Rows are scaled so that a sum is a mean."""

    feature: Tensor  # As it came, with its gradient.
    x: Tensor
    # What a row of the feature was multiplied by: `roots / spread`.
    roots: Tensor
    spread: Tensor
    residuals: Tensor
    error: Tensor
    kernel: Tensor
    weights: Tensor | None
    total: Tensor
    # The state, with this batch in it.
    progress: tuple[Tensor, Tensor, Tensor]
    is_sound: Tensor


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

    def build(self, input_shape: Shape) -> None:
        self.kernel = self.add_state("kernel", (fixed_width(input_shape), self.num_classes))
        # Running means of the error and of the labels' variance, and the samples seen.
        self._progress = self.add_state("progress", (3,))

    def progress(self) -> tuple[Tensor, Tensor]:
        """Returns R², and the number of samples seen, which starts again at `PERIOD`."""
        error, variance, seen = ops.unstack(widen(self._progress))
        return explained(error, variance), seen

    def encode(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Returns `A x`, without the centring and scaling."""
        return ops.matmul(as_rows(x, mask, self.kernel.shape[0], self.name), widen(self.kernel))

    def measure(self, batch: Batch) -> Any:
        (reading,), labels = batch.readings, batch.labels
        feature = as_rows(reading.value, reading.mask, self.kernel.shape[0], self.name)
        x, codes = ops.stop_gradient(feature), labels.probabilities
        if labels.weights is None:
            weights, total, roots = None, labels.count, labels.count**-0.5
            x, codes = x - ops.mean(x, axis=0), codes - ops.mean(codes, axis=0)
        else:
            weights = ops.relu(labels.weights)
            total = ops.sum(weights)
            shares = weights[None] / (total + TINY)
            x, codes, roots = x - shares @ x, codes - shares @ codes, ops.transpose(shares) ** 0.5
        x, codes = x * roots, codes * roots
        spread = (square_norm(x) + TINY) ** 0.5
        x = x / spread
        kernel = cast(widen(self.kernel), x.dtype)
        residuals = codes - x @ kernel
        error = square_norm(residuals)

        mean_error, variance, seen = ops.unstack(widen(self._progress))
        progress = (
            self.momentum * mean_error + (1 - self.momentum) * error,
            self.momentum * variance + (1 - self.momentum) * square_norm(codes),
            (seen + labels.count) % PERIOD,
        )
        # A step that overflows in 16 bits, or has nothing to learn from, must leave no trace.
        is_sound = error < math.inf if weights is None else (error < math.inf) & (total > 0)
        return _BatchFit(
            feature, x, roots, spread, residuals, error, kernel, weights, total, progress, is_sound
        )

    def update(self, fit: Any) -> Any:
        # Steepest descent with an exact line search, which can't diverge. The damping is one over
        # the batch's size, since a small batch says less about the best `A`.
        damping = 1 / fit.total if fit.weights is None else square_norm(fit.roots**2)
        direction = ops.transpose(fit.x) @ fit.residuals - self.ridge * fit.kernel
        size = square_norm(direction)
        curvature = square_norm(fit.x @ direction) + (self.ridge + damping) * size
        fitted = fit.kernel + direction * (size / (curvature + TINY))
        self._progress.assign(
            ops.where(fit.is_sound, ops.stack(fit.progress), widen(self._progress))
        )
        self.kernel.assign(ops.where(fit.is_sound, fitted, fit.kernel))


def explained(error: Tensor, variance: Tensor) -> Tensor:
    """Returns R², the share of the labels' variance that `A x` explains."""
    return ops.relu(variance - error) / (variance + TINY)


def square_norm(x: Tensor) -> Tensor:
    """Returns the sum of the squares."""
    return ops.sum(x * x)


class _Measured(NamedTuple):
    fit: _BatchFit
    strength: Tensor
    loss: Tensor
    counts: Tensor | None


@keras.saving.register_keras_serializable(package="keras_fc")
class AdaptiveConsistency(LinearFit):
    """Label consistency with one unit a class: the error of a `LinearFit`, as a loss.

    Its weight is `strength` times R², the share of the labels' variance that `A x` explains, or
    less where a sample's gradient at the feature would exceed `max_gradient`.

    Args:
        strength: The most that the weight can be.
        layer: The layer whose output to use. The default is the head's input.
        max_gradient: Cross-entropy gives a misclassified sample about 1.5 through a new head.
        gate: The power of R² that the weight is then multiplied by, so that an `A` which is still
            poor can't undo a solved head.
        balanced: Whether to scale the weight by the rarest class's share over the commonest's,
            since least squares cares little for a rare class.
        ridge: Keeps `A` short of a perfect fit, so that the loss outlasts the task's gradient.
        momentum: That of the running means.
    """

    log_names = ("strength",)

    def __init__(
        self,
        strength: float = 30.0,
        layer: str | None = None,
        max_gradient: float = 1.5,
        gate: float = 2.0,
        balanced: bool = True,
        ridge: float = 2e-4,
        momentum: float = 0.9,
        name: str = "consistency",
        **kwargs: Any,
    ) -> None:
        strength = check_strength(strength)
        super().__init__(ridge, momentum, name, strength=strength, layer=layer, **kwargs)
        self.max_gradient = check_strength(max_gradient, "max_gradient")
        self.gate = check_strength(gate, "gate")
        self.balanced = bool(balanced)

    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        if self.balanced:
            self._counts = self.add_state("counts", (self.num_classes,))

    def measure(self, batch: Batch) -> _Measured:
        fit, counts = super().measure(batch), None
        pulls = fit.residuals @ ops.transpose(fit.kernel)
        bound = self.max_gradient / 2 * fit.spread / (square_norm(pulls) ** 0.5 + TINY)
        share = explained(*fit.progress[:2])
        strength = ops.minimum(widen(self.strength_weight) * share, bound) * share**self.gate
        if self.balanced:
            seen = batch.labels.probabilities
            seen = seen if fit.weights is None else seen * fit.weights[:, None]
            counts = widen(self._counts) + ops.sum(seen, axis=0)
            most = ops.max(counts)
            strength = strength * ops.min(ops.where(counts > 0, counts, most)) / (most + TINY)
        weight = strength * batch.task_scale()
        weight = weight if fit.weights is None else weight * (fit.total / batch.labels.count)
        # The error's gradient by hand, as autodiff would take as long again. The last term is
        # that of the scaling; the centring has none.
        slopes = (fit.x * ops.sum(fit.x * pulls) - pulls) * (2 * weight / fit.spread * fit.roots)
        linear = ops.sum(fit.feature * slopes)
        return _Measured(
            fit, strength, weight * fit.error + (linear - ops.stop_gradient(linear)), counts
        )

    def loss(self, measured: _Measured) -> Tensor:
        return measured.loss

    def update(self, measured: _Measured) -> dict[str, Tensor]:
        super().update(measured.fit)
        if self.balanced:
            self._counts.assign(
                ops.where(measured.fit.is_sound, measured.counts, widen(self._counts))
            )
        return {"strength": measured.strength}

    def describe(self) -> str:
        line = super().describe().replace(": strength", ": strength set in training, up to")
        return f"{line}, {self.num_classes} classes, A of shape {self.kernel.shape}"
