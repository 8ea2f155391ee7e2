"""timm's ResNets in plain Keras, cut in two before their last residual block."""

import keras
import numpy as np
from keras import layers

from benchmarks.timm_weights import PIXEL_DEVIATION, Weights

PIXEL_MEAN = np.array([0.485, 0.456, 0.406])


def trunk(weights: Weights, images: keras.KerasTensor) -> keras.KerasTensor:
    """Returns the output of all but the last block, for RGB images with values up to 255."""
    x = layers.Rescaling(1 / 255 / PIXEL_DEVIATION, -PIXEL_MEAN / PIXEL_DEVIATION)(images)
    x = layers.ReLU()(_convolve(x, weights, "conv1", "bn1", stride=2))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for block in _blocks(weights)[:-1]:
        x = _residual(x, weights, block)
    return x


def last_block(weights: Weights, x: keras.KerasTensor) -> keras.KerasTensor:
    """Returns the pooled feature, from the output of `trunk`."""
    return layers.GlobalAveragePooling2D(name="avg_pool")(
        _residual(x, weights, _blocks(weights)[-1])
    )


def _blocks(weights: Weights) -> list[str]:
    names = (f"layer{stage}.{block}" for stage in range(1, 5) for block in range(36))
    return [name for name in names if f"{name}.conv1.weight" in weights]


def _residual(x: keras.KerasTensor, weights: Weights, block: str) -> keras.KerasTensor:
    stride = 2 if block.endswith(".0") and block != "layer1.0" else 1
    shortcut = x
    if f"{block}.downsample.0.weight" in weights:
        shortcut = _convolve(x, weights, f"{block}.downsample.0", f"{block}.downsample.1", stride)
    depth = 3 if f"{block}.conv3.weight" in weights else 2
    # The stride is in the first 3×3 convolution, which is the last convolution but one.
    for step in range(1, depth + 1):
        names = f"{block}.conv{step}", f"{block}.bn{step}"
        x = _convolve(x, weights, *names, stride if step == depth - 1 else 1)
        x = layers.ReLU()(x if step < depth else x + shortcut)
    return x


def _convolve(
    x: keras.KerasTensor, weights: Weights, name: str, norm_name: str, stride: int
) -> keras.KerasTensor:
    kernel = weights[f"{name}.weight"].transpose(2, 3, 1, 0)
    size, filters = kernel.shape[0], kernel.shape[-1]
    if stride > 1:  # With a stride, Keras's "same" pads one side more than PyTorch does.
        x = layers.ZeroPadding2D(size // 2)(x)
    padding = "valid" if stride > 1 else "same"
    conv = layers.Conv2D(filters, size, stride, padding, use_bias=False, kernel_initializer="zeros")
    norm = layers.BatchNormalization(momentum=0.9, epsilon=1e-5)
    x = norm(conv(x))
    conv.set_weights([kernel])
    parts = ("weight", "bias", "running_mean", "running_var")
    norm.set_weights([weights[f"{norm_name}.{part}"] for part in parts])
    return x
