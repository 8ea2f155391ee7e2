"""The results of finished runs: a file for each workload, and a line of JSON for each run."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.methods import Method

Record = dict[str, Any]

FOLDER = Path(__file__).parent / "records"


class Run(NamedTuple):
    workload: str
    method: Method
    seed: int
    steps: int
    key: str = ""


def read(folder: Path, workload: str = "*") -> dict[Run, Record]:
    """Returns every run's record. A later line replaces an earlier one."""
    records = {}
    for path in sorted(folder.glob(f"{workload}.jsonl")):
        for line in filter(str.strip, path.read_text(encoding="utf-8-sig").splitlines()):
            record = json.loads(line)
            method = Method.parse(record["method"])
            run = Run(path.stem, method, record["seed"], record["steps"], record.get("key", ""))
            records[run] = record
    return records


def append(folder: Path, run: Run, results: Record) -> Record:
    """Stores a record in one write, so that several processes can share the folder."""
    record = {"method": str(run.method), "seed": run.seed, "steps": run.steps, "key": run.key}
    record |= {k: _rounded(v) if isinstance(v, float) else v for k, v in results.items()}
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / f"{run.workload}.jsonl", "a", encoding="utf-8") as file:
        file.write(json.dumps(record, separators=(",", ":")) + "\n")
    return record


def values(done: list[Record], score: str) -> np.ndarray:
    """Returns a score of each record, as the mean over the classes where it has one for each."""
    return np.array([np.inf if r[score] is None else np.mean(r[score]) for r in done])


def _rounded(value: float) -> float | None:
    return float(f"{value:.5g}") if math.isfinite(value) else None  # JSON has no NaN.
