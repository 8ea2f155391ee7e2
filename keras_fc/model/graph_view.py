"""Shows a wrapper to `plot_model` as the graph of layers that its model is.

Keras draws only what `isinstance` takes for a Functional model, and offers no other way in. So
this file alone answers to the private names that it then reads, in drawing and in cloning.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras


class GraphView:
    """A mixin for a model that keeps another as `model`."""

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
