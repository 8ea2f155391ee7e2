"""Small folders of images, in which each class has a colour."""

import numpy as np
from PIL import Image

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
