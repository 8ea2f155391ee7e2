"""The layers inside a model, at any depth."""

from collections.abc import Collection, Iterator, Sequence

import keras
from keras.layers import Layer

# A layer with all that enclose it, from the model down.
type Route = tuple[Layer, ...]

LOOPS = (keras.layers.TimeDistributed, keras.layers.RNN, keras.layers.Bidirectional)


def sublayers(layer: Layer) -> list[Layer]:
    """Returns the layers directly inside `layer`."""
    # Only models have this property, but it works on any layer. A wrapper's own shows its model's.
    is_graph = issubclass(type(layer), keras.Sequential | keras.Function)
    found = layer.layers if is_graph else keras.Model.layers.fget(layer)
    return [child for child in found if not isinstance(child, keras.layers.InputLayer)]


def walk(model: Layer) -> Iterator[Route]:
    """Yields a route to `model` and to each layer in it, once each, parents first."""
    seen = set()
    pending: list[Route] = [(model,)]
    while pending:
        route = pending.pop()
        if id(route[-1]) not in seen:
            seen.add(id(route[-1]))
            yield route
            pending.extend((*route, child) for child in reversed(sublayers(route[-1])))


def path_of(route: Route) -> str:
    """Returns a name such as "backbone/fc2"."""
    return "/".join(layer.name for layer in route[1:] or route)


def matching_paths(name: str, paths: Collection[str]) -> list[str]:
    """Returns the path that is `name` or, if there is none, the paths that end in it."""
    return [name] if name in paths else [path for path in paths if path.endswith(f"/{name}")]


def enclosing_loop(route: Route) -> Layer | None:
    """Returns the layer that runs this one step by step, if there is one."""
    return next((layer for layer in route[:-1] if isinstance(layer, LOOPS)), None)


def own_weights(layer: Layer) -> list[keras.Variable]:
    """Returns the weights of `layer` that belong to none of its sublayers."""
    inherited = {id(weight) for child in sublayers(layer) for weight in child.weights}
    return [weight for weight in layer.weights if id(weight) not in inherited]


def address_of(route: Route) -> list[tuple[str, int]]:
    """Returns a route as classes and ordinals, which is how Keras files address weights.

    Names would not do: a subclassed model makes up new ones each time it is loaded.
    """
    address = []
    for parent, child in zip(route, route[1:], strict=False):
        kind = type(child).__name__
        address.append((kind, _sublayers_of_kind(parent, kind).index(child)))
    return address


def route_at(model: Layer, address: Sequence[tuple[str, int]]) -> Route:
    """The inverse of `address_of`."""
    route = [model]
    for kind, ordinal in address:
        route.append(_sublayers_of_kind(route[-1], kind)[ordinal])
    return tuple(route)


def _sublayers_of_kind(layer: Layer, kind: str) -> list[Layer]:
    return [child for child in sublayers(layer) if type(child).__name__ == kind]
