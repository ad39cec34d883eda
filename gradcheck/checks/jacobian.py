"""`compute_gradient`: whole Jacobians, laid out as `tf.test.compute_gradient` has them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gradcheck.autodiff.call import Call, bind
from gradcheck.autodiff.flat import FlatProblem
from gradcheck.autodiff.twins import NoTwinError, narrow_dtype, widened
from gradcheck.errors import UsageError, require_callable
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import Array
from gradcheck.numerics.oracles import Differences
from gradcheck.numerics.problem import Function, RealFunction
from gradcheck.numerics.table import measure_columns

MOST_ENTRIES = 1 << 26


def compute_gradient(
    f: Callable[..., Any], x: Sequence[Any], delta: float | None = None
) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
    """The autodiff and the numerical Jacobians of `f(*x)`, one for each argument.

    Rows are outputs and columns inputs; a complex entry takes two of each. Without `delta`, each
    entry gets the step that suits it. Jacobians above 2**26 entries in all are refused.
    """
    __tracebackhide__ = True
    require_callable("f", f)
    if not isinstance(x, list | tuple):
        raise UsageError(f"x is a {type(x).__name__}: pass a list or tuple of the arguments of f")
    if delta is not None and not 0 < delta < math.inf:
        raise UsageError(f"delta={delta!r} will not do: pass a positive step, or None")
    args = [tf.convert_to_tensor(np.array(a) if isinstance(a, np.ndarray) else a) for a in x]
    with bind(f, args, wrt=list(range(len(args)))) as call, np.errstate(all="ignore"):
        call.drop_losses("TensorFlow's function has no place for them")
        if len(call.outputs) != 1:
            raise UsageError(f"f returns {len(call.outputs)} float tensors: return exactly one")
        problem = FlatProblem(call, "eager", "reverse")
        rows, columns = problem.outputs.size, problem.inputs.size
        if rows * columns > MOST_ENTRIES:
            raise UsageError(
                f"the Jacobian of f would have {rows} x {columns} entries, above the limit of "
                f"{MOST_ENTRIES}: use gradcheck.check, which needs no Jacobian"
            )
        analytic = _analytic(problem)
        numeric = _numeric_wide(call, delta) if narrow_dtype(call) else _numeric(problem, delta)
    blocks = problem.inputs.blocks
    first, second = (
        tuple(matrix[:, block.span].astype(block.real_dtype) for block in blocks)
        for matrix in (analytic, numeric)
    )
    return first, second


def max_error(theoretical: Sequence[Array], numerical: Sequence[Array]) -> Any:
    """The largest difference between two lists of Jacobians. A NaN in either gives NaN."""
    __tracebackhide__ = True
    shapes = [[np.shape(matrix) for matrix in side] for side in (theoretical, numerical)]
    if shapes[0] != shapes[1]:
        raise UsageError(
            f"theoretical has shapes {shapes[0]} and numerical {shapes[1]}: match them"
        )
    gaps = [np.abs(np.subtract(a, b)) for a, b in zip(theoretical, numerical, strict=True)]
    return functools.reduce(np.maximum, (gap.max() for gap in gaps if gap.size), 0)


def _analytic(problem: FlatProblem) -> Array:
    inputs, outputs = problem.inputs, problem.outputs
    matrix = np.zeros((outputs.size, inputs.size), inputs.dtype)
    if outputs.size > 1 and problem.replay is not None:
        problem.keep_tape()
    for row in range(max(outputs.size, 1)):  # an empty output must still have a sound gradient
        seed = outputs.one_hot(row) if outputs.size else np.zeros(0, outputs.dtype)
        gradients = problem.engine.derivatives(problem.engine.point, outputs.unpack(seed))[1]
        for block, gradient in zip(inputs.blocks, gradients, strict=True):
            if gradient is None:
                continue
            if gradient.shape != block.shape or (not outputs.size and gradient.any()):
                raise ValueError(
                    f"the gradient to '{block.name}' has shape {gradient.shape}, or is not zero "
                    f"for an empty output; the input has shape {block.shape}"
                )
            if gradient.dtype != block.dtype:
                raise ValueError(
                    f"the gradient to '{block.name}' has dtype {gradient.dtype}, not {block.dtype}"
                )
            matrix[row : row + 1, block.span] = gradient.ravel().view(block.real_dtype)
    return matrix


def _numeric_wide(call: Call, delta: float | None) -> Array:
    try:
        with widened(call) as twin:
            return _numeric(FlatProblem(twin, "eager", "reverse"), delta)
    except NoTwinError:
        return _numeric(FlatProblem(call, "eager", "reverse"), delta)


def _numeric(problem: FlatProblem, delta: float | None) -> Array:
    matrix = np.zeros((problem.outputs.size, problem.inputs.size), problem.inputs.dtype)
    if not matrix.size:
        return matrix
    if delta is not None:
        x = problem.x
        real = RealFunction(problem.run, x, problem.run(x), problem.outputs, problem.eps)
        for entry in range(problem.inputs.size):
            up, down = real.changes(problem.inputs.one_hot(entry), [delta, -delta])
            matrix[:, entry] = (up - down) / (2 * delta)
        return matrix
    replay = problem.replay
    exact = replay is not None and not replay.blurred
    function: Function = replay if replay and exact else problem.real_function()
    oracle = Differences(function, problem.scales, np.random.default_rng(0))
    for block in problem.inputs.blocks:
        precision = limits.allowance(problem.eps) * limits.SUSPICION
        table = measure_columns(oracle, block, np.isfinite(problem.x[block.span]), precision)
        matrix[:, block.span] = np.where(np.isfinite(table.bound), table.value, np.nan)
    return matrix
