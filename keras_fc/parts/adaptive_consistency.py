"""Label consistency that fits its own map and sets its own strength."""

from typing import Any, NamedTuple

import keras
from keras import ops

from keras_fc.numerics import Shape, Tensor, check_strength, widen
from keras_fc.parts.linear_fit import TINY, Fit, LinearFit, explained, square_norm
from keras_fc.parts.part import Batch


class _Pull(NamedTuple):
    fit: Fit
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
        ridge: Keeps `A` short of a perfect fit, so that the pull outlasts the task's gradient.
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

    def build(self, input_shape: Shape) -> None:  # type: ignore[override]
        super().build(input_shape)
        if self.balanced:
            self._counts = self.add_state("counts", (self.num_classes,))

    def measure(self, batch: Batch) -> _Pull:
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
        return _Pull(
            fit, strength, weight * fit.error + (linear - ops.stop_gradient(linear)), counts
        )

    def loss(self, pull: _Pull) -> Tensor:
        return pull.loss

    def update(self, pull: _Pull) -> dict[str, Tensor]:
        super().update(pull.fit)
        if self.balanced:
            self._counts.assign(ops.where(pull.fit.is_sound, pull.counts, widen(self._counts)))
        return {"strength": pull.strength}

    def describe(self) -> str:
        line = super().describe().replace(": strength", ": strength set in training, up to")
        return f"{line}, {self.num_classes} classes, A of shape {self.kernel.shape}"
