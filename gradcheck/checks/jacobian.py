"""`compute_gradient`: whole Jacobians, laid out as `tf.test.compute_gradient` has them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradcheck.calls.bind import bind
from gradcheck.calls.choice import choose
from gradcheck.calls.engine import Engine
from gradcheck.errors import UsageError, require_callable
from gradcheck.frameworks.loading import part_of_tensorflow
from gradcheck.frameworks.protocol import Framework
from gradcheck.judge.analytic import AnalyticDerivative
from gradcheck.judge.problem import Problem
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.columns import measure_columns
from gradcheck.numerics.layout import Array
from gradcheck.numerics.slopes import Differences
from gradcheck.numerics.vectors import Vector
from gradcheck.twin.real import RealProblem
from gradcheck.twin.traced import TracedFunction
from gradcheck.twin.validate import trace

MOST_ENTRIES = 1 << 26


def compute_gradient(
    f: Callable[..., Any], x: Sequence[Any], delta: float | None = None
) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
    """The autodiff and the numerical Jacobians of `f(*x)`, one for each argument.

    Rows are outputs and columns inputs; a complex entry takes two of each. Without `delta`, each
    entry gets the step size that suits it. Jacobians above 2**26 entries in all are refused.
    """
    __tracebackhide__ = True
    require_callable("f", f)
    if not isinstance(x, list | tuple):
        raise UsageError(f"x is a {type(x).__name__}: pass a list or tuple of the arguments of f")
    if delta is not None and not 0 < delta < math.inf:
        raise UsageError(f"delta={delta!r} will not do: pass a positive step size, or None")
    framework = choose(None, f, x)
    # Each argument gets a Jacobian of its own, even if one tensor is passed twice.
    args = [framework.renewed(_as_tensor(item, framework)) for item in x]
    with (
        bind(f, args, wrt=list(range(len(args))), framework=framework.name) as call,
        np.errstate(all="ignore"),
    ):
        call.drop_losses("TensorFlow's function has no place for them")
        if len(call.outputs) != 1:
            raise UsageError(f"f returns {len(call.outputs)} float tensors: return exactly one")
        problem = RealProblem(Engine(call))
        rows, columns = problem.outputs.size, problem.inputs.size
        if rows * columns > MOST_ENTRIES:
            raise UsageError(
                f"the Jacobian of f would have {rows} x {columns} entries, above the limit of "
                f"{MOST_ENTRIES}: use gradcheck.check, which needs no Jacobian"
            )
        first_row = _analytic(problem, 1)  # an empty output must still have a sound gradient
        traced = trace(Engine(call), seed=0)
        analytic = _recorded_rows(traced) if rows > 1 else first_row[:rows]
        analytic = _analytic(problem, rows) if analytic is None else analytic
        numeric = _numeric(traced, delta)
    blocks = problem.inputs.blocks
    first, second = (
        tuple(matrix[:, block.span].astype(block.real_dtype) for block in blocks)
        for matrix in (analytic, numeric)
    )
    return first, second


def _as_tensor(item: Any, framework: Framework) -> Any:
    """TensorFlow's own function converts by its rules, under which a Python float is a float32."""
    if framework.name == "tensorflow":
        return part_of_tensorflow("compute_gradient", framework.name, "autodiff").converted(item)
    if framework.is_tensor(item) or framework.is_variable(item):
        return framework.values_of(item)
    return framework.tensor(np.asarray(item))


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


def _recorded_rows(traced: TracedFunction) -> Array | None:
    """From the recorded ops, where they are proved to be the whole backward pass."""
    if traced.proved_twin is None or traced.stands_in or traced.real.masked.size:
        return None
    return AnalyticDerivative(traced.proved_twin.in_own_types(), traced.vector.joined()).jacobian


def _analytic(problem: RealProblem, rows: int) -> Array:
    inputs, outputs = problem.inputs, problem.outputs
    matrix = np.zeros((rows, inputs.size), inputs.dtype)
    for row in range(rows):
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


def _numeric(traced: TracedFunction, delta: float | None) -> Array:
    real, twin = traced.real, traced.proved_twin
    half = limits.is_half(real.precision.eps)
    problem: Problem = twin if twin and (half or not (delta or twin.plan.has_opaque_ops)) else real
    matrix = np.zeros((real.outputs.size, real.inputs.size), real.inputs.dtype)
    if not matrix.size:
        return matrix
    if delta is not None:
        for entry in range(real.inputs.size):
            up, down = problem.function.changes(Vector.one_hot(real.inputs, entry), [delta, -delta])
            matrix[:, entry] = (up - down) / (2 * delta)
        return matrix
    numeric = Differences(problem.function, problem.scales, np.random.default_rng(0))
    for block in real.inputs.blocks:
        precision = problem.precision.allowance * limits.SUSPICION
        table = measure_columns(numeric, block, np.isfinite(real.x[block]), precision)
        matrix[:, block.span] = np.where(np.isfinite(table.bound), table.value, np.nan)
    return matrix
