"""Pretrained networks without their heads, cut in two before their last stage."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import keras
from keras import layers, ops

from keras_fc.features import layer_tree

USUAL_SIZE = 224
APPLICATIONS = {
    # The module, its network, the layer before the last stage, and the feature.
    "vgg16": (keras.applications.vgg16, keras.applications.VGG16, "block4_pool", "fc2"),
    "resnet50": (
        keras.applications.resnet50,
        keras.applications.ResNet50,
        "conv4_block6_out",
        "avg_pool",
    ),
}


@dataclasses.dataclass
class Backbone:
    """`last_stage(early_stages(images))` is the feature of RGB images with values up to 255.

    Attributes:
        early_stages: A functional model of square images. It has no weights if there is no cut.
        last_stage: A functional model that ends in one vector an image.
        feature_layer: The layer to regularize, where it is not the one that feeds the head.
        whole: The same layers as one model, to be saved in place of the two stages.
        fixed: Layers that never train, besides BatchNorm.
    """

    early_stages: keras.Model
    last_stage: keras.Model
    feature_layer: str | None = None
    whole: keras.Model | None = None
    fixed: tuple[keras.Layer, ...] = ()

    @property
    def size(self) -> int:
        return self.early_stages.input_shape[1]

    @property
    def stages(self) -> list[keras.Model]:
        return [self.early_stages, self.last_stage]

    def thaw(self, early_stages: bool, last_stage: bool) -> None:
        """Sets what trains. BatchNorm never does, which also keeps its statistics."""
        self.early_stages.trainable, self.last_stage.trainable = early_stages, last_stage
        for stage in self.stages:
            for layer in all_layers(stage):
                if isinstance(layer, layers.BatchNormalization) or layer in self.fixed:
                    layer.trainable = False

    def both_stages(self) -> keras.Model:
        """Returns a convnet's last stage, with the pooled map of the early ones before its feature.

        The last stage is specialized in what it was pretrained on, and drops much of the colour
        and texture that other classes differ in.
        """
        x = keras.Input(self.early_stages.output_shape[1:])
        parts = [layers.GlobalAveragePooling2D()(x), self.last_stage(x)]
        return keras.Model(x, layers.Concatenate()(parts), name="both_stages")

    def classifier(self, head: layers.Dense) -> keras.Model:
        """Returns the plain network, from images to probabilities."""
        body = self.stages if self.whole is None else [self.whole]
        return chain((self.size, self.size, 3), *body, head, name="classifier")


def from_application(name: str, size: int | None, weights: str | None) -> Backbone:
    """Returns one of `APPLICATIONS`."""
    module, make, before_last_stage, feature = APPLICATIONS[name]
    shape = (size or USUAL_SIZE, size or USUAL_SIZE, 3)
    net = make(weights=weights, include_top=name == "vgg16", pooling="avg", input_shape=shape)
    cut = net.get_layer(before_last_stage).output
    images = keras.Input(shape)
    early = keras.Model(net.input, cut)(module.preprocess_input(images))
    return Backbone(
        keras.Model(images, early, name="early_stages"),
        keras.Model(cut, net.get_layer(feature).output, name="last_stage"),
    )


def standardized_root(features: Any) -> Any:
    """The root keeps a few strong units from outweighing the rest, and the scaling one stage."""
    roots = ops.multiply(features, ops.rsqrt(ops.abs(features) + 1e-4))
    return layers.LayerNormalization(center=False, scale=False, epsilon=1e-6, dtype="float32")(
        roots
    )


def new_head(classes: int) -> layers.Dense:
    # Xavier's initializer is Keras's default. Probabilities need float32.
    return layers.Dense(classes, "softmax", dtype="float32", name="head")


def chain(shape: tuple[int, ...], *steps: keras.Layer, name: str | None = None) -> keras.Model:
    x = inputs = keras.Input(shape)
    for step in steps:
        x = step(x)
    return keras.Model(inputs, x, name=name)


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    """Returns `model` and the layers in it, at any depth."""
    return [route[-1] for route in layer_tree.walk(model)]


def has_attention(model: keras.Model) -> bool:
    return any(isinstance(layer, layers.MultiHeadAttention) for layer in all_layers(model))


@contextlib.contextmanager
def dtype_policy(name: str) -> Iterator[None]:
    """Sets the policy of new layers, and leaves the caller's as it was."""
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(name)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)
