"""The two phases of a run: the head alone, and then the network."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_fc.heads.solving import solve_head
from keras_fc.vision.data import batches
from keras_fc.vision.data.batches import Source
from keras_fc.vision.results.run_folder import MODEL_FILE, read_log
from keras_fc.vision.results.scoring import Answers, answers
from keras_fc.vision.training import fitting
from keras_fc.vision.training.backbones import has_attention
from keras_fc.vision.training.network import Network
from keras_fc.vision.training.schedule import Schedule

# The steps to aim for, within these epochs. Fresh augmentation bears more than cached views do.
CACHED_STEPS, AUGMENTED_STEPS = 640, 2000
FEWEST_EPOCHS, MOST_EPOCHS = 10, 50
MOST_VIEWS = 6


class Phases:
    """Trains a network. `began` is the `time.monotonic()` that its minutes count from."""

    def __init__(self, network: Network, output: Path, began: float) -> None:
        self.network, self.settings = network, network.settings
        self.output, self.began = output, began
        self._is_transformer = has_attention(network.backbone.last_stage)
        # Only cached stages have views. A transformer gains from fine-tuning on them.
        self._averages_views = network.caches_stages and not self._is_transformer

    def train(
        self, regularize: Callable[[keras.Model], keras.Model], callbacks: Sequence[Any]
    ) -> dict[str, Any]:
        """Leaves the best model in the output folder, and returns each phase's outcome."""
        result: dict[str, Any] = {}
        start = None
        if self.settings.head_epochs is None:
            start = self._solve_head()
            result["head"] = {"val_accuracy": start.accuracy, "val_loss": start.loss}
            print(f"The solved head: validation {start.accuracy:.2%} (loss {start.loss:.3f})")
        elif self.settings.head_epochs:
            result["head"] = self._train_head(self.settings.head_epochs)
        log = read_log(self.output / "finetuning")
        is_saved = start is not None and not log
        if is_saved:
            self.network.classifier().save(self.output)
            result["head"]["seconds"] = time.monotonic() - self.began
            print(f"Saved a first {self.output / MODEL_FILE}, which `predict` can use", flush=True)

        schedule, views = self._plan()
        if log and schedule.reason_to_stop(log):
            views = 1  # Only the best checkpoint is left to load.
        if not log and (reason := self._reason_to_skip(schedule, start)):
            print(f"No fine-tuning: {reason}.")
            result["finetuning"] = {"epoch": 0, "stopped": reason}
        else:
            if start is not None and not log and views > 1 and self._averages_views:
                better = self._solve_head_on_views(views, start)
                is_saved, start = better is start, better
            result["finetuning"] = found = self._fit(
                regularize(self.network.model_to_finetune()),
                self.settings.learning_rate or self._usual_rate(),
                self.network.inputs("train", views),
                self.network.inputs("validation"),
                schedule=schedule,
                folder=self.output / "finetuning",
                start=start,
                callbacks=callbacks,
            )
            kept = f"epoch {found['epoch']}" if found["epoch"] else "the solved head"
            print(f"Stopped: {found['stopped']}. Validation chose {kept}.")
        if not is_saved or result["finetuning"]["epoch"]:
            self.network.classifier().save(self.output)
        return result

    def _solve_head(self, views: int = 1) -> Answers:
        """Returns the solved head's answers on the validation split."""
        network, head = self.network, self.network.head
        model = network.head_on_features()
        features = _for_solver(network.features("train", views), head.units)
        solved = solve_head(features, exclusive=True)
        head.set_weights([solved.kernel, solved.bias])
        return answers(model, network.features("validation"))

    def _solve_head_on_views(self, views: int, first: Answers) -> Answers:
        """Leaves the better of the first head and a new one, and returns its answers."""
        weights = self.network.head.get_weights()
        second = self._solve_head(views)
        print(f"Solved on {views} views: validation {second.accuracy:.2%} (loss {second.loss:.3f})")
        if (second.accuracy, -second.loss) > (first.accuracy, -first.loss):
            return second
        self.network.head.set_weights(weights)
        return first

    def _train_head(self, epochs: int) -> dict[str, Any]:
        """Trains the head by gradient, with no regularizer."""
        network, settings = self.network, self.settings
        model = network.head_on_features() if network.caches_stages else network.head_on_inputs()
        source = network.features if network.caches_stages else network.inputs
        return self._fit(
            model,
            settings.head_learning_rate,
            source("train", 2),
            source("validation"),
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

    def _plan(self) -> tuple[Schedule, int]:
        """Returns the schedule of fine-tuning, and the views to cache of each image."""
        settings, network = self.settings, self.network
        sizes = {split: len(samples) for split, samples in network.data.splits.items()}
        deadline, views = math.inf, MOST_VIEWS
        if math.isfinite(settings.minutes):
            seconds = network.seconds_per_image()
            # The last validation and the test are part of the time.
            validated = sizes["validation"] * (0.5 if network.caches_stages else 1)
            deadline = self.began + 60 * settings.minutes - seconds * (validated + sizes["test"])
            # Further views may take a quarter of what is left.
            views = 1 + int((deadline - time.monotonic()) / 4 / (seconds * sizes["train"]))
        steps = CACHED_STEPS if network.caches_stages else AUGMENTED_STEPS
        if (epochs := settings.epochs) is None:
            epochs = math.ceil(steps / math.ceil(sizes["train"] / settings.batch_size))
            epochs = min(max(epochs, FEWEST_EPOCHS), MOST_EPOCHS)
        if settings.paper:
            return Schedule(epochs, deadline=deadline), 2
        schedule = Schedule(
            epochs,
            validations=10,
            decays=True,
            stops_early=settings.epochs is None,
            deadline=deadline,
        )
        return schedule, max(1, min(views, MOST_VIEWS, epochs, network.views_with_room))

    def _reason_to_skip(self, schedule: Schedule, start: Answers | None) -> str | None:
        if schedule.epochs == 0:
            return "no epochs were asked for"
        if start is None:
            return None
        # With no mistake among a few images the head may still be poor, hence the one more.
        mistakes = np.count_nonzero(~start.is_right)
        if schedule.stops_early and mistakes < 10 and mistakes + 1 <= len(start.labels) / 100:
            return "the head makes too few mistakes for validation to show a gain"
        return "testing needs the time that is left" if schedule.seconds_left() <= 0 else None

    def _usual_rate(self) -> float:
        if self.settings.optimizer == "sgd":
            return 1e-3
        # A solved head leaves little gradient, which Adam scales up: 1e-4 undoes what it found.
        # Transformers, and VGG's wide dense layers, are usually fine-tuned more gently.
        is_delicate = self.settings.is_vgg or self._is_transformer
        return 2e-5 if self.network.last_stage_only and not is_delicate else 1e-5


def _for_solver(features: Source, classes: int) -> Iterator[tuple[Any, Any, Any]]:
    """Yields each image's mean over its views. Apart, they would leak into its held-out answer."""
    views = [batches.Batches(features, 256, view=view) for view in range(features.views)]
    for index in range(len(views[0])):
        inputs, (labels, *_) = zip(*(view[index] for view in views), strict=True)
        x = np.mean(inputs, axis=0)
        if not np.isfinite(x).all():
            raise FloatingPointError(
                "The features are not finite. Check the weights, or give --precision float32."
            )
        yield x, keras.utils.to_categorical(labels, classes), np.ones(len(labels))
