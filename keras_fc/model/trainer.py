"""The steps of a model with parts, and the methods that run them."""

import contextvars
import dataclasses
import inspect
import math
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_fc.data.run import Run
from keras_fc.data.training_data import TrainingData
from keras_fc.model.fit_events import FitEvents
from keras_fc.model.forward_pass import ForwardPass
from keras_fc.model.label_guard import labels_of
from keras_fc.model.mirror import Mirror
from keras_fc.model.plan import Plan
from keras_fc.model.stand_in import preprocessed
from keras_fc.numerics import Tensor, as_loss, cast
from keras_fc.parts.inside import count_keras_penalties

# In eager PyTorch, even the call of a wrapper takes time.
_IS_EAGER = keras.backend.backend() == "torch"


@dataclasses.dataclass
class _Step:
    """Carries the features of one training or test step from `call` to `compute_loss`."""

    model: "PartTrainer"
    forward_pass: ForwardPass | None = None
    hides_losses: bool = False


_step: contextvars.ContextVar[_Step | None] = contextvars.ContextVar("keras_fc_step", default=None)


class PartTrainer(Mirror):
    """Runs the inner model in `call`, and adds the parts' losses in `compute_loss`.

    So no back end needs a training step of its own.
    """

    _plan: Plan
    train_function: Any
    test_function: Any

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
            step.forward_pass = ForwardPass(plan.active, bool(training), has_labels=True)
            return step.forward_pass.run(self.model, plan.survey, inputs)

        forward_pass = ForwardPass(plan.refreshed().active, training, labels is not None)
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
            data = TrainingData(**options)
            verbose, epochs = options.get("verbose", "auto"), options.get("epochs", 1)
            events = FitEvents(plan, Run(self, self.model, plan.task, data, epochs, verbose), data)
            with events.leading(options.get("callbacks")) as callbacks:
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


def _arguments(method: str, args: Any, kwargs: Any) -> dict[str, Any]:
    """Returns the arguments of a call of `keras.Model`'s method, by name."""
    bound = inspect.signature(getattr(keras.Model, method)).bind(None, *args, **kwargs).arguments
    del bound["self"]
    return {**bound.pop("kwargs", {}), **bound}
