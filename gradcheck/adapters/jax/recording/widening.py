"""Binds one equation's primitive in its own types, or in wider ones."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradcheck.adapters.jax import private
from gradcheck.adapters.jax.recording import rules
from gradcheck.program.kernels import Width

# Their equations hold a jaxpr for one type, which their public functions make anew.
SCATTERS = {f"scatter-{n}": f"scatter_{n}" for n in ("add", "sub", "mul", "min", "max")}
_SCATTER_OPTIONS = ("dimension_numbers", "indices_are_sorted", "unique_indices", "mode")


@functools.cache
def widened(dtype: Any, width: Width) -> Any:
    if not jax.dtypes.issubdtype(dtype, np.inexact) or width == Width.OWN:
        return dtype
    parts = 2 if dtype.kind == "c" else 1
    if dtype.itemsize >= parts * width.value:
        return dtype
    return np.dtype(f"{'fc'[parts - 1]}{parts * width.value}")


def widened_params(eqn: Any, width: Width) -> dict[str, Any]:
    if width == Width.OWN:
        return dict(eqn.params)
    params = {k: widened(v, width) if isinstance(v, np.dtype) else v for k, v in eqn.params.items()}
    return params | dict.fromkeys(params.keys() & {"precision"})


def bound_at(eqn: Any, width: Width) -> Callable[..., list[Any]]:
    """The primitive as a function of inputs that have this width."""
    name, params = eqn.primitive.name, widened_params(eqn, width)
    if name in SCATTERS:
        options = {key: params[key] for key in _SCATTER_OPTIONS}
        return functools.partial(_listed, getattr(jax.lax, SCATTERS[name]), options)
    if name in private.CUSTOM and (function := private.function_of_bits(eqn)) is not None:
        return lambda *inputs: jax.tree.leaves(function(*map(jnp.asarray, inputs)))
    if name == "reduce_precision" and is_a_copy(eqn):
        return lambda tensor: [tensor]
    return rules.bound(eqn.primitive, params, rules.kinds_of(eqn))


def _listed(function: Any, options: dict[str, Any], *inputs: Any) -> list[Any]:
    return [function(*inputs, **options)]


def is_a_copy(eqn: Any) -> bool:
    """A checkpoint rounds what it saves to the precision that it has already."""
    return bool(eqn.params["mantissa_bits"] >= jax.dtypes.finfo(eqn.invars[0].aval.dtype).nmant)
