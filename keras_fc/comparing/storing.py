"""Finished runs on disk: one file for each method."""

import contextlib
import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_fc.comparing.cross_validation import CrossValidation
from keras_fc.comparing.training import RunResult, checksum, fresh_callbacks

_SCALARS = ("seconds", "start", "steps")


def settings_checksum(data: CrossValidation, arguments: Mapping[str, Any]) -> str:
    """Covers the data, the folds and plain arguments. Only `is_repeat` can notice new code."""
    parts = [data.samples, data.test_samples, *data.folds]
    arrays = keras.tree.flatten([list(vars(part).values()) for part in parts])
    settings = [arguments, *map(vars, fresh_callbacks(arguments.get("callbacks")))]
    plain = [{k: v for k, v in s.items() if isinstance(v, int | float | str)} for s in settings]
    return checksum([keras.backend.backend(), str([sorted(s.items()) for s in plain]), *arrays])


def is_repeat(run: RunResult, stored: RunResult) -> bool:
    """Whether two runs have the same start, length and, but for rounding, the same predictions."""
    return (run.start, run.steps) == (stored.start, stored.steps) and np.allclose(
        run.probabilities, stored.probabilities, rtol=1e-4, atol=0, equal_nan=True
    )


def load(path: Path) -> list[RunResult]:
    """Returns the runs in a file, or none if it is missing, empty or cut short."""
    damaged = contextlib.suppress(FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile)
    with damaged, path.open("rb") as stream, np.load(stream) as file:
        rows = zip(*(file[name].tolist() for name in _SCALARS), strict=True)
        return [RunResult(file[f"arr_{index}"], *row) for index, row in enumerate(rows)]
    return []


def save(path: Path, runs: Sequence[RunResult]) -> None:
    # Under another name until it is whole, so that a killed process loses no earlier run.
    partial = path.with_suffix(f".partial_{os.getpid()}.npz")
    scalars: dict[str, Any] = {name: [getattr(run, name) for run in runs] for name in _SCALARS}
    np.savez(partial, *(run.probabilities for run in runs), **scalars)
    partial.replace(path)
