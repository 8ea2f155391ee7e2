"""Time `finetune` and `predict` on generated photos, and take their peak memory.

    python -m benchmarks.photo_speed 20000    # It needs Linux.

The photos are small and the network is tiny, so this measures all that is done around a network.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
from keras import layers
from PIL import Image

from benchmarks import measurements
from keras_fc import vision
from keras_fc.vision.training.backbones import chain

CLASSES, SIZE = 10, 32
WIDTH = 384  # That of the default network's feature.


def write_photos(folder: Path, count: int) -> None:
    """Each class has a pattern, under noise. A tenth of the photos are near copies."""
    rng = np.random.default_rng(0)
    for label in range(CLASSES):
        (folder / str(label)).mkdir(parents=True)
        pattern = rng.normal(128, 20, (8, 8, 3))
        for index in range(count // CLASSES):
            if index % 10 != 1:
                pixels = rng.normal(pattern, 40).clip(0, 255).astype("uint8")
            photo = Image.fromarray(pixels).resize((96, 96))
            photo.save(folder / str(label) / f"{index}.jpg", quality=90 - index % 2 * 20)


def tiny_network(_: int | None) -> vision.Backbone:
    early = chain((SIZE, SIZE, 3), layers.Rescaling(1 / 64, -2), layers.Conv2D(8, 4, strides=4))
    last = chain(early.output_shape[1:], layers.Flatten(), layers.Dense(WIDTH, "relu"))
    return vision.Backbone(early, last)


def measure(command: str, folder: Path) -> dict[str, float]:
    began = time.process_time()
    if command == "finetune":
        vision.finetune(folder / "photos", folder / "run", network=tiny_network, epochs=1)
    else:
        vision.predict(folder / "run", folder / "photos", report=folder / "predictions.html")
    found = {
        "cpu_seconds": time.process_time() - began,
        "gibibytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
    }
    return {f"{command}_{name}": round(value, 2) for name, value in found.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("count", type=int)
    record = vars(parser.parse_args())
    with tempfile.TemporaryDirectory() as scratch:
        write_photos(Path(scratch, "photos"), **record)
        for name in ("finetune", "predict"):
            # A process of its own has a peak memory of its own.
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                record |= pool.apply(measure, (name, Path(scratch)))
    measurements.append("photo_speed", record)
