"""JAX's own backward pass for one equation."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradcheck.adapters.jax import private
from gradcheck.adapters.jax.recording.walking import REMEMBERED


def conjugated(tensor: Any) -> Any:
    """JAX's complex gradients are the conjugates of the other frameworks'."""
    return jnp.conj(tensor) if jnp.iscomplexobj(tensor) else tensor


def vjp_of(
    run: Callable[..., Sequence[Any]], moving: Sequence[bool], used: Sequence[bool], *tensors: Any
) -> list[Any]:
    """A gradient for each `moving` input. After the inputs comes one for each `used` output."""
    inputs, cotangents = tensors[: len(moving)], tensors[len(moving) :]

    def forward(*sources: Any) -> list[Any]:
        rest = iter(sources)
        given = (next(rest) if moves else x for x, moves in zip(inputs, moving, strict=True))
        return [y for y, wanted in zip(run(*given), used, strict=True) if wanted]

    pullback = jax.vjp(forward, *(x for x, moves in zip(inputs, moving, strict=True) if moves))[1]
    return list(map(conjugated, pullback(list(map(conjugated, cotangents)))))


def backward_of(eqn: Any, moving: tuple[bool, ...], used: tuple[bool, ...]) -> Callable[..., Any]:
    return functools.partial(
        vjp_of, functools.partial(private.bind, eqn.primitive, eqn.params), moving, used
    )


@functools.lru_cache(REMEMBERED)
def jaxpr_of_rule(
    primitive: Any,
    params: tuple[tuple[str, Any], ...],
    moving: tuple[bool, ...],
    used: tuple[bool, ...],
    types: tuple[Any, ...],
    x64: bool,
) -> Any:
    run = functools.partial(private.bind, primitive, dict(params))
    with jax.enable_x64(x64):
        return jax.make_jaxpr(functools.partial(vjp_of, run, moving, used))(*types)
