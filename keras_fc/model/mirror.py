"""A wrapper that has the layers, attributes, plot and weight files of the model inside it."""

import functools
from collections.abc import Callable
from typing import Any

import keras

from keras_fc.model import saving
from keras_fc.model.stand_in import StandIn, delegated

# What `compile` and `fit` leave on a model is no part of its network.
_TRAINER_STATE = {
    *("compiled_loss", "compiled_metrics", "history", "loss", "optimizer"),
    *("stop_evaluating", "stop_predicting", "stop_training"),
    *("predict_function", "test_function", "train_function"),
}

_NO_LEGACY_FILES = (
    "A regularized model can't be saved in the legacy HDF5 format. Use a `.keras` file, "
    "`save_weights`, or `keras_fc.strip(model).save`."
)


class GraphView:
    """Shows a wrapper to `plot_model` and `clone_model` as the graph of its `model`.

    They take only what `isinstance` calls a Functional model, and read these private names.
    """

    model: keras.Model

    def around(self, model: keras.Model) -> keras.Model:
        """Returns a new wrapper like this one, for a clone of `model`."""
        raise NotImplementedError

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        cls: Any = type(self)
        is_graph = getattr(getattr(self, "model", None), "outputs", None)
        return _as_functional(cls) if is_graph else cls

    @property
    def input(self) -> Any:
        """The input of `model`, which a Sequential one has only in a list."""
        is_listed = isinstance(self.model, keras.Sequential) and self.model.built
        return self.model.inputs[0] if is_listed else super().input  # type: ignore[misc]

    @property
    def _nodes(self) -> Any:
        return self._graph()._nodes

    @property
    def _operations(self) -> list[keras.Operation]:
        return self._graph().operations

    def _graph(self) -> keras.Function:
        if isinstance(self.model, keras.Function):
            return self.model
        return keras.Function(self.model.inputs, self.model.outputs, name=self.model.name)

    def _run_through_graph(self, inputs: Any, operation_fn: Callable, call_fn: Any = None) -> Any:
        """Returns the finished clone, which `clone_model` hands on as the new model's outputs."""
        options = {"clone_function": operation_fn, "call_function": call_fn}
        return self.around(keras.models.clone_model(self.model, inputs, **options))


@functools.cache
def _as_functional(cls: type) -> type:
    """Returns a subclass of Functional that makes, and is saved as, a `cls`."""
    functional = next(c for c in keras.Function.__subclasses__() if issubclass(c, keras.Model))

    def new(_: type, *args: Any, **kwargs: Any) -> Any:
        return args[1] if args[1:] and isinstance(args[1], cls) else cls(*args, **kwargs)

    members = {"__module__": cls.__module__, "__new__": new, "__init__": functional.__init__}
    view = type(cls.__name__, (cls, functional), members)
    package, _, name = keras.saving.get_registered_name(cls).rpartition(">")
    for registered in (view, cls) if package else ():  # The last one is what loads.
        keras.saving.register_keras_serializable(package, name)(registered)
    return view


class Mirror(GraphView, StandIn):
    """Has the layers, attributes and methods of `model`.

    Keras finds a model's weights by walking `dir(model)`. A mirror shows that walk its model's
    attributes, so that their weight files have one layout.
    """

    output = delegated("output")
    outputs = delegated("outputs")
    output_names = delegated("output_names")
    output_shape = delegated("output_shape")
    # How Keras walks it.
    _obj_type = delegated("_obj_type")

    _hidden = frozenset({"model"})

    def __init__(self, model: keras.Model, **kwargs: Any) -> None:
        super().__init__(model, **{"name": getattr(model, "name", None), **kwargs})

    @property
    def layers(self) -> list[keras.Layer]:
        """The layers of `model`."""
        return list(self.__dict__.pop("_stored_layers", ())) or self.model.layers

    @property
    def trainable(self) -> bool:
        """Whether `model` is trainable."""
        return self.model.trainable

    @trainable.setter
    def trainable(self, value: bool) -> None:
        keras.Model.trainable.fset(self, value)

    def _is_models(self, name: str) -> bool:
        """Whether an attribute that the mirror lacks is to be looked for on `model`."""
        is_public = not name.startswith("_") and name not in _TRAINER_STATE and name != "model"
        return is_public and "_is_mirroring" in self.__dict__

    def _start_mirroring(self) -> None:
        """Call once the subclass has set all of its own attributes."""
        self.__dict__["_is_mirroring"] = True

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)  # PyTorch keeps sublayers apart.
        except AttributeError:
            if self._is_models(name):
                return getattr(self.model, name)
            raise AttributeError(f"{type(self).__name__!r} has no attribute {name!r}") from None

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name in self.__dict__ or hasattr(type(self), name)
        if not is_own and self._is_models(name) and hasattr(self.model, name):
            setattr(self.model, name, value)
        else:
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        mirrored = filter(self._is_models, dir(self.model))
        return list({*super().__dir__(), *mirrored} - self._hidden)

    def count_params(self) -> int:
        """Counts the weights of `model`."""
        return self.model.count_params()

    @property
    def compute_output_shape(self) -> Any:
        """That of `model`, which Keras passes over if it is the default one."""
        return self.model.compute_output_shape

    def set_weights(self, weights: list[Any]) -> None:
        """Takes the list of `get_weights`, or that of the plain model."""
        if len(weights) == len(self.model.weights):
            return self.model.set_weights(weights)
        return super().set_weights(weights)

    def quantize(self, *args: Any, **kwargs: Any) -> Any:
        """Quantizes `model`."""
        self.train_function = self.test_function = self.predict_function = None
        return self.model.quantize(*args, **kwargs)

    def save(self, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        """As `keras.Model.save`, but for the legacy format, which could not be read back."""
        if str(filepath).endswith((".h5", ".hdf5")):
            raise ValueError(f"{_NO_LEGACY_FILES} Received: filepath={filepath}")
        return super().save(filepath, *args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        # `keras.saving.save_model` passes `save` by, but its legacy format changes every config.
        example = keras.Sequential([keras.Layer(name="layer")], name="example").get_config()
        if "module" not in example["layers"][0]:
            raise ValueError(_NO_LEGACY_FILES)
        return super().get_config()

    def save_own_variables(self, store: Any) -> None:
        self.model.save_own_variables(store)

    def load_own_variables(self, store: Any) -> None:
        # Keras calls this first, and then asks for `layers`.
        if stored := saving.stored_layers(self, store):
            self.__dict__["_stored_layers"] = stored
        else:
            self.model.load_own_variables(store)

    def save_assets(self, dir_path: str) -> None:
        if hasattr(self.model, "save_assets"):
            self.model.save_assets(dir_path)

    def load_assets(self, dir_path: str) -> None:
        if hasattr(self.model, "load_assets") and "_stored_layers" not in self.__dict__:
            self.model.load_assets(dir_path)
