"""Measurements that aren't training runs, such as times: a file of JSON lines for each kind."""

import json
from pathlib import Path

import keras

from benchmarks.records import Record
from keras_fc import vision

FOLDER = Path(__file__).parent / "measured"


def latest(kind: str, *fields: str) -> list[Record]:
    """Returns the last record for each value of `fields`."""
    path = FOLDER / f"{kind}.jsonl"
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    return list({tuple(map(r.get, fields)): r for r in map(json.loads, lines)}.values())


def append(kind: str, record: Record) -> None:
    device = "gpu" if vision.has_gpu() else "cpu"
    setting = {"keras": keras.version(), "backend": keras.backend.backend(), "device": device}
    line = json.dumps(record | setting)
    with open(FOLDER / f"{kind}.jsonl", "a", encoding="utf-8") as file:
        print(line, file=file)
    print(line, flush=True)
