"""Stands between a call and its stops, custom rules, layers and chosen primitives.

It goes through the call's jaxpr, and so also reaches into `jit` and `scan`.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from gradcheck.adapters.intercepting import Interceptor
from gradcheck.adapters.jax import failures, private
from gradcheck.adapters.jax.binding.tensors import is_key
from gradcheck.adapters.jax.recording.hidden_rules import around_custom_functions
from gradcheck.adapters.jax.recording.tracing import traced
from gradcheck.adapters.jax.recording.walking import Walker, is_an_explicit_stop
from gradcheck.errors import UsageError, first_line
from gradcheck.frameworks import nests
from gradcheck.frameworks.engine import BoundCall
from gradcheck.frameworks.keras.layers import around_layers
from gradcheck.frameworks.loading import load
from gradcheck.frameworks.patching import all_of
from gradcheck.frameworks.protocol import STOP, Site
from gradcheck.frameworks.tensors import Named

_LISTED_RULE = re.compile(r"gradcheck_listed_(\d+)")
_END_OF_LAYER = re.compile(r"gradcheck_end_(\d+)")


def _site(name: str, source: str, rule_source: str) -> Site:
    return Site((name, f"{name} at {source}", f"{private.RULE} at {rule_source}"), code=source)


def _site_of(eqn: Any) -> Site:
    return _site(*private.custom_rule_of(eqn))


def _equations_in(eqn: Any) -> Iterator[Any]:
    for inner in (inner for jaxpr in private.jaxprs_in(eqn) for inner in jaxpr.eqns):
        yield inner
        yield from _equations_in(inner)


class JaxInterceptor(Interceptor, Walker[Any]):
    """Traces the call once, and then walks that jaxpr for each run."""

    def __init__(self, call: BoundCall, items: Sequence[Any]) -> None:
        Interceptor.__init__(self, call, items)
        Walker.__init__(self)
        self._names = {i for i in map(load("jax").identity_of, items) if isinstance(i, str)}
        self._jaxpr: Any = None
        self._outputs: list[str] = []
        self._ends: list[tuple[Site, int]] = []  # each call of a layer, with its number of inputs
        self._listed: list[Site] = []  # each call of a listed rule, as it was traced
        self._decisions: list[int] = []  # of the last run that had values

    def run(self, sources: Sequence[Any]) -> Named:
        __tracebackhide__ = True
        if self._jaxpr is None:
            self._jaxpr = self._traced(sources)
        if self._jaxpr is False:
            return self.call.run(sources)[0]
        self._count = 0
        return list(zip(self._outputs, self.walk(self._jaxpr, sources, True), strict=True))

    def _traced(self, sources: Sequence[Any]) -> Any:

        def run(*given: Any) -> list[Any]:
            named = self.call.run(given)[0]
            self._outputs = [name for name, _ in named]
            return [tensor for _, tensor in named]

        try:
            marks = [around_custom_functions(self._marked)] if self._names - {STOP} else []
            with around_layers(self.around_module), all_of(marks):
                return traced(run, sources)[0]
        except failures.NEEDS_VALUES as error:
            if not self.items:
                return False
            raise UsageError(
                f"intended needs a function that JAX can trace ({first_line(error, 120)}): keep "
                "its shapes fixed, or state the gradient with `reference=`"
            ) from error
        finally:
            self.call.state.restore()

    def _marked(self, run: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        """A listed rule gets a scope, which stays on its equations if JAX expands the rule."""
        name, source = private.signature_of_custom(function) or ("", "")
        site = _site(name, source, private.place_of_rule(function))
        if self._names.isdisjoint(site.names):
            return run(function, *args, **kwargs)
        self._listed.append(site)
        with jax.named_scope(f"gradcheck_listed_{len(self._listed) - 1}"):
            return run(function, *args, **kwargs)

    def on_module(self, arguments: Any, proceed: Callable[[], Any]) -> Any:
        """Passes a layer's floats through one equation, which the walk then finds."""
        site, result = self.module_site(), proceed()
        inputs, outputs = (
            [t for _, t in nests.leaves(nest, "") if isinstance(t, jax.Array) and nests.is_float(t)]
            for nest in (arguments, result)
        )
        self._ends.append((site, len(inputs)))
        with jax.named_scope(f"gradcheck_end_{len(self._ends) - 1}"):
            passed = jax.lax.optimization_barrier([*inputs, *outputs])[len(inputs) :]
        new = dict(zip(map(id, outputs), passed, strict=True))
        return nests.map_leaves(
            lambda _, t: nests.with_values(t, new[id(t)]) if id(t) in new else t, result, ""
        )

    def constant(self, value: Any, aval: Any, is_literal: bool) -> Any:
        return value if is_key(aval) else jnp.asarray(value, aval.dtype)

    def type_of(self, value: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(value.shape, value.dtype)

    def decide(self, value: Any) -> int:
        if not isinstance(value, jax.core.Tracer):
            self._decisions[self._count :] = [int(value)]
        self._count += 1
        return self._decisions[self._count - 1]

    def _passed(self, site: Site, eqn: Any, inputs: list[Any], shown: Any) -> list[Any]:
        proceed = functools.partial(private.bind, eqn.primitive, eqn.params, *inputs)
        return list(self.offer(site, shown, proceed))

    def custom(self, eqn: Any, inputs: list[Any]) -> list[Any]:
        site = _site_of(eqn)
        if self._names <= {STOP} or not self._names.isdisjoint(site.names):
            return self._passed(site, eqn, inputs, inputs)
        inside = list(_equations_in(eqn))
        rules = (_site_of(inner) for inner in inside if inner.primitive.name in private.CUSTOM)
        if any(not self._names.isdisjoint(rule.names) for rule in rules):
            # A solver's rule would hide it. That rule still runs in the call as it was given.
            return super().custom(eqn, inputs)
        marks = (_LISTED_RULE.search(private.scopes_of(inner)) for inner in inside)
        if mark := next(filter(None, marks), None):
            # The solver has differentiated the listed rule away, so it goes with it.
            names = self._listed[int(mark[1])].names
            site = replace(site, names=(f"{site.names[0]}, which runs {names[0]}", *names))
        return self._passed(site, eqn, inputs, inputs)

    def apply(self, eqn: Any, inputs: list[Any]) -> list[Any]:
        name = eqn.primitive.name
        if name == "optimization_barrier" and (end := _END_OF_LAYER.search(private.scopes_of(eqn))):
            site, count = self._ends[int(end[1])]
            return [*inputs[:count], *self.offer(site, inputs[:count], lambda: inputs[count:])]
        if is_an_explicit_stop(eqn):
            return self._passed(Site((STOP,), code=self.line or STOP), eqn, inputs, ())
        if name in self._names and name != STOP:
            return self._passed(Site((name,)), eqn, inputs, inputs)
        return private.bind(eqn.primitive, eqn.params, *inputs)
