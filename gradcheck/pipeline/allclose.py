"""Measures the `rtol` and `atol` with which `assert_allclose` holds between a type and float64.

A verdict needs no tolerance, but a test that users write by hand does. So for a report, the
function runs on fresh inputs and upstream gradients, once in its own type and once in float64. The
figures of the check itself play no part: they come from probes, loss scales and special points.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gradcheck import clock
from gradcheck.calls.call import Call
from gradcheck.calls.counterparts import counterpart
from gradcheck.calls.engine import Engine
from gradcheck.calls.runs import or_zeros
from gradcheck.fatal import passing_over
from gradcheck.frameworks.engine import Keep, Leaf
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.allclose import Errors, tolerance_of
from gradcheck.numerics.layout import EPS32, EPS64, Array, epsilon, widen
from gradcheck.numerics.sampling import drawn_near, standard_normal_like
from gradcheck.pipeline.orders import repeating_draws
from gradcheck.program.interpreter import Interpreter
from gradcheck.program.program import Tensor
from gradcheck.twin.traced import TracedFunction
from gradcheck.twin.validate import trace
from gradcheck.twin.wide_program import WideProgram

Draw = Callable[[int], Mapping[str, Array]]  # from a number to fresh arguments, by their names
Results = list[Array]  # the values, and then the gradients
Run = Callable[[Sequence[Array], Sequence[Array]], Results]  # of a point and its upstream gradients


class NoToleranceError(Exception):
    """Says why none can be recommended."""


def measure_allclose(
    call: Call, dtype: str, backend: str, seed: int, draw: Draw | None
) -> dict[str, Any]:
    """`dtype` is the narrowest type that the call computes in. docs/reports.md has the keys."""
    clock.doing("measuring tolerances for the report")
    if len(call.leaves) > limits.DEEP_MODEL_TENSORS:
        raise NoToleranceError("one tolerance does not fit all the tensors of a model")
    if not any(y.size for y in call.outputs):
        raise NoToleranceError("its outputs are empty")
    values, gradients = [Errors() for _ in call.outputs], [Errors() for _ in call.leaves]
    ranges: list[list[tuple[float, float]]] = []
    with repeating_draws(call, backend):
        traced, rng = trace(Engine(call), seed), np.random.default_rng(seed)
        real, exact = _run_of(Engine(call, backend)), _in_float64(call, traced)
        for number in range(count := _count_of_draws(traced)):
            point = _point(call.leaves, draw(number) if draw else {}, rng)
            upstream = _upstream(call.outputs, number, rng)
            # A draw may leave the domain, or change the shape of an output.
            with passing_over(call.framework.kernels.cannot_run):
                found, expected = real(point, upstream), exact(point, upstream)
                for errors, *pair in zip(values + gradients, found, expected, strict=True):
                    errors.add(*pair)
                ranges.append(list(map(_range_of, point)))
    if len(ranges) < count / 2:
        raise NoToleranceError("it does not run on most inputs like these")
    if (tolerance := tolerance_of(gradients, dtype)) is None:
        raise NoToleranceError("one that holds would accept a gradient of zero too")
    ends = zip(call.leaves, np.min(ranges, 0)[:, 0], np.max(ranges, 0)[:, 1], strict=True)
    spans = {leaf: (low, high) for leaf, low, high in ends if low <= high}
    names = _short_names(call.leaves)
    # A weight's gradient is a sum over the batch, and can need far more than its input's does.
    alone = {leaf: tolerance_of([e], dtype) for leaf, e in zip(call.leaves, gradients, strict=True)}
    most = tolerance["atol"] / limits.ALLCLOSE_FAR_TIGHTER
    return {
        **tolerance,
        "tighter": {names[v]: own for v in spans if (own := alone[v]) and own["atol"] < most},
        "values": tolerance_of(values, dtype),
        "shapes": {names[leaf]: leaf.value.shape for leaf in spans},
        "ranges": {names[leaf]: span for leaf, span in spans.items()},
    }


def _short_names(leaves: Sequence[Leaf]) -> dict[Leaf, str]:
    """Keras numbers its layers, so the start of a weight's name differs from case to case."""
    names = {leaf: leaf.name.rpartition("/")[2] for leaf in leaves}
    are_distinct = len(set(names.values())) == len(names)
    return names if are_distinct else {leaf: leaf.name for leaf in leaves}


def _range_of(array: Array) -> tuple[float, float]:
    """Of its finite entries, and of both parts of complex ones."""
    parts = np.ravel(widen(array)).view(np.float64)
    parts = parts[np.isfinite(parts)]
    return parts.min(initial=math.inf), parts.max(initial=-math.inf)


def _count_of_draws(traced: TracedFunction) -> int:
    """A large function needs few, as each of them has many entries."""
    work = traced.real.work + traced.real.inputs.size
    return int(np.clip(limits.ALLCLOSE_WORK // max(work, 1), *limits.ALLCLOSE_DRAWS))


def _point(
    leaves: Sequence[Leaf], fresh: Mapping[str, Array], rng: np.random.Generator
) -> list[Array]:
    """What a spec does not draw, such as a weight or a plain example, is drawn near its value."""

    def one(name: str, value: Array) -> Array:
        drawn = fresh.get(name, value)
        if drawn.shape != value.shape or np.array_equal(drawn, value):
            return drawn_near(value, rng)
        return drawn

    return [one(leaf.name, leaf.value) for leaf in leaves]


def _upstream(outputs: Sequence[Array], number: int, rng: np.random.Generator) -> list[Array]:
    """Tests use ones as well as random numbers, and a sum rounds differently under each."""
    if number % 4 == 3:
        return [np.ones_like(y) for y in outputs]
    return standard_normal_like(outputs, rng)


def _run_of(engine: Engine) -> Run:
    """The first run is at the user's point, which shows how long the later ones may take."""
    outputs = engine.function.outputs
    engine.derivatives(engine.point, [np.ones_like(y) for y in outputs])

    def run(point: Sequence[Array], upstream: Sequence[Array]) -> Results:
        point = [a.astype(like.dtype) for a, like in zip(point, engine.point, strict=True)]
        upstream = [u.astype(like.dtype) for u, like in zip(upstream, outputs, strict=True)]
        with engine.probing():
            values, gradients = engine.derivatives(point, upstream)
        return values + or_zeros(gradients, point)

    return run


def _in_float64(call: Call, traced: TracedFunction) -> Run:
    """The function on float64 arguments, as a test would call it. Otherwise its twin."""
    # float32 has 13 bits to spare, so it will do for a 16-bit op that has no float64 kernel.
    finest = EPS32 if limits.is_half(traced.real.precision.eps) else EPS64
    twin = traced.proved_twin
    if twin is not None and (twin.precision.eps > finest or twin.wide.replaced_leaves):
        twin = None
    if not call.weights:
        with passing_over(call.framework.kernels.cannot_run):
            if run := _on_wide_arguments(call, may_narrow_inside=twin is None):
                return run
    if twin is None:
        raise NoToleranceError("it does not run in float64, and has no twin that does")
    return _replay_of(twin.wide)


def _on_wide_arguments(call: Call, may_narrow_inside: bool) -> Run | None:
    """None if that is no float64 run, as behind `x.float()`."""
    with counterpart(call, call.fn, widen, call.framework.name) as wide:
        engine, upstream = Engine(wide), [np.ones_like(y) for y in wide.outputs]
        eps = max(epsilon(y.dtype) for y in wide.outputs)
        if not may_narrow_inside:
            eps = max(eps, engine.record(engine.point, upstream, Keep(0)).program.eps)
        if eps > EPS64:
            return None
        inner = _run_of(engine)

    def run(point: Sequence[Array], upstream: Sequence[Array]) -> Results:
        with wide.resumed():  # JAX's 64 bits must be off again for the run in the op's own type
            return inner(point, upstream)

    return run


def _replay_of(wide: WideProgram) -> Run:
    program, kernels = wide.program, wide.kernels
    interpreter = Interpreter(program.ops, program.results)

    def run(point: Sequence[Array], upstream: Sequence[Array]) -> Results:
        fresh = {k: point[position] for k, position in program.leaves.items()}
        fresh |= dict(zip(program.vectors, upstream, strict=True))

        def given(value: int) -> Tensor:
            return kernels.tensor(widen(fresh[value])) if value in fresh else wide.constant(value)

        found = interpreter.run(given, wide.run)
        gradients = [None if k is None else kernels.numbers(found[k]) for k in program.derivatives]
        return [kernels.numbers(found[k]) for k in program.outputs] + or_zeros(gradients, point)

    return run
