"""One network of each kind, for tests that hold a regularized model to its plain one."""

import keras
import numpy as np
from keras import layers

import keras_fc

X = np.random.default_rng(0).normal(size=(12, 5)).astype("float32")
Y = np.arange(12) % 3


def body():
    return [layers.Dense(5, "relu", name="a"), layers.BatchNormalization(name="norm")]


def top():
    return [layers.Dense(5, "relu", name="b"), layers.Dropout(0.5), layers.Dense(3, name="head")]


def functional(steps):
    x = inputs = keras.Input((5,), name="x")
    for step in steps:
        x = step(x)
    return keras.Model(inputs, x)


@keras.saving.register_keras_serializable("tests")
class WithItsOwnWays(keras.Model):
    """Has attributes on both sides of `layers` in the alphabet, and a weight of its own."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.backbone = keras.Sequential(body())
        self.model = keras.Sequential(top())
        self.gain = self.add_weight(shape=(), initializer="random_normal")
        self.offset = 0.0

    def call(self, x, training=None, doubled=False):
        return self.model((1 + doubled) * (1 + self.gain) * self.backbone(x) + self.offset)

    def embed(self, x):
        return self.backbone(x)


def subclassed():
    net = WithItsOwnWays()
    net(X)
    return net


NETWORKS = {
    "sequential": lambda: keras.Sequential([keras.Input((5,)), *body(), *top()]),
    "functional": lambda: functional([*body(), *top()]),
    "nested": lambda: functional([functional(body()), *top()]),
    "subclassed": subclassed,
}

METHODS = {
    "recipe": keras_fc.regularize,
    "both": lambda net: keras_fc.regularize(net, contraction=1.0, consistency=0.05),
}
