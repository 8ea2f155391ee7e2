"""Running every method on every fold."""

import contextlib
import gc
import os
import random
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path

import keras
import numpy as np

from keras_fc.comparing import storing
from keras_fc.comparing.cross_validation import CrossValidation
from keras_fc.comparing.methods import Method
from keras_fc.comparing.training import RunResult, TrainingScript, checksum

# A model is freed only when Python collects garbage, which takes longer than a small model's run.
_PARAMETERS_WORTH_COLLECTING = 1_000_000


@contextlib.contextmanager
def _private_seeds() -> Iterator[None]:
    """Undoes `set_random_seed` calls, after which a caller's loop would repeat its numbers."""
    # The back ends' generators can't be put back, so they go on from a seed of the caller's.
    next_seed = random.getrandbits(30)
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        keras.utils.set_random_seed(next_seed)
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class Experiment:
    """The runs of a comparison, one after another.

    Attributes:
        runs: Each method's finished runs, in the order of the folds.
        skipped: Why each method that was left out does not suit the model.
    """

    def __init__(
        self,
        script: TrainingScript,
        methods: Mapping[str, Method],
        data: CrossValidation,
        verbose: bool,
    ) -> None:
        self.methods, self.data = dict(methods), data
        self.runs: dict[str, list[RunResult]] = {name: [] for name in methods}
        self.skipped: dict[str, str] = {}
        self._script, self._verbose, self._is_large = script, verbose, False
        self._paths: dict[str, Path] = {}
        self._unchecked: dict[str, list[RunResult]] = {}
        self._errors: dict[str, str] = {}

    @_private_seeds()
    def check_methods(self, skip_unsuitable: bool) -> None:
        """Makes each method's model, so that faults show before any training."""
        self._script.check_arguments(self.data.training_data(self.data.final))
        # The first is made twice, to see whether `build` returns a new model each time.
        for index, name in enumerate([next(iter(self.methods)), *self.methods]):
            try:
                model = self._script.new_model(self.methods[name], self.data, seed=0)
            except ValueError as error:
                if not skip_unsuitable or index < 2:
                    raise
                self.skipped[name] = str(error)
                del self.methods[name], self.runs[name]
            self._is_large |= model.built and model.count_params() > _PARAMETERS_WORTH_COLLECTING
            self._free_memory()

    def open_directory(self, directory: str | os.PathLike, recheck: bool) -> None:
        """Loads the runs that an earlier call has stored there, and stores new ones from now on."""
        folder = Path(directory).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        settings = storing.settings_checksum(self.data, self._script.arguments)
        for name in self.methods:
            self._paths[name] = folder / f"{checksum([settings, name])}.npz"
            (self._unchecked if recheck else self.runs)[name] = storing.load(self._paths[name])

    @_private_seeds()
    def run(self) -> None:
        """Trains what is left. Once a run has finished, neither Ctrl-C nor an error is raised."""
        total = sum(map(self._runs_left, self.methods))
        progress = keras.utils.Progbar(total, verbose=int(self._verbose), unit_name="run")
        try:
            for name in self.methods:
                while self._runs_left(name):
                    self._run_next(name)
                    self._free_memory()
                    progress.update(total - sum(map(self._runs_left, self.methods)))
        except KeyboardInterrupt:
            if not any(self.runs.values()):
                raise

    @_private_seeds()
    def fit_on_all(self, name: str, /, **changes: object) -> keras.Model:
        model = self._script.new_model(self.methods[name], self.data, self.data.final.seed)
        return self._script.train(model, self.data, self.data.final, **changes)

    def failures(self) -> dict[str, str]:
        """Returns what became of each method that has no score."""
        found, total = {}, len(self.data.folds)
        for name, runs in self.runs.items():
            if name in self._errors:
                found[name] = self._errors[name]
            elif runs and runs[-1].has_diverged:
                are_finite = self.data.samples.are_finite() and self.data.test_samples.are_finite()
                cause = "" if are_finite else "; the inputs hold NaN or infinity"
                found[name] = f"diverged in run {len(runs)} of {total}{cause}"
            elif len(runs) < total:
                found[name] = f"interrupted after {len(runs)} of {total} runs"
        return found

    def _run_next(self, name: str) -> None:
        runs, stored = self.runs[name], self._unchecked.get(name, [])
        # Of stored runs the longest is repeated: it alone may have reached the last epochs.
        index = int(np.argmax([run.steps for run in stored])) if stored else len(runs)
        try:
            run = self._script.run(self.methods[name], self.data, self.data.folds[index])
        except Exception as error:
            if not any(self.runs.values()):
                raise
            self._errors[name] = f"failed with {type(error).__name__}: {error}"
            return
        self._unchecked.pop(name, None)
        if stored and storing.is_repeat(run, stored[index]):
            runs += stored
        elif stored:
            kept = self._paths[name].replace(self._paths[name].with_suffix(".old"))
            warnings.warn(
                f"The stored runs of {name!r} came out differently, so it trains again; they are "
                f"now in {kept}. If your code has not changed, its training is not repeatable, as "
                "is common on a GPU, and resuming needs `recheck=False`.",
                stacklevel=5,
            )
        if index == len(runs):
            runs.append(run)
            if name in self._paths:
                storing.save(self._paths[name], runs)

    def _runs_left(self, name: str) -> int:
        runs = self.runs[name]
        is_out = name in self._errors or (runs and runs[-1].has_diverged)
        return 0 if is_out else len(self.data.folds) - len(runs)

    def _free_memory(self) -> None:
        if self._is_large:
            gc.collect()
