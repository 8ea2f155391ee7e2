"""From a folder of photos to a classifier. It needs the `vision` extra."""

from keras_fc.vision.augmenting import augmentation, padded
from keras_fc.vision.image_sources import read_image
from keras_fc.vision.training import add_weight_decay, has_gpu

__all__ = ["add_weight_decay", "augmentation", "has_gpu", "padded", "read_image"]
