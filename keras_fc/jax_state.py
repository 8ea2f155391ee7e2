"""Keeping weights safe on JAX, where `fit` takes the values out of a model while it runs."""

import inspect
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import keras

from keras_fc.numerics import Tensor


def sync(model: keras.Model) -> None:
    """Brings the model's variables up to date with a running `fit`. A no-op off JAX."""
    # Reading a callback's `model` is the one public way that every release has.
    callback = keras.callbacks.Callback()
    callback.set_model(model)
    _ = callback.model


def restore(model: keras.Model, state: Sequence[Sequence[Tensor]]) -> None:
    """Puts the state of a failed training or test step back into the model."""
    sync(model)
    groups = [model.trainable_variables, model.non_trainable_variables, model.metrics_variables]
    if len(state) > len(groups):
        groups.insert(2, model.optimizer.variables)
    for variables, values in zip(groups, state, strict=True):
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)


def rescue_running_fit() -> None:
    """Call before a layer raises in a traced step, which would leave its model with no weights.

    A layer has no reference to its model, and only the frame of `fit` holds the values.
    """
    if keras.backend.backend() != "jax":
        return
    for caller in inspect.stack(context=0):
        model, state = caller.frame.f_locals.get("self"), caller.frame.f_locals.get("state")
        if caller.function == "fit" and isinstance(model, keras.Model) and state is not None:
            # This thread's assignments would end in the step's stateless scope.
            with ThreadPoolExecutor(1) as other_thread:
                other_thread.submit(restore, model, state).result()
            return
