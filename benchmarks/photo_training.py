"""One run of a photo workload, trained by the code of `keras_fc.vision.finetune`."""

import contextlib
import io
import tempfile
import time
from pathlib import Path
from typing import Any

import keras
import numpy as np

import keras_fc
from benchmarks import scoring
from benchmarks.methods import Method
from benchmarks.photo_workloads import PhotoWorkload
from benchmarks.records import Record
from keras_fc import vision
from keras_fc.vision.data import batches
from keras_fc.vision.results.run_folder import read_log
from keras_fc.vision.settings import Settings
from keras_fc.vision.training.backbones import dtype_policy
from keras_fc.vision.training.features import FeatureStore
from keras_fc.vision.training.phases import Phases
from keras_fc.vision.training.photo_network import PhotoNetwork

HELD_OUT = ("validation", "test")
SUPPORTED = {
    "recipe",
    "dropout",
    "l2",
    "contraction",
    "consistency",
    "consistency_alone",
    "epsilon",
}


def settings_of(workload: PhotoWorkload, method: Method, **run: Any) -> Settings:
    """Returns the options of `finetune` that a method stands for."""
    if not {name for name, value in vars(method).items() if value} <= SUPPORTED:
        raise ValueError(f"A photo workload takes {sorted(SUPPORTED)}. Received: {str(method)!r}")
    strengths = {
        "dropout": method.dropout,
        "weight_decay": method.l2,
        "contraction": method.contraction,
        "consistency": method.consistency or method.consistency_alone,
        "epsilon": method.epsilon,
    }
    options: dict[str, Any] = workload.options | {
        name: value for name, value in strengths.items() if value
    }
    if method.recipe:
        options["head_epochs"] = 0 if options.get("paper") else None  # The head is solved.
    return Settings(network=workload.network, recipe=method.recipe, **options | run)


def train(
    workload: PhotoWorkload,
    images: vision.ImageSet,
    method: Method,
    seed: int,
    epochs: int,
    cache: Path,
) -> Record:
    """Returns the scores, the feature's mean square, and the log of the epoch that was kept."""
    keras.utils.clear_session(free_memory=False)
    keras.utils.set_random_seed(seed)
    kept = cache if workload.cached else None
    settings = settings_of(workload, method, epochs=epochs, seed=seed, cache=kept)
    trained: list[keras.Model] = []

    def regularize(plain: keras.Model) -> keras.Model:
        if alpha := method.consistency_alone:
            trained.append(keras_fc.regularize(plain, consistency=alpha, stop_task_gradient=True))
        else:
            trained.append(network.regularized(plain))
        return trained[0]

    # Unlike `finetune`, this tests on the cached early stages, and so runs them only once.
    with (
        tempfile.TemporaryDirectory() as output,
        dtype_policy(settings.precision),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        network = PhotoNetwork(settings, images, kept or Path(output))
        pretrained, began = FeatureStore(network, Path(output)), time.process_time()
        phases = Phases(pretrained, images.splits, Path(output), time.monotonic())
        try:
            result = phases.train(regularize, ())
        except FloatingPointError:
            return dict.fromkeys(_error_names(workload), 100.0)
        found = {"cpu_seconds": time.process_time() - began, "precision": settings.precision}
        for row in read_log(Path(output, "finetuning")):
            if row["epoch"] == result["finetuning"]["epoch"]:
                found |= {name: v for name, v in row.items() if name == "epoch" or "loss" in name}
        return _scores(workload, phases, *trained) | found


def _error_names(workload: PhotoWorkload) -> list[str]:
    kinds = ["", "knn_"] if workload.score_knn else [""]
    return [f"{kind}{split}_error" for kind in kinds for split in HELD_OUT]


def _scores(workload: PhotoWorkload, phases: Phases, model: keras.Model | None = None) -> Record:
    network = phases.network

    def through(extractor: keras.Model, split: str) -> tuple[np.ndarray, np.ndarray]:
        source = network.inputs(phases.splits[split])
        return np.vstack([*batches.outputs(extractor, source)]).astype("float32"), source.labels

    found: Record = {}
    head = phases.final_head(FeatureStore(network, phases.folder, is_tuned=True))
    for split in HELD_OUT:
        pooled, labels = through(network.from_inputs, split)
        logits = head.logits(network.head_inputs(pooled, is_tuned=True))
        scores = scoring.head_scores(logits, labels, workload.mean_per_class)
        del scores["class_errors"]  # A hundred classes would be most of the record.
        found |= {f"{split}_{name}": value for name, value in scores.items()}
        found[f"{split}_mean_square"] = float(np.square(pooled[:, network.early_width :]).mean())
    if workload.score_knn:
        extractor = network.from_inputs if model is None else keras_fc.feature_extractor(model)
        known = through(extractor, "train")
        for split in HELD_OUT:
            codes, labels = through(extractor, split)
            votes = scoring.votes(*known, codes)
            found[f"knn_{split}_error"] = scoring.error(votes, labels, workload.mean_per_class)
    return found
