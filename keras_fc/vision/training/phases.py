"""The two phases of training: the head alone, and then the network."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras

from keras_fc.vision.data.batches import Source
from keras_fc.vision.data.image_sets import Sample, labels_of
from keras_fc.vision.results.run_folder import read_log
from keras_fc.vision.results.scoring import Outcomes
from keras_fc.vision.training import fitting, heads
from keras_fc.vision.training.backbones import has_attention
from keras_fc.vision.training.features import FeatureStore
from keras_fc.vision.training.heads import LinearHead
from keras_fc.vision.training.schedule import Schedule

# The peak for Adam and RMSprop, by the kind of network: for its last stage, and for all stages.
LEARNING_RATES = {"convnet": (3e-4, 1e-5), "transformer": (1e-5, 1e-5), "vgg": (1e-5, 1e-5)}
SGD_LEARNING_RATE = 1e-3
# The steps to aim for, within these epochs. Fresh augmentation bears more than cached views do.
CACHED_STEPS, AUGMENTED_STEPS = 384, 2000
FEWEST_EPOCHS, MOST_EPOCHS = 10, 50
MOST_VIEWS = 4
# Fine-tuning mends about a quarter of a head's mistakes. Among fewer, that can't be told from luck.
FEWEST_MISTAKES = 25


class Phases:
    """Trains a network on three splits. Its minutes count from `began`, a `time.monotonic()`."""

    def __init__(
        self, pretrained: FeatureStore, splits: dict[str, list[Sample]], output: Path, began: float
    ) -> None:
        self.pretrained, self.splits, self.output, self.began = pretrained, splits, output, began
        self.network, self.settings = pretrained.network, pretrained.network.settings
        self.folder = output / "finetuning"

    def reason_to_skip(self, error_rate: float) -> str | None:
        """Says why the solved head, which errs at this rate, should stay as it is."""
        settings = self.settings
        if settings.head_epochs is not None or read_log(self.folder):
            return None
        if settings.epochs == 0:
            return "no epochs were asked for"
        mistakes = round(error_rate * len(self.splits["validation"]))
        if settings.epochs is None and mistakes < FEWEST_MISTAKES:
            return "the head makes too few mistakes for validation to show a gain"
        return "testing needs the time that is left" if self._plan[0].seconds_left() <= 0 else None

    def train(
        self, regularize: Callable[[keras.Model], keras.Model], callbacks: Sequence[Any]
    ) -> dict[str, Any]:
        """Leaves the network with the weights that validate best. Returns each phase's outcome."""
        result: dict[str, Any] = {}
        start = self._solve_head() if self.settings.head_epochs is None else None
        if self.settings.head_epochs:
            result["head"] = self._train_head(self.settings.head_epochs)
        schedule, views = self._plan
        if not (log := read_log(self.folder)) and schedule.epochs == 0:
            return result | {"finetuning": {"epoch": 0, "stopped": "no epochs were asked for"}}
        if log and schedule.reason_to_stop(log):
            views = 1  # Only the best checkpoint is left to load.
        result["finetuning"] = self._fit(
            regularize(self.network.model_to_finetune()),
            self.settings.learning_rate or self._usual_learning_rate(),
            self.network.inputs(self.splits["train"], views),
            self.network.inputs(self.splits["validation"]),
            schedule=schedule,
            folder=self.folder,
            start=start,
            callbacks=callbacks,
        )
        return result

    def final_head(self, tuned: FeatureStore) -> LinearHead:
        """Returns the head that was trained, plus one on a convnet's early stages."""
        own = LinearHead(*self.network.head.get_weights())
        if not (width := self.network.early_width):
            return own
        train, validation = self.splits["train"], self.splits["validation"]
        early = heads.solved(tuned.head_inputs(train)[:, :width], labels_of(train), len(own.bias))
        held_out = tuned.head_inputs(validation), labels_of(validation)
        return heads.side_by_side([early, own], *held_out)

    def _solve_head(self) -> Outcomes:
        """Returns how the solved head does on the validation split."""
        network = self.network
        train, validation = (
            (self.pretrained.pooled(samples)[:, network.early_width :], labels_of(samples))
            for samples in (self.splits["train"], self.splits["validation"])
        )
        head = heads.solved(*train, network.head.units)
        network.head_on_features().set_weights(head)
        return head.outcomes(*validation)

    def _train_head(self, epochs: int) -> dict[str, Any]:
        """Trains the head by gradient, with no regularizer."""
        network, settings = self.network, self.settings
        model = network.head_on_features() if network.caches_stages else network.head_on_inputs()
        source = network.features if network.caches_stages else network.inputs
        return self._fit(
            model,
            settings.head_learning_rate,
            source(self.splits["train"], 2),
            source(self.splits["validation"]),
            schedule=Schedule(epochs, deadline=self.began + 60 * settings.minutes),
            folder=self.output / "head",
        )

    def _fit(
        self, model: keras.Model, rate: float, train: Source, validation: Source, **options: Any
    ) -> dict[str, Any]:
        settings = self.settings
        optimizer = fitting.make_optimizer(settings.optimizer, rate, settings.epsilon)
        options |= {"batch_size": settings.batch_size, "seed": settings.seed}
        return fitting.fit(model, optimizer, train, validation, **options)

    @functools.cached_property
    def _plan(self) -> tuple[Schedule, int]:
        """The schedule of fine-tuning, and the views to cache of each image."""
        settings, network = self.settings, self.network
        train = len(self.splits["train"])
        deadline, views = math.inf, MOST_VIEWS
        if math.isfinite(settings.minutes):
            seconds = network.seconds_per_image()
            # Afterwards every image passes once more, though a cached one only the last stage.
            tested = len(network.data.splits.get("test", ()))
            others = len(network.data.samples) - tested + len(self.splits["validation"])
            passes = tested + others * (0.3 if network.caches_stages else 1)
            deadline = self.began + 60 * settings.minutes - seconds * passes
            # Further views may take a third of what is left.
            views = 1 + int((deadline - time.monotonic()) / 3 / (seconds * train))
        steps = CACHED_STEPS if network.caches_stages else AUGMENTED_STEPS
        if (epochs := settings.epochs) is None:
            epochs = math.ceil(steps / math.ceil(train / settings.batch_size))
            epochs = min(max(epochs, FEWEST_EPOCHS), MOST_EPOCHS)
        if settings.paper:
            return Schedule(epochs, deadline=deadline), 2
        schedule = Schedule(
            epochs,
            validations=4 if network.caches_stages else 10,
            decays=True,
            stops_early=settings.epochs is None,
            deadline=deadline,
        )
        return schedule, max(1, min(views, MOST_VIEWS, epochs, network.views_with_room))

    def _usual_learning_rate(self) -> float:
        if self.settings.optimizer == "sgd":
            return SGD_LEARNING_RATE
        kind = "transformer" if has_attention(self.network.backbone.last_stage) else "convnet"
        last_stage, all_stages = LEARNING_RATES["vgg" if self.settings.is_vgg else kind]
        return last_stage if self.network.last_stage_only else all_stages
