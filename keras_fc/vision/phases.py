"""The two phases of a run: the head alone, and then the network."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_fc.heads.solving import solve_head
from keras_fc.vision import batches, training
from keras_fc.vision.backbones import has_attention
from keras_fc.vision.batches import Source
from keras_fc.vision.network import Network
from keras_fc.vision.run_folder import MODEL_FILE, read_log
from keras_fc.vision.schedule import Schedule
from keras_fc.vision.scoring import Answers, answers

# The steps to aim for, within these epochs. Fresh augmentation bears more than cached views do.
CACHED_STEPS, AUGMENTED_STEPS = 640, 2000
FEWEST_EPOCHS, MOST_EPOCHS = 10, 50
MOST_VIEWS = 6


class Phases:
    """Trains a network. `began` is the `time.monotonic()` that its minutes count from."""

    def __init__(self, network: Network, output: Path, began: float) -> None:
        self.network, self.settings = network, network.settings
        self.output, self.began = output, began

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

    def _solve_head(self) -> Answers:
        """Returns the solved head's answers on the validation split."""
        model, head = self.network.head_on_features(), self.network.head
        features, validation = map(self.network.features, ("train", "validation"))
        solved = solve_head(_for_solver(batches.Batches(features, 256), head.units), exclusive=True)
        head.set_weights([solved.kernel, solved.bias])
        return answers(model, validation)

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
        optimizer = training.make_optimizer(settings.optimizer, rate, settings.epsilon)
        options |= {"batch_size": settings.batch_size, "seed": settings.seed}
        return training.fit(model, optimizer, train, validation, **options)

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
        return schedule, max(1, min(views, MOST_VIEWS, network.views_with_room))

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
        is_delicate = self.settings.is_vgg or has_attention(self.network.backbone.last_stage)
        return 2e-5 if self.network.last_stage_only and not is_delicate else 1e-5


def _for_solver(features: batches.Batches, classes: int) -> Iterator[tuple[Any, Any, Any]]:
    for index in range(len(features)):
        x, labels = features[index]
        if not np.isfinite(x).all():
            raise FloatingPointError(
                "The features are not finite. Check the weights, or give --precision float32."
            )
        yield x, keras.utils.to_categorical(labels, classes), np.ones(len(labels))
