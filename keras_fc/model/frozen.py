"""Which features have trainable layers before and after them."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_fc.features import layer_tree
from keras_fc.features.feature import Feature, call_hook
from keras_fc.features.interception import Hook
from keras_fc.numerics import Tensor
from keras_fc.parts.part import Part


class FrozenSurvey:
    """Learns that from the order of calls in one forward pass, and keeps it for later ones."""

    def __init__(self) -> None:
        self.is_complete = False
        self._calls = 0
        self._calls_before: dict[Feature, int] = {}

    def around(self, hooks: list[Hook], model: keras.Model, parts: Sequence[Part]) -> list[Hook]:
        """Returns `hooks` with those that the survey needs."""
        self._calls, self._calls_before = 0, {}
        layers = [route[-1] for route in layer_tree.walk(model)]
        counts = [
            call_hook(layer, self._count)
            for layer in layers
            if not getattr(layer, "is_side_branch", False)
            and any(weight.trainable for weight in layer_tree.own_weights(layer))
        ]
        features = dict.fromkeys(feature for part in parts for feature in part.features)
        notes = [feature.changes(functools.partial(self._note, feature)) for feature in features]
        return [*counts, *hooks, *itertools.chain(*notes)]

    def trains_before(self, feature: Feature) -> bool:
        """Answers for a feature that the pass has reached."""
        return self._calls_before.setdefault(feature, self._calls) > 0

    def complete(self, parts: Sequence[Part]) -> None:
        """Lets each part object to what the pass has found."""
        for part in parts:
            for feature in filter(self._calls_before.__contains__, part.features):
                before = self._calls_before[feature]
                part.check_place(feature, before > 0, before < self._calls)
        self.is_complete = True

    def _count(self, call: Callable, *args: Any, **kwargs: Any) -> Any:
        self._calls += 1
        return call(*args, **kwargs)

    def _note(self, feature: Feature, value: Tensor) -> Tensor:
        self._calls_before[feature] = self._calls
        return value
