"""Runs primitives on NumPy arrays, in their own types or in wider ones."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from gradcheck.adapters.jax import failures
from gradcheck.adapters.jax.binding.tensors import is_key
from gradcheck.adapters.jax.recording import in_numpy, rules
from gradcheck.adapters.jax.recording.walking import REMEMBERED, Walker
from gradcheck.program.kernels import Run, Width

# Their equations hold a jaxpr for one type, which their public functions make anew.
_SCATTERS = {f"scatter-{n}": f"scatter_{n}" for n in ("add", "sub", "mul", "min", "max")}
_SCATTER_OPTIONS = ("dimension_numbers", "indices_are_sorted", "unique_indices", "mode")


def widened(dtype: Any, width: Width) -> Any:
    if not jax.dtypes.issubdtype(dtype, np.inexact) or width == Width.OWN:
        return dtype
    parts = 2 if dtype.kind == "c" else 1
    return (
        np.dtype(f"{'fc'[parts - 1]}{parts * width.value}")
        if dtype.itemsize < parts * width.value
        else dtype
    )


def as_tensor(value: Any) -> Any:
    """A NumPy array, unless it is a key or is being traced."""
    return value if isinstance(value, jax.core.Tracer) or is_key(value) else np.asarray(value)


def runner(eqn: Any, width: Width, x64: bool) -> Run:
    """`x64` says whether the equation was traced with 64-bit types on."""
    name, params = eqn.primitive.name, eqn.params
    inputs, outputs = (
        [widened(v.aval.dtype, width) for v in vs] for vs in (eqn.invars, eqn.outvars)
    )
    if width != Width.OWN:
        params = {k: widened(v, width) if isinstance(v, np.dtype) else v for k, v in params.items()}
        params |= dict.fromkeys(params.keys() & {"precision"})
    own = rules.bound(eqn.primitive, params, rules.kinds_of(eqn))
    if name in _SCATTERS:
        options = {key: params[key] for key in _SCATTER_OPTIONS}
        own = functools.partial(_listed, getattr(jax.lax, _SCATTERS[name]), options)
    elif name in ("random_gamma", "shard_map"):  # run eagerly, they compile anew each time
        own = _compiled(eqn.primitive, rules.kinds_of(eqn), **params)
    elif name == "reduce_precision" and is_a_copy(eqn):
        return lambda tensor: [tensor]
    kernel, x64 = in_numpy.kernel_for(name, inputs, outputs), x64 or width == Width.DOUBLE

    def run(*given: Any) -> list[Any]:
        if kernel is not None and all(type(tensor) is np.ndarray for tensor in given):
            found = kernel(*given, **params)
            return list(
                map(np.asarray, found if eqn.primitive.multiple_results else [found], outputs)
            )
        with jax.enable_x64(x64), failures.NAMING_MEMORY:
            return list(map(as_tensor, own(*given)))

    return run


@functools.lru_cache(REMEMBERED)
def _compiled(primitive: Any, kinds: tuple[Any, ...], /, **params: Any) -> Any:
    return jax.jit(rules.bound(primitive, params, kinds))


def _listed(function: Any, options: dict[str, Any], *inputs: Any) -> list[Any]:
    return [function(*inputs, **options)]


def is_a_copy(eqn: Any) -> bool:
    """A checkpoint rounds what it saves to the precision that it has already."""
    return bool(eqn.params["mantissa_bits"] >= jax.dtypes.finfo(eqn.invars[0].aval.dtype).nmant)


def constant_of(value: Any, aval: Any) -> Any:
    return value if is_key(aval) else np.asarray(value, aval.dtype)


class _Evaluator(Walker[Any]):
    def constant(self, value: Any, aval: Any, is_literal: bool) -> Any:
        return constant_of(value, aval)

    def apply(self, eqn: Any, inputs: list[Any]) -> list[Any]:
        return runner(eqn, Width.OWN, jax.enable_x64.value)(*inputs)

    def decide(self, value: Any) -> int:
        return int(value)

    def type_of(self, value: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(value.shape, value.dtype)


def evaluate(closed: Any, inputs: Sequence[Any]) -> list[Any]:
    return _Evaluator().walk(closed, list(map(as_tensor, inputs)), False)
