"""`check_grads`, for `jax.test_util.check_grads`."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import jax.test_util
import numpy as np

from gradcheck.checks.announcing import announced
from gradcheck.dropin.namesakes import original
from gradcheck.dropin.verdict import judged, named_as
from gradcheck.errors import UsageError, require_choices, require_count
from gradcheck.numerics.compare import require_slack
from gradcheck.pipeline.options import Options
from gradcheck.results.merging import merge
from gradcheck.results.result import Result

__all__ = ["check_grads"]

_MODES = {"fwd": "forward", "rev": "reverse", "lin": "forward"}


def check_grads(
    f: Callable[..., Any],
    args: Sequence[Any],
    order: int,
    modes: Sequence[str] = ("fwd", "rev"),
    atol: Any = None,
    rtol: Any = None,
    eps: float | None = None,
) -> None:
    """Raises an `AssertionError` unless each derivative of `f(*args)` up to `order` is right.

    `eps` is ignored. `atol` and `rtol`, as numbers or by type, only widen the measured bound.
    """
    __tracebackhide__ = True
    require_count("order", order, 1)
    chosen = require_choices("modes", modes, _MODES)
    arrays = tuple(jax.tree.map(_as_array, tuple(args)))
    slack = require_slack(_for_types_of(arrays, rtol), _for_types_of(arrays, atol))
    result = check_gradient(f, arrays, chosen, Options(order, slack=slack))
    if result.reason_code == "unsupported":  # JAX then has an exception of its own to raise
        original(jax.test_util.check_grads)(f, args, order, modes, math.inf, math.inf)
    result.raise_for_verdict()


@announced
def check_gradient(f: Any, args: Sequence[Any], modes: Sequence[str], options: Options) -> Result:
    __tracebackhide__ = True
    wrt = [k for k, arg in enumerate(args) if any(map(_is_float, jax.tree.leaves(arg)))]
    if not wrt:
        raise UsageError("nothing to differentiate: args must hold a float or a float array")
    results = []
    if plain := tuple(_MODES[mode] for mode in modes if mode != "lin"):
        results.append(judged(f, args, wrt, replace(options, modes=plain), "jax"))
    if "lin" in modes and all(results):
        mixed = tuple(dict.fromkeys(map(_MODES.__getitem__, modes)))
        results.append(
            judged(_linearized(f, args, wrt), args, wrt, replace(options, modes=mixed), "jax")
        )
    return merge(results)


def _is_float(value: Any) -> bool:
    is_numeric = isinstance(value, float | complex | np.ndarray | np.generic | jax.Array)
    return is_numeric and jnp.issubdtype(jax.typeof(value).dtype, jnp.inexact)


def _as_array(value: Any) -> Any:
    """As a transformation reads it: a Python float is weak, and 64 bits need `jax_enable_x64`."""
    return jnp.asarray(value) if _is_float(value) else value


def _for_types_of(args: Any, tolerance: Any) -> Any:
    if not isinstance(tolerance, Mapping):
        return tolerance
    by_type = {np.dtype(kind): value for kind, value in tolerance.items()}
    return max(
        (by_type.get(x.dtype, 0.0) for x in jax.tree.leaves(args) if _is_float(x)), default=0
    )


def _linearized(f: Any, args: Sequence[Any], wrt: list[int]) -> Callable[..., Any]:
    """`f`, with the derivative that `jax.linearize` gives."""

    def plain(*moving: Any) -> Any:
        given = dict(zip(wrt, moving, strict=True))
        return f(*(given.get(k, arg) for k, arg in enumerate(args)))

    def rule(primals: Any, tangents: Any) -> Any:
        values, linear = jax.linearize(plain, *primals)
        return values, linear(*tangents)

    function = jax.custom_jvp(plain)
    function.defjvp(rule)
    return named_as(f, lambda *given: function(*(given[k] for k in wrt)))
