"""A callback that stops `fit` at the first step that is not finite, and undoes that step."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from gradcheck.adapters.tensorflow.binding.state import assign, copies_of
from gradcheck.adapters.tensorflow.binding.tape import unwrap
from gradcheck.adapters.tensorflow.private import build_for_training
from gradcheck.frameworks.discovery import reachable_state
from gradcheck.frameworks.loading import load
from gradcheck.frameworks.nests import detached, is_variable


class StopAtNonFinite(keras.callbacks.Callback):
    """Runs the model's own compiled step, one batch at a time, so a healthy run is unchanged."""

    def __init__(self) -> None:
        super().__init__()
        self.batch: Any = None
        self.step: int | None = None  # counted from 0 over the whole run
        self._variables: list[Any] = []
        self._saved: list[Any] = []

    def on_stop(self) -> None:
        """The state is that from before the step, and `batch` holds its data."""

    def on_train_begin(self, logs: Any = None) -> None:
        model, self.batch, self.step, self._count = self.model, None, None, 0
        self._own_function, self._steps = model.train_function, model.steps_per_execution
        self._own_function = getattr(self._own_function, "unwatched", self._own_function)
        self._variables = []

        def watched(iterator: Any) -> Any:
            # An exception in `fit` skips `on_train_end`, and this must not outlive that run.
            try:
                return self._execution(iterator)
            except (StopIteration, tf.errors.OutOfRangeError):
                raise
            except BaseException:
                self.on_train_end()
                raise

        watched.unwatched = self._own_function  # type: ignore[attr-defined]
        model.train_function = watched

    def on_train_end(self, logs: Any = None) -> None:
        self.model.train_function, self._saved = self._own_function, []

    def _execution(self, iterator: Iterator[Any]) -> Any:
        logs = None
        for data in itertools.islice(iterator, self._steps):
            if not self._variables:
                self._watch_variables(data)
            # Handed a plain iterator, Keras runs its step on each batch that this has.
            logs = self._own_function(iter([data]))
            losses = [value for name, value in logs.items() if "loss" in name]
            finite, now = self._look(losses)
            if not finite:
                self._stop(data)
                break
            self._saved, self._count = now, self._count + 1
        if logs is None:
            raise StopIteration
        return logs

    def _watch_variables(self, data: Any) -> None:
        model = self.model
        build_for_training(model, data)
        reached = [unwrap(v) for v in reachable_state(load("tensorflow"), model) if is_variable(v)]
        self._variables = list({id(c): c for v in reached for c in copies_of(v)}.values())
        floats = [v for v in self._variables if v.dtype.is_floating]
        # What was not finite to begin with, such as a running minimum, says nothing.
        checked = [v for v in floats if v.trainable or tf.reduce_all(tf.math.is_finite(v))]
        metrics = {id(c) for v in model.metrics_variables for c in copies_of(unwrap(v))}
        checked = [v for v in checked if id(v) not in metrics]

        @tf.function(autograph=False)
        def look(losses: list[Any]) -> tuple[Any, list[Any]]:
            sums = [tf.reduce_sum(tf.cast(t, tf.float32) * 0) for t in (*losses, *checked)]
            return tf.math.is_finite(tf.add_n([0.0, *sums])), [v.value() for v in self._variables]

        self._look, self._saved = look, [variable.value() for variable in self._variables]

    def _stop(self, data: Any) -> None:
        for variable, value in zip(self._variables, self._saved, strict=True):
            assign(variable, value)
        strategy, self.step = self.model.distribute_strategy, self._count

        def whole(part: Any) -> Any:
            spread = isinstance(part, tf.distribute.DistributedValues)
            return strategy.gather(part, 0) if spread else part

        self.batch = detached(tf.nest.map_structure(whole, data))
        self.model.stop_training = True
        self.on_stop()
