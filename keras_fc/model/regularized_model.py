"""The model that trains another with parts."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras

from keras_fc import jax_state
from keras_fc.features import layer_tree
from keras_fc.features.feature import Feature
from keras_fc.model import saving
from keras_fc.model.plan import Plan, attach
from keras_fc.model.saving import PartStore
from keras_fc.model.stand_in import load_inner_model, refuse_custom_training
from keras_fc.model.stripping import strip
from keras_fc.model.trainer import PartTrainer
from keras_fc.numerics import check_strength
from keras_fc.parts.part import Part

FORMAT_VERSION = 5


@keras.saving.register_keras_serializable(package="keras_fc")
class RegularizedModel(PartTrainer):
    """Wraps a model, and passes the labels of `fit` to its parts and `LabelConsistent` layers.

    It has the inputs, outputs, layers, attributes and weight files of `model`, and trains that
    model's own weights. `History` and `return_dict=True` also hold `task_loss`, and each part's
    loss under its name, such as `consistency_loss`.

    In a loop of your own, call `model(x, labels=y, training=True)` and add `model.losses`.

    Args:
        model: A Sequential, Functional or subclassed model, kept as `.model`. It must not
            override `train_step`, `compute_loss` or their like.
        output: The name or position of the classifier's output, where there are several.
        parts: The methods to put on the model from outside. See `keras_fc.regularize`.
        features: Those of each part. By default the parts find their own.

    Example:

    >>> net = keras.Sequential([
    ...     keras.layers.Dense(16, activation="relu"),
    ...     keras_fc.LabelConsistent(num_classes=3),
    ...     keras.layers.Dense(3, activation="softmax"),
    ... ])
    >>> model = keras_fc.RegularizedModel(net)
    >>> model.compile("adam", "sparse_categorical_crossentropy")
    >>> history = model.fit(np.random.rand(12, 4), np.arange(12) % 3, verbose=0)
    >>> sorted(history.history)
    ['consistency_loss', 'loss', 'task_loss']
    """

    _hidden = PartTrainer._hidden | {"_attached", "attached_parts", "parts"}

    def __init__(
        self,
        model: keras.Model,
        output: str | int | None = None,
        *,
        parts: Sequence[Part] = (),
        features: Sequence[Sequence[Feature]] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, **kwargs)
        _refuse_wrapped(model)
        refuse_custom_training(model)
        self.classifier_output = output
        self._attached = attach(parts, model, output, features)
        self._plan = Plan(self, tuple(self._attached))
        self._start_mirroring()

    @property
    def attached_parts(self) -> tuple[Part, ...]:
        """The parts that were put on the model from outside."""
        return self._plan.attached

    @property
    def parts(self) -> tuple[Part, ...]:
        """Those, and one for each regularizer of keras_fc among the model's own layers."""
        return self._plan.refreshed().parts

    @property
    def _keras_fc_parts(self) -> PartStore:
        return PartStore(self.attached_parts)  # Keras saves it under this property's name.

    def get_strengths(self) -> dict[str, dict[str, float]]:
        """Returns the strengths in use, such as `{"contraction": {"fc2": 0.01}}`."""
        jax_state.sync(self)
        return _get_strengths(self.parts)

    def set_strengths(self, **strengths: float | Mapping[str, float] | None) -> None:
        """Changes strengths from the next step on, also from a callback.

        Each keyword is a part's name, with one strength for all its layers or a dict by layer.
        """
        jax_state.sync(self)
        _set_strengths(self.parts, strengths)

    def summary(self, *args: Any, print_fn: Callable | None = None, **kwargs: Any) -> None:
        """Prints the inner model's summary, and a line for each part."""
        self.model.summary(*args, print_fn=print_fn, **kwargs)
        for part in self.parts:
            (print_fn or print)(f" {part.describe()}")

    def export(self, *args: Any, **kwargs: Any) -> Any:
        """Exports the inner model as `keras.Model.export` does, with no weight of the parts."""
        has_own_weights = any(part.weights for part in self.parts[len(self.attached_parts) :])
        return (strip(self) if has_own_weights else self.model).export(*args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "format_version": FORMAT_VERSION, **self._own_config()}

    def _own_config(self) -> dict[str, Any]:
        parts = [
            {
                "part": keras.saving.serialize_keras_object(part),
                "features": [feature.get_config() for feature in part.features],
            }
            for part in self.attached_parts
        ]
        return {"name": self.name, "output": self.classifier_output, "parts": parts}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "RegularizedModel":
        config = dict(config)
        if (version := config.pop("format_version")) > FORMAT_VERSION:
            raise ValueError(
                f"This keras_fc reads saved models up to format {FORMAT_VERSION}; upgrade it. "
                f"Received: format_version={version}"
            )
        config = saving.upgraded_config(config, version)
        return cls._from_parts(
            load_inner_model(config["model"], custom_objects), config, custom_objects
        )

    def around(self, model: keras.Model) -> "RegularizedModel":
        return self._from_parts(model, self._own_config())

    @classmethod
    def _from_parts(
        cls, model: keras.Model, config: dict[str, Any], custom_objects: Any = None
    ) -> "RegularizedModel":
        parts, features = [], []
        for entry in config["parts"]:
            unbuilt = {**entry["part"], "build_config": None}
            parts.append(keras.saving.deserialize_keras_object(unbuilt, custom_objects))
            features.append([Feature.from_config(found, model) for found in entry["features"]])
        return cls(model, config["output"], parts=parts, features=features, name=config["name"])


def _refuse_wrapped(model: keras.Model) -> None:
    for route in layer_tree.walk(model):
        if isinstance(route[-1], RegularizedModel):
            raise ValueError(
                "The model is regularized already. Pass its `.model`, and ask for all losses in "
                f"one call. Received: the `RegularizedModel` {route[-1].name!r}"
            )


def _get_strengths(parts: Sequence[Part]) -> dict[str, dict[str, float]]:
    """Returns the strengths by the parts' names, and then by their places."""
    strengths: dict[str, dict[str, float]] = {}
    for part in parts:
        if (strength := part.strength) is not None:
            strengths.setdefault(part.name, {})[part._place] = strength
    return strengths


def _set_strengths(
    parts: Sequence[Part], by_name: Mapping[str, float | Mapping[str, float] | None]
) -> None:
    """Sets all of the strengths or, if any is refused, none."""
    changes = []
    for name, strengths in by_name.items():
        if strengths is None:
            continue
        known = {p._place: p for p in parts if p.name == name and p.strength is not None}
        named = strengths if isinstance(strengths, Mapping) else dict.fromkeys(known, strengths)
        matches = {place: layer_tree.matching_paths(place, known) for place in named}
        if not known or any(len(paths) != 1 for paths in matches.values()):
            raise ValueError(
                f"`{name}` must address layers that have this loss: {list(known)}. "
                f"Received: {name}={strengths!r}"
            )
        for place, (path,) in matches.items():
            changes.append((known[path], check_strength(named[place], name)))
    # A strength that is in no weight refuses any change, so it goes first.
    for part, strength in sorted(changes, key=lambda change: change[0].strength_weight is not None):
        part.strength = strength
