"""Pretrained networks without their heads, cut in two before their last stage."""

import contextlib
import dataclasses
from collections.abc import Iterator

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

    def with_both_stages(self) -> "Backbone":
        """Returns a convolutional network whose feature has the early stages' pooled map too.

        The last stage is specialized in what it was pretrained on, and drops much of the colour
        and texture that other classes differ in. Any other network comes back as it is.
        """
        shape = self.early_stages.output_shape[1:]
        if len(shape) != 3 or not self.early_stages.weights:
            return self
        x = keras.Input(shape)
        parts = [layers.GlobalAveragePooling2D()(x), self.last_stage(x)]
        # The root keeps a few strong units from outweighing the rest. This one has a finite slope.
        parts = [part * ops.rsqrt(ops.abs(part) + 1e-4) for part in parts]
        # Their scales differ tenfold, and the head's penalty would ignore the smaller.
        parts = [
            layers.LayerNormalization(center=False, scale=False, epsilon=1e-6)(p) for p in parts
        ]
        both = keras.Model(x, layers.Concatenate()(parts), name="both_stages")
        return Backbone(self.early_stages, both, fixed=self.fixed)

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
