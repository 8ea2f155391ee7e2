"""The benchmarks' networks, each from its input to the feature that the head takes."""

import keras
from keras import KerasTensor, layers

from benchmarks import resnets
from examples import mnist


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


def residual_net(x: KerasTensor) -> KerasTensor:
    x = _centred(x)
    for filters in (16, 32, 64):
        x = _normalized(layers.Conv2D(filters, 3, 2, "same", use_bias=False)(x))
        if filters > 16:
            change = layers.Conv2D(filters, 3, padding="same", use_bias=False)(x)
            x = layers.ReLU()(layers.Add()([x, layers.BatchNormalization(momentum=0.9)(change)]))
    return layers.GlobalAveragePooling2D()(x)


def nothing(features: KerasTensor) -> KerasTensor:
    return layers.Identity()(features)


def last_block(
    x: KerasTensor, depth: int, frozen_batch_norm: bool, last_blocks: int = 1
) -> KerasTensor:
    feature = resnets.last_block(x, depth, last_blocks)
    for layer in keras.Model(x, feature).layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.trainable = not frozen_batch_norm
    return feature


def augmented_frozen_resnet18(images: KerasTensor) -> KerasTensor:
    """The first phase of Keras's guide to transfer learning."""
    x = layers.RandomRotation(0.05)(layers.RandomFlip("horizontal")(images))
    feature = resnets.last_block(resnets.trunk(x, 18), 18)
    for layer in keras.Model(x, feature).layers:
        layer.trainable = False
    return feature


def vgg16_to_fc1(images: KerasTensor) -> KerasTensor:
    """Its layers have timm's names, whose numbers count the ReLUs and the poolings too."""
    x, index = resnets.standardized(images), 0
    for filters, count in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for name in (f"features-{index + 2 * n}" for n in range(count)):
            x = layers.Conv2D(filters, 3, padding="same", activation="relu", name=name)(x)
        x, index = layers.MaxPooling2D()(x), index + 2 * count + 1
    return layers.Dense(4096, "relu", name="pre_logits-fc1")(layers.Flatten()(x))


def vgg16_fc2(x: KerasTensor) -> KerasTensor:
    return layers.Dense(4096, "relu", name="pre_logits-fc2")(x)


def network_in_network(x: KerasTensor, narrower: int = 1) -> KerasTensor:
    """Lin, Chen and Yan's network, with BatchNorm, and with the pooling before its last layer."""
    x = _centred(x)
    for size, widths, pooling in (
        (5, (192, 160, 96), layers.MaxPooling2D),
        (5, (192, 192, 192), layers.AveragePooling2D),
        (3, (192, 192), None),
    ):
        for index, filters in enumerate(widths):
            shape = filters // narrower, 1 if index else size
            x = _normalized(layers.Conv2D(*shape, padding="same", use_bias=False)(x))
        if pooling:
            x = layers.Dropout(0.5)(pooling(2)(x))
    return layers.GlobalAveragePooling2D()(x)


def perceptron(x: KerasTensor, width: int) -> KerasTensor:
    return layers.Dense(width, activation="relu")(layers.Dense(width, activation="relu")(x))


def sequence_net(x: KerasTensor, symbols: int) -> KerasTensor:
    x = layers.Conv1D(32, 7, activation="gelu")(layers.Embedding(symbols, 8)(x))
    return layers.Dense(64, activation="gelu")(layers.Flatten()(x))


def recurrent_net(x: KerasTensor) -> KerasTensor:
    return layers.GRU(48)(layers.Conv1D(32, 3, padding="same", activation="relu")(x))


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
