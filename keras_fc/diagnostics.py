"""A callback that logs what training does to a model's feature and head."""

from typing import Any

import keras
import numpy as np

from keras_fc.probe import Probe, check_samples, class_shares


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
