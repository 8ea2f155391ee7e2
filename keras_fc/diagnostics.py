"""A callback that logs what training does to a model's feature and head."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_fc.data.labels import LabelSpace
from keras_fc.data.task import Task
from keras_fc.features.feature import read_features
from keras_fc.features.masks import spread_mask
from keras_fc.features.network import Network
from keras_fc.features.outputs import ClassifierOutput
from keras_fc.model.regularized_model import RegularizedModel
from keras_fc.model.stand_in import StandIn
from keras_fc.numerics import Tensor, as_array, widen


class Diagnostics(keras.callbacks.Callback):
    """Measures a model on fixed samples after each epoch, and adds the results to the logs.

    It works on plain and regularized models alike, and changes neither. It logs `feature_size`,
    `feature_skew`, `feature_sparsity`, `softmax_entropy` and `head_gradient`. Put it before
    `CSVLogger`, `TensorBoard` and any other callback that should see its values.

    Args:
        x: Inputs, as arrays. A thousand training samples are plenty.
        y: Their class ids, or one-hot or soft labels.
        layer: The layer whose output to measure. The default is `regularize`'s feature.
        output: The name or position of the classifier's output, where there are several.
        prefix: Put before each name, so that several of these callbacks can share the logs.
        batch_size: The number of samples to run at once. It does not change the results.

    Example:

    >>> x, y = np.random.rand(12, 4), np.arange(12) % 3
    >>> net = keras.Sequential([keras.layers.Dense(16, "relu"), keras.layers.Dense(3, "softmax")])
    >>> net.compile("adam", "sparse_categorical_crossentropy")
    >>> history = net.fit(x, y, callbacks=[keras_fc.Diagnostics(x, y)], verbose=0).history
    >>> 0 < history["feature_sparsity"][0] < 1
    True
    """

    def __init__(
        self,
        x: Any,
        y: Any,
        layer: str | None = None,
        output: str | int | None = None,
        prefix: str = "",
        batch_size: int = 32,
    ) -> None:
        super().__init__()
        check_samples(x, y)
        self.x, self.y = x, y
        self.layer, self.output = layer, output
        self.prefix, self.batch_size = prefix, batch_size
        self._probe: Probe | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        # Now, so that a bad argument does not cost an epoch.
        if not self.model.built:
            self.model.predict_on_batch(keras.tree.map_structure(lambda x: x[:1], self.x))
        self._probe = Probe(self.model, self.layer, self.output)
        self._shares = class_shares(self.y, self._probe.num_classes, self._probe.space)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if logs is None or self._probe is None:
            return
        found = self._probe.predict(self.x, batch_size=self.batch_size, verbose=0)
        count, *sums = found["powers"].sum(axis=0, dtype="float64")
        mean, square, cube = np.divide(sums, count)
        variance = square - mean**2
        zeros, values = found["zeros"].sum(axis=0, dtype="float64")
        probabilities = np.exp(found["log_probabilities"], dtype="float64")
        errors = (probabilities - self._shares)[:, -self._probe.head_width :]
        # A sample's gradient is the outer product of the head's input and its error.
        gradients = found["head_input_norm"] * np.linalg.norm(errors, axis=1)
        results = {
            "feature_size": np.sqrt(square),
            "feature_skew": (cube - 3 * mean * variance - mean**3) / max(variance, 1e-30) ** 1.5,
            "feature_sparsity": zeros / values,
            "softmax_entropy": -np.mean(np.sum(probabilities * found["log_probabilities"], axis=1)),
            "head_gradient": np.mean(gradients[self._shares.any(axis=1)]),
        }
        logs.update({self.prefix + name: float(value) for name, value in results.items()})


class Probe(StandIn):
    """Predicts a dict with a row for each sample.

    `powers` has the sums of the feature's powers 0 to 3 before its activation, `zeros` the number
    of zeros after it and of values in all, `head_input_norm` is that norm, and
    `log_probabilities` has one value a class.
    """

    predicts_as_model = False

    def __init__(
        self, model: keras.Model, layer: str | None = None, output: str | int | None = None
    ) -> None:
        loss = getattr(model, "loss", None)
        if isinstance(model, RegularizedModel):
            model, output = model.model, model.classifier_output if output is None else output
        super().__init__(model)
        network = Network(model, output)
        head = network.around_head(required=True)
        self._features = (network.feature(layer, True), network.feature(layer, False), *head)
        self.head_width = head[1].shape[-1] or 1
        self.num_classes = max(self.head_width, 2)
        self.space = Task(ClassifierOutput.of(model, output), loss).space

    def call(self, inputs: Any) -> dict[str, Tensor]:
        (before, after, head_input, logits), _ = read_features(self.model, self._features, inputs)

        z, scores = widen(before.value), widen(logits.value)
        scores = ops.reshape(scores, (-1, scores.shape[-1]))
        if scores.shape[-1] == 1:  # A sigmoid is the softmax of its input and zero.
            scores = ops.concatenate([ops.zeros_like(scores), scores], axis=1)
        is_zero = ops.cast(ops.equal(after.value, 0), z.dtype)
        return {
            "powers": _sums([ops.ones_like(z), z, z * z, z * z * z], before.mask),
            "zeros": _sums([is_zero, ops.ones_like(is_zero)], after.mask),
            "head_input_norm": ops.sqrt(_sums([ops.square(widen(head_input.value))], None)[:, 0]),
            "log_probabilities": ops.log_softmax(scores),
        }


def _sums(parts: list[Tensor], mask: Tensor | None) -> Tensor:
    """Returns each sample's sum over unmasked entries, with a column for each part."""
    if mask is not None:
        parts = [ops.where(spread_mask(mask, part), part, ops.zeros_like(part)) for part in parts]
    return ops.stack([ops.sum(part, axis=list(range(1, len(part.shape)))) for part in parts], 1)


def check_samples(x: Any, y: Any) -> None:
    """Raises unless `x` and `y` are arrays with a row for each sample."""
    parts = [*keras.tree.flatten(x), y]
    if not all(hasattr(part, "shape") for part in keras.tree.flatten(x)) or y is None:
        raise TypeError(
            "`x` and `y` must be arrays, since a data set may not keep the order of `y`. "
            f"Received: x of type {type(x).__name__}, y of type {type(y).__name__}"
        )
    if len(lengths := {len(part) for part in parts}) > 1 or 0 in lengths:
        raise ValueError(
            "`x` and `y` must hold the same number of samples, at least one. "
            f"Received: lengths {[len(part) for part in parts]}"
        )


def class_shares(y: Any, num_classes: int, space: LabelSpace | None = None) -> np.ndarray:
    """Returns checked labels as one probability a class, and zeros for an unlabelled sample."""
    space = (space or LabelSpace()).with_classes(num_classes)
    space.check(labels := as_array(y))
    read = space.read(labels.astype("float32"), np.ones(len(labels)), np)
    shares, is_labelled = read.probabilities, np.asarray(read.weights)
    totals = np.where(is_labelled, shares.sum(axis=1), 1)
    if not np.allclose(totals, 1, atol=1e-3):
        raise ValueError(
            "Each label must be one class, or probabilities that sum to 1, as for a softmax. "
            f"Received: a label that sums to {totals[np.argmax(np.abs(totals - 1))]:g}"
        )
    return shares * is_labelled[:, None]
