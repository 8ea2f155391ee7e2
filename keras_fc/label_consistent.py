"""Label consistency as a pass-through layer."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeGuard

import keras
import numpy as np
from keras import ops

from keras_fc import jax_state
from keras_fc.alarm import Alarm
from keras_fc.labels import LabelSpace
from keras_fc.loss_term import LossTerm
from keras_fc.masks import mask_of, spread_mask
from keras_fc.numerics import Tensor, at_least_one, to_host, widen

# Four times the 4,096 × 4,096 of VGG16, and 256 MiB in float32.
MAX_DEFAULT_KERNEL_SIZE = 2**26

Shape = Sequence[int | None]


class Batch(NamedTuple):
    """A batch with checked labels, a row for each sample."""

    x: Tensor
    codes: Tensor
    # `None` where all samples weigh one. An unlabelled sample weighs zero.
    weights: Tensor | None
    labelled_count: Tensor
    # Whether a label is bad, where only the step can know.
    invalid: Tensor | None


def is_vector(shape: Shape) -> bool:
    """Tells a batch of vectors, such as (batch, 1, 1, 1024), from a batch of feature maps."""
    return sum(size != 1 for size in shape[1:]) <= 1


@keras.saving.register_keras_serializable(package="keras_fc")
class LabelConsistent(LossTerm):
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
        kernel_initializer: The initializer of `A`. Its random start does much of the work.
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

    _kernel_options: ClassVar[Mapping[str, Any]] = {}

    def __init__(
        self,
        num_classes: int,
        strength: float = 0.05,
        units: int | Sequence[int] | None = None,
        kernel_initializer: Any = "glorot_uniform",
        ignore_class: int | None = None,
        stop_task_gradient: bool = False,
        **kwargs: Any,
    ) -> None:
        if not _is_integer(num_classes) or num_classes < 2:
            raise ValueError(
                "`num_classes` must be an integer, 2 or more; a one-unit sigmoid head has two "
                f"classes. Received: num_classes={num_classes!r}"
            )
        if ignore_class is not None and not _is_integer(ignore_class):
            raise ValueError(
                f"`ignore_class` must be an integer. Received: ignore_class={ignore_class!r}"
            )
        super().__init__(strength, **kwargs)
        self.num_classes = int(num_classes)
        self.units = _check_units(units, self.num_classes)
        self.kernel_initializer = keras.initializers.get(kernel_initializer)
        self.ignore_class = None if ignore_class is None else int(ignore_class)
        self.stop_task_gradient = bool(stop_task_gradient)
        self.supports_masking = True
        # A compiled step can't raise, so it leaves a bad label here. Zero is never one.
        self._bad_label = self.add_weight(
            name="bad_label",
            shape=(),
            initializer="zeros",
            dtype="float32",
            trainable=False,
            autocast=False,
            aggregation="only_first_replica",
        )
        self._traced_ids: bool | None = None
        self._alarm = Alarm(self._raise_bad_label)

    def build(self, input_shape: Shape) -> None:
        if len(input_shape) < 2 or None in input_shape[1:]:
            raise ValueError(
                "`LabelConsistent` needs a feature of shape (batch, ...) whose size is fixed; "
                f"pool it first. Received: input shape {tuple(input_shape)}"
            )
        width = math.prod(filter(None, input_shape[1:]))
        blocks = self.units or self._default_units(input_shape, width)
        if isinstance(blocks, int):
            share, remainder = divmod(blocks, self.num_classes)
            blocks = [share + (index < remainder) for index in range(self.num_classes)]
        self.unit_classes = np.repeat(np.arange(self.num_classes, dtype="int32"), blocks)
        self.kernel = self.add_weight(
            name="kernel",
            shape=(width, len(self.unit_classes)),
            initializer=self.kernel_initializer,
            autocast=False,
            **self._kernel_options,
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
        self.add_loss(self.penalty(inputs, labels, sample_weight, mask_of(inputs)))
        return ops.stop_gradient(inputs) if self.stop_task_gradient else inputs

    def transform(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Returns `A x`, of shape (batch, units), in at least float32."""
        return ops.matmul(self._rows(x, mask), widen(self.kernel))

    def _rows(self, x: Tensor, mask: Tensor | None) -> Tensor:
        x = widen(x)
        if not self.built:
            self.build(tuple(x.shape))
        width = self.kernel.shape[0]
        if None not in tuple(x.shape[1:]) and math.prod(x.shape[1:]) != width:
            raise ValueError(
                f"{self.name!r} was built for {width} features a sample. "
                f"Received: input shape {tuple(x.shape)}"
            )
        if mask is not None:
            x = ops.where(spread_mask(mask, x), x, ops.zeros_like(x))
        return x if len(x.shape) == 2 else ops.reshape(x, (-1, width))

    def penalty(
        self,
        x: Tensor,
        labels: Tensor,
        sample_weight: Tensor | None = None,
        mask: Tensor | None = None,
        ignore_class: int | None = None,
    ) -> Tensor:
        """Returns the loss of the feature `x`. Call this in a loss of your own."""
        if labels is None:
            jax_state.rescue_running_fit()
            raise ValueError(
                f"{self.name!r} needs labels to train. Wrap the model in "
                "`keras_fc.RegularizedModel(model)` and call `fit(x, y)` on that, or pass "
                "`labels=y` in a call of your own. Received: labels=None"
            )
        space = self.label_space(ignore_class)
        x = self._rows(x, mask)
        labels, invalid = self._read_labels(labels, space, x)
        weights = None if sample_weight is None else _one_a_sample(sample_weight, x)
        count = ops.shape(x)[0]
        if space.ignore_class is not None and space.holds_ids(labels.shape):
            labelled = ops.not_equal(ops.reshape(labels, (-1,)), space.ignore_class)
            weights = ops.cast(ops.where(labelled, 1 if weights is None else weights, 0), x.dtype)
            count = ops.sum(ops.cast(labelled, "int32"))
        codes = space.codes(labels, self.unit_classes)
        loss = self._loss(Batch(x, codes, weights, at_least_one(count, x.dtype), invalid))
        if invalid is None:
            return loss
        # Such a batch reports NaN and has no gradient, so the weights stay sound.
        return ops.where(invalid, ops.full_like(loss, np.nan), loss)

    def _loss(self, batch: Batch) -> Tensor:
        errors = ops.sum(ops.square(batch.codes - ops.matmul(batch.x, widen(self.kernel))), axis=1)
        if batch.weights is not None:
            errors = errors * batch.weights
        return self._weighted(ops.sum(errors) / batch.labelled_count)

    def label_space(self, ignore_class: int | None = None) -> LabelSpace:
        """Returns the labels that the layer accepts. Its own `ignore_class` comes first."""
        own = self.ignore_class
        return LabelSpace(self.num_classes, ignore_class if own is None else own)

    def _read_labels(
        self, labels: Tensor, space: LabelSpace, x: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Returns checked labels and, where only the step will see their values, its verdict."""
        values = to_host(labels) if ops.is_tensor(labels) else np.asarray(labels)
        if values is None:
            space.check_dtype(labels)
        else:
            space.check(values)
        labels = ops.cast(labels if ops.is_tensor(labels) else values, x.dtype)
        _check_rows("labels", labels, x)
        if values is not None:
            return labels, None

        self._traced_ids = space.holds_ids(labels.shape)
        invalid = space.invalid(labels)
        zeros = ops.zeros_like(labels)
        # The earlier fault leads, so that the first one is kept; it also pads an empty batch.
        faults = ops.reshape(ops.cast(ops.where(invalid, labels, zeros), "float32"), (-1,))
        faults = ops.concatenate([ops.reshape(self._bad_label, (1,)), faults])
        first = ops.argmax(ops.cast(ops.not_equal(faults, 0), "int32"))
        self._bad_label.assign(ops.stop_gradient(ops.take(faults, first)))
        return ops.where(invalid, zeros, labels), ops.any(invalid)

    def _raise_bad_label(self) -> None:
        if self._traced_ids is not None and (value := to_host(self._bad_label)):
            self._bad_label.assign(0.0)
            raise self.label_space().error(float(value), self._traced_ids)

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
            "units": list(self.units) if isinstance(self.units, Sequence) else self.units,
            "kernel_initializer": keras.initializers.serialize(self.kernel_initializer),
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


def _check_rows(argument: str, values: Tensor, batch: Tensor) -> None:
    rows, samples = values.shape[0], batch.shape[0]
    if None not in (rows, samples) and rows != samples:
        raise ValueError(
            f"`{argument}` must have a row for each of the feature's {samples} samples. "
            f"Received: {argument} of shape {tuple(values.shape)}"
        )


def _one_a_sample(sample_weight: Tensor, x: Tensor) -> Tensor:
    weights = ops.cast(ops.convert_to_tensor(sample_weight), x.dtype)
    if len(weights.shape) == 0:
        return ops.broadcast_to(weights, ops.shape(x)[:1])
    if tuple(weights.shape[1:]) not in ((), (1,)):
        raise ValueError(
            "Label consistency needs one weight a sample, of shape (batch,) or (batch, 1). "
            f"Received: sample_weight of shape {tuple(weights.shape)}"
        )
    _check_rows("sample_weight", weights, x)
    return ops.reshape(weights, (-1,))
