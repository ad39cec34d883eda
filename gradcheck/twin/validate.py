"""The `validate_twin` stage: compares the twin as a whole with the real run.

`validate_ops` has shown that the twin computes what the recorded run did. But that run may only
stand in for the real one: a compiled function is opened to be recorded, and a compiler can be
wrong. So here the real run's values and derivative are compared with the recorded ones. This stage
also works out `Result.rounding`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gradcheck import counting
from gradcheck.calls.engine import Engine
from gradcheck.counting import Stage
from gradcheck.frameworks.engine import Keep
from gradcheck.judge.recurrence import recurs
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.compare import compare, local_scale
from gradcheck.numerics.layout import Block, peak, underflow
from gradcheck.numerics.vectors import Parts, Vector
from gradcheck.program.program import Trait
from gradcheck.program.proof import OTHER_PATH
from gradcheck.text import short
from gradcheck.twin.build import BuiltTwin, build_twin
from gradcheck.twin.op_validation import ValidatedOps, validate_ops
from gradcheck.twin.prove import Proved, prove
from gradcheck.twin.record import RealRun, record
from gradcheck.twin.traced import Mismatch, Rounding, TracedFunction
from gradcheck.twin.twin import Twin

_NOT_REPLAYED = "judged without a float64 twin, as its recorded ops do not give their results again"
_MASKED_ROWS = (
    "a mask covers {} rows of a softmax whole, and their scores are lost in it. Those rows were "
    "judged under a smaller mask; keep them out of the loss"
)


def trace(engine: Engine, seed: int, keep: Keep = Keep.VALUES) -> TracedFunction:
    """The stages up to this one, for a function that is needed but is not to be judged."""
    run = record(engine, seed, keep)
    proved = prove(run)
    ops = validate_ops(run, proved)
    return validate_twin(run, proved, ops, build_twin(run, proved, ops))


@counting.stage(Stage.VALIDATE)
def validate_twin(
    run: RealRun, proved: Proved, ops: ValidatedOps | None, built: BuiltTwin | None
) -> TracedFunction:
    """Also gathers what later stages need from the earlier ones, so that the rest can be freed."""
    real, recording = run.problem, run.recording
    traced = TracedFunction(
        real,
        run.vector,
        run.derivative,
        program=proved.program or (recording.program if recording else None),
        proof=proved.proof,
        derivative_is_finite=run.derivative_is_finite,
        has_zero_gradient=any(not run.derivative[b].any() for b in real.derivative_layout.blocks),
        stands_in=recording is not None and recording.stands_in,
        saw_graphs=recording is not None and recording.saw_graphs,
        idle_rules=run.idle_rules + proved.spared,
        tensors=ops.tensors if ops else {},
        has_sources=ops is not None and Keep.SOURCES in run.keep,
        notes=run.notes,
        redrawn=run.redrawn,
    )
    if ops is None or built is None:
        if proved.proof.complete:
            return replace(traced, notes=(*traced.notes, _NOT_REPLAYED))
        return traced
    traced = replace(traced, twin=built.twin, analytic=built.analytic, rounding=_rounding(run, ops))
    if ops.masked_rows:
        traced = replace(traced, notes=(*traced.notes, _MASKED_ROWS.format(ops.masked_rows)))
    if built.derivative_is_finite and not run.derivative_is_finite:
        return replace(traced, mismatch=Mismatch.NOT_FINITE)
    traced = replace(traced, stops_went_astray=_stops_went_astray(ops, built.twin))
    if not traced.stands_in:
        return traced
    if _values_differ(run, ops, built.twin):
        return replace(traced, mismatch=Mismatch.VALUES, proof=OTHER_PATH)
    gaps = {b: gap.difference for b, gap in ops.gaps.items() if gap.difference is not None}
    if gaps and _gap_recurs(run, Vector.of(real.derivative_layout, gaps), built.twin):
        return replace(traced, mismatch=Mismatch.DERIVATIVE)
    largest = max((gaps.from_real for gaps in ops.gaps.values()), default=0.0)
    if largest > built.twin.precision.allowance:
        note = (
            "the real run rounds otherwise than its ops do one by one, which moves a gradient by "
            f"{short(largest, 1)} of its size. That is no fault, as the gap does not recur at "
            "nearby points"
        )
        return replace(traced, notes=(*traced.notes, note))
    return traced


def _rounding(run: RealRun, ops: ValidatedOps) -> dict[Block, Rounding]:
    found, blocks = {}, run.problem.derivative_layout.blocks
    for block, origin, loss in zip(blocks, ops.digits_lost_in, ops.losses, strict=True):
        together = blocks if run.problem.forward_mode else [block]
        found[block] = Rounding(
            _share_of_rounding(ops, together), origin, None if ops.gaps[block].is_closer else loss
        )
    return found


def _share_of_rounding(ops: ValidatedOps, blocks: list[Block]) -> float:
    """A gradient that is too small for float32 to hold counts as exact."""
    gap = math.hypot(*(ops.gaps[block].rounding for block in blocks))
    if gap <= underflow(np.float32) * math.sqrt(sum(block.size for block in blocks)):
        return 0.0
    return gap / max(math.hypot(*(ops.gaps[block].size for block in blocks)), gap)


def _stops_went_astray(ops: ValidatedOps, twin: Twin) -> bool:
    """Whether a function has stops, and the twin's values contradict a branch that it recorded.

    An adaptive solver stops the gradient of its step size, which does no harm while it accepts
    only accurate steps. Its twin chooses other step sizes, yet accepts the steps that it accepted.
    """
    wide, program = twin.wide, twin.wide.program
    if twin.primals is None or not any(op.has(Trait.STOPS) for op in program.forward):
        return False
    if limits.is_half(program.eps):  # the real function could resolve nothing
        return False
    flags = (
        k for k in ops.choices if program.values[k].dtype == bool and program.values[k].size == 1
    )
    tests = [k for k in flags if k in program.varying and k not in wide.derivative_values]
    if not tests:
        return False
    counting.count_runs()
    try:
        found = twin.primals.values(tests)
    except wide.kernels.cannot_run():
        return False
    return any(
        wide.kernels.numbers(found[k]) != wide.kernels.numbers(ops.choices[k]) for k in tests
    )


def _values_differ(run: RealRun, ops: ValidatedOps, twin: Twin) -> bool:
    """The twin's drift from the recorded outputs shows how far rounding alone can move them."""
    drift = limits.RUN_MARGIN * peak(twin.y - ops.y)
    rounding = limits.other_arithmetic(run.problem.precision.eps) * local_scale(ops.y)
    return compare(run.problem.y, ops.y, np.maximum(rounding, drift)).disagrees


def _gap_recurs(run: RealRun, here: Vector, twin: Twin) -> bool:
    real, recorded = run.problem, twin.in_own_types()

    def gap_after(move: Vector, blocks: Sequence[Block]) -> Parts:
        found = real.moved(move).derivative(run.vector)
        parts = recorded.moved(move).derivative(run.vector, blocks)
        return ((block, found[block] - part) for block, part in parts)

    return recurs(real, here, gap_after)
