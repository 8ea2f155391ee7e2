"""Cross-entropy, and L-BFGS to minimize it, since the core depends on NumPy alone."""

from collections import deque
from collections.abc import Callable

import numpy as np

_HISTORY = 6
_MAX_HALVINGS = 20
# Smaller exponentials lead to subnormal numbers, which are many times slower.
_MIN_EXPONENT = -40.0


def cross_entropy(
    logits: np.ndarray, targets: np.ndarray, exclusive: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the `(..., n)` losses, summed over sigmoids, and the probabilities.

    Logits are `(..., k, n)`, because NumPy is slow to reduce a short last axis.
    """
    if exclusive:
        logits = logits - logits.max(axis=-2, keepdims=True)
        odds = np.exp(np.maximum(logits, _MIN_EXPONENT))
        total = odds.sum(axis=-2, keepdims=True)
        odds /= total
        return np.log(total[..., 0, :]) - np.einsum("...kn,kn->...n", logits, targets), odds
    odds = np.exp(np.maximum(-np.abs(logits), _MIN_EXPONENT))
    losses = np.maximum(logits, 0) - logits * targets + np.log1p(odds)
    return losses.sum(axis=-2), np.where(logits > 0, 1, odds) / (1 + odds)


def minimize(
    objective: Callable[[np.ndarray], tuple[float, np.ndarray]],
    point: np.ndarray,
    curvature: np.ndarray,
    tolerance: float,
    max_steps: int,
) -> np.ndarray:
    """Returns the point where two steps running gain less than `tolerance` of the value.

    Args:
        objective: Returns a value above zero and its gradient.
        point: Where to start.
        curvature: A guess at the Hessian's diagonal.
        tolerance: See above.
        max_steps: The most steps to take.
    """
    value, gradient = objective(point)
    history: deque[tuple[np.ndarray, np.ndarray, float]] = deque(maxlen=_HISTORY)
    gain = np.inf
    for _ in range(max_steps):
        step = -_newton_step(gradient, curvature, history)
        for _ in range(_MAX_HALVINGS):
            new_value, new_gradient = objective(point + step)
            if new_value <= value + 1e-4 * np.vdot(gradient, step):
                break
            step /= 2
        else:
            break
        change = new_gradient - gradient
        if (bend := float(np.vdot(step, change))) > 0:
            history.append((step, change, bend))
        last_gain, gain = gain, value - new_value
        point, value, gradient = point + step, new_value, new_gradient
        if max(gain, last_gain) <= tolerance * value:
            break
    return point


def _newton_step(
    gradient: np.ndarray,
    curvature: np.ndarray,
    history: deque[tuple[np.ndarray, np.ndarray, float]],
) -> np.ndarray:
    result, parts = gradient.copy(), []
    for step, change, bend in reversed(history):
        parts.append(np.vdot(step, result) / bend)
        result -= parts[-1] * change
    result /= curvature
    if history:
        _, change, bend = history[-1]
        result *= bend / np.vdot(change, change / curvature)
    for step, change, bend in history:
        result += (parts.pop() - np.vdot(change, result) / bend) * step
    return result
