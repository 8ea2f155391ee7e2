"""Running every method on every split."""

import os
from collections.abc import Mapping
from typing import Any

import keras
from tqdm import tqdm

from keras_fc.comparing import training
from keras_fc.comparing.callbacks import fresh_callbacks
from keras_fc.comparing.describing import describe, describe_start, digest
from keras_fc.comparing.methods import Method
from keras_fc.comparing.model_source import ModelSource
from keras_fc.comparing.plan import Plan
from keras_fc.comparing.samples import Samples
from keras_fc.comparing.seeding import private_seeds
from keras_fc.comparing.storing import Store


class Study:
    """The runs of a comparison, a method at a time, so that only one model is in memory.

    Attributes:
        plan: The data and its splits.
        runs: Each method's finished runs, in the order of the splits.
        skipped: Why each method that was left out does not suit the model.
    """

    def __init__(
        self,
        models: ModelSource,
        methods: Mapping[str, Method],
        plan: Plan,
        fit_arguments: Mapping[str, Any],
        verbose: bool,
    ) -> None:
        self.plan = plan
        self.runs: dict[str, list[training.Run]] = {name: [] for name in methods}
        self.skipped: dict[str, str] = {}
        self._models, self._methods = models, dict(methods)
        self._arguments, self._verbose = fit_arguments, verbose
        self._stores: dict[str, Store] = {}
        self._errors: dict[str, str] = {}

    @private_seeds()
    def prepare(self, directory: str | os.PathLike | None, skip_unfit: bool) -> None:
        """Makes each method's model once, so that faults show before any training.

        Args:
            directory: Where to find earlier runs, and keep new ones.
            skip_unfit: Whether to leave out a method that refuses this model, and go on.
        """
        seed = self.plan.splits[0].seed
        setting = None if directory is None else self._describe_setting()
        model = self._models.fresh(next(iter(self._methods.values())), seed)
        for name, method in list(self._methods.items()):
            try:
                model = self._models.fresh(method, seed, unlike=model)
            except ValueError as error:
                if not skip_unfit or name == next(iter(self._methods)):
                    raise
                self.skipped[name] = str(error)
                del self._methods[name], self.runs[name]
                continue
            if outputs := getattr(model, "outputs", None):
                training.check_outputs(outputs, self.plan)
            if directory is not None:
                key = digest([setting, name, describe(method), describe_start(model)])
                self._stores[name] = Store(directory, key)
                self.runs[name] = self._stores[name].load()[: len(self.plan.splits)]
            self._models.collect()

    @private_seeds()
    def run(self) -> None:
        """Trains what is left. Once a run has finished, neither Ctrl-C nor an error is raised."""
        epochs = self._arguments.get("epochs", 1) - self._arguments.get("initial_epoch", 0)
        total = epochs * sum(map(self._runs_left, self._methods))
        progress = tqdm(
            total=total,
            disable=not (self._verbose and total),
            bar_format="{desc}{percentage:3.0f}%|{bar}| {elapsed} spent, {remaining} left",
            mininterval=1,
            smoothing=0,  # A method's first epoch compiles, so recent epochs mislead.
        )
        try:
            for name in self._methods:
                self._run_method(name, progress, epochs)
        except KeyboardInterrupt:
            if not any(self.runs.values()):
                raise
        finally:
            progress.close()
            self._models.release()

    @private_seeds()
    def fit_whole(self, name: str, overrides: Mapping[str, Any]) -> keras.Model:
        model = self._models.fresh(self._methods[name], self.plan.whole.seed)
        training.fit(model, self.plan, self.plan.whole, {**self._arguments, **overrides})
        return model

    def failures(self) -> dict[str, str]:
        """Returns what became of each method that has no score."""
        found, total = {}, len(self.plan.splits)
        for name, runs in self.runs.items():
            if name in self._errors:
                found[name] = self._errors[name]
            elif self._has_diverged(name):
                are_finite = self.plan.arrays.are_finite() and self.plan.scoring.are_finite()
                cause = "" if are_finite else "; the inputs hold NaN or infinity"
                found[name] = f"diverged in run {len(runs)} of {total}{cause}"
            elif len(runs) < total:
                found[name] = f"interrupted after {len(runs)} of {total} runs"
        return found

    def _run_method(self, name: str, progress: tqdm, epochs: int) -> None:
        end = progress.n + epochs * self._runs_left(name)
        runs, splits = self.runs[name], self.plan.splits
        while self._runs_left(name):
            progress.set_description(f"{name}, run {len(runs) + 1} of {len(splits)}")
            split, end_of_run = splits[len(runs)], progress.n + epochs
            try:
                model = self._models.ready(self._methods[name], split.seed)
                run = training.run(model, self.plan, split, self._arguments, progress.update)
                del model
            except Exception as error:
                if not any(self.runs.values()):
                    raise
                self._errors[name] = f"failed with {type(error).__name__}: {error}"
                break
            if name in self._stores:
                self._stores[name].save(len(runs), run)
            runs.append(run)
            progress.update(end_of_run - progress.n)  # Early stopping leaves epochs over.
        progress.update(end - progress.n)
        self._models.release()

    def _has_diverged(self, name: str) -> bool:
        return any(run.probabilities is None for run in self.runs[name])

    def _runs_left(self, name: str) -> int:
        is_out = name in self._errors or self._has_diverged(name)
        return 0 if is_out else len(self.plan.splits) - len(self.runs[name])

    def _describe_setting(self) -> Any:
        plan = self.plan
        callbacks = fresh_callbacks(self._arguments.get("callbacks"))
        arguments = dict(sorted({**self._arguments, "callbacks": callbacks}.items()))
        data = plan.training if isinstance(plan.training, Samples) else plan.training.describe()
        scoring = None if plan.has_folds else plan.scoring
        return [describe(part) for part in (data, scoring, plan.splits, arguments)]
