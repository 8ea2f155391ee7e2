"""Time `predict` and the exported files beside plain PyTorch, and compare their predictions.

    python -m benchmarks.predict_speed run/ new_photos/

The run is one of DINOv2-small, exported in both formats. The photos lie in a folder for each
class. It needs Linux, PyTorch and transformers. On one core, the contenders take turns at a batch,
and each turn is timed in CPU seconds, with decoding. Keras's first turn compiles, and is not timed.
"""

import argparse
import itertools
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks import measurements
from benchmarks.markdown_tables import table
from keras_fc.vision import hardware
from keras_fc.vision.data.folders import list_folder
from keras_fc.vision.results import accelerating, predicting
from keras_fc.vision.results.export_formats import FORMATS
from keras_fc.vision.results.run_folder import Classifier

BATCH = 16
# PyTorch emulates bfloat16 on a CPU without it, so slowly that one turn must do.
SLOWEST_RATE = 1.5
REFERENCE = "`model.keras` as it is"

# The probabilities of one photo after another.
Rows = Iterator[np.ndarray]


def contenders(run: Path, files: list[Path], classifier: Classifier) -> dict[str, Rows]:
    def batched(infer: Callable[[np.ndarray], Any], size: int = BATCH) -> Rows:
        for paths in itertools.batched(files, size, strict=False):
            yield from infer(np.stack([classifier.preparation.view(p) for p in paths], dtype="f4"))

    def predict(precision: str) -> Rows:
        with (
            mock.patch.object(hardware, "fastest_precision", return_value=precision),
            mock.patch.object(accelerating, "MANY_PHOTOS", 0),
        ):
            found = predicting.predictions(run, files, top=len(classifier.class_names))
            first = next(found)
        for one in itertools.chain([first], found):
            by_name = dict([(one.class_name, one.probability), *one.runners_up])
            yield np.array([by_name[name] for name in classifier.class_names])

    def pytorch(dtype: str) -> Rows:
        import torch
        import transformers

        torch.set_num_threads(1)
        network = transformers.AutoModel.from_pretrained("facebook/dinov2-small", dtype=dtype)

        def infer(images: np.ndarray) -> np.ndarray:
            with torch.inference_mode():
                network(torch.from_numpy(images / 64 - 2).permute(0, 3, 1, 2).to(network.dtype))
            return np.empty((len(images), 0))  # It has no head.

        return batched(infer)

    return {
        "Plain PyTorch, float32": pytorch("float32"),
        "Plain PyTorch, bfloat16": pytorch("bfloat16"),
        REFERENCE: batched(classifier.model.predict_on_batch),
        "`predict`, float32": predict("float32"),
        "`predict`, bfloat16": predict("mixed_bfloat16"),
        **{
            f"`model{writer.suffix}`": batched(writer.load(run / f"model{writer.suffix}", 1), 1)
            for writer in FORMATS.values()
        },
    }


def measure(run: Path, photos: Path) -> list[dict[str, Any]]:
    classifier, listing = Classifier.load(run), list_folder(photos)
    files = [path for path, _ in listing.files["train"]]
    labels = [classifier.class_names.index(path.parent.name) for path in files]
    running = contenders(run, files, classifier)
    rows: dict[str, list[np.ndarray]] = {name: [] for name in running}
    rates: dict[str, list[float]] = {name: [] for name in running}
    for turn in range(len(files) // BATCH):
        for name, source in running.items():
            if "PyTorch" in name and rates[name] and max(rates[name]) < SLOWEST_RATE:
                continue
            began = time.process_time()
            rows[name] += itertools.islice(source, BATCH)
            if turn or "PyTorch" in name:
                rates[name].append(round(BATCH / (time.process_time() - began), 2))
    records, expected = [], np.array(rows[REFERENCE])
    for name, found in zip(rows, map(np.array, rows.values()), strict=True):
        record = {"name": name, "photos": len(found), "photos_per_second": rates[name]}
        if found.size:
            record |= {
                "correct": int(np.sum(found.argmax(1) == labels[: len(found)])),
                "changed": int(np.sum(found.argmax(1) != expected.argmax(1))),
                "largest_difference": float(np.abs(found - expected).max()),
            }
        records.append(record)
    return records


def predict_speed_table() -> str:
    lines = []
    for record in measurements.latest("predict_speed", "name"):
        speed = "{:.1f} ({:.1f} to {:.1f})".format(
            *np.quantile(record["photos_per_second"], [0.5, 0, 1])
        )
        scores = "{correct} of {photos}", "{changed}", "{largest_difference:.2g}"
        cells = (score.format(**record) if "correct" in record else "" for score in scores)
        lines.append([record["name"], speed, *cells])
    header = ["Right", "Predictions changed", "Largest change of a probability"]
    return table(["", "Photos a CPU second", *header], lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run", type=Path)
    parser.add_argument("photos", type=Path)
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    for line in measure(**vars(parser.parse_args())):
        measurements.append("predict_speed", line)
