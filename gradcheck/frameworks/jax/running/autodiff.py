"""JAX's reverse and forward modes, and its compiler."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax

from gradcheck.calls.engine import Engine
from gradcheck.frameworks.jax.binding.tensors import is_inexact
from gradcheck.frameworks.jax.recording.rules import conjugated
from gradcheck.frameworks.protocol import Function, Pass


def vjp(
    function: Function,
    sources: Sequence[Any],
    cotangents: Sequence[Any],
    wanted: Sequence[int] | None,
) -> Pass:
    positions, state = range(len(sources)) if wanted is None else wanted, function.root.state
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
    found = dict(
        zip(positions, map(conjugated, pullback(list(map(conjugated, cotangents)))), strict=True)
    )
    return outputs, [found.get(k) for k in range(len(sources))]


def jvp(function: Function, sources: Sequence[Any], tangents: Sequence[Any]) -> Pass:
    state = function.root.state
    outputs, found, updates = jax.jvp(
        lambda *own: (function(own), state.updates()), tuple(sources), tuple(tangents), has_aux=True
    )
    state.take(updates)
    return outputs, found


def compiled(engine: Engine) -> Callable[..., Any]:
    state: Any = engine.function.root.state
    fast = jax.jit(lambda *given: (engine.differentiate(*given), state.updates()))

    def run(tensors: list[Any], vectors: list[Any]) -> Any:
        result, updates = fast(tensors, vectors)
        state.take(updates)
        return result

    return run
