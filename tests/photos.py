"""Small folders of images, in which each class has a colour, and networks for them."""

import html.parser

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
            # Their brightness varies, or a class would be the near copies of one picture.
            shade = np.add(colour, 9 * ((first_seed + index) % 7) - 27)
            picture(shade, first_seed + index).save(folder / name / f"photo {index}.png")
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


def pixel_backbone(size):
    """A network whose feature is the picture itself, at 8 × 8."""
    early = chain((32, 32, 3), layers.Rescaling(1 / 255), layers.AveragePooling2D(4), name="early")
    return Backbone(early, chain((8, 8, 3), layers.Flatten(), name="last"))


def pattern(seed, colour=(128, 128, 128), spread=30):
    """Returns a picture that `pixel_backbone` can tell from others of its colour."""
    pixels = np.random.default_rng(seed).normal(colour, spread, (8, 8, 3))
    return Image.fromarray(pixels.clip(0, 255).astype("uint8")).resize((64, 64))


def fill(folder, colour, count, seed=0):
    folder.mkdir(parents=True)
    for index in range(count):
        pattern([seed, index, *colour], colour).save(folder / f"{index}.png")


class Page(html.parser.HTMLParser):
    """The tags, addresses and text of a report."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.addresses, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]
        self.text += "" if tag in ("b", "bdi") else "|"

    def handle_data(self, data):
        self.text += data
