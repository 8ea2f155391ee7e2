"""Makes a loaded transformer predict faster. The model is changed, and must not be saved."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_fc.vision import hardware
from keras_fc.vision.training.backbones import all_layers, has_attention

# Fewer photos don't win back the seconds that compiling takes.
MANY_PHOTOS = 100


def accelerated(model: keras.Model, photos: int) -> keras.Model:
    """Returns `model`, set up to predict on so many photos on this machine."""
    if photos < MANY_PHOTOS or hardware.has_gpu() or not has_attention(model):
        return model
    skip_unused_tokens(model)
    if keras.backend.backend() == "tensorflow":
        model.jit_compile = True  # XLA fuses the steps of attention, but slows convolutions.
    if hardware.fastest_precision() == "mixed_bfloat16":
        # The model's own last layers are the head and whatever joins its outputs.
        for network in (layer for layer in model.layers if isinstance(layer, keras.Model)):
            for layer in all_layers(network):
                layer.dtype_policy = "mixed_bfloat16"
    return model


def skip_unused_tokens(model: keras.Model) -> None:
    """Runs DINOv2's last block on the class token alone, if the model reads no other token."""
    encoders = [layer for layer in all_layers(model) if type(layer).__name__ == "DINOV2Encoder"]
    if not encoders:
        return
    block = encoders[0].layers[-1]

    def on_class_token(inputs: Any, training: bool | None = None) -> Any:
        tokens = block.norm1(inputs)
        attended = block.attention.attention(query=tokens[:, :1], value=tokens)
        token = inputs[:, :1] + block.layer_scale1(attended)
        return token + block.layer_scale2(block.mlp(block.norm2(token)))

    noise = np.random.default_rng(0).uniform(0, 255, (1, *model.input_shape[1:])).astype("float32")
    expected = ops.convert_to_numpy(model(noise))
    whole, block.call = block.call, on_class_token
    try:
        is_same = np.allclose(ops.convert_to_numpy(model(noise)), expected, rtol=1e-3, atol=1e-4)
    except Exception:  # A later layer needs every token. Each back end has its own error.
        is_same = False
    if not is_same:
        block.call = whole
