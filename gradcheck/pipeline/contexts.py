"""Runs a call in the situations of a context, and compares each with the plain calls."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from gradcheck import counting
from gradcheck.calls.call import Call
from gradcheck.calls.engine import Engine
from gradcheck.calls.situations import NotApplicableError, OverwrittenError, Setup, Situation
from gradcheck.counting import Stage
from gradcheck.errors import first_line
from gradcheck.frameworks.protocol import Way
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.compare import compare
from gradcheck.numerics.layout import widen
from gradcheck.pipeline.baseline import Baseline, inner_eps
from gradcheck.pipeline.options import Judgement, Options
from gradcheck.pipeline.two_runs import tally
from gradcheck.results.result import Finding, Result, Verdict, amended

# What a failure in each context usually means.
_MEANINGS = {
    "dynamic_shapes": "a static shape such as x.shape[0] is used where tf.shape(x) is needed",
    "reuse": "the backward pass reads state that two calls share, or a cache has gone stale",
    "second_backward": "the backward pass consumes or overwrites what the forward pass saved",
    "sparse_upstream": "dy is IndexedSlices after a gather, and needs tf.convert_to_tensor first",
    "unused_output": "the backward pass mishandles the None or zeros of an unused output",
    "no_tape": "another forward pass runs with no tape, so the gradient belongs to other values",
    "frozen_inputs": "one gradient is computed only if another input needs one too",
    "strided_inputs": "a kernel takes an input for contiguous",
    "strided_upstream": "a kernel takes the upstream gradient for contiguous, or for its own",
    "vectorized": "vectorizing drops a custom gradient, or its state is shared between examples",
    "saved_model": "a custom gradient cannot be saved, or is lost on the way",
}
_OVERWRITES = "the backward pass writes over the upstream gradient, which other branches may share"


def remark_on(context: str, how: str = "") -> str:
    where = f"in the context '{context}'" + (f", {how}," if how else "")
    return f"{where} this usually means that {_MEANINGS[context]}"


def shown_by(result: Result, context: str, remark: str = "") -> Result:
    """With one finding for each tensor, whose `mode` is the context."""
    findings = {(f.input, "" if f.input else f.output): f for f in reversed(result.findings)}
    shown = [replace(f, mode=context, remark=remark or f.remark) for f in findings.values()]
    return amended(result, findings=shown[::-1])


def compare_in(
    setup: Setup, context: str, ways: Sequence[Way], may_raise: bool = False
) -> Iterator[Result | NotApplicableError]:
    """For each situation, its result or why it was not run.

    With `may_raise`, an exception in a situation is no failure, as it misleads nobody.
    """
    for way in ways:
        try:
            for situation in way(setup):
                try:
                    result = _compare(setup, situation, context, may_raise)
                except NotApplicableError as why:
                    yield why
                    continue
                if result is not None:
                    yield shown_by(result, context, remark_on(context, situation.how))
        except NotApplicableError as why:
            yield why


def first_failure(setup: Setup, context: str, ways: Sequence[Way]) -> Result | None:
    found = compare_in(setup, context, ways, may_raise=True)
    with setup.call.framework.contexts.settings():
        return next((each for each in found if isinstance(each, Result) and each.findings), None)


@counting.stage(Stage.AS_GIVEN)
def failure_in_usual_contexts(call: Call, judgement: Judgement, options: Options) -> Result | None:
    """Tries a custom rule that has passed in the few situations that nearly every program has."""
    traced, usual = judgement.traced, call.framework.contexts.of_every_check
    if not (usual and traced and traced.has_custom_rules and "reverse" in options.modes):
        return None
    setup = Setup(call, np.random.default_rng(options.seed), options.slack)
    for context, ways in usual.items():
        if (failure := first_failure(setup, context, ways)) is not None:
            return failure
    return None


def _compare(setup: Setup, situation: Situation, context: str, may_raise: bool) -> Result | None:
    """None if a contrived situation shows nothing."""
    call, cannot_run = setup.call, setup.call.framework.kernels.cannot_run
    try:
        baseline = Baseline(situation.expected, situation.point, situation.cotangents, setup.rng)
    except cannot_run() as error:
        if situation.is_contrived:
            return None
        raise NotApplicableError(f"a plain call raises there ({first_line(error, 160)})") from error
    if situation.is_contrived and not all(np.isfinite(widen(t)).all() for t in baseline.expected):
        return None
    try:
        actual = situation.actual()
    except OverwrittenError:
        return defect(call, "overwritten", _OVERWRITES)
    except cannot_run() as error:
        if may_raise:
            raise NotApplicableError(f"it raises there ({first_line(error, 160)})") from error
        return defect(call, "error", f"it raises {first_line(error)}")
    pairs = baseline.pairs(situation.slots, actual, lambda: inner_eps(Engine(call)), False)
    floor = limits.rounding_of_a_sum(baseline.eps) * situation.cancelled
    for pair in (pair for pair in pairs if floor and pair.actual.shape == pair.expected.shape):
        if compare(pair.actual, pair.expected, pair.allowed).disagrees:
            pair.allowed = pair.allowed + floor
    result = tally(pairs, (context, "a plain call"), setup.slack, baseline.eps)
    return None if situation.is_contrived and not result.findings else result


def defect(call: Call, cause: str, explanation: str) -> Result:
    """A failure that has no wrong entry to show."""
    leaf = call.leaves[0]
    finding = Finding(
        input=leaf.name,
        kind=leaf.kind,
        shape=leaf.value.shape,
        analytic=math.nan,
        numeric=math.nan,
        error=math.inf,
        cause=cause,
        explanation=explanation,
    )
    return Result(verdict=Verdict.FAIL, findings=[finding], error=math.inf)
