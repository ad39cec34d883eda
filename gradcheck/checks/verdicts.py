"""Turns what the numerics found into a result, by the rules of the verdict."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradcheck.announcing import out_of_time
from gradcheck.calls.call import Call
from gradcheck.errors import first_line
from gradcheck.explain.extent import thumbnail
from gradcheck.frameworks.protocol import Defect
from gradcheck.judge.outcome import Obstacle, Outcome
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.compare import Comparison, Ruling
from gradcheck.numerics.layout import EPS32, Block
from gradcheck.result import Finding, Result, Verdict, amended
from gradcheck.text import listing, round_up, short, subscript
from gradcheck.twin.real import RealProblem
from gradcheck.twin.traced import TracedFunction

_LISTED = 8  # of the entries that were left out
NOT_FINITE_ON_KINK = "autodiff is not finite at a point where the function has no finite slope"

RANDOM_REMEDY = (
    "fn gives different values for the same arguments. Draw from a seed or a generator that fn "
    "can be seen to hold, or name hidden state in `variables`"
)
FLAT_MODEL = (
    "the gradient of every weight is zero here, so a wrong backward pass would not show. "
    "An output may have saturated, or the activations vanish: rescale the inputs, check the "
    "logits, or in inference mode fit the batch-norm statistics to one batch"
)
SURROGATE_HINT = (
    "if a stop-gradient or a surrogate gradient is deliberate, "
    "list it in `intended=`, or state its gradient with `reference=`"
)


def inconclusive(code: str, reason: str, **fields: Any) -> Result:
    fields.setdefault("resolution", math.inf)
    return Result(verdict=Verdict.INCONCLUSIVE, reason_code=code, reason=reason, **fields)


def not_finite_on_kink(result: Result) -> bool:
    return bool(result.details.get("not_finite_on_kink"))


def described(result: Result, call: Call, **settings: Any) -> Result:
    """With what was called, and how."""
    narrowest = {"dtype": result.dtype} if result.dtype else {}
    return amended(
        result, **{**call.facts(), **narrowest, **settings}, notes=result.notes + call.notes
    )


def cannot_run(where: str, error: BaseException) -> Result:
    return inconclusive("unsupported", f"this cannot run {where}: {first_line(error)}")


def severity(item: Result | Finding | Outcome | Comparison) -> float:
    """How close to failing, or how far beyond."""
    if math.isnan(item.error) or (item.error and not item.tolerance):
        return math.inf
    return item.error / item.tolerance if item.tolerance else 0.0


def conclude(
    subject: TracedFunction, outcomes: list[Outcome], mode: str, exhaustive: bool
) -> Result:
    problem = subject.real
    findings, sound = _findings(problem, outcomes, mode)
    agreed = [outcome for outcome in sound if outcome.ruling == Ruling.AGREES]
    zero, right = [o for o in agreed if o.zero], [o for o in agreed if not o.zero]
    doubtful = [outcome for outcome in sound if outcome.ruling == Ruling.UNRESOLVED]
    fields = _fields(subject, outcomes, right, findings)
    fields |= {"exhaustive": exhaustive, "zero": [outcome.block.name for outcome in zero]}
    fields["resolution"] = max((o.resolution for o in right + doubtful), default=0.0)
    if findings:
        return _failure(problem, outcomes, findings, fields)
    if late := [o.block.name for o in doubtful if o.obstacle == Obstacle.TIME]:
        compared = f"{len(agreed)} of {len(sound)} tensors were compared, and not {listing(late)}"
        return out_of_time(compared, **fields)
    for outcome in sorted(doubtful, key=lambda outcome: not outcome.non_finite):
        if outcome.non_finite == Obstacle.KINK:
            fields["details"]["not_finite_on_kink"] = True
        return inconclusive(*_doubt(subject, outcome), **fields)
    if zero and not right and _should_have_a_slope(problem):
        return inconclusive("noise", FLAT_MODEL, **{**fields, "resolution": math.inf})
    if (fields["rounding"] or 0.0) >= limits.LOST:
        return inconclusive("noise", _lost_digits(subject, right), **fields)
    return Result(verdict=Verdict.PASS, **fields)


def of_defects(problem: RealProblem, mode: str) -> Result:
    """The failure of a backward pass that raises, or gives the wrong shape or type."""
    findings = _findings(problem, [], mode)[0]
    fields = {"error": math.inf, "resolution": 0.0, "notes": [], "details": {}}
    return _failure(problem, [], findings, fields)


def _findings(
    problem: RealProblem, outcomes: list[Outcome], mode: str
) -> tuple[list[Finding], list[Outcome]]:
    """Worst first, and the outcomes that have none."""
    by_block, findings, sound = {outcome.block: outcome for outcome in outcomes}, [], []
    for position, block in enumerate(problem.inputs.blocks):
        outcome, defect = by_block.get(block, Outcome(block)), problem.defects.get(position)
        kind = problem.engine.leaves[position].kind
        if defect is not None and defect.cause != "missing":
            findings.append(_unusable(outcome, defect, kind, mode))
        elif outcome.fault is not None:
            if defect is not None:
                outcome.fault.cause, outcome.fault.explanation = "missing", defect.explanation
            findings.append(_finding(problem, outcome, kind, mode))
        elif block.size:
            sound.append(outcome)
    return sorted(findings, key=lambda finding: (-finding.error, -severity(finding))), sound


def _fields(
    subject: TracedFunction, outcomes: list[Outcome], right: list[Outcome], findings: list[Finding]
) -> dict[str, Any]:
    # A gradient that is zero has no scale to give an error against.
    closest = max(right or outcomes, key=lambda o: (severity(o), o.tolerance), default=None)
    worst = findings[0] if findings else closest
    left_out, notes = _left_out(subject.real, outcomes)
    return {
        "error": worst.error if worst else 0.0,
        "tolerance": worst.tolerance if worst else 0.0,
        "scale": closest.scale if closest else 0.0,
        "rounding": max(_rounding(subject, outcomes).values(), default=0.0)
        if subject.has_twin
        else None,
        "left_out": left_out,
        "right": [outcome.block.name for outcome in right],
        "dtype": subject.half_type,
        "notes": notes + subject.notes,
        "details": {
            "resolution_of_right": max((o.resolution for o in right), default=0.0),
            "largest_error": max((o.largest_error for o in right), default=0.0),
        },
    }


def _rounding(subject: TracedFunction, outcomes: list[Outcome]) -> dict[Block, float]:
    """Of the tensors that are not zero."""
    live = {outcome.block for outcome in outcomes if not outcome.zero}
    if subject.real.forward_mode:
        return subject.rounding if live else {}
    return {block: share for block, share in subject.rounding.items() if block in live}


def _left_out(problem: RealProblem, outcomes: list[Outcome]) -> tuple[int, list[str]]:
    """How many entries were not compared, and which. A spoiled output counts as its inputs."""
    count = sum(o.left_out for o in outcomes)
    notes = [_left_out_note(o) for o in outcomes if o.left_out]
    lost = max((o.lost_outputs for o in outcomes if not o.left_out and not o.zero), default=0)
    if lost := min(lost, problem.inputs.size - count) * (not count):
        notes.append(f"left out, as their slopes could not be measured: {lost} outputs")
    if problem.masked.size:
        notes.append(f"left out, as infinite: {problem.masked.size} outputs")
    if beside := [outcome.block.name for outcome in outcomes if outcome.compared_beside]:
        notes.append(f"compared just beside the point, as they lie on kinks: {listing(beside)}")
    return count + lost + problem.masked.size, notes


def _failure(
    problem: RealProblem, outcomes: list[Outcome], findings: list[Finding], fields: dict[str, Any]
) -> Result:
    if sum(defect.raised_by_library for defect in problem.defects.values()) == len(findings):
        fields["details"]["raised_by_library"] = True
    if suspects := [outcome.block.name for outcome in outcomes if outcome.suspect]:
        fields["notes"].append(
            f"more is wrong among these, which were not told apart: {listing(suspects)}"
        )
    if any(f.cause in ("missing", "unknown", "scale") for f in findings):
        fields["notes"].append(SURROGATE_HINT)
    faults = [outcome.fault for outcome in outcomes if outcome.fault is not None]
    if not suspects and len(faults) == len(findings) and all(f.relative_error for f in faults):
        rtol = round_up(limits.RTOL_MARGIN * max(fault.relative_error for fault in faults))
        fields["details"]["suggested_rtol"] = rtol
    fields["resolution"] = max(fields["resolution"], *(f.tolerance for f in findings))
    return Result(verdict=Verdict.FAIL, findings=findings, **fields)


def _should_have_a_slope(problem: RealProblem) -> bool:
    """A function may be flat by design, and a higher derivative zero, but weights are to learn."""
    weights = sum(leaf.kind == "weight" for leaf in problem.engine.leaves)
    return weights > 1 and not problem.engine.order and problem.outputs.size > 0


def _lost_digits(subject: TracedFunction, right: list[Outcome]) -> str:
    shares = _rounding(subject, right)
    block = max(shares, key=shares.__getitem__)
    where = (
        f" The digits are lost in op '{op.name}'." if (op := subject.loser_of_digits(block)) else ""
    )
    remedy = "float32" if subject.half_type else "float64"
    return (
        f"the rules are right, but rounding takes {shares[block]:.0%} of the gradient to "
        f"'{block.name}'.{where} Compute that part in {remedy}"
        + ", and ask `check_precision` what 16 bits lose"
        * bool(subject.half_type)
    )


def _doubt(subject: TracedFunction, outcome: Outcome) -> tuple[str, str]:
    name, eps = outcome.block.name, subject.real.precision.eps
    if outcome.non_finite == Obstacle.KINK:
        return "kink", f"{NOT_FINITE_ON_KINK}, in '{name}'. Guard that point, or check another"
    if outcome.non_finite:
        remedy = "float64 or milder inputs" if eps >= EPS32 else "milder inputs"
        return "non_finite", f"the gradient to '{name}' overflows. Use {remedy}"
    twin = subject.twin if len(subject.real.inputs.blocks) > limits.DEEP_MODEL_TENSORS else None
    if twin and (faintest := twin.faintest_activation()) < limits.VANISHED:
        return "noise", (
            f"the activations vanish, down to {short(faintest)}, so the slope in '{name}' cannot "
            "be told from the kinks at zero. In inference mode, first fit the batch-norm "
            "statistics to one batch or load trained weights; or pass kwargs={'training': True}"
        )
    if outcome.obstacle == Obstacle.KINK:
        return "kink", (
            f"'{name}' lies on kinks, jumps or domain edges, and too little is left to compare. "
            "Check at a point away from them"
        )
    if outcome.obstacle == Obstacle.NON_FINITE:
        return "non_finite", f"'{name}' has no finite entry to compare. Leave it out with `wrt`"
    reach = f"only errors above {short(outcome.resolution)} would show"
    remedy = "Centre or rescale the inputs, or pass `reference=`"
    if eps >= EPS32 and not (
        subject.has_twin and subject.twin and subject.twin.precision.eps < EPS32
    ):
        wider = "float32" if limits.is_half(eps) else "float64"
        why = (
            "has a step with no float64 arithmetic"
            if subject.has_twin
            else "could not be recorded whole"
        )
        remedy = f"The function {why}: check it in {wider}, or pass `reference=`"
    return "noise", (
        f"the slope in '{name}' is lost in rounding noise: "
        f"{reach if outcome.resolution < 1 else 'no error would show'}. {remedy}"
    )


def _left_out_note(outcome: Outcome) -> str:
    block, skipped = outcome.block, outcome.skipped
    assert skipped is not None
    why = {Obstacle.KINK: "on a kink, jump or domain edge", Obstacle.NON_FINITE: "not finite"}
    first = np.argwhere(block.entries(skipped))[:_LISTED].tolist()
    which = ", ".join(block.name + subscript(tuple(index)) for index in first)
    rest = f" and {outcome.left_out - len(first)} more" * (outcome.left_out > len(first))
    return (
        f"left out, {why.get(outcome.obstacle or Obstacle.NOISE, 'not measurable')}: {which}{rest}"
    )


def _unusable(outcome: Outcome, defect: Defect, kind: str, mode: str) -> Finding:
    cause, explanation = defect.cause, defect.explanation
    if defect.unsummed and outcome.fault is None and outcome.resolution <= limits.WORST_RESOLUTION:
        cause = "broadcast"
        explanation += "; summed over the broadcast axes it is right"
    block = outcome.block
    return Finding(
        input=block.name,
        input_index=(0,) * len(block.shape),
        analytic=math.nan,
        numeric=math.nan,
        cause=cause,
        explanation=explanation,
        kind=kind,
        shape=block.shape,
        error=math.inf,
        tolerance=outcome.tolerance,
        mode=mode,
    )


def _finding(problem: RealProblem, outcome: Outcome, kind: str, mode: str) -> Finding:
    block, fault = outcome.block, outcome.fault
    assert fault is not None
    output = problem.outputs.find(fault.output) if problem.outputs.size else None
    return Finding(
        input=block.name,
        input_index=block.index(fault.entry),
        input_part=block.part(fault.entry),
        output=output.name if output else "",
        output_index=output.index(fault.output) if output else (),
        output_part=output.part(fault.output) if output else "",
        analytic=fault.analytic,
        numeric=fault.numeric,
        uncertainty=fault.uncertainty,
        cause=fault.cause,
        explanation=fault.explanation,
        kind=kind,
        shape=block.shape,
        wrong=fault.count,
        pattern=fault.where,
        error=outcome.error,
        tolerance=outcome.tolerance,
        mode=mode,
        upstream=float(fault.cotangent[fault.output]) if output else 1.0,
        remark="; ".join(filter(None, (fault.remark, outcome.remark))),
        picture=() if fault.region is None else thumbnail(fault.region),
        steps=tuple(fault.curve),
    )


def merge(results: Sequence[Result]) -> Result:
    """One result for several: a failure outweighs a doubt, and a doubt outweighs a pass."""
    rank = {Verdict.PASS: 0, Verdict.INCONCLUSIVE: 1, Verdict.FAIL: 2}
    worst = max(results, key=lambda r: (rank[r.verdict], severity(r), r.tolerance))
    others = [result for result in results if result is not worst]
    findings = [finding for result in (worst, *others) for finding in result.findings]
    wrong = {finding.input or finding.output for finding in findings}

    def union(field: str) -> list[str]:
        return list(dict.fromkeys(item for r in results for item in getattr(r, field)))

    right = [name for name in union("right") if name not in wrong]
    reach = [r.details.get("resolution_of_right", r.resolution) for r in results if r.right]
    details = {key: value for result in (*others, worst) for key, value in result.details.items()}
    details["largest_error"] = max(r.details.get("largest_error", r.error) for r in results)
    if not not_finite_on_kink(worst):
        details.pop("not_finite_on_kink", None)
    unheard = [r.reason for r in others if r.reason and r.reason != worst.reason]
    return amended(
        worst,
        findings=findings,
        resolution=max(result.resolution for result in results),
        rounding=max((r.rounding for r in results if r.rounding is not None), default=None),
        dtype=next(filter(None, (result.dtype for result in results)), ""),
        left_out=max(result.left_out for result in results),
        exhaustive=all(result.exhaustive for result in results),
        right=right,
        zero=[name for name in union("zero") if name not in wrong and name not in right],
        notes=union("notes") + [f"also inconclusive: {why}" for why in dict.fromkeys(unheard)],
        details={**details, "resolution_of_right": max(reach, default=0.0)},
    )
