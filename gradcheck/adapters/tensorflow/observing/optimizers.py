"""The hooks on the optimizers that TensorFlow runs, eagerly or in a graph."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any
from weakref import WeakKeyDictionary

import tensorflow as tf

from gradcheck.adapters.tensorflow.binding.state import copies_of
from gradcheck.frameworks.keras.optimizers import handled_by, is_a_step_counter
from gradcheck.observing.keras import KerasHooks
from gradcheck.observing.observer import Observer


def around_v1_optimizers(around: Callable[..., Any]) -> AbstractContextManager[None]:
    return handled_by({"apply_gradients": around}, [tf.compat.v1.train.Optimizer])


class TensorFlowHooks(KerasHooks):
    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        # While a step is traced in order to see them: each optimizer, with its symbolic gradients.
        self.symbolic: list[tuple[Any, list[Any], list[Any]]] | None = None

    def is_symbolic(self) -> bool:
        return not tf.executing_eagerly()

    def replica(self) -> tuple[Hashable, int]:
        context = tf.distribute.get_replica_context()
        if context is None or context.num_replicas_in_sync == 1 or self.is_symbolic():
            return 0, 1
        return int(context.replica_id_in_sync_group), context.num_replicas_in_sync

    def traced(self, run: Any, take: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if self.symbolic is not None:
            return take(optimizer, *args, **kwargs)
        return run(optimizer, *args, **kwargs)

    def apply_gradients(self, optimizer: Any, grads_and_vars: Any, *_: Any, **__: Any) -> Any:
        if self.symbolic is None or not self.is_symbolic():
            return super().apply_gradients(optimizer, grads_and_vars)
        pairs = [(g, v) for g, v in grads_and_vars if g is not None]
        gradients = [tf.convert_to_tensor(gradient) for gradient, _ in pairs]
        self.symbolic.append((optimizer, gradients, [variable for _, variable in pairs]))
        return getattr(optimizer, "iterations", None)


class StepCounters:
    """Counts the updates that a graph makes, by its optimizers' own counters.

    It may have been traced long before, and may update on some calls only.
    """

    def __init__(self) -> None:
        self._known = WeakKeyDictionary[Any, list[Any]]()  # by graph

    def of(self, function: Any) -> list[Any]:
        if function.graph not in self._known:
            variables = (v for v in function.graph.variables if v.dtype.is_integer)
            counters = (v for v in variables if is_a_step_counter(v.name.removesuffix(":0")))
            self._known[function.graph] = [copies_of(counter)[0] for counter in counters]
        return self._known[function.graph]

    def counted(self, function: Any, run: Callable[[], Any]) -> tuple[Any, int]:
        before = [(counter, int(counter.numpy())) for counter in self.of(function)]
        result = run()
        return result, max((int(counter.numpy()) - old for counter, old in before), default=0)
