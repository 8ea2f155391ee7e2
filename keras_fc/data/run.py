"""One call of `fit`, as a part sees it between steps."""

import importlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_fc.data.labels import LabelSpace
from keras_fc.data.task import Task
from keras_fc.data.training_data import TrainingData, class_weights
from keras_fc.features import layer_tree
from keras_fc.features.feature import Feature, call_hook, read_features
from keras_fc.features.interception import intercepting
from keras_fc.numerics import Tensor, as_array, widen


class Samples(NamedTuple):
    """A batch of training samples, run in inference mode. Each array has a row for each sample.

    Attributes:
        features: The value of each feature that was asked for.
        outputs: The classifier's output.
        probabilities: The labels, with a column for each class.
        weights: The sample or class weights, and zero for an unlabelled sample.
    """

    features: list[np.ndarray]
    outputs: np.ndarray
    probabilities: np.ndarray
    weights: np.ndarray


class Run:
    """One call of `fit`.

    Attributes:
        model: The model that `fit` was called on.
        task: What its compiled loss says about the labels.
        epochs: The epochs that it will train, unless it is stopped.
    """

    def __init__(
        self,
        model: keras.Model,
        network: keras.Model,
        task: Task,
        data: TrainingData,
        epochs: int = 0,
        verbose: Any = 0,
    ) -> None:
        self.model, self.task, self.epochs = model, task, range(epochs)
        self._network, self._data, self._verbose = network, data, verbose
        self._readers: dict[tuple[Feature, ...], _FeatureReader] = {}  # Each is compiled once.

    def print(self, message: str) -> None:
        """Prints a line, unless `fit` has `verbose=0`."""
        if self._verbose:
            print(message)

    def broadcast(self, arrays: Any) -> Any:
        """Returns the first process's `arrays`, so that all processes assign the same values."""
        return _all_gather(arrays)[0]

    def read(
        self,
        features: Sequence[Feature],
        space: LabelSpace | None = None,
        limit: int | None = None,
    ) -> Iterator[Samples]:
        """Yields the features of an epoch of training samples, from all processes.

        `fit` loses no batch by it. So it yields nothing for data that may not be readable twice.

        Args:
            features: The features to compute.
            space: The labels to accept. The default is `task.space`.
            limit: About how many samples are enough. From arrays they are drawn at random.
        """
        if (key := tuple(features)) not in self._readers:
            self._readers[key] = _FeatureReader(self._network, key, self.task)
        reader, space, count = self._readers[key], space or self.task.space, 0
        for x, y, sample_weight in self._data.batches(limit):
            if (labels := self.task.labels(y)) is None:
                raise ValueError(
                    "Labels are needed: pass `y`, or data that yields `(x, y)`. Received: y=None"
                )
            *values, outputs = map(as_array, self._predict(reader, x))
            space = space.with_classes(space.num_classes or max(outputs[0].size, 2))
            space.check(labels := as_array(labels))
            weights = np.ones(len(labels))
            if sample_weight is not None:
                weights = weights * as_array(self.task.labels(sample_weight)).reshape(-1)
            elif self._data.class_weight:
                weights = class_weights(labels, self._data.class_weight)
            probabilities, weights, _ = space.read(labels.astype("float32"), weights, np)
            for samples in _all_gather(Samples(values, outputs, probabilities, weights)):
                count += len(samples.weights)
                yield samples
            if limit is not None and count >= limit:
                return

    def adapt_batch_norm(self, limit: int = 512) -> list[tuple[keras.Variable, np.ndarray]]:
        """Sets the moving statistics of each BatchNorm that trains to those of the training data.

        Inference then gives the features that training will. Returns each weight and its old value.
        """
        layers = [layer for *_, layer in layer_tree.walk(self._network) if layer.trainable]
        momenta = {x: x.momentum for x in layers if isinstance(x, keras.layers.BatchNormalization)}
        weights = [weight for x in momenta for weight in (x.moving_mean, x.moving_variance)]
        before, found, sizes = [as_array(weight).copy() for weight in weights], [], []
        try:
            for layer in momenta:
                layer.momentum = 0.0
            model = _TrainingPass(self._network)
            for x, *_ in self._data.batches(limit) if weights else ():
                sizes.append(len(self._predict(model, x)))
                found.append([as_array(weight).copy() for weight in weights])
                if sum(sizes) >= limit:
                    break
        finally:
            for layer, momentum in momenta.items():
                layer.momentum = momentum
            for weight, value in zip(weights, before, strict=True):
                weight.assign(value)
        means = [np.average(values, axis=0, weights=sizes) for values in zip(*found, strict=True)]
        for weight, mean in zip(weights, self.broadcast(means), strict=False):
            weight.assign(mean)
        return list(zip(weights, before, strict=True))

    def _predict(self, model: keras.Model, x: Any) -> Any:
        model.run_eagerly, model.jit_compile = self.model.run_eagerly, self.model.jit_compile
        x = keras.tree.map_structure(_for_this_back_end, x)
        # `predict_on_batch` would take one process's batch for a share of a global one.
        return model(x) if _process_count() > 1 else model.predict_on_batch(x)


class _TrainingPass(keras.Model):
    """Runs a model in training mode, without the layers that need labels."""

    def __init__(self, model: keras.Model) -> None:
        super().__init__(name="training_pass", autocast=False)
        self.model, self.built = model, True

    def call(self, inputs: Any) -> Tensor:
        layers = [x for *_, x in layer_tree.walk(self.model) if getattr(x, "is_side_branch", False)]
        with intercepting([call_hook(x, lambda _, inputs, *__, **___: inputs) for x in layers]):
            return keras.tree.flatten(self.model(inputs, training=True))[0]

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        """Has no mask to add."""


class _FeatureReader(keras.Model):
    """Predicts some features of a model, and then its classifier's output."""

    def __init__(self, model: keras.Model, features: Sequence[Feature], task: Task) -> None:
        super().__init__(name="reader", autocast=False)
        self.model, self._features, self._output = model, tuple(features), task.output
        self.built = True

    def call(self, inputs: Any) -> list[Tensor]:
        readings, outputs = read_features(self.model, self._features, inputs)
        return [widen(x) for x in (*(r.value for r in readings), self._output.pick(outputs))]

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        """Has no mask to add."""


def _for_this_back_end(x: Any) -> Any:
    """A data set may yield the tensors of another library."""
    return x if x is None or ops.is_tensor(x) else as_array(x)


def _process_count() -> int:
    if keras.backend.backend() == "jax":
        return importlib.import_module("jax").process_count()
    if keras.backend.backend() == "torch":
        distributed = importlib.import_module("torch.distributed")
        is_on = distributed.is_available() and distributed.is_initialized()
        return distributed.get_world_size() if is_on else 1
    return 1


def _all_gather(arrays: Any) -> list[Any]:
    """Returns each process's structure of arrays, for which Keras has no call."""
    if (count := _process_count()) == 1:
        return [arrays]
    if keras.backend.backend() == "jax":
        utilities = importlib.import_module("jax.experimental.multihost_utils")
        stacked = utilities.process_allgather(arrays)
        return [keras.tree.map_structure(lambda x, n=n: x[n], stacked) for n in range(count)]
    results = [None] * count
    importlib.import_module("torch.distributed").all_gather_object(results, arrays)
    return results
