"""Runs primitives on NumPy arrays, in their own types or in wider ones."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params

from gradcheck.adapters.jax import failures
from gradcheck.adapters.jax.binding.tensors import is_key
from gradcheck.adapters.jax.recording import in_numpy, rules
from gradcheck.adapters.jax.recording.loops import Bounded
from gradcheck.adapters.jax.recording.walking import CONTROL_FLOW, REMEMBERED, Walker, alone
from gradcheck.adapters.jax.recording.widening import SCATTERS, bound_at, widened, widened_params
from gradcheck.program.kernels import Run, Width


def as_tensor(value: Any) -> Any:
    """A NumPy array, unless it is a key or is being traced."""
    return value if isinstance(value, jax.core.Tracer) or is_key(value) else np.asarray(value)


class Equation:
    """One equation of a jaxpr, as a kernel in any width."""

    def __init__(self, eqn: Any) -> None:
        self.eqn, self._x64 = eqn, jax.enable_x64.value  # as it was traced
        self._loop: Bounded | None = None

    def __repr__(self) -> str:
        return "Equation"  # its parameters cannot follow from values, so a proof need not see them

    def runner(self, width: Width) -> Run:
        eqn, params = self.eqn, widened_params(self.eqn, width)
        x64 = self._x64 or width == Width.DOUBLE
        inputs, outputs = (
            tuple(widened(v.aval.dtype, width) for v in vs) for vs in (eqn.invars, eqn.outvars)
        )
        kernel = in_numpy.kernel_for(eqn.primitive.name, inputs, outputs)
        in_xla = functools.cache(lambda: self._in_xla(width))

        def run(*given: Any) -> list[Any]:
            if kernel is not None and all(type(tensor) is np.ndarray for tensor in given):
                found = kernel(*given, **params)
                found = found if eqn.primitive.multiple_results else [found]
                return list(map(np.asarray, found, outputs))
            with jax.enable_x64(x64), failures.NAMING_MEMORY:
                return list(map(as_tensor, in_xla()(*given)))

        return run

    def _in_xla(self, width: Width) -> Run:
        eqn = self.eqn
        if eqn.primitive.name in CONTROL_FLOW:
            return functools.partial(self._run_loop, width)
        if compiles_at_each_call(eqn):
            return _compiled(eqn.primitive, rules.kinds_of(eqn), **widened_params(eqn, width))
        return bound_at(eqn, width)

    def _run_loop(self, width: Width, *given: Any) -> list[Any]:
        eqn = self.eqn
        if width == Width.OWN and any(isinstance(tensor, jax.core.Tracer) for tensor in given):
            return bound_at(eqn, width)(*given)  # it is being checked alone, rules and all
        if self._loop is None:
            with jax.enable_x64(self._x64):
                self._loop = Bounded(alone(eqn.primitive, eqn.params, rules.kinds_of(eqn)))
        return self._loop(width, *given)


def compiles_at_each_call(eqn: Any) -> bool:
    """Run eagerly, a primitive does so if it holds a function, as `shard_map` and Pallas do."""
    name = eqn.primitive.name
    if name in SCATTERS or name.startswith(("reduce", "custom_jvp")):
        return False
    return name == "random_gamma" or any(True for _ in jaxprs_in_params(eqn.params))


@functools.lru_cache(REMEMBERED)
def _compiled(primitive: Any, kinds: tuple[Any, ...], /, **params: Any) -> Run:
    run: Run = jax.jit(rules.bound(primitive, params, kinds))
    return run


def constant_of(value: Any, aval: Any) -> Any:
    return value if is_key(aval) else np.asarray(value, aval.dtype)


class _Evaluator(Walker[Any]):
    compiles_loops = True

    def constant(self, value: Any, aval: Any, is_literal: bool) -> Any:
        return constant_of(value, aval)

    def apply(self, eqn: Any, inputs: list[Any]) -> list[Any]:
        return Equation(eqn).runner(Width.OWN)(*inputs)

    def decide(self, value: Any) -> int:
        return int(value)

    def type_of(self, value: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(value.shape, value.dtype)


def evaluate(closed: Any, inputs: Sequence[Any]) -> list[Any]:
    return _Evaluator().walk(closed, list(map(as_tensor, inputs)), False)
