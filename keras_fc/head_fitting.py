"""Solving a classifier's head on its features as they are."""

from collections.abc import Mapping
from typing import Any

import keras

from keras_fc import jax_state
from keras_fc.data.run import Run
from keras_fc.data.task import Task
from keras_fc.data.training_data import TrainingData
from keras_fc.features.network import Network
from keras_fc.features.outputs import ClassifierOutput
from keras_fc.heads import fitting
from keras_fc.heads.solving import Head
from keras_fc.model.regularized_model import RegularizedModel
from keras_fc.model.stand_in import StandIn, check_model, preprocessed


def fit_head(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    sample_weight: Any = None,
    class_weight: Mapping[int, float] | None = None,
    batch_size: int | None = None,
    steps: int | None = None,
    output: str | int | None = None,
) -> Head:
    """Replaces the head's weights with a solution for this data, from one inference pass.

    The head is the last Dense layer or 1×1 convolution. The solution is a blend of a ridge head
    and a logistic one, whose penalties and temperature come from cross-validation on the same
    data. Memory is bounded however long the data is. No other weight changes.

    Args:
        model: A built classifier, plain or regularized. If it is compiled, its loss says whether
            the classes exclude one another, and which label to ignore.
        x: Inputs, a data set or a generator, as `fit` takes them.
        y: Class ids, or one-hot, soft or multi-hot labels.
        sample_weight: One weight a sample.
        class_weight: One weight a class, as for `fit`.
        batch_size: The number of samples to run at once, for arrays.
        steps: The number of batches to read from data that has no end.
        output: The name or position of the classifier's output, where there are several.

    Returns:
        The `kernel`, `bias`, number of `samples`, and cross-validated `error` and `log_loss`.

    Example:

    >>> y = np.arange(90) % 3
    >>> x = np.random.normal(size=(90, 8)) + 9 * np.eye(8)[y]
    >>> net = keras.Sequential([keras.Input((8,)), keras.layers.Dense(3, "softmax")])
    >>> keras_fc.fit_head(net, x, y).error
    0.0
    >>> bool((net.predict(x, verbose=0).argmax(axis=1) == y).all())
    True
    """
    check_model(model)
    if sample_weight is not None and class_weight is not None:
        raise ValueError("Give `sample_weight` or `class_weight`. Received: both")
    jax_state.sync(model)
    net = model
    if isinstance(model, RegularizedModel):
        net, output = model.model, model.classifier_output if output is None else output
    head_input, _ = Network(net, output).around_head(required=True)
    task = Task(ClassifierOutput.of(net, output), getattr(model, "loss", None))
    options = {"sample_weight": sample_weight, "class_weight": class_weight}
    data = _Feeder(net).fit(x, y, batch_size=batch_size, steps_per_epoch=steps, **options)
    run = Run(model, net, task, data)
    head, _, _ = fitting.solve(run, head_input)
    fitting.assign(head_input.layer, *run.broadcast((head.kernel, head.bias)))
    return head


class _Feeder(StandIn):
    @preprocessed
    def fit(self, x: Any, y: Any = None, **options: Any) -> TrainingData:
        """Returns the data that `fit` would train on, after a KerasHub task's preprocessor."""
        return TrainingData(x, y, is_only_reader=True, **options)
