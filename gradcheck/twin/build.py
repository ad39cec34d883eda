"""The `build_twin` stage: runs the validated program in float64, which makes it the twin."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gradcheck import counting
from gradcheck.counting import Stage
from gradcheck.judge.analytic import AnalyticDerivative
from gradcheck.program.program import without_choices
from gradcheck.twin.op_validation import ValidatedOps
from gradcheck.twin.prove import Proved
from gradcheck.twin.record import RealRun
from gradcheck.twin.twin import Twin
from gradcheck.twin.wide_program import WideProgram


@dataclass(frozen=True, eq=False)
class BuiltTwin:
    """A twin that is finite wherever the real run is."""

    twin: Twin
    derivative_is_finite: bool
    analytic: AnalyticDerivative | None  # in reverse mode, it knows the VJP that showed that


@counting.stage(Stage.TWIN)
def build_twin(run: RealRun, proved: Proved, ops: ValidatedOps | None) -> BuiltTwin | None:
    """None if the program does not run in float64.

    The twin's values drift from the real ones, so it may make another choice: it may send a row to
    another expert, and then a shape no longer fits. The second attempt keeps the real choices.
    """
    if ops is None:
        return None
    wide = ops.wide
    if built := _attempt(wide, run, proved.safe_move):
        return built
    with_real_choices = wide.as_program(without_choices(wide.program), ops.choices)
    return _attempt(with_real_choices, run, proved.safe_move)


def _attempt(wide: WideProgram, run: RealRun, safe_move: float) -> BuiltTwin | None:
    try:
        twin = Twin(wide, run.problem, safe_move)
        values_are_finite = np.isfinite(twin.y).all()
    except wide.kernels.cannot_run():
        return None
    if twin.forward_mode:
        analytic, derivative_is_finite = None, bool(np.isfinite(twin.jvp(run.vector)).all())
    else:
        analytic = AnalyticDerivative(twin, run.vector.joined().astype(twin.outputs.dtype))
        derivative_is_finite = not analytic.non_finite
    if not values_are_finite or (run.derivative_is_finite and not derivative_is_finite):
        return None
    return BuiltTwin(twin, derivative_is_finite, analytic)
