"""Checks that inputs which are declared to have no gradient get None or zeros."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gradcheck.calls.bind import bind
from gradcheck.calls.engine import Engine
from gradcheck.calls.runs import gradient_slots, or_zeros
from gradcheck.checks.facts import described
from gradcheck.frameworks.protocol import Failure
from gradcheck.numerics.sampling import random_like
from gradcheck.pipeline.two_runs import Pair, tally
from gradcheck.results.inconclusive import cannot_run
from gradcheck.results.result import Result, Verdict

_STALE = "it is listed in no_gradient, yet it has one: fix the op, or take it off the list"


def check_no_gradient(
    fn: Any,
    args: Any,
    kwargs: Any,
    inputs: Sequence[int | str],
    backend: str,
    seed: int,
    framework: str,
) -> Result:
    __tracebackhide__ = True
    result = Result(verdict=Verdict.PASS)
    with bind(fn, args, kwargs, framework=framework) as call:
        call.leaves = call.select("no_gradient", inputs, integers=True)
        engine = Engine(call, backend)
        try:
            if call.leaves and call.outputs:
                cotangents = random_like(call.outputs, np.random.default_rng(seed))
                found = or_zeros(engine.derivatives(engine.point, cotangents)[1], engine.point)
                slots = zip(gradient_slots(call.leaves), found, strict=True)
                pairs = [Pair(slot, g, np.zeros_like(g), 0.0) for slot, g in slots]
                result = tally(pairs, ("autodiff", "declared"))
        except call.framework.kernels.cannot_run() as error:
            if Failure.NO_RULE not in call.framework.failure_of(error):
                result = cannot_run(f"with backend '{backend}'", error)
    findings = [replace(f, cause="unexpected", explanation=_STALE) for f in result.findings]
    return described(result, call, findings=findings, check="no_gradient", seed=seed)
