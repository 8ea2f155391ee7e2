"""From a folder of photos to a classifier and its predictions. It needs the `vision` extra."""

from keras_fc.vision.data.image_sets import ImageSet
from keras_fc.vision.data.preparation import padded, read_image
from keras_fc.vision.errors import DataError
from keras_fc.vision.finetuning import finetune
from keras_fc.vision.hardware import has_gpu
from keras_fc.vision.results.exporting import export
from keras_fc.vision.results.predicting import Prediction, predict
from keras_fc.vision.training.augmenting import augmentation
from keras_fc.vision.training.backbones import Backbone
from keras_fc.vision.training.fitting import add_weight_decay, make_optimizer

__all__ = [
    "Backbone",
    "DataError",
    "ImageSet",
    "Prediction",
    "add_weight_decay",
    "augmentation",
    "export",
    "finetune",
    "has_gpu",
    "make_optimizer",
    "padded",
    "predict",
    "read_image",
]
