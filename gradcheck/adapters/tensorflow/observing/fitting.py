"""Runs one `train_step` of a Keras model as `fit` does: compiled, and under its strategy."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from gradcheck.errors import UsageError
from gradcheck.frameworks.keras import models
from gradcheck.frameworks.keras.models import Batch


def train_once(model: Any, batch: Batch) -> None:
    __tracebackhide__ = True
    strategy = model.distribute_strategy
    shards = list(map(models.packed, _split(batch, strategy.num_replicas_in_sync)))

    def step() -> Any:
        if len(shards) == 1:
            return model.train_step(shards[0])
        data = strategy.experimental_distribute_values_from_function(
            lambda context: shards[context.replica_id_in_sync_group]
        )
        return strategy.run(model.train_step, (data,))

    if model.run_eagerly:
        step()
    else:
        tf.function(step, jit_compile=model.jit_compile or None)()


def _split(batch: Batch, count: int) -> list[Batch]:
    """As `fit` deals a batch out to replicas."""
    if count == 1:
        return [batch]
    if (size := tf.nest.flatten(batch[0])[0].shape[0]) < count:
        raise UsageError(f"x has {size} examples for {count} replicas: pass at least one for each")
    spans = [slice(rows[0], rows[-1] + 1) for rows in np.array_split(range(size), count)]
    return [tf.nest.map_structure(lambda t, s=s: t if t is None else t[s], batch) for s in spans]
