"""Pretrained networks without their heads, cut in two before their last stage."""

import dataclasses
from collections.abc import Iterator

import keras
from keras import layers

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
    """`last_stage(early_stages(images))` is the feature of RGB images with values up to 255."""

    early_stages: keras.Model
    last_stage: keras.Model
    # The layer to regularize, where it is not the one that feeds the head.
    feature_layer: str | None = None


def load(name: str, size: int, weights: str | None = "imagenet") -> Backbone:
    """Returns a network of `APPLICATIONS`, or a KerasHub preset such as "hf://timm/..."."""
    if name in APPLICATIONS:
        return from_application(name, size, weights)
    import keras_hub

    from_preset = keras_hub.models.ImageClassifier.from_preset
    try:
        # Given `num_classes`, KerasHub would leave VGG's `fc1` and `fc2` at random.
        classifier = from_preset(name)
    except TypeError:  # The preset is a backbone alone, and the head is dropped anyway.
        classifier = from_preset(name, num_classes=2)
    return from_hub(classifier, size)


def from_application(name: str, size: int, weights: str | None) -> Backbone:
    module, make, before_last_stage, feature = APPLICATIONS[name]
    net = make(
        weights=weights, include_top=name == "vgg16", pooling="avg", input_shape=(size, size, 3)
    )
    cut = net.get_layer(before_last_stage).output
    images = keras.Input((size, size, 3))
    early = keras.Model(net.input, cut)(module.preprocess_input(images))
    return Backbone(
        keras.Model(images, early, name="early_stages"),
        keras.Model(cut, net.get_layer(feature).output, name="last_stage"),
    )


def from_hub(classifier: keras.Model, size: int) -> Backbone:
    net, converter = classifier.backbone, classifier.preprocessor.image_converter
    images = keras.Input((size, size, 3))
    scale, offset = converter.scale or 1.0, converter.offset or 0.0
    x = layers.Rescaling(scale, offset)(images)
    if (cut := _before_last_stage(net)) is not None:
        x = keras.Model(net.input, cut)(x)
        net = keras.Model(cut, net.output)
    early_stages = keras.Model(images, x, name="early_stages")

    _, _, after_backbone, *_ = operations = classifier.operations
    head = operations[-1]
    inputs = keras.Input(x.shape[1:], dtype=x.dtype)
    if isinstance(head, keras.Sequential):  # KerasHub's VGG pools a 1×1 map after `fc2`.
        features = keras.Sequential(head.layers[:-1], name="fully_connected")(net(inputs))
        return Backbone(early_stages, keras.Model(inputs, features, name="last_stage"), "fc2")
    features = keras.Model(after_backbone.input, head.input, name="pooling")(net(inputs))
    return Backbone(early_stages, keras.Model(inputs, features, name="last_stage"))


def _before_last_stage(net: keras.Model) -> keras.KerasTensor | None:
    if len(pyramid := getattr(net, "pyramid_outputs", None) or {}) > 1:
        return pyramid[sorted(pyramid)[-2]]
    pools = [layer for layer in net.layers if isinstance(layer, layers.MaxPooling2D)]
    return pools[-2].output if "VGG" in type(net).__name__ and len(pools) > 1 else None


def all_layers(model: keras.Model) -> Iterator[keras.Layer]:
    """Yields the layers of `model` and of the models in it."""
    for layer in model.layers:
        yield from all_layers(layer) if isinstance(layer, keras.Model) else [layer]
