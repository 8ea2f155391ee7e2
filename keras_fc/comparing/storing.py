"""Finished runs on disk."""

import os
from pathlib import Path

import numpy as np

from keras_fc.comparing.training import Run


class Store:
    """The runs of one method, in a folder that is named after all that decides them."""

    def __init__(self, directory: str | os.PathLike, key: str) -> None:
        self._folder = Path(directory).expanduser() / key
        self._folder.mkdir(parents=True, exist_ok=True)

    def load(self) -> list[Run]:
        runs: list[Run] = []
        while (path := self._path(len(runs))).exists():
            with np.load(path) as file:
                runs.append(Run(file.get("probabilities"), float(file["seconds"])))
        return runs

    def save(self, index: int, run: Run) -> None:
        # Under another name until it is whole, so that a killed process leaves no broken run.
        partial = self._folder / f"partial_{os.getpid()}.npz"
        np.savez(partial, **{name: value for name, value in vars(run).items() if value is not None})
        partial.replace(self._path(index))

    def _path(self, index: int) -> Path:
        return self._folder / f"run_{index}.npz"
