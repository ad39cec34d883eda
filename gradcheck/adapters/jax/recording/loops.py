"""Compiles a jaxpr with loops once, in its own types or in wider ones, so that it cannot hang.

Unrolled op by op, a loop of thousands of steps is a program of as many ops, and each run of the
twin takes seconds. So a long loop is one op, whose body is traced again in the wider type.

XLA cannot be interrupted, and a solver may never converge at a moved point. So all the `while`
loops of one compiled function draw on one count of iterations, and end when that is used up.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradcheck import clock, watchdog
from gradcheck.adapters.jax import failures, private
from gradcheck.adapters.jax.binding import op_kinds
from gradcheck.adapters.jax.binding.tensors import is_inexact, is_key
from gradcheck.adapters.jax.recording.walking import REMEMBERED, Walker
from gradcheck.adapters.jax.recording.widening import bound_at, widened
from gradcheck.program.kernels import Width
from gradcheck.program.program import Trait

_FIRST_ITERATIONS, _MOST_ITERATIONS = 1 << 10, (1 << 31) - 1


class Bounded:
    """A jaxpr as a compiled function. Its first run shows how many iterations are usual."""

    def __init__(self, closed: Any) -> None:
        self._closed = closed
        self._usual: int | None = None

    def __call__(self, width: Width, *inputs: Any) -> list[Any]:
        """Raises `RanTooLongError` if its loops take far more iterations than in the first run."""
        compiled, allowed = _compiled(self._closed, width), _FIRST_ITERATIONS
        if self._usual is not None:
            allowed += watchdog.FAR_LONGER * self._usual
        while True:
            outputs, left = compiled(allowed := min(allowed, _MOST_ITERATIONS), *inputs)
            if isinstance(left, jax.core.Tracer):  # it is being differentiated, so it is a scan
                return list(outputs)
            if left > 0:
                self._usual = allowed - int(left) if self._usual is None else self._usual
                return list(outputs)
            if self._usual is not None or allowed == _MOST_ITERATIONS:
                raise watchdog.RanTooLongError
            clock.tick()  # starting again costs little, and lets a time limit hold
            allowed *= 4


@functools.lru_cache(REMEMBERED)
def _compiled(closed: Any, width: Width) -> Any:
    def run(iterations: Any, *inputs: Any) -> tuple[list[Any], Any]:
        retracer = _Retracer(width, jnp.asarray(iterations, "int32"))
        return retracer.walk(closed, inputs, False), retracer.left

    return jax.jit(run)


class _Retracer(Walker[Any]):
    """Walks a jaxpr inside a trace. Its loops stay loops, and its custom rules and stops go."""

    def __init__(self, width: Width, iterations: Any) -> None:
        super().__init__()
        self._width, self.left = width, iterations

    def constant(self, value: Any, aval: Any, is_literal: bool) -> Any:
        if is_key(aval) or aval.dtype == jax.dtypes.float0:
            return value
        return self._widened(jnp.asarray(value, aval.dtype))

    def _widened(self, value: Any) -> Any:
        return value.astype(widened(value.dtype, self._width)) if is_inexact(value) else value

    def decide(self, value: Any) -> int:
        raise NotImplementedError("a branch is traced, and not taken")

    def type_of(self, value: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(value.shape, value.dtype)

    def apply(self, eqn: Any, inputs: list[Any]) -> list[Any]:
        name = eqn.primitive.name
        if name == "stop_gradient":
            return inputs
        if not op_kinds.traits(name) & (Trait.FOREIGN | Trait.ESCAPES).value:
            return bound_at(eqn, self._width)(*inputs)
        if not any(
            is_inexact(x) and x.dtype != v.aval.dtype
            for x, v in zip(inputs, eqn.invars, strict=True)
        ):
            return list(map(self._widened, bound_at(eqn, Width.OWN)(*inputs)))
        # It has no wider form. If it really runs, the NaN makes the whole loop an opaque op.
        made = (jnp.zeros(v.aval.shape, widened(v.aval.dtype, self._width)) for v in eqn.outvars)
        return [y + jnp.nan if is_inexact(y) else y for y in made]

    def control_flow(self, eqn: Any, inputs: list[Any]) -> list[Any]:
        ways = {"cond": self._branch, "while": self._iterate, "scan": self._step}
        # Any value may be a weak one by now, whose type would differ between two iterations.
        inputs = [
            jax.lax.convert_element_type(x, x.dtype) if jax.typeof(x).weak_type else x
            for x in inputs
        ]
        outputs, self.left = ways[eqn.primitive.name](eqn.params, inputs)
        return list(outputs)

    def _inner(self, closed: Any, inputs: Sequence[Any], left: Any) -> tuple[list[Any], Any]:
        inner = _Retracer(self._width, left)
        return inner.walk(closed, inputs, False), inner.left

    def _branch(self, params: dict[str, Any], inputs: list[Any]) -> Any:
        branches = [functools.partial(self._inner, each) for each in params["branches"]]
        return jax.lax.switch(inputs[0], branches, inputs[1:], self.left)

    def _iterate(self, params: dict[str, Any], inputs: list[Any]) -> Any:
        of_test, of_body, first = private.parts_of_while(params, inputs)

        def tested(carried: list[Any], left: Any) -> Any:
            (goes_on,), left = self._inner(params["cond_jaxpr"], of_test + carried, left)
            return carried, goes_on, left

        def body(state: Any) -> Any:
            carried, goes_on, left = state
            found, left = self._inner(params["body_jaxpr"], of_body + carried, left - 1)
            if goes_on.ndim:  # under `vmap`, the rows that have converged stay as they are
                masks = (jnp.expand_dims(goes_on, range(goes_on.ndim, y.ndim)) for y in found)
                found = list(map(jnp.where, masks, found, carried))
            return tested(found, left)

        state = jax.lax.while_loop(
            lambda s: s[1].any() & (s[2] > 0), body, tested(first, self.left)
        )
        return state[0], state[2]

    def _step(self, params: dict[str, Any], inputs: list[Any]) -> Any:
        fixed, first, columns = private.parts_of_scan(params, inputs)

        def body(state: Any, rows: list[Any]) -> Any:
            found, left = self._inner(params["jaxpr"], [*fixed, *state[0], *rows], state[1])
            return (found[: len(first)], left), found[len(first) :]

        options = params["length"], params["reverse"]
        (carried, left), stacked = jax.lax.scan(body, (first, self.left), columns, *options)
        return carried + stacked, left


def for_probes(function: Callable[..., Any], *example: Any) -> Callable[..., Any]:
    """A function of pytrees like `example`, at which it is traced and first run."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*example)
    bounded, structure = Bounded(closed), jax.tree.structure(shapes)

    def run(*given: Any) -> Any:
        with failures.NAMING_MEMORY:
            return structure.unflatten(bounded(Width.OWN, *jax.tree.leaves(given)))

    run(*example)
    return run
