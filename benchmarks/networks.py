"""The benchmarks' networks, each from its input to the feature that the head takes."""

import sys
from pathlib import Path

import keras
import timm_resnet
from keras import KerasTensor, layers

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import mnist  # noqa: E402


def mnist_net(x: KerasTensor) -> KerasTensor:
    for layer in mnist.mnist_net().layers[:-1]:
        x = layer(x)
    return x


def two_convolutions(x: KerasTensor) -> KerasTensor:
    x = _centred(x)
    for filters in (16, 32):
        x = layers.MaxPooling2D()(layers.Conv2D(filters, 3, padding="same", activation="relu")(x))
    return layers.Dense(256, activation="relu")(layers.Flatten()(x))


def normalized_dense(x: KerasTensor) -> KerasTensor:
    x = _normalized_convolutions(x, (16, 2), (32, 2), (64, 2))
    return _normalized(layers.Dense(128, use_bias=False)(layers.Flatten()(x)))


def normalized_pooled(x: KerasTensor) -> KerasTensor:
    x = _normalized_convolutions(x, (16, 2), (32, 2), (64, 1), (128, 2))
    return layers.GlobalAveragePooling2D()(x)


def last_block(x: KerasTensor, name: str, frozen_batch_norm: bool) -> KerasTensor:
    feature = timm_resnet.last_block(timm_resnet.download(name), x)
    for layer in keras.Model(x, feature).layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.trainable = not frozen_batch_norm
    return feature


def perceptron(x: KerasTensor, width: int) -> KerasTensor:
    return layers.Dense(width, activation="relu")(layers.Dense(width, activation="relu")(x))


def sequence_net(x: KerasTensor, symbols: int) -> KerasTensor:
    x = layers.Conv1D(32, 7, activation="gelu")(layers.Embedding(symbols, 8)(x))
    return layers.Dense(64, activation="gelu")(layers.Flatten()(x))


def _centred(pixels: KerasTensor) -> KerasTensor:
    return layers.Rescaling(1 / 255, offset=-0.5)(pixels)


def _normalized(x: KerasTensor) -> KerasTensor:
    # At the default momentum, the statistics would lag behind in runs this short.
    return layers.ReLU()(layers.BatchNormalization(momentum=0.9)(x))


def _normalized_convolutions(x: KerasTensor, *filters_and_strides: tuple[int, int]) -> KerasTensor:
    x = _centred(x)
    for filters, stride in filters_and_strides:
        x = _normalized(layers.Conv2D(filters, 3, stride, "same", use_bias=False)(x))
    return x
