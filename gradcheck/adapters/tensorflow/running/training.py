"""A TensorFlow step as it is run: eagerly, in a graph, or under a strategy."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import tensorflow as tf

from gradcheck.adapters.tensorflow import private
from gradcheck.adapters.tensorflow.binding.users_code import functions_opened
from gradcheck.adapters.tensorflow.running.updates import TensorFlowUpdates
from gradcheck.errors import UsageError
from gradcheck.frameworks.keras import models
from gradcheck.frameworks.keras.models import Batch
from gradcheck.frameworks.keras.private import sublayers
from gradcheck.frameworks.protocol import Framework
from gradcheck.frameworks.training import Training


class TensorFlowTraining(Training):
    ways = (False, True)

    def __init__(self, framework: Framework, step: Any, batch: Batch, loss: Any) -> None:
        __tracebackhide__ = True
        super().__init__(framework, step, batch, loss)
        self.strategy: Any = getattr(self.model, "distribute_strategy", None)
        self.replicas = self.strategy.num_replicas_in_sync if self.strategy else 1
        self.shards = _split(self.batch, self.replicas, self.examples or 0)
        self._graphs: dict[Any, Any] = {}

    def _new_updates(self) -> TensorFlowUpdates:
        return TensorFlowUpdates(self.framework, self.shrink)

    def _sparse(self, rows: Any, values: Any, shape: Any) -> Any:
        return tf.sparse.reorder(tf.SparseTensor(rows, values, shape))

    @contextmanager
    def prepared(self) -> Iterator[None]:
        """A model's weights belong to its strategy, and so must be made in its scope."""
        with private.on_one_device() if tf.distribute.has_strategy() else nullcontext():
            if self.replicas > 1 and not self.model.built:
                with self.strategy.scope():
                    self.strategy.run(lambda: self.model(self.shards[0][0]))
            yield

    def _shards(self) -> list[Batch]:
        layers = sublayers(self.model) if self.replicas > 1 else []
        pools = any(getattr(layer, "synchronized", False) for layer in layers)
        return [self.batch] if pools else self.shards

    def _running(self, key: Any, action: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        with functions_opened():  # XLA would draw another mask from one seed
            if not self.in_a_graph:
                return action()
            if key not in self._graphs:
                self._graphs[key] = tf.function(lambda: action()).get_concrete_function()
        return self._graphs[key]()

    def _train_step(self) -> None:
        __tracebackhide__ = True
        packed = [models.packed(shard) for shard in self.shards]
        if self.replicas == 1:
            self.model.train_step(packed[0])
            return
        contexts = [contextvars.copy_context() for _ in packed]  # each replica has a thread

        @tf.autograph.experimental.do_not_convert
        def step(number: int) -> None:
            contexts[number].run(self.model.train_step, packed[number])

        numbers = self.strategy.experimental_distribute_values_from_function(
            lambda context: context.replica_id_in_sync_group
        )
        self.strategy.run(step, (numbers,))


def _split(batch: Batch, count: int, size: int) -> list[Batch]:
    """As `fit` deals a batch out to replicas."""
    if count == 1:
        return [batch]
    if size < count:
        raise UsageError(f"x has {size} examples for {count} replicas: pass at least one for each")
    spans = [slice(rows[0], rows[-1] + 1) for rows in np.array_split(range(size), count)]
    return [tf.nest.map_structure(lambda t, s=s: t if t is None else t[s], batch) for s in spans]
