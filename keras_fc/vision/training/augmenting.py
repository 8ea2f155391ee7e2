"""The random crops, flips, scales and rotations of Li and Maki's section 3.2."""

import keras
from keras import layers

from keras_fc.vision.data.preparation import padded


def compilable(layer: keras.Layer) -> keras.Layer:
    """Lets JAX compile a model with a layer that warps images.

    Keras marks such layers as unfit for XLA, and then JAX runs the whole model eagerly.
    """
    if keras.backend.backend() == "jax":
        layer.supports_jit = True
    return layer


def augmentation(size: int) -> keras.Model:
    """A random crop, flip, scale and rotation in training, and the central crop otherwise."""
    # `RandomCrop` would move a whole batch alike, and not take the same crop at inference.
    shift = (padded(size) - size) / 2 / padded(size)
    steps = [
        layers.RandomFlip("horizontal"),
        layers.RandomZoom(0.1, fill_mode="constant"),
        layers.RandomRotation(10 / 360, fill_mode="constant"),
        layers.RandomTranslation(shift, shift, fill_mode="constant", interpolation="nearest"),
    ]
    return keras.Sequential(
        [*map(compilable, steps), layers.CenterCrop(size, size)], name="augmentation"
    )
