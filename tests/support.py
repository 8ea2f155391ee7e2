"""The network that the oracle describes, built through each of keras_fc's interfaces."""

import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import oracle
import pytest
from keras import layers

import keras_fc

ROOT = Path(__file__).parents[1]
BACKEND = keras.backend.backend()
INPUTS, HIDDEN, CLASSES = 5, 7, 3
ETA_C, ALPHA, LEARNING_RATE = 0.7, 0.2, 0.125  # The rate is exact in the optimizer's float32.
INTERFACES = ("layers", "regularize")


def only_on(*backends):
    return pytest.mark.skipif(BACKEND not in backends, reason=f"needs {' or '.join(backends)}")


def numpy(x):
    return keras.ops.convert_to_numpy(x)


def data(samples=8, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(samples, INPUTS)).astype("float32")
    return x, rng.permutation(np.arange(samples) % CLASSES)


def learnable(samples=32, seed=0):
    x, y = data(samples, seed)
    return x + 2 * np.eye(INPUTS, dtype="float32")[y], y


def batches(x, y, size):
    return [(x[start : start + size], y[start : start + size]) for start in range(0, len(x), size)]


def plain_net():
    return keras.Sequential(
        [
            keras.Input((INPUTS,)),
            layers.Dense(HIDDEN, activation="relu", bias_initializer="random_normal", name="fc"),
            layers.Dense(CLASSES, name="head"),
        ]
    )


def net_with_layers():
    contraction = keras_fc.FeatureContraction(ETA_C)
    return keras.Sequential(
        [
            keras.Input((INPUTS,)),
            layers.Dense(HIDDEN, activity_regularizer=contraction, name="fc"),
            layers.ReLU(),
            keras_fc.LabelConsistent(CLASSES, ALPHA, name="code"),
            layers.Dense(CLASSES, name="head"),
        ]
    )


def label_input_model():
    net = net_with_layers()
    x, labels = keras.Input((INPUTS,), name="x"), keras.Input((), dtype="int32", name="labels")
    fc, relu, code, head = net.layers
    return keras.Model([x, labels], head(code(relu(fc(x)), labels=labels)))


def compiled(model, loss=None, optimizer=None, **options):
    loss = loss or keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer or keras.optimizers.SGD(LEARNING_RATE), loss, **options)
    return model


def regularized(interface="regularize", **options):
    if interface == "layers":
        return compiled(keras_fc.RegularizedModel(net_with_layers()), **options)
    model = keras_fc.regularize(plain_net(), contraction=ETA_C, consistency=ALPHA)
    return compiled(model, **options)


def with_recipe(parts=None, **options):
    net, rng = plain_net(), np.random.default_rng(0)
    # The same weights on every back end, with a feature that keeps what the inputs hold.
    net.set_weights([rng.normal(scale=0.2, size=w.shape) for w in net.weights])
    net.get_layer("fc").kernel.assign_add(np.eye(INPUTS, HIDDEN, dtype="float32"))
    parts = keras_fc.recipe()[2:] if parts is None else parts  # The oracle solves no head.
    return compiled(keras_fc.regularize(net, parts=parts), **options)


def variables_of(model):
    fc, head = model.get_layer("fc"), model.get_layer("head")
    variables = {"w1": fc.kernel, "b1": fc.bias, "w2": head.kernel, "b2": head.bias}
    known = {id(variable) for variable in variables.values()}
    for variable in model.weights:
        if id(variable) not in known and variable.name == "kernel":
            variables["a"] = variable
    return variables


def weights_of(model):
    return {name: numpy(variable).copy() for name, variable in variables_of(model).items()}


def expected_after(model, steps, **settings):
    """Call before training. Returns the oracle's weights and logs."""
    settings = {"eta_c": ETA_C, "alpha": ALPHA, **settings}
    return oracle.sgd(weights_of(model), steps, LEARNING_RATE, **settings)


def assert_weights(model, expected, atol=2e-6):
    actual = weights_of(model)
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(actual[name], value, rtol=0, atol=atol, err_msg=name)


def assert_trained_as(model, logs, expected, atol=2e-6):
    weights, losses = expected
    assert_weights(model, weights, atol)
    logged = {name: float(np.ravel(value)[-1]) for name, value in logs.items() if name in losses}
    assert logged == pytest.approx({k: v for k, v in losses.items() if v}, rel=5 * atol)


def fit(model, *data, **options):
    return model.fit(*data, shuffle=False, verbose=0, **options).history


class Batches(keras.utils.PyDataset):
    def __init__(self, batches):
        super().__init__()
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]


def stream(kind, x, y, size):
    if kind == "PyDataset":
        return Batches(batches(x, y, size))
    if kind == "tf.data":
        return pytest.importorskip("tensorflow").data.Dataset.from_tensor_slices((x, y)).batch(size)
    torch = pytest.importorskip("torch")
    dataset = torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(y))
    return torch.utils.data.DataLoader(dataset, batch_size=size)


def start_python(*arguments, **environment):
    path = [str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(path), **environment}
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process, returncode=0):
    try:
        output, _ = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == returncode, output[-6000:]
    return output
