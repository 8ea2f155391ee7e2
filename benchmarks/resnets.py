"""timm's ResNets in plain Keras, cut in two before their last residual blocks."""

import numpy as np
from keras import KerasTensor, layers

PIXEL_MEAN = np.array([0.485, 0.456, 0.406])
PIXEL_DEVIATION = np.array([0.229, 0.224, 0.225])
BLOCKS = {18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}


def standardized(pixels: KerasTensor) -> KerasTensor:
    """Takes RGB values up to 255 to the scale that ImageNet's networks were trained on."""
    return layers.Rescaling(1 / 255 / PIXEL_DEVIATION, -PIXEL_MEAN / PIXEL_DEVIATION)(pixels)


def trunk(images: KerasTensor, depth: int, last_blocks: int = 1) -> KerasTensor:
    """Returns the output of all but the last blocks."""
    x = layers.ReLU()(_convolve(standardized(images), 64, 7, 2, "conv1", "bn1"))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for stage, index in _blocks(depth)[:-last_blocks]:
        x = _residual(x, depth, stage, index)
    return x


def last_block(x: KerasTensor, depth: int, last_blocks: int = 1) -> KerasTensor:
    """Returns the pooled feature, from the output of `trunk`."""
    for stage, index in _blocks(depth)[-last_blocks:]:
        x = _residual(x, depth, stage, index)
    return layers.GlobalAveragePooling2D(name="avg_pool")(x)


def _blocks(depth: int) -> list[tuple[int, int]]:
    return [(stage, n) for stage, count in enumerate(BLOCKS[depth], 1) for n in range(count)]


def _residual(x: KerasTensor, depth: int, stage: int, index: int) -> KerasTensor:
    name, width = f"layer{stage}-{index}", 32 * 2**stage
    stride = 2 if index == 0 and stage > 1 else 1
    steps = [(width, 3, stride), (width, 3, 1)]
    if depth == 50:
        steps = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
    shortcut, filters = x, steps[-1][0]
    if x.shape[-1] != filters:
        shortcut = _convolve(x, filters, 1, stride, f"{name}-downsample-0", f"{name}-downsample-1")
    for number, step in enumerate(steps, 1):
        x = _convolve(x, *step, f"{name}-conv{number}", f"{name}-bn{number}")
        x = layers.ReLU()(x if number < len(steps) else layers.Add()([x, shortcut]))
    return x


def _convolve(
    x: KerasTensor, filters: int, size: int, stride: int, name: str, norm_name: str
) -> KerasTensor:
    if stride > 1:  # With a stride, Keras's "same" pads one side more than PyTorch does.
        x = layers.ZeroPadding2D(size // 2)(x)
    padding = "valid" if stride > 1 else "same"
    x = layers.Conv2D(
        filters, size, stride, padding, use_bias=False, kernel_initializer="zeros", name=name
    )(x)
    return layers.BatchNormalization(momentum=0.9, epsilon=1e-5, name=norm_name)(x)
