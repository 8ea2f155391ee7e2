"""One benchmark run: a workload, a method and a seed."""

import dataclasses
import functools
import math
import time
from typing import Any

import keras
import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

import keras_fc
from benchmarks import batches, checkpoints, equation_6, scoring
from benchmarks.methods import PLAIN, Method
from benchmarks.records import Record
from benchmarks.splits import Splits
from benchmarks.workloads import Workload
from keras_fc import vision


def train(workload: Workload, data: Splits, method: Method, seed: int, steps: int) -> Record:
    """Returns the scores, the time from wrapping to the end of `fit`, and the last epoch's logs."""
    keras.utils.clear_session(free_memory=False)
    keras.utils.set_random_seed(seed)
    body = _body(workload)
    model = _with_head(body, data.num_classes, method.dropout)
    head = model.get_layer("head")

    trainer = _Trainer(workload, data, method, seed)
    start, cpu_start = time.perf_counter(), time.process_time()
    if method.recipe:
        model = keras_fc.regularize(model, parts=method.parts())
    if method.logistic:
        _regress(body, head, data, method.logistic)
    else:
        # A shortened run shortens the head's phase too. With no steps, that phase is the run.
        length = steps / workload.steps or 1
        if head_steps := round(length * workload.head_steps + method.head_first * steps):
            undropped = model if method.recipe else keras.Model(body.input, head(body.output))
            trainer.train_head(undropped, body, head_steps)
        if steps:
            model = _regularized(model, body, method)
            trainer.train(model, steps)
    times = {
        "seconds": time.perf_counter() - start,
        "cpu_seconds": time.process_time() - cpu_start,
        "first_step_cpu_seconds": trainer.first_step_seconds,
    }

    found = scoring.scores(model, data, workload.score_knn)
    if not math.isfinite(trainer.logs.get("loss", 0)):
        # A ReLU can turn NaN into zero, and so hide it.
        found |= {name: 100.0 for name in found if name.endswith("_error")}
    return found | times | trainer.logs


def build(workload: Workload, num_classes: int, method: Method = PLAIN) -> keras.Model:
    """Returns the network with a new head, which gives logits: one, if there are two classes."""
    return _with_head(_body(workload), num_classes, method.dropout)


def compile_model(model: keras.Model, workload: Workload, method: Method, steps: int) -> None:
    """Compiles for one-hot labels, or for a column of zeros and ones."""
    rate: Any = workload.learning_rate * (method.rate or 1)
    if workload.cosine_decay:
        cosine = keras.optimizers.schedules.CosineDecay
        if warmup := int(workload.warmup_share * steps):
            rate = cosine(0.0, steps - warmup, warmup_target=rate, warmup_steps=warmup)
        else:
            rate = cosine(rate, steps)
    settings = {"learning_rate": rate, "weight_decay": method.weight_decay or None}
    if workload.optimizer == "sgd":
        settings["momentum"] = 0.9
    if method.epsilon:
        settings["epsilon"] = method.epsilon
    if method.ema:
        settings |= {"use_ema": True, "ema_momentum": max(0, 1 - 1 / (method.ema * steps))}
    optimizer = keras.optimizers.get({"class_name": workload.optimizer, "config": settings})
    optimizer.exclude_from_weight_decay(var_names=["bias", "beta", "gamma"])
    losses, is_binary = keras.losses, model.get_layer("head").units == 1
    loss = losses.BinaryCrossentropy if is_binary else losses.CategoricalCrossentropy
    model.compile(optimizer, loss(from_logits=True, label_smoothing=method.label_smoothing))


def _body(workload: Workload) -> keras.Model:
    keras.config.set_dtype_policy(workload.precision)
    inputs = keras.Input(workload.shape)
    body = keras.Model(inputs, workload.network(inputs))
    return checkpoints.load(body, workload.weights) if workload.weights else body


def _with_head(body: keras.Model, num_classes: int, dropout: float) -> keras.Model:
    feature = keras.layers.Dropout(dropout)(body.output) if dropout else body.output
    head = keras.layers.Dense(1 if num_classes == 2 else num_classes, dtype="float32", name="head")
    return keras.Model(body.input, head(feature))


def _regress(body: keras.Model, head: keras.Layer, data: Splits, c: float) -> None:
    """Gives the head the weights of a logistic regression on the standardized feature."""
    views = data.train.x.reshape(-1, *body.input_shape[1:])
    labels = np.repeat(data.train.y, len(views) // len(data.train.y))
    features = scoring.predict(body, views)
    scaler = StandardScaler().fit(features)
    solved = LogisticRegression(alpha=1 / c, max_iter=1000).fit(scaler.transform(features), labels)
    kernel = (solved.coef_ / scaler.scale_).T
    head.set_weights([kernel, solved.intercept_ - scaler.mean_ @ kernel])


def _regularized(model: keras.Model, body: keras.Model, method: Method) -> keras.Model:
    vision.add_weight_decay(model, method.l2)
    for term in equation_6.TERMS:
        if strength := getattr(method, term):
            *_, dense = (x for x in body.layers if isinstance(x, keras.layers.Dense))
            dense.activity_regularizer = equation_6.SingleTerm(term, strength, dense)

    if method.recipe:  # It was wrapped before the head's phase.
        return model

    contraction: Any = method.contraction or None
    if method.logit_contraction:
        contraction = {"head": method.logit_contraction}
    if method.relu_contraction:
        contraction = {body.layers[-1].name: method.relu_contraction}
    consistency = method.consistency or method.consistency_alone or None
    if not (contraction or consistency):
        return model
    return keras_fc.regularize(
        model,
        contraction=contraction,
        consistency=consistency,
        stop_task_gradient=bool(method.consistency_alone),
    )


class _Trainer:
    """Compiles and fits as a user would: on data that has a length, an epoch a pass."""

    def __init__(self, workload: Workload, data: Splits, method: Method, seed: int) -> None:
        self.workload, self.data, self.method, self.seed = workload, data, method, seed
        self.logs: dict[str, float] = {}
        self.first_step_seconds = 0.0

    def train_head(self, model: keras.Model, body: keras.Model, steps: int) -> None:
        thawed = [layer for layer in body.layers if layer.trainable]
        for layer in thawed:
            layer.trainable = False
        rate = self.workload.head_learning_rate
        phase = dataclasses.replace(self.workload, learning_rate=rate, cosine_decay=False)
        compile_model(model, phase, Method(epsilon=self.method.epsilon), steps)
        self._fit(model, steps)
        for layer in thawed:
            layer.trainable = True

    def train(self, model: keras.Model, steps: int) -> None:
        compile_model(model, self.workload, self.method, steps)
        self.logs = self._fit(model, steps)

    def _fit(self, model: keras.Model, steps: int) -> dict[str, float]:
        workload = self.workload
        augments = [workload.augment] if workload.augment else []
        if self.method.shift:
            most = round(self.method.shift)
            augments.append(functools.partial(batches.shift, most=most, mode="edge"))
        size, whole = workload.batch_size, workload.whole_batches
        data = batches.Batches(self.data.train, size, whole, augments, self.seed)
        if keras.backend.backend() == "jax" and vision.has_gpu():
            model.steps_per_execution = math.gcd(steps, len(data), workload.steps_per_execution)
        counter = _StepCounter(steps, data)
        history = model.fit(
            data,
            epochs=math.ceil(steps / len(data)),
            shuffle=False,
            verbose=0,
            callbacks=[counter],
        ).history
        model.steps_per_execution = 1
        self.first_step_seconds += counter.first_step_seconds
        return {name: values[-1] for name, values in history.items()}


class _StepCounter(keras.callbacks.Callback):
    """Stops at the last step or when the loss diverges, and times the step that compiles."""

    def __init__(self, steps: int, data: batches.Batches) -> None:
        super().__init__()
        self.steps, self.data = steps, data
        self.first_step_seconds = 0.0

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.done, self.start = epoch * len(self.data), time.process_time()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.first_step_seconds = self.first_step_seconds or time.process_time() - self.start
        if self.done + batch + 1 >= self.steps or not math.isfinite(logs["loss"]):
            self.model.stop_training = True
