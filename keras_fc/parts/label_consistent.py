"""Label consistency as a pass-through layer."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import keras
import numpy as np
from keras import ops

from keras_fc import jax_state
from keras_fc.data.label_reader import LabelAlarm, Targets, read_labels, unless_bad
from keras_fc.data.labels import Labels, LabelSpace, check_num_classes
from keras_fc.features.masks import as_rows, fixed_width, mask_of
from keras_fc.numerics import Shape, Tensor, as_loss, cast, check_strength, is_vector, widen
from keras_fc.parts.part import add_strength, read_strength, write_strength

# Four times the 4,096 × 4,096 of VGG16, and 256 MiB in float32.
MAX_DEFAULT_KERNEL_SIZE = 2**26
# A random `A` contracts a feature in proportion to its norm, which helps only a small one. A large
# one is brought to about this norm, and one of up to twice this is left as it is.
START_NORM = 2.5


@keras.saving.register_keras_serializable(package="keras_fc")
class LabelConsistent(keras.layers.Layer):
    """Pulls a linear map of its input toward a code of the sample's class.

    The loss is `strength * ‖q − A x‖²`, summed over units and averaged over the batch. Each
    class owns a contiguous block of units, and `q` holds the class's probability there. `A` is
    a side branch: the layer hands `x` on unchanged, so inference costs nothing.

    Inside a `keras_fc.RegularizedModel` the labels come by themselves. Elsewhere, call
    `layer(x, labels=y)`, which adds the loss through `add_loss`.

    Args:
        num_classes: The number of classes, two or more. A one-unit sigmoid head has two.
        strength: The paper's α: a finite number, zero or more.
        units: The width of `A x`. An integer is shared out evenly, the remainder to the first
            classes; a list gives each class's block. The default is the input's width, or
            `num_classes` if that is larger. It must be given for a feature map, which is
            flattened, and where the default `A` would have more than 2²⁶ weights.
        kernel_initializer: The initializer of `A`. By default `A` is a Glorot `kernel` times a
            fixed scale, which the first training batch sets: one, or less if the feature's root
            mean square norm is above 5, so that the random start can't erase a large feature.
        ignore_class: A class id that marks unlabelled samples, which the mean leaves out. A
            `RegularizedModel` takes it from the compiled loss by default.
        stop_task_gradient: Whether to train the earlier layers by this loss alone, as LCNN-1
            does. The task's loss then trains only the later layers, so the head still predicts.

    Call arguments:
        inputs: The feature `x`, of shape (batch, ...). Masked entries count as zero.
        labels: Class ids of shape (batch,) or (batch, 1), or one-hot, soft or multi-hot labels
            of shape (batch, num_classes). Needed in training.
        sample_weight: One weight a sample, which scales its loss.

    Example:

    >>> layer = keras_fc.LabelConsistent(3, 1.0, units=[1, 3, 2], kernel_initializer="zeros")
    >>> x = layer(np.ones((2, 4)), labels=np.array([0, 1]))
    >>> float(keras.ops.convert_to_numpy(layer.losses[0]))  # The two codes have 1 and 3 ones.
    2.0

    Reference:

    - Jiang, Wang, Davis, Andrews and Rozgic, "Learning Discriminative Features via Label
      Consistent Neural Network", WACV 2017.
    """

    is_side_branch = True

    def __init__(
        self,
        num_classes: int,
        strength: float = 0.05,
        units: int | Sequence[int] | None = None,
        kernel_initializer: Any = None,
        ignore_class: int | None = None,
        stop_task_gradient: bool = False,
        **kwargs: Any,
    ) -> None:
        check_num_classes(num_classes)
        if ignore_class is not None and not _is_integer(ignore_class):
            raise ValueError(
                f"`ignore_class` must be an integer. Received: ignore_class={ignore_class!r}"
            )
        strength = check_strength(strength)
        super().__init__(autocast=False, **kwargs)
        self.num_classes = int(num_classes)
        self.units = _check_units(units, self.num_classes)
        self.kernel_initializer = kernel_initializer and keras.initializers.get(kernel_initializer)
        self.ignore_class = None if ignore_class is None else int(ignore_class)
        self.stop_task_gradient = bool(stop_task_gradient)
        self.supports_masking = True
        self.strength_weight = add_strength(self, strength)
        self.alarm = LabelAlarm(self)

    @property
    def strength(self) -> float:
        """The weight of the loss. A new value is in force from the next step."""
        return read_strength(self.strength_weight)

    @strength.setter
    def strength(self, value: float) -> None:
        write_strength(self.strength_weight, value)

    def build(self, input_shape: Shape) -> None:
        width = fixed_width(input_shape)
        blocks = self.units or self._default_units(input_shape, width)
        if isinstance(blocks, int):
            share, remainder = divmod(blocks, self.num_classes)
            blocks = [share + (index < remainder) for index in range(self.num_classes)]
        self.unit_classes = np.repeat(np.arange(self.num_classes, dtype="int32"), blocks)
        self.kernel = self.add_weight(
            name="kernel",
            shape=(width, len(self.unit_classes)),
            initializer=self.kernel_initializer or "glorot_uniform",
            autocast=False,
        )
        if self.kernel_initializer is None:
            # Zero until a batch sets it. It is a weight of its own, as no step can assign `kernel`.
            self._scale = self.add_weight(
                name="scale", shape=(), initializer="zeros", trainable=False, autocast=False
            )

    def _default_units(self, input_shape: Shape, width: int) -> int:
        units = max(width, self.num_classes)
        if not is_vector(input_shape):
            problem = "for a feature map"
        elif width * units > MAX_DEFAULT_KERNEL_SIZE:
            problem = f"where the default `A` has more than {MAX_DEFAULT_KERNEL_SIZE:,} weights"
        else:
            return units
        raise ValueError(
            f"`units` must be given {problem}: `A` would have {width:,} × {units:,}. Try "
            f"`LabelConsistent({self.num_classes}, units={self.num_classes})`. "
            f"Received: units=None, input shape {tuple(input_shape)}"
        )

    def call(
        self,
        inputs: Tensor,
        labels: Tensor | None = None,
        sample_weight: Tensor | None = None,
        training: bool | None = None,
    ) -> Tensor:
        if labels is None and not training:
            return inputs
        mask = mask_of(inputs)
        self.add_loss(self.penalty(inputs, labels, sample_weight, mask, training=training))
        return ops.stop_gradient(inputs) if self.stop_task_gradient else inputs

    def transform(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Returns `A x`, of shape (batch, units), in at least float32."""
        return self._mapped(self._rows(x, mask), training=False)

    encode = transform

    def penalty(
        self,
        x: Tensor,
        labels: Tensor,
        sample_weight: Tensor | None = None,
        mask: Tensor | None = None,
        training: bool | None = None,
    ) -> Tensor:
        """Returns the loss of the feature `x`. Call this in a loss of your own."""
        if labels is None:
            jax_state.rescue_running_fit()
            raise ValueError(
                f"{self.name!r} needs labels to train. Wrap the model in "
                "`keras_fc.RegularizedModel(model)` and call `fit(x, y)` on that, or pass "
                "`labels=y` in a call of your own. Received: labels=None"
            )
        rows = self._rows(x, mask)
        space = LabelSpace(self.num_classes, self.ignore_class)
        checked, is_bad = read_labels(Targets(labels, sample_weight), space, rows, self.alarm)
        loss = self.loss(rows, None, checked, training is not False)
        if training is not False:
            self.settle_scale(rows, None)
        return unless_bad(is_bad, loss)

    def loss(self, x: Tensor, mask: Tensor | None, labels: Labels, training: bool) -> Tensor:
        """As `penalty`, for checked labels. It changes no state."""
        mapped = self._mapped(self._rows(x, mask), training)
        codes = cast(ops.take(labels.probabilities, self.unit_classes, axis=1), mapped.dtype)
        errors = ops.sum(ops.square(codes - mapped), axis=1)
        if labels.weights is not None:
            errors = errors * labels.weights
        return as_loss(widen(self.strength_weight) * ops.sum(errors) / labels.count)

    def settle_scale(self, x: Tensor, mask: Tensor | None) -> None:
        """Fixes the default start's scale, if this is the first training batch."""
        if self.kernel_initializer is None:
            self._scale.assign(self._scale_for(self._rows(x, mask), training=True))

    def _scale_for(self, rows: Tensor, training: bool) -> Tensor:
        scale, first = widen(self._scale), 1.0
        if training:
            norm = ops.sqrt(ops.mean(ops.sum(ops.square(ops.stop_gradient(rows)), axis=1)))
            first = START_NORM / ops.maximum(norm - START_NORM, START_NORM)
        return ops.where(scale > 0, scale, first)  # An overflow leaves it to the next batch.

    def _mapped(self, rows: Tensor, training: bool) -> Tensor:
        mapped = ops.matmul(rows, widen(self.kernel))
        return mapped if self.kernel_initializer else mapped * self._scale_for(rows, training)

    def _rows(self, x: Tensor, mask: Tensor | None) -> Tensor:
        x = widen(x)
        if not self.built:
            self.build(tuple(x.shape))
        return as_rows(x, mask, self.kernel.shape[0], self.name)

    def load_own_variables(self, store: Any) -> None:
        if self.built and self.kernel_initializer is None and len(store.keys()) == 3:
            store = {**{key: store[key] for key in "012"}, "3": np.ones(())}  # `kernel` was `A`.
        super().load_own_variables(store)

    def rematerialized_call(self, layer_call: Callable, *args: Any, **kwargs: Any) -> Callable:
        if len(args) > 1 or kwargs.get("labels") is not None:
            raise ValueError(
                "A loss added under `keras.RematScope` loses its gradient. Leave out `labels=` "
                f"and train through `keras_fc.RegularizedModel`. Received: layer {self.name!r}"
            )
        return layer_call

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "num_classes": self.num_classes,
            "strength": self.strength,
            "units": list(self.units) if isinstance(self.units, Sequence) else self.units,
            "kernel_initializer": keras.saving.serialize_keras_object(self.kernel_initializer),
            "ignore_class": self.ignore_class,
            "stop_task_gradient": self.stop_task_gradient,
        }


def _is_integer(value: Any) -> TypeGuard[int]:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _check_units(units: Any, num_classes: int) -> int | list[int] | None:
    if units is None:
        return None
    if _is_integer(units) and units >= num_classes:
        return int(units)
    is_list = isinstance(units, Sequence | np.ndarray) and len(units) == num_classes
    if is_list and all(_is_integer(size) and size >= 1 for size in units):
        return [int(size) for size in units]
    raise ValueError(
        f"`units` must give each of the {num_classes} classes at least one unit: an integer, "
        f"{num_classes} or more, or a list of {num_classes} positive integers. "
        f"Received: units={units!r}"
    )
