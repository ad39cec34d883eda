"""The `record` stage: runs the derivative once at the user's point, and records every op."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gradcheck import clock, counting
from gradcheck.calls.defects import Defect
from gradcheck.calls.engine import Engine
from gradcheck.counting import Stage
from gradcheck.errors import first_line
from gradcheck.frameworks.engine import Keep, LongLoopError
from gradcheck.frameworks.moved import MovedError
from gradcheck.judge.problem import Precision
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.directions import power_of_two
from gradcheck.numerics.layout import Array, extreme
from gradcheck.numerics.sampling import random_vector
from gradcheck.numerics.vectors import Vector
from gradcheck.program.kernels import Kernels
from gradcheck.program.program import (
    Kind,
    Op,
    Recording,
    RuleCall,
    ancestors,
    descendants,
    walk,
)
from gradcheck.twin.primals import largest_rounding, work_of
from gradcheck.twin.real import RealProblem

_LONG_LOOP = "judged without a float64 twin, as a loop in a graph is too long to record"
_NOT_RECORDED = "judged without a float64 twin, as recording it raises {}"
_OVERWRITES = (
    "the backward pass of '{}' writes over the upstream gradient, which other branches may share"
)


@dataclass(frozen=True, eq=False)
class RealRun:
    """The function and its derivative as they really ran, at the user's point."""

    problem: RealProblem
    vector: Vector  # the cotangent of this run, or in forward mode its tangent
    derivative: Vector  # the VJP or JVP of `vector`
    recording: Recording | None  # None if the framework could not record the run
    keep: Keep
    idle_rules: tuple[RuleCall, ...] = ()  # they got a cotangent of zeros, so were not tested
    notes: tuple[str, ...] = ()
    redrawn: frozenset[int] = frozenset()  # the random values that only the backward pass drew

    @cached_property
    def derivative_is_finite(self) -> bool:
        return self.derivative.is_finite


@counting.stage(Stage.RECORD)
def record(engine: Engine, seed: int, keep: Keep) -> RealRun:
    """Raises `UnsupportedError` if the framework cannot run this derivative at all."""
    clock.doing("recording the function")
    real, notes = RealProblem(engine), list[str]()
    vector = first_vector(real, seed)

    def attempt() -> Recording | None:
        notes.clear()
        try:
            return real.engine.record(real.point, real.vectors(vector), keep)
        except MovedError as error:
            notes[:] = [f"judged without a float64 twin, as {error}"]
        except LongLoopError as error:
            notes[:], real.work = [_LONG_LOOP], error.ops * limits.OP_OVERHEAD
        except engine.kernels.cannot_run() as error:
            notes[:] = [_NOT_RECORDED.format(first_line(error, 120))]
        return None

    def really(alike: Sequence[Array | None] = ()) -> Vector:
        with real.engine.filling(np.nan):  # pipeline/unwritten.py says why
            return real.first_run(vector, alike)

    if (recording := attempt()) is None:
        derivative = really()
        if real.defects:  # the run may succeed without the inputs whose backward pass raises
            recording = attempt()
        if recording is None:
            return RealRun(real, vector, derivative, None, keep, notes=tuple(notes))
    unscaled = vector
    for tries_left in range(limits.RESCALINGS, -1, -1):
        factor = _loss_scale(recording, vector, engine.kernels)
        if factor == 1 or not tries_left and factor != limits.OVERFLOW_BACKOFF:
            break
        del recording  # two would not fit into memory
        # What no scale makes finite is no overflow, but a 1/0 that the backward pass may discard.
        vector = vector * factor if tries_left else unscaled
        if (recording := attempt()) is None:
            return RealRun(real, vector, really(), None, keep, notes=tuple(notes))
    if recording.stands_in:
        derivative = really(results_of(recording, engine.kernels)[1])
    else:
        derivative = real.take(*results_of(recording, engine.kernels))
    _learn_from(recording, real)
    if recording.has_compiled_parts:
        real.bound_probes(vector, derivative)
    idle = _idle_rules(recording, engine.kernels) if np.isfinite(real.y).all() else ()
    redrawn = _redrawn(recording, engine.kernels)
    return RealRun(real, vector, derivative, recording, keep, idle, tuple(notes), redrawn)


def first_vector(real: RealProblem, seed: int) -> Vector:
    """A cotangent with no zeros, or in forward mode such a tangent.

    A loss gets -1. It then rounds just as it does in training, yet a rule cannot ignore it.
    """
    if not real.forward_mode and real.outputs.size == 1:
        return Vector.split(real.outputs, np.full(1, -1, real.outputs.dtype))
    return random_vector(real.vector_layout, np.random.default_rng(seed), bits=7)


def results_of(recording: Recording, kernels: Kernels) -> tuple[list[Array], list[Array | None]]:
    """The outputs and the derivatives of a recorded run."""

    def numbers(value: int) -> Array:
        return kernels.numbers(recording.tensors[value])

    program = recording.program
    derivatives = [None if k is None else numbers(k) for k in program.derivatives]
    return list(map(numbers, program.outputs)), derivatives


def _loss_scale(recording: Recording, cotangent: Vector, kernels: Kernels) -> float:
    """A factor on the cotangent that brings a float16 backward pass into the type's range."""
    program = recording.program
    if not program.uses_float16:
        return 1.0
    used = {k for op in ancestors(program.ops, program.results) for k in op.outputs}
    backward = descendants(program.ops, program.vectors) & {*used, *program.vectors}
    narrow = [k for k in backward if program.values[k].dtype == np.float16]
    sizes = [extreme(kernels.numbers(recording.tensors[k]).astype("f4")) for k in narrow]
    if not np.isfinite(sizes).all():
        return limits.OVERFLOW_BACKOFF
    largest, was_lowered = max(sizes, default=0.0), cotangent.peak < 1 / 4
    if not largest or largest > limits.FLOAT16_LEAST_PEAK or was_lowered:
        return 1.0
    return power_of_two(limits.FLOAT16_PEAK / largest)


def _learn_from(recording: Recording, real: RealProblem) -> None:
    """Tells the real problem what only a recording shows, such as the types used inside."""
    program = recording.program
    if recording.overwriter is not None:
        real.defects[0] = Defect("overwritten", _OVERWRITES.format(recording.overwriter.name))
    eps = max(real.precision.eps, program.eps)
    differentiates_a_solver = real.engine.order > 0 and program.iterates(program.ops)
    real.precision = Precision(eps, 0.0, recording.backward_iterates, differentiates_a_solver)
    real.largest_rounding = largest_rounding(program, program.eps, complete=False)
    real.work = work_of(program)
    real.backward_draws_anew = recording.backward_draws_anew


def _redrawn(recording: Recording, kernels: Kernels) -> frozenset[int]:
    if not recording.backward_draws_anew:
        return frozenset()
    new, program = recording.drawn[1] - recording.drawn[0], recording.program
    held = (k for k in program.data if k in recording.tensors and program.values[k].dtype)
    return frozenset(
        k for k in held if hash(kernels.numbers(recording.tensors[k]).tobytes()) in new
    )


def _idle_rules(recording: Recording, kernels: Kernels) -> tuple[RuleCall, ...]:
    program, tensors = recording.program, recording.tensors

    def got_only_zeros(rule: Op) -> bool:
        cotangents = [k for _, k in rule.output_cotangents if program.values[k].size]
        return bool(cotangents) and not any(kernels.numbers(tensors[k]).any() for k in cotangents)

    ops = list(walk(program.body))
    idle = {rule.rule_of for rule in ops if got_only_zeros(rule)}
    return tuple(
        recording.call_of(op)
        for op in ops
        if op.kind == Kind.CUSTOM_GRADIENT and not idle.isdisjoint(op.outputs)
    )
