"""Solving an untrained head when `fit` begins."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import initializers

from keras_fc.data.run import Run
from keras_fc.features import layer_tree
from keras_fc.features.feature import Feature
from keras_fc.features.network import Network
from keras_fc.heads import fitting
from keras_fc.heads.sampling import UnsolvableError
from keras_fc.numerics import as_array, check_strength
from keras_fc.parts.part import Part

# Any other initializer, such as `Constant`, may hold weights that were trained elsewhere.
_BLANK_INITIALIZERS = (
    *(initializers.VarianceScaling, initializers.Orthogonal, initializers.Zeros),
    *(initializers.RandomNormal, initializers.RandomUniform, initializers.TruncatedNormal),
)
_SMALLEST_START = 0.25


@keras.saving.register_keras_serializable(package="keras_fc")
class SolvedHead(Part):
    """Starts training from the head that `keras_fc.fit_head` gives, if the head is untrained.

    On weak features the solution is large, and earlier layers would diverge under its gradient.
    So where they train, it is shrunk toward a head that predicts the class frequencies.

    Args:
        max_norm: The bound on the root mean square norm of the kernel's columns, after trained
            layers. It is only a guard: pretrained features need less.
        scratch_norm: The bound after layers that are untrained themselves.
        min_balance: After those, the head is left alone if the rarest class has less than this
            share of the commonest's weight, since random features serve a rare class badly.
        min_gain: It is also left alone if the solution removes less than this share of the
            held-out log loss. On such noisy data a head start only hastens overfitting.
        regrowth_steps: A head that trains alone starts smaller if the optimizer can grow it back
            in this many steps. From a perfect fit, Adam's steps would be large enough to wreck it.
    """

    needs_labels = True
    training_only = True

    def __init__(
        self,
        max_norm: float = 6.0,
        scratch_norm: float = 1.5,
        min_balance: float = 0.2,
        min_gain: float = 0.25,
        regrowth_steps: float = 30.0,
        name: str = "solved_head",
        **kwargs: Any,
    ) -> None:
        super().__init__(name=name, **kwargs)
        self.max_norm = check_strength(max_norm, "max_norm")
        self.scratch_norm = check_strength(scratch_norm, "scratch_norm")
        self.min_balance = check_strength(min_balance, "min_balance")
        self.min_gain = check_strength(min_gain, "min_gain")
        self.regrowth_steps = check_strength(regrowth_steps, "regrowth_steps")

    def listen(self, network: Network) -> Sequence[Feature]:
        return network.around_head()[:1]

    def on_fit_begin(self, run: Run) -> None:
        if not self.features or run.model.loss is None:
            return
        model, layer = self.network.model, self.features[0].layer
        if not (can_be_replaced(model, layer) and is_untrained(layer)):
            return
        if self.num_classes != max(layer.kernel.shape[-1], 2):
            return
        # Training normalizes by the batch, which on a far domain gives quite other features.
        statistics, is_solved = run.adapt_batch_norm(), False
        try:
            is_solved = self._solve(run)
        finally:
            for weight, value in () if is_solved else statistics:
                weight.assign(value)

    def _solve(self, run: Run) -> bool:
        """Assigns the head and returns True, unless the solution can't be trusted."""
        model, layer = self.network.model, self.features[0].layer
        try:
            head, prior, totals = fitting.solve(run, self.features[0])
        except UnsolvableError:
            return False
        # A solution would be set against a class that is still to come, and with one sample a
        # class there is no cross-validation to choose it by.
        if not totals.all() or math.isnan(head.log_loss):
            return False
        share, gain = 1.0, max(head.prior_log_loss - head.log_loss, 0)
        if (penalty := _own_penalty(layer, head.kernel, head.bias)) > 0:
            share = min(share, gain / (2 * penalty))  # Minimizes share² × penalty − share × gain.
        if trains_alone(model, layer):
            if reach := self.regrowth_steps * _step_size(run.model.optimizer):
                share = min(share, max(head.kernel.std() / reach, _SMALLEST_START))
        else:
            is_scratch = follows_untrained_layer(model, layer)
            is_uneven = totals.min() < self.min_balance * totals.max()
            if is_scratch and (is_uneven or gain < self.min_gain * head.prior_log_loss):
                return False
            limit = self.scratch_norm if is_scratch else self.max_norm
            norm = np.linalg.norm(head.kernel) / math.sqrt(head.kernel.shape[1])
            share = limit / norm if share * norm > limit else share
        solution = share * head.kernel, share * head.bias + (1 - share) * prior
        fitting.assign(layer, *run.broadcast(solution))
        run.print(f"keras_fc solved the head {layer.name!r} on {head.samples:,} samples.")
        return True

    def describe(self) -> str:
        if not self.features:
            return "No solved head: the model ends in none that takes one vector a sample"
        return f"Solved head at {self.features[0].layer.name}, if `fit` finds it untrained"


def trains_alone(model: keras.Model, head: keras.Layer) -> bool:
    """Returns whether the head is all that trains in the model."""
    return len(model.trainable_weights) == len(head.trainable_weights)


def can_be_replaced(model: keras.Model, head: keras.Layer) -> bool:
    """Returns whether the head may get weights that were worked out in inference mode."""
    # Until BatchNorm has trained, inference shows other features than training will.
    is_unsettled = any(
        isinstance(layer, keras.layers.BatchNormalization)
        and layer.trainable
        and (as_array(layer.moving_variance) == 1).all()
        for *_, layer in layer_tree.walk(model)
    )
    is_free = all(weight.trainable and weight.constraint is None for weight in head.weights)
    return model.trainable and fitting.has_plain_weights(head) and is_free and not is_unsettled


def follows_untrained_layer(model: keras.Model, head: keras.Layer) -> bool:
    """Returns whether the last other layer with a trainable kernel is untrained."""
    layers = [
        layer
        for *_, layer in layer_tree.walk(model)
        if layer is not head
        and getattr(layer, "kernel_initializer", None) is not None
        and getattr(getattr(layer, "kernel", None), "trainable", False)
    ]
    return bool(layers) and is_untrained(layers[-1], needs_proof=False)


def is_untrained(layer: keras.Layer, needs_proof: bool = True) -> bool:
    """Returns whether the weights are what the initializers give, which repeat their values."""
    if not isinstance(layer.kernel_initializer, _BLANK_INITIALIZERS):
        return False
    has_bias = getattr(layer, "bias", None) is not None
    if has_bias and not np.array_equal(*_actual_and_fresh(layer.bias, layer.bias_initializer)):
        return False  # One step of training moves it.
    kernel, fresh = _actual_and_fresh(layer.kernel, layer.kernel_initializer)
    # A copy of an untrained model has another draw. A kernel set by hand has another spread.
    is_draw = abs(kernel.std() - fresh.std()) < 3 * fresh.std() / math.sqrt(kernel.size)
    return np.array_equal(kernel, fresh) or (is_draw and (has_bias or not needs_proof))


def _actual_and_fresh(weight: keras.Variable, initializer: Any) -> tuple[np.ndarray, np.ndarray]:
    fresh = initializer(tuple(weight.shape), dtype=weight.dtype)
    return as_array(weight).astype("float32"), as_array(fresh).astype("float32")


def _step_size(optimizer: keras.Optimizer) -> float:
    """Returns how far Adam and its like move a weight, however small the gradient is."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    is_sgd = isinstance(optimizer, keras.optimizers.SGD)
    return 0 if is_sgd else float(as_array(optimizer.learning_rate))


def _own_penalty(head: keras.Layer, kernel: np.ndarray, bias: np.ndarray) -> float:
    """Returns what the head's weight regularizers would add to the loss for these values."""
    return sum(
        float(
            as_array(weight.regularizer(keras.ops.convert_to_tensor(value.reshape(weight.shape))))
        )
        for weight, value in zip(head.weights, (kernel, bias), strict=False)
        if weight.regularizer is not None
    )
