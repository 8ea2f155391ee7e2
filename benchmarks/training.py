"""One benchmark run: a workload, a method and a seed."""

from collections.abc import Iterator

import keras
import numpy as np
from methods import Method
from networks import mnist
from splits import Samples, Splits
from workloads import Workload

import keras_fc


def train(
    workload: Workload, data: Splits, method: Method, seed: int, steps: int
) -> dict[str, float]:
    """Returns the errors in percent after the last step, and the logs of the last steps."""
    keras.utils.clear_session()
    keras.utils.set_random_seed(seed)
    model = _compiled_model(workload, data, method, steps)
    # Ten epochs where the steps allow, so that the last one's logs describe the end of training.
    epochs = next(count for count in range(10, 0, -1) if steps % count == 0)
    history = model.fit(
        _batches(workload, data, seed),
        steps_per_epoch=steps // epochs,
        epochs=epochs,
        shuffle=False,
        verbose=0,
    ).history
    return {
        "validation_error": _error(model, data.validation),
        "test_error": _error(model, data.test),
        **{name: values[-1] for name, values in history.items()},
    }


def _compiled_model(workload: Workload, data: Splits, method: Method, steps: int) -> keras.Model:
    inputs = keras.Input(data.test.x.shape[1:])
    feature = workload.network(inputs)
    if method.dropout:
        feature = keras.layers.Dropout(method.dropout)(feature)
    is_binary = data.num_classes == 2
    model = keras.Model(inputs, keras.layers.Dense(1 if is_binary else data.num_classes)(feature))
    if method.recipe or method.contraction or method.consistency:
        model = keras_fc.regularize(
            model, contraction=method.contraction or None, consistency=method.consistency or None
        )

    rate = workload.learning_rate
    if workload.cosine_decay:
        rate = keras.optimizers.schedules.CosineDecay(rate, steps)
    settings = {"learning_rate": rate, "weight_decay": method.weight_decay or None}
    if workload.optimizer == "sgd":
        settings["momentum"] = 0.9
    optimizer = keras.optimizers.get({"class_name": workload.optimizer, "config": settings})
    optimizer.exclude_from_weight_decay(var_names=["bias", "beta", "gamma"])
    loss = keras.losses.BinaryCrossentropy if is_binary else keras.losses.CategoricalCrossentropy
    model.compile(optimizer, loss(from_logits=True, label_smoothing=method.label_smoothing))
    return model


def _batches(workload: Workload, data: Splits, seed: int) -> Iterator[tuple[np.ndarray, ...]]:
    rng = np.random.default_rng([seed, 1])
    one_hot = np.eye(data.num_classes, dtype="float32")
    targets = one_hot[:, 1:] if data.num_classes == 2 else one_hot
    for x, y in mnist.shuffled_batches(data.train, seed, workload.batch_size):
        yield workload.augment(x, rng) if workload.augment else x, targets[y]


def _error(model: keras.Model, samples: Samples) -> float:
    logits = model.predict(samples.x, batch_size=100, verbose=0)
    guesses = logits[:, 0] > 0 if logits.shape[1] == 1 else logits.argmax(axis=1)
    # A run that diverged has no answer, whichever class NaN would pick.
    return 100 * float(np.mean((guesses != samples.y) | ~np.isfinite(logits).all(axis=1)))
