"""The base of models that run another model."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import keras

_FEEDING_METHODS = (
    "fit",
    "evaluate",
    "predict",
    "train_on_batch",
    "test_on_batch",
    "predict_on_batch",
)


def check_model(model: Any) -> None:
    """Raises unless `model` is a Keras model."""
    if not isinstance(model, keras.Model):
        raise TypeError(f"`model` must be a `keras.Model`. Received: model={model!r}")


def pipeline_class(model: keras.Model) -> type | None:
    """Returns the class whose `fit` and `predict` run a KerasHub task's preprocessor."""
    classes = reversed(type(model).__mro__)
    return next((cls for cls in classes if {"preprocess_samples", "fit"} <= set(vars(cls))), None)


def preprocessed(method: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a method such as `fit`, to run the inner model's preprocessor first."""

    @functools.wraps(method)
    def feed(self: "StandIn", *args: Any, **kwargs: Any) -> Any:
        pipeline = pipeline_class(self.model)
        if pipeline is None:
            return method(self, *args, **kwargs)

        # KerasHub prepares the data and then calls `super()`. With `Sink` next in line, its
        # own code does the preparing, and `method` gets the result.
        name = method.__name__
        sink = type("Sink", (keras.Model,), {name: staticmethod(functools.partial(method, self))})
        feeder: Any = object.__new__(type("Feeder", (pipeline, sink), {}))
        vars(feeder)["preprocess_samples"] = self.model.preprocess_samples
        # KerasHub orders its positional arguments differently.
        signature = inspect.signature(getattr(keras.Model, name))
        arguments = dict(zip(list(signature.parameters)[1:], args, strict=False))
        return getattr(feeder, name)(**arguments, **kwargs)

    return feed


def delegated(name: str) -> property:
    """Returns a property that reads the inner model's."""

    def read(self: "StandIn") -> Any:
        # As a layer of another model, a stand-in has an `input` and an `output` of its own.
        if not hasattr(self.model, name) and hasattr(keras.Model, name):
            return getattr(keras.Model, name).fget(self)
        return getattr(self.model, name)

    return property(read, doc=f"The `{name}` of `model`.")


class StandIn(keras.Model):
    """Takes the inputs of `model`, with its dtype policy, preprocessor and weights."""

    predicts_as_model = True

    input = delegated("input")
    inputs = delegated("inputs")
    input_shape = delegated("input_shape")

    def __init__(self, model: keras.Model, **kwargs: Any) -> None:
        check_model(model)
        # With the inner policy, `compile` scales the loss exactly when it would for `model`.
        kwargs.setdefault("dtype", model.dtype_policy)
        super().__init__(autocast=False, **kwargs)
        self.model = model
        self.built = model.built

    def build(self, input_shape: Any) -> None:
        # Any other model builds itself when it first runs.
        if isinstance(self.model, keras.Sequential) and not self.model.built:
            self.model.build(input_shape)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        """Adds no mask: the outputs keep the ones that the inner model gave them."""

    def rematerialized_call(self, layer_call: Callable, *args: Any, **kwargs: Any) -> Callable:
        """Leaves rematerialization to the layers: a feature read inside it has no gradient."""
        return layer_call

    @preprocessed
    def predict(self, *args: Any, **kwargs: Any) -> Any:
        """As `keras.Model.predict`."""
        return super().predict(*args, **kwargs)

    @preprocessed
    def predict_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        """As `keras.Model.predict_on_batch`."""
        return super().predict_on_batch(*args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        model = keras.saving.serialize_keras_object(self.model)
        model.pop("compile_config", None)
        return {"name": self.name, "model": model}

    def get_build_config(self) -> dict[str, Any]:
        return {"built": True} if self.model.built else {}

    def build_from_config(self, config: dict[str, Any]) -> None:
        """Marks the model as built, so that its optimizer loads. The inner one builds itself."""
        self.built = True

    def compile_from_config(self, config: dict[str, Any]) -> None:
        config = _for_any_back_end(config)
        shares_optimizer = config.pop("shares_optimizer", False)
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.built:
            self.optimizer.build(self.trainable_variables)
        if shares_optimizer:  # Up to format 3, its state was then saved under the inner model.
            self.model.optimizer = self.optimizer


def _for_any_back_end(config: Any) -> Any:
    """Returns a copy in which optimizers that Keras saved on PyTorch have their public names."""
    if not isinstance(config, dict):
        return config
    config = {key: _for_any_back_end(value) for key, value in config.items()}
    if re.match(r"keras\..*\.torch\.optimizers\.", str(config.get("module"))):
        config.update(module="keras.optimizers", registered_name=None)
    return config


def load_inner_model(config: dict[str, Any], custom_objects: Any) -> keras.Model:
    """Returns the model that `StandIn.get_config` has saved, with all of its layers."""
    model = keras.saving.deserialize_keras_object(config, custom_objects=custom_objects)
    # Keras 3.16 builds later, but a layer that `build` creates may be the regularized one.
    if not model.built and config.get("build_config"):
        model.build_from_config(config["build_config"])
        model.built = True
    return model


def refuse_custom_training(model: keras.Model) -> None:
    """Raises if `model` has training logic of its own, which a stand-in would skip."""
    pipeline = pipeline_class(model) or keras.Model
    expected = dict.fromkeys(_FEEDING_METHODS, pipeline) | dict.fromkeys(
        ("train_step", "test_step", "predict_step", "compute_loss", "compute_metrics"), keras.Model
    )
    for name, base in expected.items():
        if name in vars(model) or getattr(type(model), name) is not getattr(base, name):
            raise ValueError(
                f"`RegularizedModel` would skip the model's own `{name}`. Keep your model, and use "
                "`activity_regularizer=FeatureContraction(...)` or call a `LabelConsistent` layer "
                f"with `labels=`. Received: a `{type(model).__name__}` that overrides `{name}`"
            )
