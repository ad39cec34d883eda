"""Checks one recorded op alone, on the inputs that it had in the real run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gradcheck import counting
from gradcheck.calls.alone import bound_alone
from gradcheck.calls.call import BoundFunction, Call
from gradcheck.calls.defects import UnsupportedError
from gradcheck.calls.engine import Engine
from gradcheck.clock import OutOfTime
from gradcheck.counting import Stage
from gradcheck.frameworks.engine import Keep
from gradcheck.pipeline.options import Judgement, Options
from gradcheck.pipeline.orders import repeating_draws
from gradcheck.pipeline.standards import against_slope
from gradcheck.program.program import Op, Tensor
from gradcheck.results.result import Result
from gradcheck.twin.traced import TracedFunction
from gradcheck.twin.validate import trace

EVERYTHING = Keep.VALUES | Keep.SOURCES | Keep.OPENED


@counting.stage(Stage.OP_ALONE)
def judge_alone(
    call: Call,
    op: Op,
    inputs: Sequence[Tensor],
    varying: Sequence[bool],
    used: Sequence[bool],
    options: Options,
) -> Result | None:
    """`varying` flags the inputs to judge, and `used` the outputs. None if it cannot run alone."""
    options = replace(options, keep=Keep.VALUES, exhaustive=None)
    try:
        with bound_alone(call, op, inputs, varying, used) as alone:
            result = against_slope(alone, None, options).result
    except call.framework.kernels.cannot_run():
        return None
    if result.reason_code == "time":
        raise OutOfTime
    return result


def traced_with_sources(judgement: Judgement, seed: int) -> TracedFunction | None:
    """An eager trace in reverse mode, in which each op has its source line and its inputs.

    The trace behind the judgement is used if it is one already.
    """
    traced = judgement.traced
    if traced and traced.has_sources and not traced.saw_graphs and not traced.real.forward_mode:
        return traced
    return traced_anew(judgement.engine.function, seed, EVERYTHING)


def traced_anew(function: BoundFunction, seed: int, wanted: Keep) -> TracedFunction | None:
    for keep in (wanted, wanted & ~Keep.OPENED):  # some functions run only compiled
        try:
            with repeating_draws(function.root):
                traced = trace(Engine(function), seed, keep)
        except UnsupportedError:
            return None
        if traced.program is not None:
            return traced
    return None


def as_written(op: Op) -> tuple[Any, ...]:
    """A key that is the same for all the ops that one line of a loop runs."""
    return *map(id, op.layers[-1:]), op.name, op.source
