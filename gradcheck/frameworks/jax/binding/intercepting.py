"""Stands between a call and its stops, custom rules, layers and chosen primitives.

It goes through the call's jaxpr, and so also reaches into `jit` and `scan`.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradcheck.calls import nests
from gradcheck.calls.call import Call
from gradcheck.calls.modules import title_of
from gradcheck.errors import UsageError, first_line
from gradcheck.frameworks.jax import failures, private
from gradcheck.frameworks.jax.binding.tensors import is_key
from gradcheck.frameworks.jax.recording.tracing import traced
from gradcheck.frameworks.jax.recording.walking import Walker, is_an_explicit_stop
from gradcheck.frameworks.keras.layers import around_layers
from gradcheck.frameworks.protocol import STOP, Around, Named, Site

_END_OF_LAYER = re.compile(r"gradcheck_end_(\d+)")


class Interceptor(Walker[Any]):
    def __init__(self, call: Call, items: Sequence[Any]) -> None:
        super().__init__()
        self._call, self._has_items = call, bool(items)
        self._names = {i for i in map(call.framework.identity_of, items) if isinstance(i, str)}
        self._jaxpr: Any = None
        self._outputs: list[str] = []
        self._ends: list[tuple[Site, int]] = []  # of each call of a layer, with its count of inputs
        self._decisions: list[int] = []  # of the last run that had values

    def __call__(self, sources: Sequence[Any], around: Around) -> Named:
        __tracebackhide__ = True
        if self._jaxpr is None:
            self._jaxpr = self._traced(sources)
        if self._jaxpr is False:
            return self._call.run(sources)[0]
        self._around, self._count = around, 0
        return list(zip(self._outputs, self.walk(self._jaxpr, sources, True), strict=True))

    def _traced(self, sources: Sequence[Any]) -> Any:
        path: list[str] = []

        def layer(call: Any, subject: Any, *args: Any, **kwargs: Any) -> Any:
            path.append(title_of(subject))
            try:
                site = Site((path[-1], "/".join(path)), subject)
                return self._marked(site, (args, kwargs), call(subject, *args, **kwargs))
            finally:
                path.pop()

        def run(*given: Any) -> list[Any]:
            named = self._call.run(given)[0]
            self._outputs = [name for name, _ in named]
            return [tensor for _, tensor in named]

        try:
            with around_layers(layer):
                return traced(run, sources)[0]
        except failures.NEEDS_VALUES as error:
            if not self._has_items:
                return False
            raise UsageError(
                f"intended needs a function that JAX can trace ({first_line(error, 120)}): keep "
                "its shapes fixed, or state the gradient with `reference=`"
            ) from error
        finally:
            self._call.state.restore()

    def _marked(self, site: Site, arguments: Any, result: Any) -> Any:
        """Passes a layer's floats through one equation, which the walk then finds."""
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
        return list(self._around(site, shown, proceed))

    def custom(self, eqn: Any, inputs: list[Any]) -> list[Any]:
        name, source, _ = private.custom_rule_of(eqn)
        return self._passed(Site((name, f"{name} at {source}"), code=source), eqn, inputs, inputs)

    def apply(self, eqn: Any, inputs: list[Any]) -> list[Any]:
        name = eqn.primitive.name
        if name == "optimization_barrier" and (end := _END_OF_LAYER.search(private.scopes_of(eqn))):
            site, count = self._ends[int(end[1])]
            return [*inputs[:count], *self._around(site, inputs[:count], lambda: inputs[count:])]
        if is_an_explicit_stop(eqn):
            return self._passed(Site((STOP,), code=self.line or STOP), eqn, inputs, ())
        if name in self._names and name != STOP:
            return self._passed(Site((name,)), eqn, inputs, inputs)
        return private.bind(eqn.primitive, eqn.params, *inputs)
