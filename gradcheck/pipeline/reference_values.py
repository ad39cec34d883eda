"""Compares the values of a function with those of its reference.

A kernel whose forward pass is wrong may still have the reference's gradient, so gradients alone
would pass it.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from gradcheck.calls.call import Call
from gradcheck.calls.engine import Engine
from gradcheck.calls.runs import Slot
from gradcheck.clock import OutOfTime
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.compare import Slack, compare
from gradcheck.numerics.layout import epsilon
from gradcheck.pipeline.baseline import Baseline, inner_eps
from gradcheck.pipeline.options import Judgement, Options
from gradcheck.pipeline.orders import repeating_draws
from gradcheck.pipeline.two_runs import Pair, failure_of, tally
from gradcheck.results.inconclusive import out_of_time
from gradcheck.results.result import Result

_DIFFERS = (
    "the function's values differ from the reference's by more than rounding. If the reference "
    "only states the gradient of a deliberate surrogate, pass compare_values=False"
)


def values_against(judgement: Judgement, reference: Call, options: Options) -> Result | None:
    """A failure if they differ by more than the rounding of both. None if they agree."""
    call = judgement.engine.function.root
    if judgement.result.reason_code == "random":
        return None
    if all(map(np.array_equal, call.outputs, reference.outputs)):
        return None
    eps = max(judgement.eps, *(epsilon(y.dtype) for y in (*call.outputs, *reference.outputs)))
    try:
        pairs = _pairs(call, reference, eps, options.seed)
        if any(compare(pair.actual, pair.expected, pair.allowed).disagrees for pair in pairs):
            for pair, reverse in zip(
                pairs, _pairs(reference, call, eps, options.seed), strict=True
            ):
                pair.allowed = pair.allowed + reverse.allowed
    except OutOfTime:
        return out_of_time("the values were not compared with the reference's")
    slack = Slack(options.slack.rtol + limits.ALLOWANCE_32, options.slack.atol)
    findings = tally(pairs, ("fn", "reference"), slack, eps).findings
    return failure_of([replace(f, cause="value", explanation=_DIFFERS) for f in findings])


def _pairs(call: Call, standard: Call, eps: float, seed: int) -> list[Pair]:
    """Each output of `call`, with how far rounding moves that of `standard`."""
    engine = Engine(standard.with_leaves(standard.candidates + standard.weights))
    with repeating_draws(standard):
        rng = np.random.default_rng(seed)
        baseline = Baseline(lambda x, _: engine.values(x), engine.point, [], rng, standard.outputs)
        baseline.eps = max(baseline.eps, eps)
        slots = [Slot(name, "output") for name in call.output_names]
        return baseline.pairs(slots, call.outputs, lambda: inner_eps(engine), find_zeros=False)
