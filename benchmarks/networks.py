"""The benchmarks' networks, each from its input to the feature that the head takes."""

import keras
from keras import KerasTensor, layers

from benchmarks import timm_resnet, timm_weights
from examples import mnist
from keras_fc import vision

PIXEL_SCALE = 58  # The deviation of ImageNet's pixel values.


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
    feature = timm_resnet.last_block(timm_weights.download(name), x)
    _freeze_batch_norm(x, feature, frozen_batch_norm)
    return feature


def resnet50(images: KerasTensor, size: int, frozen_batch_norm: bool) -> KerasTensor:
    weights = timm_weights.download("resnet50.tv_in1k")
    feature = timm_resnet.last_block(weights, timm_resnet.trunk(weights, _crops(images, size)))
    _freeze_batch_norm(images, feature, frozen_batch_norm)
    return feature


def vgg16(images: KerasTensor) -> KerasTensor:
    net = timm_weights.vgg16(timm_weights.download("vgg16.tv_in1k"))
    # Back to timm's scale. At Keras's, SGD's steps swamp the first layer's small kernel.
    net.layers[1].kernel.assign(net.layers[1].kernel * PIXEL_SCALE)
    pixels = keras.applications.vgg16.preprocess_input(_crops(images, 224)) / PIXEL_SCALE
    return keras.Model(net.input, net.get_layer("fc2").output, name="vgg16")(pixels)


def network_in_network(x: KerasTensor) -> KerasTensor:
    """Lin, Chen and Yan's network, with BatchNorm, and with the pooling before its last layer."""
    x = _centred(x)
    for size, widths, pooling in (
        (5, (192, 160, 96), layers.MaxPooling2D),
        (5, (192, 192, 192), layers.AveragePooling2D),
        (3, (192, 192), None),
    ):
        for index, filters in enumerate(widths):
            conv = layers.Conv2D(filters, 1 if index else size, padding="same", use_bias=False)
            x = _normalized(conv(x))
        if pooling:
            x = layers.Dropout(0.5)(pooling(2)(x))
    return layers.GlobalAveragePooling2D()(x)


def perceptron(x: KerasTensor, width: int) -> KerasTensor:
    return layers.Dense(width, activation="relu")(layers.Dense(width, activation="relu")(x))


def sequence_net(x: KerasTensor, symbols: int) -> KerasTensor:
    x = layers.Conv1D(32, 7, activation="gelu")(layers.Embedding(symbols, 8)(x))
    return layers.Dense(64, activation="gelu")(layers.Flatten()(x))


def _crops(images: KerasTensor, size: int) -> KerasTensor:
    """Returns augmented crops in training, and the central crop otherwise."""
    if images.shape[1] != (side := vision.padded(size)):
        images = layers.Resizing(side, side)(images)
    return vision.augmentation(size)(images)


def _freeze_batch_norm(inputs: KerasTensor, outputs: KerasTensor, frozen: bool) -> None:
    for layer in keras.Model(inputs, outputs).layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.trainable = not frozen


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
