"""The situations of each context, with those that only TensorFlow's eager mode has."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from gradcheck.adapters.tensorflow.private import unoptimised
from gradcheck.adapters.tensorflow.running import graph_situations
from gradcheck.calls import contexts
from gradcheck.calls.runs import or_zeros
from gradcheck.calls.situations import NotApplicableError, Setup, Situation
from gradcheck.frameworks.engine import Function, Pass
from gradcheck.frameworks.protocol import Contexts
from gradcheck.numerics.layout import Array
from gradcheck.numerics.sampling import random_like


def _pulling(function: Function, sources: list[Any], each_time: list[list[Any]]) -> Pass:
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(sources)
        outputs = list(map(tf.identity, function(sources)))
    return outputs, [tape.gradient(outputs, sources, cotangents) for cotangents in each_time][-1]


def _pull_rows(function: Function, sources: list[Any], rows: list[Any]) -> list[Any]:
    """The Jacobian of two weighted sums of the outputs, so that its size is no obstacle."""

    def weighted(outputs: Sequence[Any], row: int) -> Any:
        pairs = zip(outputs, rows, strict=True)
        terms = (tf.math.real(y * tf.math.conj(u[row])) for y, u in pairs)
        return sum(tf.reduce_sum(tf.cast(term, tf.float64)) for term in terms)

    with tf.GradientTape() as tape:
        tape.watch(sources)
        outputs = function(sources)
        sums = tf.stack([weighted(outputs, 0), weighted(outputs, 1)])
    return list(tape.jacobian(sums, sources))


def _sparse_upstream(setup: Setup) -> Iterator[Situation]:
    outputs = setup.call.outputs
    if not any(y.ndim and y.size for y in outputs):
        raise NotApplicableError("no output has rows to gather")
    # Every row, backwards, and the last one twice.
    rows = [
        np.append(len(y) - 1, np.arange(len(y))[::-1]) if y.ndim and y.size else None
        for y in outputs
    ]
    vectors = random_like(
        [y if r is None else y[r] for y, r in zip(outputs, rows, strict=True)], setup.rng
    )
    cotangents = [u if r is None else u[:0:-1].copy() for u, r in zip(vectors, rows, strict=True)]
    for total, cotangent, taken in zip(cotangents, vectors, rows, strict=True):
        if taken is not None:
            total[-1] += cotangent[0]

    def gathering(sources: Sequence[Any]) -> list[Any]:
        pairs = zip(setup.call(sources), rows, strict=True)
        return [y if taken is None else tf.gather(y, taken) for y, taken in pairs]

    def actual() -> list[Array]:
        found = setup.run(partial(setup.vjp, gathering), setup.point, vectors)[1]
        return or_zeros(found, setup.point)

    slots = setup.slots[len(outputs) :]
    yield Situation(slots, actual, setup.plain_gradients, setup.point, cotangents)


CONTEXTS = Contexts(
    {
        "dynamic_shapes": [graph_situations.dynamic_shapes],
        "reuse": [contexts.called_twice, contexts.after_an_update],
        "second_backward": [partial(contexts.second_backward, pulling=_pulling)],
        "sparse_upstream": [_sparse_upstream],
        "unused_output": [contexts.unused_output],
        "no_tape": [contexts.no_tape],
        "frozen_inputs": [contexts.frozen_inputs],
        "vectorized": [
            partial(contexts.jacobian_rows, name="tape.jacobian", pull_rows=_pull_rows),
            graph_situations.vectorized_map,
        ],
        "saved_model": [graph_situations.saved_model],
    },
    settings=unoptimised,
)
