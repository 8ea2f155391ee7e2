"""One run: a new model, trained by the user's code, and its predictions for unseen samples."""

import copy
import dataclasses
import hashlib
import inspect
import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import keras
import numpy as np

from keras_fc.comparing import scoring
from keras_fc.comparing.cross_validation import CrossValidation, Fold
from keras_fc.comparing.methods import Method
from keras_fc.model.regularized_model import RegularizedModel


@dataclasses.dataclass(frozen=True)
class RunResult:
    """What is kept of a run.

    Attributes:
        probabilities: A row for each test sample. All are NaN if training diverged.
        seconds: The wall time of training.
        start: A checksum of the network's weights before training.
        steps: How many steps the last optimizer took, which shows where training stopped early.
    """

    probabilities: np.ndarray
    seconds: float
    start: str
    steps: int = 0

    @property
    def has_diverged(self) -> bool:
        return bool(np.isnan(self.probabilities).any())


class TrainingScript:
    """The user's `build`, with either `train`, or `compile` and one call of `fit`."""

    def __init__(
        self, build: Callable[[], keras.Model], train: Any, compile: Any, arguments: dict[str, Any]
    ) -> None:
        self._build, self._train, self._compile = build, train, compile
        self.arguments = arguments
        # Those of all earlier models, by id, to notice when a new model has one of them.
        self._variables: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._shared: list[keras.Variable] = []

    def needs_validation_data(self) -> bool:
        if self._train and "validation_data" in inspect.signature(self._train).parameters:
            return True
        return any(
            str(getattr(callback, "monitor", "")).startswith("val_")
            and getattr(callback, "save_best_only", True)
            for callback in fresh_callbacks(self.arguments.get("callbacks"))
        )

    def check_arguments(self, names: Iterable[str]) -> None:
        """Raises unless `train` or `fit` takes the given arguments, and those with these names."""
        given = [name for name in (*self.arguments, *names) if name not in ("x", "y")]
        try:
            signature = inspect.signature(self._train or keras.Model.fit)
            signature.bind("model", "x", "y", **dict.fromkeys(given))
        except TypeError as error:
            raise TypeError(
                f"`{'train' if self._train else 'fit'}` must take the model, `x`, `y` and the "
                f"arguments that aren't `compare`'s own: {error}. Received: {given}"
            ) from None

    def new_model(self, method: Method, data: CrossValidation, seed: int) -> keras.Model:
        """Returns a model that is ready to train, and shares no trainable state with another."""
        keras.utils.set_random_seed(seed)
        network = _checked_model(self._build(), "`build`")
        if not network.built:
            example = data.test_samples.inputs(np.arange(1))
            network(keras.tree.map_structure(keras.ops.convert_to_tensor, example))
        self._refuse_shared(network, "`build`")
        optimizer = getattr(network, "optimizer", None)

        # Seeded again, since a `build` that sets a seed would give all folds the same noise.
        keras.utils.set_random_seed(seed + 1)
        model = _checked_model(method(network), "A method")
        # A method that compiles the model itself is trying out an optimizer or a loss.
        is_compiled = getattr(model, "optimizer", None) not in (None, optimizer)
        if is_compiled and self._train:
            raise ValueError(
                "With `train`, a method must not compile the model, since `train` would undo that. "
                f"Pass `compile` instead. Received: a method that compiled {model.name!r}"
            )
        if not is_compiled and self._compile:
            self._compile(model)
            self._check_optimizer(model)
        self._refuse_shared(model, "A method")
        if outputs := getattr(model, "outputs", None):
            _check_outputs(outputs, data)
        self._shared = [weight for weight in model.weights if id(weight) in self._variables]
        self._variables.update({id(weight): weight for weight in model.weights})
        return model

    def train(
        self, model: keras.Model, data: CrossValidation, fold: Fold, **changes: Any
    ) -> keras.Model:
        """Trains the model, and returns it or the one that `train` returns in its place."""
        # Seeded again, so that the order of the data does not depend on what a method has drawn.
        keras.utils.set_random_seed(fold.seed + 2)
        arguments = self.arguments | changes
        arguments = data.training_data(fold, arguments.get("shuffle", True) is True) | arguments
        if "callbacks" in arguments:
            arguments["callbacks"] = fresh_callbacks(arguments["callbacks"])
        if data.names is not None and arguments.get("class_weight"):
            arguments["class_weight"] = _by_id(arguments["class_weight"], data.names.tolist())
        if not self._train:
            model.fit(**{"verbose": 0} | arguments)
            return model
        returned = self._train(model, arguments.pop("x"), arguments.pop("y"), **arguments)
        return returned if isinstance(returned, keras.Model) else model

    def run(self, method: Method, data: CrossValidation, fold: Fold) -> RunResult:
        model = self.new_model(method, data, fold.seed)
        start, shared = _weights_checksum(model), checksum(self._shared)
        clock = time.perf_counter()
        model = self.train(model, data, fold)
        seconds = time.perf_counter() - clock
        if self._train and _weights_checksum(model) == start:
            raise ValueError(
                "`train` must train the model that it is given. "
                f"Received: a function that changed no weight of {model.name!r}"
            )
        if checksum(self._shared) != shared:
            raise ValueError(
                "Training changed a layer that all runs share. Create or load it inside `build`. "
                f"Received: shared weights such as {self._shared[0].path!r}"
            )
        size = self.arguments.get("validation_batch_size") or self.arguments.get("batch_size")
        outputs = model.predict(data.test_samples.inputs(fold.test), batch_size=size, verbose=0)
        _check_outputs(outputs, data)
        outputs = keras.tree.flatten(outputs)[0].astype("float64")
        # The outputs alone would not tell: a ReLU can turn NaN into zero.
        arrays = [outputs, *(weight.numpy() for weight in model.trainable_weights)]
        if not all(np.isfinite(array).all() for array in arrays):
            outputs = np.full_like(outputs, np.nan)
        losses = keras.tree.flatten(getattr(model, "loss", None))
        are_logits = any(getattr(loss, "from_logits", False) for loss in losses)
        are_logits = are_logits or outputs.min() < 0 or outputs.max() > 1
        steps = int(model.optimizer.iterations.numpy()) if model.compiled else 0
        return RunResult(scoring.to_probabilities(outputs, are_logits), seconds, start, steps)

    def _refuse_shared(self, model: keras.Model, maker: str) -> None:
        # Frozen layers may be shared, unless there is a `train` that could unfreeze them.
        weights = model.weights if self._train else model.trainable_weights
        if shared := [weight.path for weight in weights if id(weight) in self._variables]:
            raise ValueError(
                f"{maker} must return a new model on every call, or one run would go on from the "
                "training of another. Create or load its layers inside it. "
                f"Received: two models that share the weight {shared[0]!r}"
            )

    def _check_optimizer(self, model: keras.Model) -> None:
        optimizer = getattr(model, "optimizer", None)
        if optimizer is None or id(optimizer.iterations) in self._variables:
            raise ValueError(
                "`compile` must call `compile` on the model that it is given, with a new optimizer "
                f"each time. Received: a model with optimizer={optimizer!r}"
            )
        self._variables[id(optimizer.iterations)] = optimizer.iterations


def checksum(arrays: Iterable[Any]) -> str:
    """Returns a text that is equal for arrays or variables with equal shapes and values."""
    digest = hashlib.sha256()
    for array in (a.numpy() if isinstance(a, keras.Variable) else np.asarray(a) for a in arrays):
        digest.update(f"{array.shape} {array.dtype}".encode())
        digest.update(repr(array.tolist()).encode() if array.dtype == object else array.tobytes())
    return digest.hexdigest()[:24]


def fresh_callbacks(given: Any) -> list[keras.callbacks.Callback]:
    """Returns callbacks that know nothing of another run, from a list or a function."""
    callbacks = list(keras.tree.flatten(given() if callable(given) else given or []))
    for callback in callbacks:
        if not isinstance(callback, keras.callbacks.Callback):
            raise TypeError(
                "`callbacks` must be a list of callbacks, or a function that returns one. "
                f"Received: {callback!r}"
            )
        if isinstance(callback, keras.callbacks.BackupAndRestore):
            raise ValueError(
                "`BackupAndRestore` would start one run from the weights of another. Pass "
                "`directory` to make the comparison resumable. Received: a `BackupAndRestore`"
            )
    if callable(given):
        return callbacks
    try:  # The model of an earlier `fit` is left out of the copies.
        copies = copy.deepcopy(callbacks, {id(callback.model): None for callback in callbacks})
    except TypeError as error:
        raise TypeError(
            "Every run gets its own copy of `callbacks`, and these can't be copied. Pass a "
            f"function that returns new ones. Received: callbacks={callbacks!r}"
        ) from error
    for callback in copies:
        if callback.params is not None and hasattr(callback, "monitor_op"):
            callback.best = None  # Keras's own callbacks keep the best score of an earlier `fit`.
    return copies


def _weights_checksum(model: keras.Model) -> str:
    return checksum((model.model if isinstance(model, RegularizedModel) else model).weights)


def _checked_model(model: Any, maker: str) -> keras.Model:
    if not isinstance(model, keras.Model):
        raise TypeError(f"{maker} must return a `keras.Model`. Received: {model!r}")
    return model


def _check_outputs(outputs: Any, data: CrossValidation) -> None:
    """Raises unless a model's outputs, real or symbolic, can be scored against the labels."""
    shapes = [tuple(output.shape) for output in keras.tree.flatten(outputs)]
    if len(shapes) != 1 or len(shapes[0]) != 2:
        raise ValueError(
            "`compare` scores a classifier with one output, of shape (batch, classes) or "
            f"(batch, 1). Received: outputs of shapes {shapes}"
        )
    if (width := shapes[0][1]) is not None and max(width, 2) < data.num_classes:
        hint = " If your classes are counted from 1, subtract 1." * (0 not in data.samples.labels)
        raise ValueError(
            f"The labels need a model with {data.num_classes} outputs.{hint} "
            f"Received: a model with {width}"
        )


def _by_id(class_weight: Mapping[Any, float], names: list[str]) -> dict[int, float]:
    if not set(class_weight) <= set(names):
        raise ValueError(
            f"The keys of `class_weight` must be labels of `y`, which are {names}. "
            f"Received: class_weight={class_weight!r}"
        )
    return {names.index(name): weight for name, weight in class_weight.items()}
