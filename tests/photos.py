"""Small folders of images, in which each class has a colour."""

import numpy as np
from keras import layers
from PIL import Image

from keras_fc.vision.training.backbones import Backbone, chain

CLASSES = {"blue sky": (40, 60, 220), "café": (150, 90, 30), "grass": (30, 200, 60)}


def picture(colour, seed):
    noise = np.random.default_rng(seed).normal(0, 10, (30, 40, 3))
    return Image.fromarray(np.clip(noise + colour, 0, 255).astype("uint8"))


def write_classes(folder, count=7, first_seed=0):
    for name, colour in CLASSES.items():
        (folder / name).mkdir(parents=True)
        for index in range(count):
            picture(colour, first_seed + index).save(folder / name / f"photo {index}.png")
    return folder


def small_backbone(size):
    """Stands in for a pretrained network, with a BatchNorm in each stage."""
    size = size or 16
    early = [layers.Rescaling(1 / 64, -2), layers.Conv2D(4, 3), layers.BatchNormalization()]
    last = [layers.Conv2D(8, 3, activation="relu"), layers.BatchNormalization()]
    return Backbone(
        chain((size, size, 3), *early, name="early_stages"),
        chain((size - 2, size - 2, 4), *last, layers.GlobalAveragePooling2D(), name="last_stage"),
    )
