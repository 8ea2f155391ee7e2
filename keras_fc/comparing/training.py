"""One run: training a model on a split, and its answers for the samples that it has not seen."""

import dataclasses
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_fc.comparing import scoring
from keras_fc.comparing.callbacks import Watch, fresh_callbacks
from keras_fc.comparing.plan import Plan, Split

_KERAS_BATCH_SIZE = 32


@dataclasses.dataclass(frozen=True)
class Run:
    """What is kept of a run.

    Attributes:
        probabilities: A row for each scored sample, or `None` if training diverged.
        seconds: The wall time of `fit`.
    """

    probabilities: np.ndarray | None
    seconds: float


def run(
    model: keras.Model,
    plan: Plan,
    split: Split,
    arguments: Mapping[str, Any],
    on_epoch: Callable[[], object] = lambda: None,
) -> Run:
    watch = Watch(on_epoch)
    start = time.perf_counter()
    fit(model, plan, split, arguments, [watch])
    seconds = time.perf_counter() - start
    if watch.has_diverged():
        return Run(None, seconds)
    batch_size = arguments.get("validation_batch_size") or arguments.get("batch_size")
    outputs = _predict(model, plan, split.scored, batch_size or _KERAS_BATCH_SIZE)
    if not np.isfinite(outputs).all():
        return Run(None, seconds)
    return Run(scoring.to_probabilities(outputs, _are_logits(model, outputs)), seconds)


def fit(
    model: keras.Model,
    plan: Plan,
    split: Split,
    arguments: Mapping[str, Any],
    own_callbacks: Sequence[keras.callbacks.Callback] = (),
) -> None:
    # Seeded again, so that the order of the data does not depend on what a method has drawn.
    keras.utils.set_random_seed(split.seed + 2)
    # And once more, since on PyTorch a model's first `fit` draws numbers before it trains.
    seeding = keras.callbacks.LambdaCallback(
        on_train_begin=lambda logs: keras.utils.set_random_seed(split.seed + 3)
    )
    callbacks = [seeding, *fresh_callbacks(arguments.get("callbacks")), *own_callbacks]
    data = plan.fit_data(split, shuffle=arguments.get("shuffle", True) is True)
    model.fit(**{"verbose": 0, **data, **arguments, "callbacks": callbacks})


def check_outputs(outputs: Any, plan: Plan) -> None:
    """Raises unless a model's outputs, real or symbolic, can be scored against the labels."""
    shapes = [tuple(output.shape) for output in keras.tree.flatten(outputs)]
    if len(shapes) != 1 or len(shapes[0]) != 2:
        raise ValueError(
            "`compare` scores a classifier with one output, of shape (batch, classes) or "
            f"(batch, 1). Received: outputs of shapes {shapes}"
        )
    if (width := shapes[0][1]) is not None and max(width, 2) < plan.num_classes:
        hint = " If your classes are counted from 1, subtract 1." * (0 not in plan.arrays.labels)
        raise ValueError(
            f"The labels need a model with {plan.num_classes} outputs.{hint} "
            f"Received: a model with {width}"
        )


def _predict(model: keras.Model, plan: Plan, rows: np.ndarray, batch_size: int) -> np.ndarray:
    # The last batch is filled up from the first, so that one compiled step serves every fold.
    batch_size = min(batch_size, len(plan.scoring))
    batches = np.resize(rows, (-(-len(rows) // batch_size), batch_size))
    outputs = [model.predict_on_batch(plan.scoring.inputs(batch)) for batch in batches]
    check_outputs(outputs[0], plan)
    return np.concatenate(keras.tree.flatten(outputs))[: len(rows)].astype("float64")


def _are_logits(model: keras.Model, outputs: np.ndarray) -> bool:
    says_so = any(getattr(loss, "from_logits", False) for loss in keras.tree.flatten(model.loss))
    return says_so or outputs.min() < 0 or outputs.max() > 1
