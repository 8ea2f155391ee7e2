"""A fresh model for every run, without compiling its steps anew."""

import gc
import math
from collections.abc import Callable
from typing import Any

import keras

from keras_fc.comparing.describing import describe_model
from keras_fc.comparing.methods import Method
from keras_fc.features import layer_tree

# A model dies only when Python collects garbage, which takes longer than a small model's run.
_VALUES_WORTH_COLLECTING = 25_000_000


class ModelSource:
    """Builds, regularizes and compiles models.

    Args:
        build: Returns a fresh model.
        compile: Compiles a model.
        example: A batch of inputs, for a model that is not built yet.
    """

    def __init__(
        self,
        build: Callable[[], keras.Model],
        compile: Callable[[keras.Model], object],
        example: Any,
    ) -> None:
        self._build, self._compile, self._example = build, compile, example
        self._held: keras.Model | None = None
        self._description: list[Any] = []
        self._garbage = 0

    def fresh(self, method: Method, seed: int, unlike: keras.Model | None = None) -> keras.Model:
        """Returns a new compiled model, checking that it shares no state with `unlike`."""
        keras.utils.set_random_seed(seed)
        network = _checked(self._build(), "`build`", unlike)
        if not network.built:
            network(keras.tree.map_structure(keras.ops.convert_to_tensor, self._example))
            _checked(network, "`build`", unlike)
        optimizer = getattr(network, "optimizer", None)

        # Seeded again, since a `build` that sets a seed would give all folds the same noise.
        keras.utils.set_random_seed(seed + 1)
        model = _checked(method(network), "A method", unlike)
        # A method that compiles the model itself is trying out an optimizer or a loss.
        if getattr(model, "optimizer", None) in (None, optimizer):
            self._compile(model)
        _build_optimizer(model, unlike)
        self._garbage += sum(math.prod(variable.shape) for variable in _state(model))
        return model

    def ready(self, method: Method, seed: int) -> keras.Model:
        """Returns what `fresh` would, but in the last call's model if that is built alike.

        Weights, seed generators, the optimizer's slots and its learning rate are all variables,
        and are copied over. Any other difference, such as a layer that a callback has thawed or
        a constant that `build` draws at random, costs the compiled steps.
        """
        model = self.fresh(method, seed, unlike=self._held)
        description = describe_model(model)
        if self._held is not None and description == self._description == describe_model(
            self._held
        ):
            _copy_state(model, self._held)
        else:
            self._held, self._description = model, description
        del model
        self.collect()
        return self._held

    def release(self) -> None:
        """Lets the last model go, before the next method's."""
        self._held = None
        self.collect()

    def collect(self) -> None:
        """Frees the models that nothing refers to, once they amount to something."""
        if self._garbage > _VALUES_WORTH_COLLECTING:
            gc.collect()
            self._garbage = 0


def _state(model: keras.Model) -> list[keras.Variable]:
    return [*model.variables, *model.optimizer.variables]


def _copy_state(source: keras.Model, target: keras.Model) -> None:
    for old, new in zip(_state(target), _state(source), strict=True):
        old.assign(new.value)
    # The recipe tells an untrained head by asking its initializers for their values again.
    for (*_, old), (*_, new) in zip(layer_tree.walk(target), layer_tree.walk(source), strict=True):
        for name, value in vars(new).items():
            if isinstance(value, keras.Initializer):
                setattr(old, name, value)


def _checked(model: Any, maker: str, unlike: keras.Model | None) -> keras.Model:
    if not isinstance(model, keras.Model):
        raise TypeError(f"{maker} must return a `keras.Model`. Received: {model!r}")
    # Frozen layers may be shared, since no run changes them.
    if unlike is not None and (shared := _shared(model.trainable_variables, unlike.variables)):
        raise ValueError(
            f"{maker} must return a new model on every call, or one run would go on from the "
            "training of another. Create or load every trainable layer inside it. "
            f"Received: two models that share the weight {shared[0]!r}"
        )
    return model


def _build_optimizer(model: keras.Model, unlike: keras.Model | None) -> None:
    optimizer = getattr(model, "optimizer", None)
    if optimizer is None:
        raise ValueError(
            "`compile` must call `compile` on the model that it is given, with an optimizer. "
            f"Received: a function that left the model {model.name!r} without one"
        )
    if unlike is not None and _shared(optimizer.variables, unlike.optimizer.variables):
        raise ValueError(
            "`compile` must create a new optimizer on every call, or one run would go on from "
            f"the state of another. Received: two models that share {optimizer.name!r}"
        )
    if not optimizer.built:
        optimizer.build(model.trainable_variables)


def _shared(variables: list[keras.Variable], others: list[keras.Variable]) -> list[str]:
    ids = {id(variable) for variable in others}
    return [variable.path for variable in variables if id(variable) in ids]
