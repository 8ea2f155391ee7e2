"""The model that hands `fit`'s labels to the losses that need them."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
from keras import ops

from keras_fc import jax_state, layer_tree
from keras_fc.adaptive_consistency import AdaptiveConsistency
from keras_fc.alarm import Alarm
from keras_fc.checked_trainer import CheckedTrainer
from keras_fc.feature import Feature
from keras_fc.forward_pass import ForwardPass, Targets
from keras_fc.label_consistent import LabelConsistent
from keras_fc.labels import LabelSpace
from keras_fc.loss_tracker import LossTracker
from keras_fc.numerics import Tensor
from keras_fc.outputs import ClassifierOutput
from keras_fc.stand_in import delegated, load_inner_model, refuse_custom_training
from keras_fc.stripping import strip
from keras_fc.terms import (
    KINDS,
    Strengths,
    Term,
    change_strengths,
    count_keras_penalties,
    terms_inside,
)

FORMAT_VERSION = 3


@dataclasses.dataclass
class _Step:
    """Carries the features of one training or test step from `call` to `compute_loss`."""

    model: "RegularizedModel"
    forward_pass: ForwardPass | None = None
    # While set, `losses` returns this in place of the layers' losses.
    shown_losses: list[Tensor] | None = None


_step: contextvars.ContextVar[_Step | None] = contextvars.ContextVar("keras_fc_step", default=None)


@keras.saving.register_keras_serializable(package="keras_fc")
class RegularizedModel(CheckedTrainer):
    """Stands in for a model, and hands the labels of `fit` to its `LabelConsistent` layers.

    It has the inputs, outputs, layers, dtype policy, preprocessor and export of `model`, and
    trains that model's own weights. `History` and `return_dict=True` also hold `task_loss`,
    `contraction_loss`, `consistency_loss` and the recipe's `consistency_strength`, each where it
    is in use.

    In a loop of your own, call `model(x, labels=y, training=True)` and add `model.losses`.

    Args:
        model: A Sequential, Functional or subclassed model, kept as `.model`. It must not
            override `train_step`, `compute_loss` or their like.
        output: The name or position of the classifier's output, where there are several.
        terms: The losses that `keras_fc.regularize` puts on the model from outside.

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

    output = delegated("output")
    outputs = delegated("outputs")
    output_names = delegated("output_names")
    output_shape = delegated("output_shape")

    def __init__(
        self,
        model: keras.Model,
        output: str | int | None = None,
        *,
        terms: Sequence[Term] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(model, **kwargs)
        refuse_wrapped(model)
        refuse_custom_training(model)
        self._output = output
        self._attached_layers = [term.loss for term in terms]
        self._trackers = {kind: LossTracker(f"{kind}_loss") for kind in ("task", *KINDS)}
        if any(term.is_recipe for term in terms):
            self._trackers["strength"] = LossTracker("consistency_strength")
        self._plan = _Plan(tuple(terms))
        self._refresh()

    @property
    def terms(self) -> tuple[Term, ...]:
        """Each loss in use, with the feature that it acts on."""
        return (*self._plan.attached, *terms_inside(self.model))

    @property
    def classifier_output(self) -> str | int | None:
        """The `output` that the model was made with."""
        return self._output

    def get_strengths(self) -> dict[str, dict[str, float]]:
        """Returns the strengths in use, such as `{"contraction": {"fc2": 0.01}}`."""
        jax_state.sync(self)
        strengths: dict[str, dict[str, float]] = {}
        for term in self.terms:
            strengths.setdefault(term.kind, {})[term.name] = term.loss.strength
        return strengths

    def set_strengths(self, contraction: Strengths = None, consistency: Strengths = None) -> None:
        """Changes strengths from the next step on, also from a callback.

        Each argument is one strength for all layers of its kind, or a dict by layer name.
        """
        jax_state.sync(self)
        change_strengths(self.terms, {"contraction": contraction, "consistency": consistency})

    def _refresh(self) -> None:
        terms = self.terms
        if terms != self._plan.terms:
            self._drop_compiled_steps()
        self._plan.terms = terms
        needs_labels = any(term.kind == "consistency" for term in terms)
        if needs_labels or self._output is not None:
            self._plan.output = ClassifierOutput.of(self.model, self._output)

    def _targets(self, labels: Any, sample_weight: Any) -> Targets:
        if not any(term.kind == "consistency" for term in self._plan.terms):
            return Targets()
        return self._plan.output.targets(labels, sample_weight, self.loss)

    def _label_spaces(self) -> set[LabelSpace]:
        ignore_class = self._targets(None, None).ignore_class
        layers = [term.loss for term in self._plan.terms]
        return {
            layer.label_space(ignore_class)
            for layer in layers
            if isinstance(layer, LabelConsistent)
        }

    def _classifier_labels(self, y: Any) -> Any:
        return self._plan.output.pick(y)

    def call(
        self, inputs: Any, labels: Any = None, sample_weight: Any = None, training: Any = None
    ) -> Any:
        forward = functools.partial(self.model, inputs, training=training)
        step = self._own_step()
        if not self.model.built:
            self.model(inputs, training=False)  # Layers may come into being here.
            self._plan.terms = self.terms
        if step is None and labels is None and not training:
            return forward()
        if step is None:
            self._refresh()

        forward_pass = ForwardPass(self._plan.terms, bool(training))
        if training and not self._plan.frozen_checked:
            outputs = forward_pass.run_checking_frozen(forward, self.model)
            self._plan.frozen_checked = True
        else:
            outputs = forward_pass.run(forward)
        if step is None:
            for loss in forward_pass.losses(self._targets(labels, sample_weight)).values():
                self.add_loss(loss)
        else:
            step.forward_pass = forward_pass
        return outputs

    def _own_step(self) -> _Step | None:
        step = _step.get()
        return step if step is not None and step.model is self else None

    @contextlib.contextmanager
    def _stepping(self) -> Iterator[None]:
        token = _step.set(_Step(self))
        try:
            yield
        finally:
            _step.reset(token)

    def train_step(self, *args: Any) -> Any:
        with self._stepping():
            return super().train_step(*args)

    def test_step(self, *args: Any) -> Any:
        with self._stepping():
            return super().test_step(*args)

    def predict_step(self, *args: Any) -> Any:
        # In eager PyTorch, even the call of a wrapper takes time.
        is_direct = keras.backend.backend() == "torch"
        return self.model.predict_step(*args) if is_direct else super().predict_step(*args)

    def make_train_function(self, force: bool = False) -> None:
        if force or self.train_function is None:
            self._plan.frozen_checked = False
        super().make_train_function(force)

    @property
    def losses(self) -> list[Tensor]:
        step = self._own_step()
        return super().losses if step is None or step.shown_losses is None else step.shown_losses

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        step = self._own_step()
        if step is None or step.forward_pass is None:
            return super().compute_loss(x, y, y_pred, sample_weight, training)

        others = [ops.sum(loss) for loss in self.losses]
        if self.loss is None and len(others) <= count_keras_penalties(self.model):
            raise ValueError(
                "`compile` needs a `loss`, or the head would stay untrained. To train the feature "
                "by label consistency alone, use `stop_task_gradient=True`. Received: loss=None"
            )
        # The terms join here, as `add_loss` is wrong beside synchronized BatchNormalization.
        losses = step.forward_pass.losses(self._targets(y, sample_weight))
        # Without the layers' losses Keras returns the task's; a zero says that they exist.
        step.shown_losses = [ops.zeros(())] if others else []
        try:
            task = super().compute_loss(x, y, y_pred, sample_weight, training)
        finally:
            step.shown_losses = None

        # On TensorFlow, gradients are summed over replicas and Keras has divided the task loss.
        strategy = getattr(self, "distribute_strategy", None)
        replicas = 1 if strategy is None else strategy.num_replicas_in_sync
        batch_size = ops.shape(next(t for t in keras.tree.flatten(x) if t is not None))[0]
        for kind, loss in {"task": task * replicas, **losses}.items():
            self._trackers[kind].update_state(loss, batch_size)
        for term in self._plan.attached:
            if isinstance(term.loss, AdaptiveConsistency) and training:
                self._trackers["strength"].update_state(term.loss.last_strength(), batch_size)
        extra = [ops.cast(loss, task.dtype) for loss in (*losses.values(), *others)]
        return task + sum(extra[1:], extra[0]) / replicas if extra else task

    def _trackers_in_use(self) -> list[keras.Metric]:
        kinds = {"task", "strength", *(term.kind for term in self._plan.terms)}
        return [tracker for kind, tracker in self._trackers.items() if kind in kinds]

    @property
    def metrics(self) -> list[keras.Metric]:
        trackers = {id(tracker) for tracker in self._trackers.values()}
        metrics = [metric for metric in super().metrics if id(metric) not in trackers]
        # Straight after the total loss, where `_as_model_reports` finds them.
        return [*metrics[:1], *self._trackers_in_use(), *metrics[1:]]

    @property
    def metrics_names(self) -> list[str]:
        hidden = {id(tracker) for tracker in self._trackers.values()}
        return [m.name for m in self.metrics if id(m) not in hidden and not isinstance(m, Alarm)]

    def _as_model_reports(self, results: Any) -> Any:
        if not isinstance(results, list):
            return results
        results = [results[0], *results[1 + len(self._trackers_in_use()) :]]
        return results if len(results) > 1 else results[0]

    def get_layer(self, name: str | None = None, index: int | None = None) -> keras.Layer:
        """Returns a layer of the inner model."""
        return self.model.get_layer(name=name, index=index)

    def summary(self, *args: Any, print_fn: Callable | None = None, **kwargs: Any) -> None:
        """Prints the inner model's summary, and a line for each loss in use."""
        self.model.summary(*args, print_fn=print_fn, **kwargs)
        for term in self.terms:
            (print_fn or print)(f" {term.describe()}")

    def export(self, *args: Any, **kwargs: Any) -> Any:
        """Exports the inner model as `keras.Model.export` does, with no weight of the losses."""
        has_own_weights = any(term.kind == "consistency" for term in terms_inside(self.model))
        return (strip(self) if has_own_weights else self.model).export(*args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        terms = [
            {**term.feature.get_config(), "loss": keras.saving.serialize_keras_object(term.loss)}
            for term in self._plan.attached
        ]
        config = {"format_version": FORMAT_VERSION, "output": self._output, "terms": terms}
        return {**super().get_config(), **config}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "RegularizedModel":
        config = dict(config)
        if (version := config.pop("format_version")) > FORMAT_VERSION:
            raise ValueError(
                f"This keras_fc reads saved models up to format {FORMAT_VERSION}; upgrade it. "
                f"Received: format_version={version}"
            )
        model = load_inner_model(config.pop("model"), custom_objects)
        terms = [
            Term(
                Feature.from_config(term, model),
                keras.layers.deserialize(term["loss"], custom_objects),
            )
            for term in config.pop("terms")
        ]
        return cls(model, terms=terms, **config)


@dataclasses.dataclass
class _Plan:
    """What the steps work from. A plain object, so that Keras does not track the layers twice."""

    attached: tuple[Term, ...]
    terms: tuple[Term, ...] = ()
    output: ClassifierOutput = dataclasses.field(default_factory=ClassifierOutput)
    frozen_checked: bool = False


def refuse_wrapped(model: keras.Model) -> None:
    """Raises if `model` is or holds a `RegularizedModel`, whose losses would count twice."""
    for route in layer_tree.walk(model):
        if isinstance(route[-1], RegularizedModel):
            raise ValueError(
                "The model is regularized already. Pass its `.model`, and ask for all losses in "
                f"one call. Received: the `RegularizedModel` {route[-1].name!r}"
            )
