"""Traces a function to a jaxpr, also where Python branches on its values."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.extend

from gradcheck import clock
from gradcheck.adapters.jax.recording.evaluating import evaluate
from gradcheck.frameworks.keras.layers import around_layers
from gradcheck.frameworks.patching import patched

_MOST_BRANCHES = 64  # each one costs another trace
_LAYER = re.compile(r"gradcheck_layer_(\d+)")


class _UndecidedError(BaseException):
    """Not an Exception, so that no handler in the user's function can take it for its own."""


def traced(function: Callable[..., list[Any]], inputs: Sequence[Any]) -> tuple[Any, bool]:
    """The path that it takes on these inputs, and whether it would take that on any."""
    decisions: list[bool] = []
    while True:
        clock.tick()
        jaxpr, is_whole = _up_to_a_branch(function, inputs, decisions)
        if is_whole:
            return jaxpr, not decisions
        decisions.append(bool(evaluate(jaxpr, inputs)[0]))


def _up_to_a_branch(
    function: Callable[..., list[Any]], inputs: Sequence[Any], decisions: list[bool]
) -> tuple[Any, bool]:
    known, open_conditions = iter(decisions), []

    def run(*given: Any) -> list[Any]:
        level = jax.extend.core.get_opaque_trace_state()

        def decide(refuse: Any, condition: Any) -> Any:
            is_ours = jax.extend.core.get_opaque_trace_state() == level
            if not is_ours or condition.size != 1 or len(decisions) >= _MOST_BRANCHES:
                return refuse(condition)
            if (decision := next(known, None)) is None:
                open_conditions.append(condition)
                raise _UndecidedError
            return decision

        try:
            with patched(jax.core.Tracer, "__bool__", decide):
                return function(*given)
        except _UndecidedError:
            return open_conditions

    return jax.make_jaxpr(run)(*inputs), not open_conditions


class Layers:
    """Marks the equations of each of Keras's layers by a scope."""

    def __init__(self) -> None:
        self._known: dict[str, Any] = {}

    def marked(self) -> AbstractContextManager[None]:
        def around(call: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
            self._known[str(id(layer))] = layer
            with jax.named_scope(f"gradcheck_layer_{id(layer)}"):
                return call(layer, *args, **kwargs)

        return around_layers(around)

    def within(self, scopes: str) -> tuple[Any, ...]:
        """Outermost first."""
        keys = dict.fromkeys(_LAYER.findall(scopes))
        return tuple(self._known[key] for key in keys if key in self._known)
