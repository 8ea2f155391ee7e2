"""The results of finished runs: a file for each workload, and a line of JSON for each run."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.methods import Method

Record = dict[str, Any]

FOLDER = Path(__file__).parent / "records"


class Run(NamedTuple):
    workload: str
    method: Method
    seed: int
    steps: int


def read(folder: Path) -> dict[Run, Record]:
    """Returns every run's record. A later line replaces an earlier one."""
    records = {}
    for path in sorted(folder.glob("*.jsonl")):
        for line in filter(str.strip, path.read_text(encoding="utf-8-sig").splitlines()):
            record = json.loads(line)
            method = Method.parse(record["method"])
            records[Run(path.stem, method, record["seed"], record["steps"])] = record
    return records


def append(folder: Path, run: Run, results: Record) -> Record:
    """Stores a record in one write, so that several processes can share the folder."""
    record = {"method": str(run.method), "seed": run.seed, "steps": run.steps}
    record |= {k: _rounded(v) if isinstance(v, float) else v for k, v in results.items()}
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / f"{run.workload}.jsonl", "a", encoding="utf-8") as file:
        file.write(json.dumps(record) + "\n")
    return record


def _rounded(value: float) -> float | None:
    return float(f"{value:.5g}") if math.isfinite(value) else None  # JSON has no NaN.
