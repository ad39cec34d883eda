"""JAX's own backward pass for one equation."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradcheck.adapters.jax import private
from gradcheck.adapters.jax.binding.tensors import sharded_as
from gradcheck.adapters.jax.recording.walking import REMEMBERED


def conjugated(tensor: Any) -> Any:
    """JAX's complex gradients are the conjugates of the other frameworks'."""
    return jnp.conj(tensor) if jnp.iscomplexobj(tensor) else tensor


def pulled_back(pullback: Any, outputs: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
    fitting = map(sharded_as, map(conjugated, cotangents), map(jax.typeof, outputs))
    return list(map(conjugated, pullback(list(fitting))))


def kinds_of(eqn: Any) -> tuple[Any, ...]:
    return tuple(var.aval for var in eqn.invars)


def bound(primitive: Any, params: dict[str, Any], kinds: Sequence[Any]) -> Callable[..., Any]:
    """A primitive, for inputs that have lost their shardings on the way through NumPy."""
    is_third_party = private.is_third_party(primitive)

    def run(*inputs: Any) -> Any:
        if is_third_party:  # its code may use what only JAX's arrays have
            inputs = tuple(jnp.asarray(x) if isinstance(x, np.ndarray) else x for x in inputs)
        return private.bind(primitive, params, *map(sharded_as, inputs, kinds))

    return run


def equation_alone(eqn: Any) -> Callable[..., Any]:
    return bound(eqn.primitive, eqn.params, kinds_of(eqn))


def vjp_of(
    run: Callable[..., Sequence[Any]], moving: Sequence[bool], used: Sequence[bool], *tensors: Any
) -> list[Any]:
    """A gradient for each `moving` input. After the inputs comes one for each `used` output."""
    inputs, cotangents = tensors[: len(moving)], tensors[len(moving) :]

    def forward(*sources: Any) -> list[Any]:
        rest = iter(sources)
        given = (next(rest) if moves else x for x, moves in zip(inputs, moving, strict=True))
        return [y for y, wanted in zip(run(*given), used, strict=True) if wanted]

    sources = (x for x, moves in zip(inputs, moving, strict=True) if moves)
    outputs, pullback = jax.vjp(forward, *sources)
    return pulled_back(pullback, outputs, cotangents)


def backward_of(eqn: Any, moving: tuple[bool, ...], used: tuple[bool, ...]) -> Callable[..., Any]:
    return functools.partial(vjp_of, equation_alone(eqn), moving, used)


@functools.lru_cache(REMEMBERED)
def jaxpr_of_rule(
    primitive: Any,
    params: tuple[tuple[str, Any], ...],
    kinds: tuple[Any, ...],
    moving: tuple[bool, ...],
    used: tuple[bool, ...],
    types: tuple[Any, ...],
    x64: bool,
) -> Any:
    run = bound(primitive, dict(params), kinds)
    with jax.enable_x64(x64):
        return jax.make_jaxpr(functools.partial(vjp_of, run, moving, used))(*types)
