"""`fit` and `evaluate` that check labels before they train on them."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_fc import streams
from keras_fc.labels import LabelSpace
from keras_fc.stand_in import StandIn, preprocessed
from keras_fc.step_guard import GuardedStep, labels_of, local_arrays

_FIT = inspect.signature(keras.Model.fit)


class CheckedTrainer(StandIn):
    """Checks arrays whole before the first step, and streams batch by batch."""

    train_function: GuardedStep | None
    test_function: GuardedStep | None

    def __init__(self, model: keras.Model, **kwargs: Any) -> None:
        super().__init__(model, **kwargs)
        self._trains_on_stream = self._tests_on_stream = True

    def _refresh(self) -> None:
        """Takes note of changes to the inner model, before a run."""
        raise NotImplementedError

    def _label_spaces(self) -> set[LabelSpace]:
        """Returns what the labels must satisfy."""
        raise NotImplementedError

    def _classifier_labels(self, y: Any) -> Any:
        """Returns the part of `y` to check."""
        raise NotImplementedError

    def _as_model_reports(self, results: Any) -> Any:
        """Returns the results of `evaluate` or its like as the caller should see them."""
        raise NotImplementedError

    def _check_labels(self, y: Any, stacked: bool = False) -> None:
        spaces = self._label_spaces()
        if not spaces:
            return
        if (labels := self._classifier_labels(y)) is None:
            raise ValueError(
                "Label consistency needs labels: pass `y`, or a stream of `(x, y)` batches. "
                "Received: y=None"
            )
        for array in local_arrays(labels):
            for space in spaces:
                space.check(np.concatenate(array) if stacked else array)

    def _drop_compiled_steps(self) -> None:
        self.train_function = self.test_function = None

    def make_train_function(self, force: bool = False) -> None:
        if force or self.train_function is None:
            super().make_train_function(force=True)
            self.train_function = self._guarded(self.train_function)
        self._check_batches(self.train_function, self._trains_on_stream)

    def make_test_function(self, force: bool = False) -> None:
        if force or self.test_function is None:
            super().make_test_function(force=True)
            self.test_function = self._guarded(self.test_function)
        self._check_batches(self.test_function, self._tests_on_stream)

    def _guarded(self, step: Any) -> GuardedStep:
        # TensorFlow can't use a step again whose first trace has failed.
        return GuardedStep(self, step, on_failure=self._drop_compiled_steps)

    def _check_batches(self, step: GuardedStep, is_stream: bool) -> None:
        step.check = self._check_labels if is_stream and self._label_spaces() else None

    @contextlib.contextmanager
    def _checking(self, x: Any, y: Any) -> Iterator[Callable[[Any], Any]]:
        """Checks `y`, and blames a failed run on the labels where they are at fault.

        Yields a function to pass streams through, so that their faults are known by then.
        """
        self._refresh()
        if y is not None:
            self._check_labels(y)
        needs_labels = bool(self._label_spaces())
        # Messages only: an exception would keep TensorFlow's iterator alive, which hangs the exit.
        faults: list[str] = []

        def note_fault(batch: Any) -> Any:
            # Batches are fetched ahead of their steps, so it is too early to raise.
            try:
                self._check_labels(labels_of(batch))
            except ValueError as fault:
                faults.append(str(fault))
            return batch

        try:
            yield lambda data: streams.observed(data, note_fault) if needs_labels else data
        except Exception as error:
            unseen = needs_labels and y is None and not faults
            if unseen and (batch := streams.first_batch(x)) is not None:
                note_fault(batch)
            if faults and str(error) not in faults:
                raise ValueError(faults[0]) from error
            raise

    @preprocessed
    def fit(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As `keras.Model.fit`."""
        options = _FIT.bind(self, x, y, *args, **kwargs).arguments
        del options["self"]
        self._trains_on_stream = y is None
        with self._checking(x, y) as observed:
            validation = options.get("validation_data")
            if isinstance(validation, list | tuple):
                self._check_labels(labels_of(validation))
            options.update(x=observed(x), validation_data=observed(validation))
            return super().fit(**options)

    @preprocessed
    def evaluate(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As `keras.Model.evaluate`. Only `return_dict=True` includes the separate losses."""
        self._tests_on_stream = y is None
        with self._checking(x, y) as observed:
            return self._as_model_reports(super().evaluate(observed(x), y, *args, **kwargs))

    @preprocessed
    def train_on_batch(self, x: Any, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As `keras.Model.train_on_batch`."""
        with self._checking(x, y), self._one_batch():
            return self._as_model_reports(super().train_on_batch(x, y, *args, **kwargs))

    @preprocessed
    def test_on_batch(self, x: Any, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As `keras.Model.test_on_batch`."""
        with self._checking(x, y), self._one_batch():
            return self._as_model_reports(super().test_on_batch(x, y, *args, **kwargs))

    @contextlib.contextmanager
    def _one_batch(self) -> Iterator[None]:
        """Skips the check of each batch, and brings it back for a `fit` that is under way."""
        before = self._trains_on_stream, self._tests_on_stream
        self._trains_on_stream = self._tests_on_stream = False
        try:
            yield
        finally:
            self._trains_on_stream, self._tests_on_stream = before
            for step, is_stream in zip(
                (self.train_function, self.test_function), before, strict=True
            ):
                if step is not None:
                    self._check_batches(step, is_stream)
