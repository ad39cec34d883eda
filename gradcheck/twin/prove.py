"""The `prove` stage: records the run again at a moved point, to prove that nothing was missed.

program/proof.py says why, and compares the two recordings. This module chooses the moved point and
the other cotangents.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gradcheck import counting, watchdog
from gradcheck.counting import Stage
from gradcheck.frameworks.engine import Keep
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import Array
from gradcheck.numerics.sampling import random_vector
from gradcheck.numerics.vectors import Vector
from gradcheck.program.program import (
    Kind,
    Program,
    Recording,
    RuleCall,
    Trait,
    flatten,
    walk,
    with_opaque_groups,
)
from gradcheck.program.proof import OTHER_PATH, Proof, compare_recordings
from gradcheck.twin.record import RealRun


@dataclass(frozen=True, eq=False)
class Proved:
    """Whether a recording is all there is to the function, and the program to replay."""

    proof: Proof = OTHER_PATH
    safe_move: float = 0.0  # the size of the move under which the function ran the same ops
    program: Program | None = None  # with its opaque groups closed; None if it is of no use
    spared: tuple[RuleCall, ...] = ()  # rules that got no huge cotangent, as a solver ran beside


@counting.stage(Stage.PROVE)
def prove(run: RealRun) -> Proved:
    """Tries smaller and smaller moves, until the user's code takes the same branches."""
    recording = run.recording
    if recording is None or not np.isfinite(run.problem.y).all():
        return Proved()
    program, rng = recording.program, np.random.default_rng(0)
    sizes: tuple[float, ...] = limits.PROOF_MOVES
    if limits.is_half(program.eps):  # 16 bits would round the smaller moves away
        sizes = sizes[0], 2 * program.eps
    proof, safe_move = OTHER_PATH, 0.0
    for size in sizes:
        if (proof := _proof_at(size, run, recording, rng)).same_path:
            safe_move = size
            break
    # An incomplete recording gives no verdict, but `blame` can still look for the culprit in it.
    if not proof.complete and Keep.SOURCES not in run.keep:
        return Proved(proof, safe_move)
    closed = replace(program, body=with_opaque_groups(program.body, proof.opaque))
    spared = _beside_a_solver(recording) if run.problem.precision.iterates else ()
    return Proved(proof, safe_move, closed, spared)


def _beside_a_solver(recording: Recording) -> tuple[RuleCall, ...]:
    """Such a rule may clip behind a Python `if`, which only a check of its own would show."""
    program = recording.program
    rules = (op for op in program.body if op.kind == Kind.RULE)
    plain = {rule.rule_of for rule in rules if not program.iterates(flatten(rule.body))}
    owners = (op for op in program.body if op.kind == Kind.CUSTOM_GRADIENT)
    chosen = (op for op in owners if not op.has(Trait.HOLDS_RULES) and plain & set(op.outputs))
    return tuple(map(recording.call_of, chosen))


def _proof_at(size: float, run: RealRun, recording: Recording, rng: np.random.Generator) -> Proof:
    real, proof = run.problem, Proof()
    moved = real.point_after(real.scales.random(rng) * size)
    for factor in _cotangent_factors(recording.program, real.precision.iterates):
        weights = random_vector(real.vector_layout, rng)
        vector = weights.map(lambda block, part: np.abs(part) * run.vector[block]) * -factor
        try:
            found = _compared_with(moved, vector, run, recording)
            is_a_solver = found.iterates and factor < 1  # it stops early under a tiny cotangent
        except real.engine.kernels.cannot_run() as error:
            found = OTHER_PATH
            is_a_solver = isinstance(error, watchdog.RanTooLongError) and factor > 1
        if is_a_solver:
            real.precision = replace(real.precision, iterates=True)
            return _proof_at(size, run, recording, rng)
        if not (proof := proof.merged(found)).same_path:
            break
    return proof


def _compared_with(point: Sequence[Array], vector: Vector, run: RealRun, first: Recording) -> Proof:
    engine, keep = run.problem.engine, run.keep & ~(Keep.VALUES | Keep.SHORT)
    try:
        with engine.probing():
            other = engine.record(point, run.problem.vectors(vector), keep)
    finally:
        engine.restore()
    with watchdog.RunTimer().running(is_probe=True):  # it runs the opaque groups again
        proof = compare_recordings(first, other, engine.kernels)
    other.tensors.clear()  # its recorder may live on until the next garbage collection
    return proof


def _cotangent_factors(program: Program, backward_iterates: bool) -> list[float]:
    """A custom rule may branch on the size of its cotangent, so it gets a tiny one too.

    That one comes first. It shows a solver, which might never converge under the large one.
    """
    if backward_iterates:
        return [1.0]
    if program.uses_float16:
        return [limits.PROOF_COTANGENT_16]
    if any(op.kind == Kind.RULE for op in walk(program.body)):
        return [limits.SMALL_COTANGENT, limits.LARGE_COTANGENT]
    return [limits.LARGE_COTANGENT]
