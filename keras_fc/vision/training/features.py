"""The features of each photo, kept in the output folder so that a later run need not redo them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from keras_fc.vision.data import caching
from keras_fc.vision.data.image_sets import Sample
from keras_fc.vision.results.run_folder import FEATURES_FILE, replacing
from keras_fc.vision.training.photo_network import PhotoNetwork


class FeatureStore:
    """Features under the weights that the network has now. Ask for new ones only while it does."""

    def __init__(self, network: PhotoNetwork, folder: Path, is_tuned: bool = False) -> None:
        self.network, self.file, self.is_tuned = network, folder / FEATURES_FILE, is_tuned
        self._key = caching.fingerprint(network.from_images, str(network.preparation))
        self._rows: dict[str, np.ndarray] = {}
        if self.file.exists():
            with np.load(self.file) as stored:
                if stored["key"] == self._key:
                    wanted = {sample.digest for sample in network.data.samples}
                    pairs = zip(stored["digests"].tolist(), stored["features"], strict=True)
                    self._rows = {digest: row for digest, row in pairs if digest in wanted}

    def pooled(self, samples: Sequence[Sample]) -> np.ndarray:
        """Returns the output of the network, which runs only on the photos that are new."""
        if new := {sample.digest: sample for sample in samples if sample.digest not in self._rows}:
            found = self.network.pooled(list(new.values()))
            if not np.isfinite(found).all():
                raise FloatingPointError(
                    "The features are not finite. Check the weights, or give --precision float32."
                )
            self._rows |= zip(new, found, strict=True)
            with replacing(self.file) as file:
                digests, features = list(self._rows), list(self._rows.values())
                np.savez(file, key=self._key, digests=digests, features=features)
        return np.stack([self._rows[sample.digest] for sample in samples])

    def head_inputs(self, samples: Sequence[Sample]) -> np.ndarray:
        """Returns what the head of the saved model takes."""
        return self.network.head_inputs(self.pooled(samples), self.is_tuned)
