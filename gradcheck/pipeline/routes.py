"""Decides which function is differenced, and which derivative is compared with it.

This is the only place where that is decided. A check takes its first route. It goes on to the next
one only for the tensors that are still unresolved, and only while nothing has failed.
"""

from __future__ import annotations

from dataclasses import dataclass

from gradcheck.calls.defects import UnsupportedError
from gradcheck.errors import UsageError
from gradcheck.judge.judge import is_small
from gradcheck.judge.problem import Problem
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import EPS32
from gradcheck.pipeline.options import Options, Reference
from gradcheck.program.program import Kind, Trait, flatten
from gradcheck.twin.mixed import MixedProblem
from gradcheck.twin.real import RealProblem
from gradcheck.twin.traced import Mismatch, TracedFunction
from gradcheck.twin.validate import trace


@dataclass(frozen=True, eq=False)
class Route:
    """One way of judging a derivative."""

    problem: Problem
    exhaustive: bool  # each input entry is moved alone; otherwise the problem is probed
    standard: Problem | None = None  # if set, its gradient takes the place of finite differences
    other_eps: float = 0.0  # of the narrowest arithmetic in a reference
    is_a_shortcut: bool = False  # it probes a small input, and counts only where that is sharp


def choose_routes(
    traced: TracedFunction, reference: Reference | None, options: Options
) -> tuple[Route, ...]:
    exhaustive = options.exhaustive
    if exhaustive is None:
        exhaustive = is_small(traced.real.inputs, traced.real.outputs)
        exhaustive &= not _is_slow_by_entries(traced)
    if reference is None:
        routes = _against_slope(traced, exhaustive)
        if exhaustive and options.exhaustive is None and _has_a_costly_table(traced):
            return Route(routes[0].problem, exhaustive=False, is_a_shortcut=True), *routes
        return routes
    return (_against_reference(traced, reference, exhaustive, options.seed),)


def _has_a_costly_table(traced: TracedFunction) -> bool:
    """Each entry takes a sweep of an opaque op, and one run of that may take milliseconds."""
    twin, is_many = traced.proved_twin, traced.real.inputs.size > limits.EXPENSIVE_ENTRIES
    return is_many and twin is not None and twin.plan.has_opaque_ops


def _is_slow_by_entries(traced: TracedFunction) -> bool:
    """With no twin, each entry of a float32 function takes a sweep of some thirty runs.

    In a twin it takes two. There the built-in rules show single entries too, if all ops are open.
    """
    real, twin = traced.real, traced.proved_twin
    work = real.inputs.size * real.work
    if twin is None or traced.stops_went_astray:
        return real.precision.eps >= EPS32 and work > limits.LARGEST_SWEPT_WORK
    has_rules = not (twin.closed_entries or twin.forward_mode)
    return has_rules and work > limits.LARGEST_TABLED_WORK


def _against_slope(traced: TracedFunction, exhaustive: bool) -> tuple[Route, ...]:
    real, twin = Route(traced.real, exhaustive), traced.proved_twin
    if twin is None:
        # The recording is missing, or misses something. Only the real function shows it all.
        return (real,)
    if traced.mismatch != Mismatch.NONE:
        # The twin's derivative is not the one that really ran. So the real one is judged, and the
        # twin supplies only the slope.
        return (Route(MixedProblem(traced.real, twin, is_its_twin=True), exhaustive),)
    # The last resort, for slopes that no one step size resolves. It is too slow to go by entries.
    whole, op_by_op = Route(twin, exhaustive), Route(twin.op_by_op(), exhaustive=False)
    if traced.stops_went_astray:
        # The twin would blame a stop for a gap that the real function does not have.
        return real, whole
    real_can_resolve = exhaustive and not limits.is_half(traced.real.precision.eps)
    if not (twin.plan.has_opaque_ops and real_can_resolve):
        return whole, op_by_op
    if len(twin.wide.program.forward) <= limits.FEW_OPS:
        # The function is little more than its opaque op. The twin would be no sharper, and would
        # sweep that op again for each of its own step sizes.
        return real, whole, op_by_op
    # The twin cannot see the kinks inside an opaque op, and the real function can.
    return whole, real, op_by_op


def _against_reference(
    traced: TracedFunction, reference: Reference, exhaustive: bool, seed: int
) -> Route:
    own = _against_slope(traced, exhaustive=False)[0].problem
    if reference.by_slope:
        # The reference is written in NumPy, and has no gradient.
        return Route(MixedProblem(own, RealProblem(reference.engine)), exhaustive)
    other = _traced_reference(reference, seed)
    standard = other.proved_twin or other.real
    eps = other.real.precision.eps
    if other.proof.leak is not None or _calls_python(other):
        # A part of it goes through NumPy, so its own gradient misses that part.
        return Route(MixedProblem(own, standard), exhaustive, other_eps=eps)
    if other.real.defects:
        raise _unusable(next(iter(other.real.defects.values())).explanation)
    return Route(own, exhaustive=False, standard=standard, other_eps=eps)


def _calls_python(traced: TracedFunction) -> bool:
    """Whether a value passes through a callback, such as `tf.numpy_function`, with no rule."""
    if (program := traced.program) is None:
        return False
    forward = set(program.forward)
    outside_rules = flatten(op for op in program.body if op.kind != Kind.CUSTOM_GRADIENT)
    return any(op in forward and op.has(Trait.OPAQUE) for op in outside_rules)


def _traced_reference(reference: Reference, seed: int) -> TracedFunction:
    try:
        return trace(reference.engine, seed)
    except UnsupportedError as error:
        raise _unusable(str(error)) from error


def _unusable(why: str) -> UsageError:
    return UsageError(f"reference has no usable gradient ({why}): pass one that has")
