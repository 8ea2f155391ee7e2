"""One benchmark run: a workload, a method and a seed."""

import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

import keras_fc
from benchmarks import equation_6, scoring
from benchmarks.methods import Method
from benchmarks.splits import Splits
from benchmarks.workloads import Workload
from examples import mnist
from keras_fc import vision

KEPT_MODELS = 5


def train(
    workload: Workload, data: Splits, method: Method, seed: int, steps: int
) -> dict[str, float]:
    """Returns the errors in percent, and the logs of the last steps."""
    keras.utils.clear_session()
    keras.utils.set_random_seed(seed)
    keras.config.set_dtype_policy(workload.precision)
    inputs = keras.Input(data.test.x.shape[1:])
    feature = workload.network(inputs)
    body = keras.Model(inputs, feature)
    dropped = keras.layers.Dropout(method.dropout)(feature) if method.dropout else feature
    units = 1 if data.num_classes == 2 else data.num_classes
    head = keras.layers.Dense(units, dtype="float32", name="head")
    model = keras.Model(inputs, head(dropped))
    if workload.head_steps:
        _train_head(keras.Model(inputs, head(feature)), workload, data, seed)

    logs = {}
    if steps:
        model = _regularized(model, body, method)
        _compile(model, workload.optimizer, _schedule(workload, steps), method)
        callbacks = [_KeepBest(workload, data)] if workload.keep_best else []
        logs = _fit(model, workload, _batches(workload, data, seed), steps, callbacks)
    errors = scoring.errors(model, data, workload.mean_per_class, workload.score_knn)
    if not (workload.keep_best or math.isfinite(logs.get("loss", 0))):
        errors = dict.fromkeys(errors, 100.0)  # A ReLU can turn NaN into zero, and so hide it.
    return errors | logs


def _train_head(model: keras.Model, workload: Workload, data: Splits, seed: int) -> None:
    thawed = [layer for layer in model.layers[:-1] if layer.trainable]
    for layer in thawed:
        layer.trainable = False
    _compile(model, workload.optimizer, workload.head_learning_rate, Method())
    _fit(model, workload, _batches(workload, data, seed), workload.head_steps, [])
    for layer in thawed:
        layer.trainable = True


def _regularized(model: keras.Model, body: keras.Model, method: Method) -> keras.Model:
    vision.add_weight_decay(model, method.l2)
    for term in equation_6.TERMS:
        if strength := getattr(method, term):
            *_, dense = (x for x in body.layers if isinstance(x, keras.layers.Dense))
            dense.activity_regularizer = equation_6.SingleTerm(term, strength, dense)

    contraction: Any = method.contraction or None
    if method.logit_contraction:
        contraction = {"head": method.logit_contraction}
    if method.relu_contraction:
        contraction = {body.layers[-1].name: method.relu_contraction}
    consistency = method.consistency or method.consistency_alone or None
    if not (method.recipe or contraction or consistency):
        return model
    return keras_fc.regularize(
        model,
        contraction=contraction,
        consistency=consistency,
        stop_task_gradient=bool(method.consistency_alone),
    )


def _schedule(workload: Workload, steps: int) -> Any:
    rate = workload.learning_rate
    if not workload.cosine_decay:
        return rate
    if not (warmup := int(workload.warmup_share * steps)):
        return keras.optimizers.schedules.CosineDecay(rate, steps)
    return keras.optimizers.schedules.CosineDecay(
        0.0, steps - warmup, warmup_target=rate, warmup_steps=warmup
    )


def _compile(model: keras.Model, optimizer_name: str, rate: Any, method: Method) -> None:
    settings = {"learning_rate": rate, "weight_decay": method.weight_decay or None}
    if optimizer_name == "sgd":
        settings["momentum"] = 0.9
    optimizer = keras.optimizers.get({"class_name": optimizer_name, "config": settings})
    optimizer.exclude_from_weight_decay(var_names=["bias", "beta", "gamma"])
    is_binary = model.output_shape[-1] == 1
    loss = keras.losses.BinaryCrossentropy if is_binary else keras.losses.CategoricalCrossentropy
    model.compile(optimizer, loss(from_logits=True, label_smoothing=method.label_smoothing))


def _fit(
    model: keras.Model, workload: Workload, batches: Iterator[Any], steps: int, callbacks: list[Any]
) -> dict[str, float]:
    def stop_if_diverged(epoch: int, logs: dict[str, float]) -> None:
        model.stop_training = not math.isfinite(logs["loss"])

    # Ten epochs where the steps allow, so that the last one's logs describe the end of training.
    epochs = next(count for count in range(10, 0, -1) if steps % count == 0)
    if keras.backend.backend() == "jax" and vision.has_gpu():
        model.steps_per_execution = math.gcd(steps // epochs, workload.steps_per_execution)
    history = model.fit(
        batches,
        steps_per_epoch=steps // epochs,
        epochs=epochs,
        shuffle=False,
        verbose=0,
        callbacks=[*callbacks, keras.callbacks.LambdaCallback(on_epoch_end=stop_if_diverged)],
    ).history
    model.steps_per_execution = 1
    return {name: values[-1] for name, values in history.items()}


def _batches(workload: Workload, data: Splits, seed: int) -> Iterator[tuple[np.ndarray, ...]]:
    rng = np.random.default_rng([seed, 1])
    one_hot = np.eye(data.num_classes, dtype="float32")
    targets = one_hot[:, 1:] if data.num_classes == 2 else one_hot
    batches = mnist.shuffled_batches(data.train, seed, workload.batch_size, workload.whole_batches)
    for x, y in batches:
        yield workload.augment(x, rng) if workload.augment else x, targets[y]


class _KeepBest(keras.callbacks.Callback):
    """Ends training with the best of `KEPT_MODELS` evenly spaced models, by validation error."""

    def __init__(self, workload: Workload, data: Splits) -> None:
        super().__init__()
        self.per_class, self.validation = workload.mean_per_class, data.validation
        self.least_error, self.weights = math.inf, None

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        epochs = self.params["epochs"]
        if (epoch + 1) * KEPT_MODELS // epochs > epoch * KEPT_MODELS // epochs:
            error = scoring.head_error(self.model, self.validation, self.per_class)
            if error < self.least_error:
                self.least_error, self.weights = error, self.model.get_weights()

    def on_train_end(self, logs: Any = None) -> None:
        if self.weights is not None:
            self.model.set_weights(self.weights)
