"""Time `finetune` and `predict` on generated photos, and how long the network waits for them.

    python -m benchmarks.photo_speed 100 0.1    # 100 photos of 0.1 megapixels. It needs Linux.

The network is an untrained ResNet50, which is quicker than the default and so harder to feed.
"""

import argparse
import io
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from PIL import Image

from benchmarks import measurements
from keras_fc import vision
from keras_fc.vision.data.batches import Batches

CLASSES = 5


def write_photos(folder: Path, count: int, megapixels: float) -> None:
    """Writes JPEGs with a phone's grain, and so its file size: about 0.3 MB a megapixel."""
    rng, height = np.random.default_rng(0), round((megapixels * 1e6 * 3 / 4) ** 0.5)
    for label in range(CLASSES):
        shapes = Image.fromarray(rng.integers(30, 226, (30, 40, 3), "uint8"))
        pixels = np.asarray(shapes.resize((height * 4 // 3, height)))
        grain = rng.integers(16, size=(*pixels.shape[:2], 1), dtype="uint8")
        Image.fromarray(pixels + grain).save(file := io.BytesIO(), "JPEG", quality=90)
        (folder / str(label)).mkdir(parents=True)
        for index in range(label, count, CLASSES):
            # Bytes after the picture keep the files from counting as copies.
            (folder / str(label) / f"{index}.jpg").write_bytes(file.getvalue() + b"%d" % index)


def measure(command: str, folder: Path) -> dict[str, float]:
    waits, get_batch = [], Batches.__getitem__

    def timed(batches: Batches, index: int) -> Any:
        began = time.perf_counter()
        batch = get_batch(batches, index)
        waits.append(time.perf_counter() - began)
        return batch

    began = time.perf_counter()
    with mock.patch.object(Batches, "__getitem__", timed):
        if command == "finetune":
            options: dict[str, Any] = {"network": "resnet50", "weights": None, "epochs": 1}
            vision.finetune(folder / "photos", folder / "run", **options)
        else:
            vision.predict(folder / "run", folder / "photos")
    found = {
        "seconds": time.perf_counter() - began,
        "waited": sum(waits),
        "gibibytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
    }
    return {f"{command}_{name}": round(value, 2) for name, value in found.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("count", type=int)
    parser.add_argument("megapixels", type=float)
    record = vars(parser.parse_args())
    with tempfile.TemporaryDirectory() as scratch:
        write_photos(Path(scratch, "photos"), **record)
        for name in ("finetune", "predict"):
            # A process of its own has a peak memory of its own.
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                record |= pool.apply(measure, (name, Path(scratch)))
    measurements.append("photo_speed", record)
