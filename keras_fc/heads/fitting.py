"""Feeds the solver from a Keras model, and assigns its solution to the head."""

import itertools
from collections.abc import Iterable

import keras
import numpy as np

from keras_fc.data.run import Run, Samples
from keras_fc.data.task import Task
from keras_fc.features.feature import Feature
from keras_fc.heads.sampling import Batches, UnsolvableError
from keras_fc.heads.solving import Head, solve_head
from keras_fc.numerics import as_array


def has_plain_weights(layer: keras.Layer) -> bool:
    """Whether a head's weights are its kernel and bias alone: not quantized, and no LoRA."""
    is_plain = isinstance(getattr(layer, "kernel", None), keras.Variable)
    return is_plain and not layer.quantization_mode and len(layer.weights) == 1 + layer.use_bias


def solve(run: Run, head_input: Feature) -> tuple[Head, np.ndarray, np.ndarray]:
    """Returns the solved head, the logits of the class frequencies, and each class's weight."""
    layer = head_input.layer
    if not has_plain_weights(layer):
        raise UnsolvableError(
            f"The head's kernel must have no LoRA or quantization. Received: layer {layer.name!r}"
        )
    width = layer.kernel.shape[-1]
    stream = run.read([head_input], run.task.space.with_classes(max(width, 2)))
    if (first := next(stream, None)) is None:
        raise UnsolvableError("A head is solved on at least one sample. Received: none")
    exclusive = _is_exclusive(first, layer, run.task)
    counts = np.zeros((2, width))
    batches = _batches(itertools.chain([first], stream), width, counts)
    head = solve_head(batches, exclusive=exclusive, use_bias=layer.use_bias)
    # Half a sample more on each side, for a class that the data lacks.
    yes, no = counts * (head.samples / counts.sum(axis=0)) + 0.5
    prior = np.log(yes / (yes.mean() if exclusive else no))
    return head, prior, counts[0] if width > 1 else counts[:, 0]


def assign(layer: keras.Layer, kernel: np.ndarray, bias: np.ndarray) -> None:
    """Sets a head's weights."""
    layer.kernel.assign(kernel.reshape(layer.kernel.shape))
    if layer.use_bias:
        layer.bias.assign(bias)


def logits_of(layer: keras.Layer, features: np.ndarray) -> np.ndarray:
    """Returns a head's logits for `(n, d)` features."""
    logits = features @ as_array(layer.kernel).astype("float32").reshape(features.shape[1], -1)
    return logits + as_array(layer.bias).astype("float32") if layer.use_bias else logits


def _batches(stream: Iterable[Samples], width: int, counts: np.ndarray) -> Batches:
    """Yields what the solver takes, and adds up each output's yes and no in `counts`."""
    for (features,), _, targets, weights in stream:
        targets = np.clip(targets[:, -width:], 0, 1)
        counts += [weights @ targets, weights @ (1 - targets)]
        yield _rows(features), targets, weights


def _is_exclusive(samples: Samples, layer: keras.Layer, task: Task) -> bool:
    """Tells a softmax from sigmoids, by what the model makes of the head's logits."""
    logits, outputs = logits_of(layer, _rows(samples.features[0])), _rows(samples.outputs)
    if not np.isfinite(logits).all():
        raise UnsolvableError("To solve a head, its features must be finite. Received: NaN or inf")
    log_softmax = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)

    def gives(expected: np.ndarray) -> bool:
        margin = 0.05 * np.ptp(expected)  # For 16-bit arithmetic.
        return outputs.shape == expected.shape and np.allclose(outputs, expected, 0.01, margin)

    has_several = logits.shape[1] > 1
    is_sigmoid = gives(np.exp(-np.logaddexp(0, -logits)))
    if has_several and not (is_sigmoid and task.is_binary) and gives(np.exp(log_softmax)):
        return True
    if is_sigmoid:
        return False
    if gives(logits) and not task.space.may_be_regression:
        sums = samples.probabilities.sum(axis=1)[samples.weights > 0]
        is_one_class = np.allclose(sums, 1, atol=1e-3) or task.is_categorical
        return has_several and not task.is_binary and is_one_class
    if has_several and gives(log_softmax):
        return True
    raise UnsolvableError(
        "The model's output must be the head's logits under a classifier's loss, their softmax or "
        f"their sigmoid. Received: another function of {layer.name!r}"
    )


def _rows(values: np.ndarray) -> np.ndarray:
    return values.reshape(len(values), -1)
