"""From photos to a saved model that has learned from all that it may, and to its honest score."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_fc.vision.data import splitting
from keras_fc.vision.data.image_sets import Sample, labels_of
from keras_fc.vision.errors import DataError
from keras_fc.vision.results import run_folder
from keras_fc.vision.results.findings import Findings
from keras_fc.vision.results.known import KnownPhotos
from keras_fc.vision.results.run_folder import MODEL_FILE, Classifier
from keras_fc.vision.results.scoring import Outcomes
from keras_fc.vision.training import heads
from keras_fc.vision.training.features import FeatureStore
from keras_fc.vision.training.heads import LinearHead
from keras_fc.vision.training.phases import Phases
from keras_fc.vision.training.photo_network import PhotoNetwork


class Learner:
    """Takes the steps of a run: `solve`, `fine_tune`, `finish` and `save`, in that order.

    Attributes:
        features, head: The best model so far.
        learned: The photos that its head has learned from.
        splits: The three splits of fine-tuning, the missing ones made.
        result: What result.json says of each phase.
    """

    def __init__(self, network: PhotoNetwork, output: Path, began: float) -> None:
        self.network, self.output, self.began = network, output, began
        self.data, self.settings = network.data, network.settings
        self.features = FeatureStore(network, output)
        self.learned = self.data.splits["train"]
        self.result: dict[str, Any] = {}

    def solve(self) -> None:
        """Solves a head on the pretrained features, and cross-validates it."""
        train, classes = self.learned, len(self.data.class_names)
        x, labels = self.features.head_inputs(train), labels_of(train)
        self._group(train, x)
        print("Cross-validating the head", flush=True)
        self._held_out = [heads.cross_validated(x, labels, self.groups, classes)]
        self.head = self._solved(train)
        found = self._held_out[0].select(splitting.can_be_held_out(labels, self.groups))
        if validation := self.data.splits.get("validation"):
            self._held_out.append(found := self._outcomes(validation))
        self.result["head"] = {"seconds": time.monotonic() - self.began}
        if len(found.labels):
            method = "validation" if validation else "cross-validation"
            print(f"The solved head: {method} {found.accuracy:.2%} (loss {found.loss:.3f})")
            self.result["head"] |= _scores(found)
        self.splits = splitting.with_missing_splits(
            self.data.splits, self.data.per_class, dict(zip(train, self.groups, strict=True)).get
        )

    def fine_tune(
        self, regularize: Callable[[keras.Model], keras.Model], callbacks: Sequence[Any]
    ) -> None:
        """Trains the network where that can pay, and keeps it if it beats the solved head."""
        phases = Phases(self.features, self.splits, self.output, self.began)
        if reason := phases.reason_to_skip(1 - self.result["head"].get("val_accuracy", 0)):
            advice = " To try it anyway, give --epochs N." if self.settings.epochs is None else ""
            print(f"No fine-tuning: {reason}.{advice}")
            self.result["finetuning"] = {"epoch": 0, "stopped": reason}
            return
        if not all(self.splits.values()):
            raise DataError(
                "Training holds photos out, which needs a class with three that are unrelated. "
                "Add photos, or leave out --epochs, --head-epochs and --paper."
            )
        is_optional = self.settings.head_epochs is None
        if is_optional and not (self.output / MODEL_FILE).exists():
            with run_folder.publishing(self.output) as folder:
                self.save(folder)
            print(f"Saved a first {self.output / MODEL_FILE}, which `predict` can use", flush=True)
        solved = self.features, self.head, self.network.from_images.get_weights()
        train, validation = self.splits["train"], self.splits["validation"]
        if len(train) < len(self.learned):
            self.head = self._solved(train)
        before = _scores(self._outcomes(validation))

        self.result |= phases.train(regularize, callbacks)
        training = self.result["finetuning"]
        if is_kept := not is_optional or training["epoch"] > 0:
            self.features = FeatureStore(self.network, phases.folder, is_tuned=True)
            self.head = phases.final_head(self.features)
            training |= _scores(self._outcomes(validation))
            is_kept = not is_optional or _rank(training) > _rank(before)
        if is_kept:
            self.learned = train
        else:
            self.features, self.head, weights = solved
            self.network.from_images.set_weights(weights)
            training |= before | {"epoch": 0}
        kept = f"epoch {training['epoch']}" if training["epoch"] else "the head alone"
        print(f"Stopped: {training['stopped']}. The solved head had {before['val_accuracy']:.2%}.")
        print(f"Validation chose {kept}, with {training['val_accuracy']:.2%}.")

    def finish(self) -> Findings:
        """Scores the model, and then lets its head learn from the photos that were held out."""
        data, is_tuned = self.data, self.features.is_tuned
        if test := data.splits.get("test"):
            self._held_out.append(self._outcomes(test))
        outcomes = Outcomes.joined(self._held_out)
        if test:
            method, is_tested = "test split", data.is_in("test")
        elif is_tuned:
            method, is_tested = "held-out photos", self._is_among(self.splits["test"])
            outcomes.put(is_tested, self._outcomes(self.splits["test"]))
        else:
            method, is_tested = "cross-validation", np.ones(len(data.samples), bool)
        if len(data.splits) > 1:
            self._group(data.samples, self.features.head_inputs(data.samples))
        wanted = data.splits["train"] if test else data.samples
        if len(wanted) > len(self.learned) and not self.settings.paper:
            if is_tuned:
                x, cut = self.features.head_inputs(wanted), self.network.early_width
                self.head = heads.taught(self.head, x, labels_of(wanted), cut)
            else:
                self.head = self._solved(wanted)
            self.learned = wanted
        return Findings(data, outcomes, self.copies, self.groups, is_tested, method)

    def save(self, folder: Path) -> None:
        """Writes the model as it is now, with what `predict` and `export` need beside it."""
        network, samples = self.network, self.data.samples
        is_learned = self._is_among(self.learned)
        # Fine-tuning draws its own photos together, so only others show how near new ones lie.
        is_probe = is_learned
        if self.features.is_tuned:
            is_probe = self._is_among(self.splits["validation"])
        x = self.features.head_inputs(samples[: len(self.groups)])[:, network.early_width :]
        known = KnownPhotos.fitted(x, self.groups, *map(np.flatnonzero, (is_learned, is_probe)))
        model = network.model_to_save(self.head, self.features.is_tuned)
        Classifier(model, self.data.class_names, network.preparation, known).save(folder)
        paths = np.array([str(sample.path.absolute()) for sample in samples], object)
        photos = {"learned": list(paths[is_learned]), "unseen": list(paths[~is_learned])}
        run_folder.write_json(folder / run_folder.PHOTOS_FILE, photos)

    def _group(self, samples: list[Sample], features: np.ndarray) -> None:
        self.copies = splitting.copy_groups(samples, features)
        self.groups = splitting.with_named_groups(samples, self.copies)

    def _is_among(self, samples: list[Sample]) -> np.ndarray:
        """Marks some of `data.samples`, by identity: one file can be listed in two splits."""
        return np.isin(list(map(id, self.data.samples)), list(map(id, samples)))

    def _solved(self, samples: list[Sample]) -> LinearHead:
        x = self.features.head_inputs(samples)
        return heads.solved(x, labels_of(samples), len(self.data.class_names))

    def _outcomes(self, samples: list[Sample]) -> Outcomes:
        return self.head.outcomes(self.features.head_inputs(samples), labels_of(samples))


def _scores(validation: Outcomes) -> dict[str, Any]:
    return {"val_accuracy": validation.accuracy, "val_loss": validation.loss}


def _rank(scores: dict[str, Any]) -> tuple[float, float]:
    return scores["val_accuracy"], -scores["val_loss"]
