"""KerasHub's image networks, at their own size and with their own normalisation."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import keras
import keras_hub
from keras import layers

from keras_fc.vision.training.backbones import USUAL_SIZE, Backbone, all_layers, chain

# The share of a transformer's blocks that is its last stage.
LAST_BLOCKS = 1 / 6
CLASS_TOKENS = ("cls_token", "class_token", "class_embedding")


class Pixels(NamedTuple):
    """What a network was trained on: squares of `size`, as `value * scale + offset`."""

    size: int
    scale: Any
    offset: Any


def from_preset(name: str, size: int | None) -> Backbone:
    """Returns a preset's network, at `size` or else at its own."""
    if name.startswith("hf://"):  # KerasHub would report a failed download as a missing file.
        huggingface_hub.hf_hub_download(name.removeprefix("hf://"), "config.json")
    pixels = _pixels(name)
    pixels = pixels._replace(size=size or pixels.size)
    model = _pretrained(name)
    net = getattr(model, "backbone", model)
    shape = (pixels.size, pixels.size, 3)
    own_shape = next(x.shape[1:] for x in net.inputs if len(x.shape) == 4)
    if own_shape[0] is not None and own_shape != shape:
        try:
            model = _pretrained(name, image_shape=shape)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"It takes images of shape {own_shape}. Received: an image size of {pixels.size}"
            ) from error
    return from_hub(model, pixels)


def _pretrained(name: str, **options: Any) -> keras.Model:
    """Returns the classifier if the preset has one, since layers of its head may be needed."""
    try:
        # Given `num_classes`, KerasHub would leave VGG's `fc1` and `fc2` at random.
        return keras_hub.models.ImageClassifier.from_preset(name, preprocessor=None, **options)
    except (TypeError, ValueError):
        return keras_hub.models.Backbone.from_preset(name, **options)


def _pixels(name: str) -> Pixels:
    # This fails for a text model, before any weights are downloaded.
    converter = keras_hub.layers.ImageConverter.from_preset(name)
    if converter is not None:
        size = max(converter.image_size or [USUAL_SIZE])
        return Pixels(size, converter.scale or 1.0, converter.offset or 0.0)
    # KerasHub converts the weights of a `transformers` model, but not its preprocessing.
    file = "preprocessor_config.json"
    if name.startswith("hf://"):
        path = Path(huggingface_hub.hf_hub_download(name.removeprefix("hf://"), file))
    else:
        path = Path(name, file)
    config = json.loads(path.read_text(encoding="utf-8"))
    size = config["crop_size" if config.get("do_center_crop", "crop_size" in config) else "size"]
    factor = config.get("rescale_factor", 1 / 255)
    is_normalized = config.get("do_normalize", True)
    means, deviations = (config["image_mean"], config["image_std"]) if is_normalized else ([0], [1])
    return Pixels(
        min(size.values()) if isinstance(size, dict) else size,
        [factor / deviation for deviation in deviations],
        [-mean / deviation for mean, deviation in zip(means, deviations, strict=True)],
    )


def from_hub(model: keras.Model, pixels: Pixels) -> Backbone:
    """Cuts a KerasHub classifier or backbone before its last stage, where it has stages."""
    net = getattr(model, "backbone", model)
    shape = (pixels.size, pixels.size, 3)
    if hasattr(net, "get_vision_embeddings"):  # CLIP and its like have a tower for text too.
        net = model = chain(shape, net.get_vision_embeddings, name="image_tower")
    if len(net.inputs) > 1:
        raise ValueError(
            f"It must take images alone. Received: inputs {[x.name for x in net.inputs]}"
        )
    rescaling = layers.Rescaling(pixels.scale, pixels.offset)
    early, last = _stages(net)
    early_stages = chain(shape, rescaling, *early, name="early_stages")
    pooling, feature_layer = _pooling(model, net)
    last_stage = chain(early_stages.output_shape[1:], *last, pooling, name="last_stage")
    backbone = Backbone(early_stages, last_stage, feature_layer)
    if not all(isinstance(step, keras.Model) for step in last):
        # KerasHub's public class saves more safely than the blocks that were taken out of it.
        backbone.whole = chain(shape, rescaling, _of_one_tensor(net), pooling, name="backbone")
    # DINOv2 resamples position embeddings when they are saved and loaded, and would blur new ones.
    backbone.fixed = tuple(x for x in all_layers(net) if hasattr(x, "position_embeddings"))
    return backbone


def _stages(net: keras.Model) -> tuple[list[Any], list[Any]]:
    """Returns the steps before the last stage, and those of it."""
    if isinstance(net, keras_hub.models.DINOV2Backbone):
        return _cut_blocks([net.embeddings], net.encoder.layers, net.layernorm)
    if isinstance(net, keras_hub.models.ViTBackbone):
        _, embedding, encoder = net.layers
        return _cut_blocks([embedding, encoder.dropout], encoder.encoder_layers, encoder.layer_norm)
    pyramid = getattr(net, "pyramid_outputs", None) or {}
    maps = [x for x in pyramid.values() if len(x.shape) == 4]
    if isinstance(net, keras_hub.models.VGGBackbone):
        maps = [layer.output for layer in net.layers if isinstance(layer, layers.MaxPooling2D)]
    if isinstance(net, keras_hub.models.MobileNetBackbone):
        maps = [x.input for x in net.layers if getattr(x, "stride", 1) == 2] + [net.output]
    if len(maps) > 1:
        early = keras.Model(net.inputs[0], maps[-2], name="early")
        last = keras.Model(maps[-2], _last(net.output), name="last")
        return [early], [last]
    return [], [_of_one_tensor(net)]


def _cut_blocks(
    stem: list[keras.Layer], blocks: list[keras.Layer], norm: keras.Layer
) -> tuple[list[Any], list[Any]]:
    cut = len(blocks) - max(1, round(LAST_BLOCKS * len(blocks)))
    return [*stem, *list(blocks)[:cut]], [*list(blocks)[cut:], norm]


def _of_one_tensor(net: keras.Model) -> keras.Model:
    """Returns `net` with no dict around its input or its output."""
    images = keras.Input(net.inputs[0].shape[1:])
    return keras.Model(images, _last(net(keras.tree.pack_sequence_as(net.input, [images]))))


def _last(outputs: Any) -> keras.KerasTensor:
    return list(outputs.values())[-1] if isinstance(outputs, dict) else outputs


def _pooling(model: keras.Model, net: keras.Model) -> tuple[Any, str | None]:
    """Returns the step from the output of `net` to the feature, and the layer to regularize."""
    if model is not net:
        _, _, after_backbone, *_ = model.operations
        head = model.operations[-1]
        if isinstance(head, keras.Sequential):  # KerasHub's VGG pools a 1×1 map after `fc2`.
            return keras.Sequential(head.layers[:-1], name="fully_connected"), "fc2"
        return keras.Model(after_backbone.input, head.input, name="pooling"), None
    rank = len(_last(net.output).shape)
    if rank == 3 and any(token in weight.path for weight in net.weights for token in CLASS_TOKENS):
        return lambda tokens: tokens[:, 0], None
    means = {2: layers.Identity, 3: layers.GlobalAveragePooling1D, 4: layers.GlobalAveragePooling2D}
    return means[rank](name="pooling"), None
