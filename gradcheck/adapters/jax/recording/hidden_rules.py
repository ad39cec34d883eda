"""Finds the calls of the user's custom rules that a recording does not show.

A solver has a rule of its own, and differentiates the user's function inside that. JAX then expands
each `custom_jvp` there, so the jaxpr no longer has it. The same goes for forward mode. So the
function is traced anew, with a callback before each rule that reports its arguments.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np

from gradcheck.adapters.jax import failures, private
from gradcheck.adapters.jax.binding.tensors import is_key
from gradcheck.calls.source_lines import is_installed
from gradcheck.frameworks.engine import Engine
from gradcheck.frameworks.patching import all_of, patched
from gradcheck.numerics.layout import is_inexact
from gradcheck.program.program import Kind, Op, RuleCall


@functools.cache
def _trace_context() -> Any:
    """`jit` traces a function again for each value of this."""
    return jax.make_user_context(None)


def around_custom_functions(around: Callable[..., Any]) -> AbstractContextManager[None]:
    """Routes each call through `around(run, function, *args)`, inside a cached `jit` too."""
    hooks = [patched(kind, "__call__", around) for kind in (jax.custom_jvp, jax.custom_vjp)]
    return all_of([*hooks, _trace_context()(object())])


def hidden_rules(engine: Engine, tensors: list[Any]) -> list[RuleCall]:
    """The last and first call of each of the user's rules: any of them may be hidden."""
    first, last = dict[str, Any](), dict[str, Any]()

    def around(run: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_installed(place := private.place_of_rule(function)):
            leaves, structure = jax.tree.flatten((args, kwargs))
            rerun = functools.partial(_called, function, structure, leaves)

            def report(*arrays: Any) -> None:
                last[place] = rerun, list(map(np.array, arrays))
                first.setdefault(place, last[place])

            jax.debug.callback(report, *filter(_is_array, leaves))
        return run(function, *args, **kwargs)

    with around_custom_functions(around):
        engine.function(engine.sources(tensors))
        jax.effects_barrier()
    calls = (each for place in first for each in (last[place], first[place]))
    return list(filter(None, (_as_rule_call(*each) for each in calls)))


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and not is_key(leaf)


def _called(function: Any, structure: Any, leaves: list[Any], *arrays: Any) -> list[Any]:
    rest = map(jax.numpy.asarray, arrays)
    args, kwargs = structure.unflatten([next(rest) if _is_array(x) else x for x in leaves])
    return list(filter(_is_array, jax.tree.leaves(function(*args, **kwargs))))


def _as_rule_call(rerun: Any, arrays: list[Any]) -> RuleCall | None:
    """None if the rule closes over a value of a trace, which has ended."""
    try:
        closed = jax.make_jaxpr(rerun)(*arrays)
    except (*failures.cannot_run(), jax.errors.UnexpectedTracerError):
        return None
    eqn = next(eqn for eqn in closed.eqns if eqn.primitive.name in private.CUSTOM)
    name, _, source = private.custom_rule_of(eqn)
    inputs, outputs = tuple(range(len(arrays))), tuple(range(len(closed.out_avals)))
    op = Op(name, inputs, outputs, Kind.CUSTOM_GRADIENT, rerun=rerun, source=source)
    return RuleCall(op, arrays, list(map(is_inexact, arrays)))
