"""JAX's reverse and forward modes, and its compiler."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax

from gradcheck.adapters.jax.binding.state import state_of
from gradcheck.adapters.jax.binding.tensors import is_inexact
from gradcheck.adapters.jax.recording.rules import pulled_back
from gradcheck.frameworks.engine import Differentiate, Engine, Function, Pass


def vjp(
    function: Function,
    sources: Sequence[Any],
    cotangents: Sequence[Any],
    backend: str = "eager",
    wanted: Sequence[int] | None = None,
    inner: bool = False,
) -> Pass:
    positions, state = range(len(sources)) if wanted is None else wanted, state_of(function)
    if not positions:
        return function(sources), [None] * len(sources)

    def forward(*moving: Any) -> tuple[list[Any], Any]:
        given = dict(zip(positions, moving, strict=True))
        outputs = function([given.get(k, source) for k, source in enumerate(sources)])
        return list(filter(is_inexact, outputs)), (outputs, state.updates())

    _, pullback, (outputs, updates) = jax.vjp(
        forward, *(sources[k] for k in positions), has_aux=True
    )
    state.take(updates)
    gradients = pulled_back(pullback, list(filter(is_inexact, outputs)), cotangents)
    found = dict(zip(positions, gradients, strict=True))
    return outputs, [found.get(k) for k in range(len(sources))]


def jvp(function: Function, sources: Sequence[Any], tangents: Sequence[Any]) -> Pass:
    state = state_of(function)
    outputs, found, updates = jax.jvp(
        lambda *own: (function(own), state.updates()), tuple(sources), tuple(tangents), has_aux=True
    )
    state.take(updates)
    return outputs, found


def compiled(engine: Engine, tensors: list[Any], vectors: list[Any]) -> Differentiate:
    state = state_of(engine.function)
    fast = jax.jit(lambda *given: (engine.differentiate(*given), state.updates()))

    def run(tensors: list[Any], vectors: list[Any]) -> Any:
        result, updates = fast(tensors, vectors)
        state.take(updates)
        return result

    return run
