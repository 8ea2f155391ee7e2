"""The tables of times, from the records of `speed`, `solver_speed` and `photo_speed`."""

from benchmarks.markdown_tables import table
from benchmarks.measurements import latest
from benchmarks.records import Record

BACK_ENDS = {"tensorflow": "TensorFlow", "jax": "JAX", "torch": "PyTorch"}
STEPS = {
    "ResNet50, the recipe": ("resnet50", "recipe", "fit"),
    "ResNet50, `contraction=`": ("resnet50", "contraction", "fit"),
    "mnistNet, the recipe": ("mnist_net", "recipe", "fit"),
    "mnistNet, `contraction=`": ("mnist_net", "contraction", "fit"),
    "mnistNet, the wrapper's `predict`": ("mnist_net", "recipe", "predict"),
    "MLP, the recipe": ("mlp", "recipe", "fit"),
    "MLP, `contraction=`": ("mlp", "contraction", "fit"),
    "MLP, the wrapper's `predict`": ("mlp", "recipe", "predict"),
    "MLP with `jit_compile`, the recipe": ("compiled_mlp", "recipe", "fit"),
    "MLP with `jit_compile`, `contraction=`": ("compiled_mlp", "contraction", "fit"),
    "MLP with `jit_compile`, `FeatureContraction`": ("compiled_mlp", "drop-in", "fit"),
}


def steps_table() -> str:
    fields = ("device", "backend", "network", "contender", "call")
    found = {
        tuple(record[name] for name in fields): record
        for record in latest("steps", *fields, "rival")
        if record["rival"] == "plain"
    }
    machines = [(device, name) for device in ("cpu", "gpu") for name in BACK_ENDS]
    machines = [machine for machine in machines if any(key[:2] == machine for key in found)]
    rows = [
        [title, *(_ratio(found.get((*machine, *step))) for machine in machines)]
        for title, step in STEPS.items()
    ]
    titles = (f"{BACK_ENDS[name]}, {device.upper()}" for device, name in machines)
    return table(["A step, over the plain model's", *titles], rows)


def _ratio(record: Record | None) -> str:
    return "{ratio:.2f} ({low:.2f}–{high:.2f})".format(**record) if record else ""


def solver_table() -> str:
    cells = ("{samples:,} × {features:,} × {classes:,}", "{cpu_seconds:.1f}", "{gibibytes:.2f} GiB")
    rows = _rows(cells, latest("solver", "samples", "features", "classes"))
    return table(["Samples × features × classes", "CPU seconds", "Peak memory"], rows)


def photo_speed_table() -> str:
    cost = "{X_cpu_seconds:.1f} CPU seconds, {X_gibibytes:.2f} GiB"
    cells = ("{count:,}", *(cost.replace("X", c) for c in ("finetune", "predict")))
    rows = _rows(cells, latest("photo_speed", "count"))
    return table(["Photos", "`finetune`", "`predict`"], rows)


def _rows(cells: tuple[str, ...], found: list[Record]) -> list[list[str]]:
    return [[cell.format(**record) for cell in cells] for record in found]


WRITERS = (steps_table, solver_table, photo_speed_table)
