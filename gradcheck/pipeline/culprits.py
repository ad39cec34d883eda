"""What `blame` adds to a check: the layer, custom gradient or op that makes a gradient wrong.

`suspects.py` finds most culprits. This module decides where to look, and what to name if no op of
the forward pass is at fault.
"""

from __future__ import annotations

from dataclasses import replace

from gradcheck import clock, counting
from gradcheck.calls.call import Call
from gradcheck.calls.engine import Engine
from gradcheck.calls.source_lines import source_of
from gradcheck.counting import Stage
from gradcheck.explain import naming
from gradcheck.explain.backward_only import checkpoints_that_redraw
from gradcheck.explain.origins import origin_of_non_finite
from gradcheck.frameworks.engine import Keep
from gradcheck.pipeline.inner_rules import wrong_hidden_rules
from gradcheck.pipeline.options import Judgement, Options
from gradcheck.pipeline.orders import repeating_draws
from gradcheck.pipeline.rules_in_use import rules_wrong_in_use
from gradcheck.pipeline.single_ops import (
    EVERYTHING,
    traced_anew,
    traced_with_sources,
)
from gradcheck.pipeline.suspects import Blamed, Localiser
from gradcheck.pipeline.unwritten import UNWRITTEN
from gradcheck.results.result import Condition, Culprit, Finding, Result, amended, met
from gradcheck.twin.traced import TracedFunction


def with_culprits(judgement: Judgement, options: Options) -> Result:
    """The judgement's result with its culprits. If time or memory runs out, the verdict stays."""
    result, call = judgement.result, judgement.engine.function.root
    clock.doing("looking for the culprit")
    try:
        call.require_room()
        if met(result, Condition.VALUE_NOT_FINITE):
            return amended(result, culprits=_origin_of_non_finite_value(call))
        if not result.findings and not met(result, Condition.NOT_FINITE_ON_KINK):
            return result
        blamed = find_culprits(judgement, options)
    except clock.OutOfTime:
        return amended(result, notes=[*result.notes, "time ran out before a culprit was found"])
    except call.framework.out_of_memory:
        return amended(result, notes=[*result.notes, "memory ran out before a culprit was found"])
    culprits, details = blamed.culprits, dict(result.details)
    if judgement.has_a_reference:
        # The reference says what a surrogate is to give, so any other culprit is likelier.
        culprits = [culprit for culprit in culprits if not culprit.intended] or culprits
    if blamed.by_depth is not None:
        details["by_depth"] = blamed.by_depth
    return amended(result, culprits=culprits, details=details)


def culprits_of_two_runs(call: Call, result: Result) -> list[Culprit]:
    """For a check that compared two runs. No slope was judged, so a stop is no suspect here."""
    if culprits := _origin_of_non_finite_value(call):
        return culprits
    if not result.findings:
        return []
    worst, options = result.findings[0], Options(seed=result.seed)
    if worst.mode in call.framework.contexts.ways:
        culprits = rules_wrong_in_use(call, worst, options)
    elif result.check.endswith("precision"):
        culprits = _op_that_loses_digits(call, result.findings, options)
    why = worst.explanation or f"{worst.labels[0]} and {worst.labels[1]} disagree"
    return culprits or [naming.of_whole(call, worst.cause, why)]


def _op_that_loses_digits(call: Call, findings: list[Finding], options: Options) -> list[Culprit]:
    traced, worst = traced_anew(call, options.seed, EVERYTHING), findings[0]
    for block, (_, origin, loss) in traced.rounding.items() if traced else ():
        op = (loss.overflow or loss.op) if loss else origin
        if op is not None and any(finding.input == block.name for finding in findings):
            why = worst.explanation or "the gradient loses its digits here"
            culprit = naming.of_op(call, op, worst.cause, why)
            if culprit.source is None:  # an op of a built-in backward pass has no line of its own
                why = f"in the backward pass, {culprit.detail}"
                culprit = replace(culprit, source=source_of(call.model), detail=why)
            return [culprit]
    return []


@counting.stage(Stage.BLAME)
def _origin_of_non_finite_value(call: Call) -> list[Culprit]:
    (engine := Engine(call)).wanted = []
    with repeating_draws(call):
        recording = engine.record(engine.point, [], EVERYTHING)
    if (found := origin_of_non_finite(recording, engine.kernels)) is None:
        return []
    return [naming.of_non_finite(call, recording, *found)]


@counting.stage(Stage.BLAME)
def find_culprits(judgement: Judgement, options: Options) -> Blamed:
    """A failure always gets a culprit: if no op, then a leak, or else the whole function."""
    call, findings = judgement.engine.function.root, judgement.result.findings
    if findings and findings[0].cause == UNWRITTEN:  # a twin would read other memory in each run
        whole = naming.of_whole(call, UNWRITTEN, findings[0].explanation)
        return Blamed(rules_wrong_in_use(call, findings[0], options) or [whole])
    if judgement.cut is not None:  # what is listed is named only if nothing else is wrong
        rest = Judgement(judgement.result, Engine(judgement.cut))
        blamed, _ = _search(traced_with_sources(rest, options.seed), rest, options)
        if blamed.culprits:
            return blamed
    traced = traced_with_sources(judgement, options.seed)
    blamed, why = _search(traced, judgement, options)
    if not blamed.culprits and traced is not None and traced.has_long_loops:
        traced = traced_anew(judgement.engine.function, options.seed, EVERYTHING | Keep.UNROLLED)
        blamed, why = _search(traced, judgement, options)
    if not judgement.result.findings:
        return blamed
    culprits = _with_checkpoints(blamed.culprits, traced) if traced else blamed.culprits
    return replace(blamed, culprits=culprits or _last_resort(judgement, traced, why, options))


def _with_checkpoints(culprits: list[Culprit], traced: TracedFunction) -> list[Culprit]:
    """A checkpoint that draws anew takes the place of the framework's wrapper around it."""
    call = traced.real.engine.function.root
    own = [culprit for culprit in culprits if culprit.name not in call.framework.checkpoints]
    if any(culprit.cause == "random_mask" for culprit in own):  # the user's own rule draws
        return culprits
    return own + redrawing if (redrawing := checkpoints_that_redraw(call, traced)) else culprits


def _last_resort(
    judgement: Judgement, traced: TracedFunction | None, why: str, options: Options
) -> list[Culprit]:
    engine, cause = judgement.engine, judgement.result.findings[0].cause
    if traced is None or traced.twin is None or engine.mode == "forward":
        alone = replace(options.plain, modes=(engine.mode,))
        if culprits := wrong_hidden_rules(engine.function, alone):
            return culprits
    if culprits := rules_wrong_in_use(engine.function.root, judgement.result.findings[0], options):
        return culprits
    if traced is not None and traced.proof.leak is not None:
        return [naming.of_leak(engine.function.root, traced.proof.leak, cause)]
    return [naming.of_whole(engine.function.root, cause, why)]


def _search(
    traced: TracedFunction | None, judgement: Judgement, options: Options
) -> tuple[Blamed, str]:
    """The culprits in one trace, and why there are none if so."""
    if traced is None:
        return Blamed([]), "the function could not be recorded, so its parts could not be opened"
    if traced.twin is None:
        return Blamed([]), "its ops could not be run again, so its parts could not be opened"
    localiser = Localiser(judgement.engine.function.root, traced, traced.twin, options)
    return localiser.run(judgement), localiser.why_none()
