"""Whether a photo is like those that a model has learned from."""

from typing import NamedTuple

import numpy as np

# The share of the known classes' photos that may be taken for unknown.
FALSE_ALARMS = 0.05
MOST_PROBES, PROBES_AT_ONCE = 2000, 250


class KnownPhotos(NamedTuple):
    """The features of the learned photos at unit length, and the cosine that counts as near one."""

    features: np.ndarray
    threshold: float

    @classmethod
    def fitted(
        cls, features: np.ndarray, groups: np.ndarray, learned: np.ndarray, probes: np.ndarray
    ) -> "KnownPhotos":
        """Sets the threshold by how near the `probes` lie to learned photos of other groups.

        `learned` and `probes` are row numbers. The network must not have trained on the probes.
        """
        known = _unit(features[learned])
        probes = probes[np.unique(groups[probes], return_index=True)[1]]
        probes = np.random.default_rng(0).permutation(probes)[:MOST_PROBES]
        nearest = []
        for rows in np.split(probes, range(PROBES_AT_ONCE, len(probes), PROBES_AT_ONCE)):
            is_other = groups[rows, None] != groups[learned]
            nearest += list((_unit(features[rows]) @ known.T).max(1, initial=-1, where=is_other))
        return cls(known, float(np.quantile(nearest, FALSE_ALARMS, method="weibull")))

    def include(self, head_inputs: np.ndarray) -> np.ndarray:
        """Returns whether each photo is known, by the last stage's part of the head's input."""
        features = _unit(head_inputs[:, -self.features.shape[1] :])
        return (features @ self.features.T).max(axis=1) >= self.threshold


def _unit(features: np.ndarray) -> np.ndarray:
    return features / np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-12)
