"""The situations of each context. An array has no strides, so JAX has no contexts for those."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from gradcheck.adapters.jax.recording.rules import pulled_back
from gradcheck.calls import contexts
from gradcheck.calls.situations import OfSources
from gradcheck.frameworks.engine import Function, Pass
from gradcheck.frameworks.protocol import Contexts


def _pulling(function: Function, sources: list[Any], each_time: list[list[Any]]) -> Pass:
    outputs, pullback = jax.vjp(lambda *own: function(own), *sources)
    return outputs, [pulled_back(pullback, outputs, cotangents) for cotangents in each_time][-1]


def _pull_rows(function: Function, sources: list[Any], rows: list[Any]) -> list[Any]:
    outputs, pullback = jax.vjp(lambda *own: function(own), *sources)
    return list(jax.vmap(partial(pulled_back, pullback, outputs))(rows))


def _vmap(one: OfSources, stacked: list[Any]) -> Sequence[Any]:
    return list(jax.vmap(lambda _, own: one(own))(jnp.arange(2), stacked))


CONTEXTS = Contexts(
    {
        "reuse": [contexts.called_twice],
        "second_backward": [partial(contexts.second_backward, pulling=_pulling)],
        "unused_output": [contexts.unused_output],
        "no_tape": [contexts.no_tape],
        "frozen_inputs": [contexts.frozen_inputs],
        "vectorized": [
            partial(contexts.jacobian_rows, name="jax.jacrev", pull_rows=_pull_rows),
            partial(contexts.mapped_examples, name="jax.vmap", vmap=_vmap),
        ],
    }
)
