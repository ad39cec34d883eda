"""The `conclude` stage: turns the outcomes of all tensors into one result with a verdict.

One wrong tensor fails the check. Otherwise one unresolved tensor makes it inconclusive, and so does
a model whose every gradient is zero, or a gradient that has lost half of itself, or a row,
to rounding. Anything else passes.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from gradcheck.judge.fault import Diagnosis, Extent
from gradcheck.judge.outcome import Obstacle, Outcome
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.compare import Ruling, Slack
from gradcheck.numerics.layout import Block
from gradcheck.pipeline import reasons
from gradcheck.pipeline.comparing import Compared, compare
from gradcheck.pipeline.findings import findings_of
from gradcheck.pipeline.options import Options
from gradcheck.pipeline.routes import Route
from gradcheck.results.inconclusive import inconclusive, out_of_time
from gradcheck.results.merging import severity
from gradcheck.results.result import Condition, Finding, Result, Verdict, amended
from gradcheck.text import listing, round_up, short
from gradcheck.twin.real import RealProblem
from gradcheck.twin.traced import TracedFunction

SURROGATE_HINT = (
    "if a stop-gradient or a surrogate gradient is deliberate, "
    "list it in `intended=`, or state its gradient with `reference=`"
)


def conclude(
    traced: TracedFunction,
    compared: Compared,
    extents: Mapping[Block, Extent],
    diagnoses: Mapping[Block, Diagnosis],
    mode: str,
) -> Result:
    real, outcomes = traced.real, compared.outcomes
    findings, others = findings_of(real, outcomes, extents, diagnoses, mode)
    agreed = [outcome for outcome in others if outcome.ruling == Ruling.AGREES]
    unresolved = [outcome for outcome in others if outcome.ruling == Ruling.UNRESOLVED]
    zero, right = [o for o in agreed if o.zero], [o for o in agreed if not o.zero]
    fields = _figures(traced, outcomes, right, findings)
    fields |= {"exhaustive": compared.exhaustive, "zero": [o.block.name for o in zero]}
    fields["resolution"] = max((o.agreement.resolution for o in right + unresolved), default=0.0)
    in_one_entry = max((o.agreement.in_one_entry or 0.0 for o in right), default=0.0)
    if in_one_entry > fields["resolution"]:
        fields["resolution"] = in_one_entry
        fields["notes"].append(reasons.ONLY_SUMS.format(short(in_one_entry, 1)))
    if findings:
        return _failure(real, outcomes, findings, fields)
    if late := [o.block.name for o in unresolved if o.left_out.obstacle == Obstacle.TIME]:
        done = f"{len(agreed)} of {len(others)} tensors were compared, and not {listing(late)}"
        return out_of_time(done, **fields)
    if unresolved:
        first = min(unresolved, key=lambda outcome: not outcome.left_out.non_finite)
        if first.left_out.non_finite == Obstacle.KINK:
            fields["_conditions"] = Condition.NOT_FINITE_ON_KINK
        return inconclusive(*reasons.why_unresolved(traced, first), **fields)
    if zero and not right and _should_have_a_slope(real):
        return inconclusive("noise", reasons.FLAT_MODEL, **{**fields, "resolution": math.inf})
    if lost := _lost_to_rounding(traced, right):
        worst = max(lost, key=lambda block: traced.rounding[block].share)
        return inconclusive("noise", reasons.digits_lost(traced, worst), **fields)
    return Result(verdict=Verdict.PASS, **fields)


def of_defects(real: RealProblem, mode: str) -> Result:
    """The failure of a backward pass that raises, or gives the wrong shape or type."""
    findings = findings_of(real, [], {}, {}, mode)[0]
    return _failure(real, [], findings, {"error": math.inf, "resolution": 0.0, "notes": []})


def with_tested_rtol(
    result: Result,
    compared: Compared,
    diagnoses: Mapping[Block, Diagnosis],
    traced: TracedFunction,
    routes: Sequence[Route],
    options: Options,
) -> Result:
    """If every fault is small and even, as a solver leaves it, suggests an `rtol` that passes.

    An `rtol` is relative to each entry, so small entries may need more than the sampled ones did.
    That is why the comparison is repeated with it.
    """
    errors = [diagnosis.relative_error for diagnosis in diagnoses.values()]
    unexplained = len(errors) != len(result.findings) or any(o.suspect for o in compared.outcomes)
    if unexplained or not errors or not all(errors):
        return result
    rtol = round_up(limits.RTOL_MARGIN * max(errors))
    while True:
        looser = replace(options, slack=Slack(rtol, options.slack.atol))
        if conclude(traced, compare(traced, routes, looser), {}, {}, ""):
            break
        if (rtol := round_up(rtol * 2)) > limits.WORST_RESOLUTION:
            return result
    note = f"if so small an error is deliberate, this check passes with rtol={short(rtol, 1)}"
    details = {**result.details, "suggested_rtol": rtol}
    return amended(result, notes=[*result.notes, note], details=details)


def _figures(
    traced: TracedFunction,
    outcomes: Sequence[Outcome],
    right: list[Outcome],
    findings: list[Finding],
) -> dict[str, Any]:
    """The fields that a result has whatever its verdict."""
    # A gradient that is zero has no scale to give an error against, so the right ones come first.
    candidates = (outcome.closest for outcome in right or outcomes)
    closest = max(candidates, key=lambda each: (severity(each), each.tolerance), default=None)
    worst = findings[0] if findings else closest
    left_out, notes = reasons.what_was_left_out(traced.real, outcomes)
    rounding = max(_rounding(traced, outcomes).values(), default=0.0)
    return {
        "error": worst.error if worst else 0.0,
        "tolerance": worst.tolerance if worst else 0.0,
        "scale": closest.scale if closest else 0.0,
        "rounding": rounding if traced.proved_twin else None,
        "left_out": left_out,
        "right": [outcome.block.name for outcome in right],
        "dtype": traced.half_type,
        "notes": [*notes, *traced.notes],
        "details": {
            "resolution_of_right": max((o.agreement.resolution for o in right), default=0.0),
            "largest_error": max((o.agreement.largest_error for o in right), default=0.0),
        },
    }


def _rounding(traced: TracedFunction, outcomes: Sequence[Outcome]) -> dict[Block, float]:
    """The share that rounding takes of each tensor of the derivative, unless that is zero."""
    live = {outcome.block for outcome in outcomes if not outcome.zero}
    shares = {block: rounding.share for block, rounding in traced.rounding.items()}
    if traced.real.forward_mode:  # the derivative's tensors are then the outputs
        return shares if live else {}
    return {block: share for block, share in shares.items() if block in live}


def _lost_to_rounding(traced: TracedFunction, right: list[Outcome]) -> list[Block]:
    """The tensors of the derivative of which half is rounding, or for which an op loses a row."""
    shares = _rounding(traced, right) if traced.proved_twin else {}
    return [b for b, share in shares.items() if share >= limits.LOST or traced.rounding[b].loss]


def _failure(
    real: RealProblem, outcomes: Sequence[Outcome], findings: list[Finding], fields: dict[str, Any]
) -> Result:
    if sum(defect.raised_by_library for defect in real.defects.values()) == len(findings):
        fields["_conditions"] = Condition.RAISED_BY_LIBRARY
    if suspects := [outcome.block.name for outcome in outcomes if outcome.suspect]:
        note = f"more is wrong among these, which were not told apart: {listing(suspects)}"
        fields["notes"].append(note)
    if any(finding.cause in ("missing", "unknown", "scale") for finding in findings):
        fields["notes"].append(SURROGATE_HINT)
    fields["resolution"] = max(fields["resolution"], *(finding.tolerance for finding in findings))
    return Result(verdict=Verdict.FAIL, findings=findings, **fields)


def _should_have_a_slope(real: RealProblem) -> bool:
    """A function may be flat by design, and a higher derivative zero, but weights are to learn."""
    weights = sum(leaf.kind == "weight" for leaf in real.engine.leaves)
    return weights > 1 and not real.engine.order and real.outputs.size > 0
