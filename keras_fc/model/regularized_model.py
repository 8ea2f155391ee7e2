"""The model that trains another with parts."""

import contextvars
import dataclasses
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
from keras import ops

from keras_fc import jax_state
from keras_fc.features import layer_tree
from keras_fc.features.feature import Feature
from keras_fc.model import migration
from keras_fc.model.fit_events import FitEvents
from keras_fc.model.forward_pass import ForwardPass
from keras_fc.model.label_guard import labels_of
from keras_fc.model.mirror import Mirror
from keras_fc.model.part_store import PartStore
from keras_fc.model.plan import Plan, attach
from keras_fc.model.run import Run
from keras_fc.model.stand_in import load_inner_model, preprocessed, refuse_custom_training
from keras_fc.model.strengths import get_strengths, set_strengths
from keras_fc.model.stripping import strip
from keras_fc.model.training_data import TrainingData
from keras_fc.numerics import Tensor, as_loss, cast
from keras_fc.parts.inside import count_keras_penalties
from keras_fc.parts.part import Part

FORMAT_VERSION = 4

# In eager PyTorch, even the call of a wrapper takes time.
_IS_EAGER = keras.backend.backend() == "torch"


@dataclasses.dataclass
class _Step:
    """Carries the features of one training or test step from `call` to `compute_loss`."""

    model: "RegularizedModel"
    forward_pass: ForwardPass | None = None
    hides_losses: bool = False


_step: contextvars.ContextVar[_Step | None] = contextvars.ContextVar("keras_fc_step", default=None)


@keras.saving.register_keras_serializable(package="keras_fc")
class RegularizedModel(Mirror):
    """Stands in for a model, and hands the labels of `fit` to its parts and its own layers.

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

    _hidden = Mirror._hidden | {"_attached", "attached_parts", "parts"}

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
        return get_strengths(self.parts)

    def set_strengths(self, **strengths: float | Mapping[str, float] | None) -> None:
        """Changes strengths from the next step on, also from a callback.

        Each keyword is a part's name, with one strength for all its layers or a dict by layer.
        """
        jax_state.sync(self)
        set_strengths(self.parts, strengths)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # The inner model does all that Keras would do here, but for clearing the wrapper's losses.
        if _IS_EAGER and self._own_step() and self.built and not self._plan.has_added_losses:
            return self.call(*args, **kwargs)
        self._plan.has_added_losses = False
        return super().__call__(*args, **kwargs)

    def call(
        self,
        inputs: Any,
        labels: Any = None,
        sample_weight: Any = None,
        training: Any = None,
        **kwargs: Any,
    ) -> Any:
        step, plan = self._own_step(), self._plan
        if not self.model.built:
            self.model(inputs, training=False, **kwargs)  # Layers may come into being here.
            plan.refreshed()
        if step is None and labels is None and not training:
            return self.model(inputs, training=training, **kwargs)
        if step is not None:
            step.forward_pass = ForwardPass(plan.parts, bool(training), has_labels=True)
            return step.forward_pass.run(self.model, plan.survey, inputs)

        forward_pass = ForwardPass(plan.refreshed().parts, training, labels is not None)
        outputs = forward_pass.run(self.model, plan.survey, inputs, **kwargs)
        forward_pass.conclude(plan.task, plan.targets(labels, sample_weight, are_checked=False))
        for loss in forward_pass.losses.values():
            self.add_loss(loss)
        plan.has_added_losses = True
        return outputs

    def _own_step(self) -> _Step | None:
        step = _step.get()
        return step if step is not None and step.model is self else None

    def _stepping(self, step_function: Callable, *args: Any) -> Any:
        token = _step.set(_Step(self))
        try:
            return step_function(*args)
        finally:
            _step.reset(token)

    def train_step(self, *args: Any) -> Any:
        return self._stepping(super().train_step, *args)

    def test_step(self, *args: Any) -> Any:
        return self._stepping(super().test_step, *args)

    def predict_step(self, *args: Any) -> Any:
        return self.model.predict_step(*args) if _IS_EAGER else super().predict_step(*args)

    @property
    def losses(self) -> list[Tensor]:
        step = self._own_step()
        if step is None or not step.hides_losses:
            return super().losses
        return [] if self.loss is not None else [ops.zeros(())]  # Keras insists on some loss.

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        step, plan = self._own_step(), self._plan
        if step is None or (forward_pass := step.forward_pass) is None:
            return super().compute_loss(x, y, y_pred, sample_weight, training)

        others = [ops.sum(loss) for loss in self.losses]
        if self.loss is None and len(others) <= count_keras_penalties(self.model):
            raise ValueError(
                "`compile` needs a `loss`, or the head would stay untrained. To train the feature "
                "by label consistency alone, use `stop_task_gradient=True`. Received: loss=None"
            )
        # On TensorFlow, gradients are summed over replicas and Keras has divided the task loss.
        replicas = plan.replicas
        # The losses join here, as `add_loss` is wrong beside synchronized BatchNormalization.
        forward_pass.conclude(plan.task, plan.targets(y, sample_weight, are_checked=True), replicas)
        step.hides_losses = True
        task = super().compute_loss(x, y, y_pred, sample_weight, training)
        step.hides_losses = False

        logs = {"task_loss": as_loss(task if replicas == 1 else task * replicas)}
        losses = [*forward_pass.losses.items(), *(("", loss) for loss in others)]
        if len(task.shape) > 0:  # Unreduced: Keras trains on its sum, and logs its mean.
            entries = ops.cast(math.prod(ops.shape(task)), task.dtype)
            logs["task_loss"] = ops.mean(logs["task_loss"])
            losses = [(name, loss / entries) for name, loss in losses]
        batch_size = ops.shape(keras.tree.flatten(y_pred)[0])[0]
        plan.logs.update_state({**logs, **dict(losses), **forward_pass.reports}, batch_size)
        for _, loss in losses:
            task = task + cast(loss if replicas == 1 else loss / replicas, task.dtype)
        return task

    @property
    def metrics(self) -> list[keras.Metric]:
        return [*super().metrics, self._plan.logs]

    @property
    def metrics_names(self) -> list[str]:
        return [m.name for m in self.metrics if not type(m).__module__.startswith("keras_fc.")]

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """As `keras.Model.compile`."""
        super().compile(*args, **kwargs)
        self._plan.loss_weights = _arguments("compile", args, kwargs).get("loss_weights")
        self._plan.refreshed(force=True)

    def make_train_function(self, force: bool = False) -> None:
        if force or self.train_function is None:
            super().make_train_function(force=True)
            self.train_function = self._plan.guard.guarded(self.train_function)

    def make_test_function(self, force: bool = False) -> None:
        if force or self.test_function is None:
            super().make_test_function(force=True)
            self.test_function = self._plan.guard.guarded(self.test_function)

    @preprocessed
    def fit(self, *args: Any, **kwargs: Any) -> Any:
        """As `keras.Model.fit`."""
        options, plan = _arguments("fit", args, kwargs), self._plan.refreshed()
        with plan.guard.running(options.get("x"), options.get("y")) as observed:
            if isinstance(validation := options.get("validation_data"), list | tuple):
                plan.guard.check(labels_of(validation))
            data = TrainingData(**{"x": None, **options})
            run = Run(self, plan.task, data, options.get("verbose", "auto"))
            events = FitEvents(plan.attached, run, lambda: plan.read_logs(training=True))
            with events.leading(options.get("callbacks"), plan.loss_names) as callbacks:
                changes = {"x": observed(data.x), "validation_data": observed(validation)}
                return super().fit(**{**options, **changes, "callbacks": callbacks})

    def _run(self, method: str, training: bool, args: Any, kwargs: Any) -> Any:
        options, plan = _arguments(method, args, kwargs), self._plan.refreshed()
        x, y = options.pop("x", None), options.pop("y", None)
        with plan.guard.running(x, y) as observed:
            results = getattr(super(), method)(observed(x), y, **options)
        return {**results, **plan.read_logs(training)} if options.get("return_dict") else results

    @preprocessed
    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """As `keras.Model.evaluate`. Only `return_dict=True` includes the separate losses."""
        return self._run("evaluate", False, args, kwargs)

    @preprocessed
    def train_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        """As `keras.Model.train_on_batch`."""
        return self._run("train_on_batch", True, args, kwargs)

    @preprocessed
    def test_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        """As `keras.Model.test_on_batch`."""
        return self._run("test_on_batch", False, args, kwargs)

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
        config = migration.upgraded_config(config) if version < 4 else config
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


def _arguments(method: str, args: Any, kwargs: Any) -> dict[str, Any]:
    """Returns the arguments of a call of `keras.Model`'s method, by name."""
    bound = inspect.signature(getattr(keras.Model, method)).bind(None, *args, **kwargs).arguments
    del bound["self"]
    return {**bound.pop("kwargs", {}), **bound}


def _refuse_wrapped(model: keras.Model) -> None:
    for route in layer_tree.walk(model):
        if isinstance(route[-1], RegularizedModel):
            raise ValueError(
                "The model is regularized already. Pass its `.model`, and ask for all losses in "
                f"one call. Received: the `RegularizedModel` {route[-1].name!r}"
            )
