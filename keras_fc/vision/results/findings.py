"""What the held-out predictions say about a model, and about its photos."""

import collections
import dataclasses
import functools
from typing import Any

import numpy as np

from keras_fc.vision.data.image_sets import ImageSet, Sample
from keras_fc.vision.data.splitting import can_be_held_out
from keras_fc.vision.progress import printable
from keras_fc.vision.results.scoring import Outcomes, interval

METHODS = {
    "test split": "Measured on the {:,} photos of your test split.",
    "held-out photos": "Measured on {:,} photos that were held out of training, with their copies.",
    "cross-validation": (
        "Measured by cross-validation on {:,} photos: each by a head that had not seen it."
    ),
}
# Classes are uneven if the largest has this many times the photos of the smallest.
UNEVEN = 2


@dataclasses.dataclass
class Findings:
    """Each array has an entry for each of `data.samples`.

    Attributes:
        outcomes: What a model that had not learned from a photo took it for.
        copies: A number that a photo shares with its copies and near copies.
        groups: The same, but also shared within a sheet's group.
        is_tested: Whether a photo was set aside to give the score.
        method: The key of `METHODS` for how that was done.
    """

    data: ImageSet
    outcomes: Outcomes
    copies: np.ndarray
    groups: np.ndarray
    is_tested: np.ndarray
    method: str

    @functools.cached_property
    def can_be_judged(self) -> np.ndarray:
        found = ~(is_train := self.data.is_in("train"))
        found[is_train] = can_be_held_out(self.outcomes.labels[is_train], self.groups[is_train])
        return found

    @property
    def is_scored(self) -> np.ndarray:
        return self.is_tested & self.can_be_judged

    @functools.cached_property
    def test(self) -> Outcomes:
        return self.outcomes.select(self.is_scored)

    @property
    def is_leaked(self) -> np.ndarray:
        """Whether a photo of a given validation or test split is related to a training photo."""
        is_train = self.data.is_in("train")
        return ~is_train & np.isin(self.groups, self.groups[is_train])

    def suspects(self) -> list[tuple[Sample, int, float]]:
        """Returns the photos with doubtful labels, each with a likelier one and its probability."""
        samples, (_, predicted, confidence, _) = self.data.samples, self.outcomes
        rows = [row for row in self.outcomes.suspects() if self.can_be_judged[row]]
        return [(samples[row], int(predicted[row]), float(confidence[row])) for row in rows]

    def in_two_classes(self) -> list[list[Sample]]:
        """Returns the copies of each file that has more than one label."""
        copies = collections.defaultdict(list)
        for sample in self.data.samples:
            copies[sample.digest].append(sample)
        return [same for same in copies.values() if len({sample.label for sample in same}) > 1]

    def unscored_classes(self) -> list[str]:
        scored = self.test.recalls()
        return [name for label, name in enumerate(self.data.class_names) if label not in scored]

    @functools.cached_property
    def figures(self) -> dict[str, Any]:
        """The entries of result.json. Scores are None if no photo could be held out."""
        test, unleaked = self.test, self.outcomes.select(self.is_scored & ~self.is_leaked)
        scores = dict.fromkeys(("test_accuracy", "test_interval", "test_mean_recall", "test_loss"))
        if len(test.labels):
            ends = list(interval(test.accuracy, self.groups[self.is_scored]))
            values = test.accuracy, ends, test.mean_recall, test.loss
            scores = dict(zip(scores, values, strict=True))
        return scores | {
            "test_method": self.method,
            "test_images": len(test.labels),
            "test_accuracy_without_leaks": unleaked.accuracy if len(unleaked.labels) else None,
            "leaked": int(self.is_leaked.sum()),
            "near_copies": len(self.copies) - len(np.unique(self.copies)),
            "suspects": len(self.suspects()),
        }

    def headline(self) -> str:
        if (accuracy := self.figures["test_accuracy"]) is None:
            return "No test accuracy: no class has enough unrelated photos to hold one out."
        low, high = self.figures["test_interval"]
        text = f"Test accuracy: {accuracy:.2%} (95% interval {low:.2%} to {high:.2%})"
        counts = [count for _, count in self.test.recalls().values()]
        is_uneven = max(counts) >= UNEVEN * min(counts)
        return f"{text}; mean recall {self.test.mean_recall:.2%}" if is_uneven else text

    def details(self) -> list[str]:
        """Returns sentences on what the score measures, and on what could flatter it."""
        figures, samples = self.figures, self.data.samples
        lines = [METHODS[self.method].format(count)] if (count := figures["test_images"]) else []
        if copies := figures["near_copies"]:
            lines.append(
                f"Copies and near copies of other photos: {copies:,}. They count once in the "
                "interval, and stay together in every split that finetune makes."
            )
        for split in ("validation", "test"):
            if len(rows := np.flatnonzero(self.is_leaked & self.data.is_in(split))):
                lines.append(
                    f"Your {split} split leaks. Its photos with a near copy or their group in "
                    f"training: {len(rows):,}, such as {samples[rows[0]].path}."
                )
        unleaked = figures["test_accuracy_without_leaks"]
        if unleaked is not None and (self.is_leaked & self.is_scored).any():
            lines.append(f"Without the leaked photos, the test accuracy is {unleaked:.2%}.")
        if count and (names := self.unscored_classes()):
            lines.append(f"Learned, but with no photo to score: {some_of(names)}.")
        return list(map(printable, lines))


def some_of(names: list[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" * (len(names) > most))
