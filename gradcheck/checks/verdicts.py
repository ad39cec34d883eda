"""Turns what the numerics found into a result, by the rules of the verdict."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from gradcheck.autodiff.call import Call
from gradcheck.autodiff.flat import Defect, FlatProblem
from gradcheck.errors import first_line
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.compare import Comparison, Ruling
from gradcheck.numerics.explain.extent import thumbnail
from gradcheck.numerics.outcome import Obstacle, Outcome
from gradcheck.recording import out_of_time
from gradcheck.result import Finding, Result, Verdict, amended
from gradcheck.text import listing, round_up, short, subscript

NOT_FINITE_ON_KINK = "autodiff is not finite at a point where the function has no derivative"

RANDOM_REMEDY = (
    "fn gives different values for the same arguments. Use a stateless op, a Keras layer or a "
    "tf.random.Generator of your own, or name hidden state in `variables`"
)
FLAT_MODEL = (
    "the gradient of every weight is zero here, so a wrong backward pass would not show. "
    "An output may have saturated, or the activations vanish: rescale the inputs, check the "
    "logits, or in inference mode fit the batch-norm statistics to one batch"
)
OVERWRITTEN = (
    "fn assigns to this variable, as SpectralNormalization does in training, and no gradient goes "
    "through an assignment. If that is deliberate, leave it out with `wrt`"
)
SURROGATE_HINT = (
    "if a tf.stop_gradient or a surrogate gradient is deliberate, "
    "pass `reference=`, or narrow the check with `wrt=`"
)


def inconclusive(code: str, reason: str, **fields: Any) -> Result:
    fields.setdefault("resolution", math.inf)
    return Result(verdict=Verdict.INCONCLUSIVE, reason_code=code, reason=reason, **fields)


def not_finite_on_kink(result: Result) -> bool:
    return bool(result.details.get("not_finite_on_kink"))


def described(result: Result, call: Call, **settings: Any) -> Result:
    """With what was called, and how."""
    return amended(result, **{**call.facts(), **settings}, notes=result.notes + call.notes)


def cannot_run(where: str, error: BaseException) -> Result:
    return inconclusive("unsupported", f"TensorFlow cannot run this {where}: {first_line(error)}")


def severity(item: Result | Finding | Outcome | Comparison) -> float:
    """How close to failing, or how far beyond."""
    if math.isnan(item.error) or (item.error and not item.tolerance):
        return math.inf
    return item.error / item.tolerance if item.tolerance else 0.0


def conclude(problem: FlatProblem, outcomes: list[Outcome], mode: str, exhaustive: bool) -> Result:
    by_block = {id(outcome.block): outcome for outcome in outcomes}
    findings, sound = [], []
    for position, block in enumerate(problem.inputs.blocks):
        outcome, defect = by_block.get(id(block), Outcome(block)), problem.defects.get(position)
        kind = problem.program.leaves[position].kind
        if defect is not None and defect.cause != "missing":
            findings.append(_unusable(outcome, defect, kind, mode))
        elif outcome.fault is not None:
            if defect is not None:
                outcome.fault.cause, outcome.fault.explanation = "missing", defect.explanation
            if (recording := problem.ops.recording) and position in recording.overwritten:
                outcome.fault.remark = OVERWRITTEN
            findings.append(_finding(problem, outcome, kind, mode))
        elif block.size:
            sound.append(outcome)
    findings.sort(key=lambda finding: (-finding.error, -severity(finding)))
    limit = limits.worst_resolution(problem.eps)
    agreed = [outcome for outcome in sound if outcome.ruling(limit) == Ruling.AGREES]
    zero, right = [o for o in agreed if o.zero], [o for o in agreed if not o.zero]
    doubtful = [outcome for outcome in sound if outcome.ruling(limit) == Ruling.UNRESOLVED]
    counted = right + doubtful
    # A gradient that is zero has no scale to give an error against.
    closest = max(right or outcomes, key=lambda o: (severity(o), o.tolerance), default=None)
    worst = findings[0] if findings else closest
    fields: dict[str, Any] = {
        "error": worst.error if worst else 0.0,
        "tolerance": worst.tolerance if worst else 0.0,
        "scale": closest.scale if closest else 0.0,
        "resolution": max((o.resolution for o in counted), default=0.0),
        "left_out": sum(outcome.left_out for outcome in outcomes),
        "exhaustive": exhaustive,
        "right": [outcome.block.name for outcome in right],
        "zero": [outcome.block.name for outcome in zero],
        "notes": [_left_out_note(outcome) for outcome in outcomes if outcome.left_out],
        "details": {
            "resolution_of_right": max((o.resolution for o in right), default=0.0),
            "largest_error": max((o.largest_error for o in right), default=0.0),
        },
    }
    if findings:
        if sum(defect.raised_by_library for defect in problem.defects.values()) == len(findings):
            fields["details"]["raised_by_library"] = True
        if suspects := [outcome.block.name for outcome in sound if outcome.suspect]:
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
    if late := [o.block.name for o in doubtful if o.obstacle == Obstacle.TIME]:
        compared = f"{len(agreed)} of {len(sound)} tensors were compared, and not {listing(late)}"
        return out_of_time(compared, **fields)
    for outcome in sorted(doubtful, key=lambda outcome: not outcome.non_finite):
        if outcome.non_finite == Obstacle.KINK:
            fields["details"]["not_finite_on_kink"] = True
        return inconclusive(*_doubt(problem, outcome), **fields)
    if zero and not right and _should_have_a_slope(problem):
        return inconclusive("noise", FLAT_MODEL, **{**fields, "resolution": math.inf})
    return Result(verdict=Verdict.PASS, **fields)


def _should_have_a_slope(problem: FlatProblem) -> bool:
    """A function may be flat by design, and a higher derivative zero, but weights are to learn."""
    program = problem.program
    weights = sum(leaf.kind == "weight" for leaf in program.leaves)
    return weights > 1 and program is program.root and problem.outputs.size > 0


def _doubt(problem: FlatProblem, outcome: Outcome) -> tuple[str, str]:
    name = outcome.block.name
    if outcome.non_finite == Obstacle.KINK:
        return "kink", f"{NOT_FINITE_ON_KINK}, in '{name}'. Guard that point, or check another"
    if outcome.non_finite:
        return "non_finite", f"the gradient to '{name}' overflows. Use float64 or milder inputs"
    many = len(problem.inputs.blocks) > limits.FEW_TENSORS
    if many and (faintest := problem.ops.faintest_activation) < limits.VANISHED:
        return "noise", (
            f"the activations vanish, down to {short(faintest)}, so the slope in '{name}' cannot "
            "be measured. In inference mode, first fit the batch-norm statistics to one batch or "
            "load trained weights; or pass kwargs={'training': True}"
        )
    half = limits.is_half(problem.eps)
    # Some of a 16-bit model's activations always land on a kink, and the rest is still measured.
    if outcome.obstacle == Obstacle.KINK and not (half and outcome.resolution < 1):
        return "kink", (
            f"'{name}' lies on kinks, jumps or domain edges, and too little is left to compare. "
            "Check at a point away from them"
        )
    if outcome.obstacle == Obstacle.NON_FINITE:
        return "non_finite", f"'{name}' has no finite entry to compare. Leave it out with `wrt`"
    reach = f"only errors above {short(outcome.resolution)} would show"
    remedy = "Use float64, centre or rescale the inputs, or pass `reference=`"
    if half:
        remedy = "Check it in float32, and ask `check_precision` what its 16 bits lose"
    return "noise", (
        f"the slope in '{name}' is lost in rounding noise: "
        f"{reach if outcome.resolution < 1 else 'no error would show'}. {remedy}"
    )


def _left_out_note(outcome: Outcome) -> str:
    block = outcome.block
    why = {Obstacle.KINK: "on a kink, jump or domain edge", Obstacle.NON_FINITE: "not finite"}
    places = [block.name + subscript(block.index(entry)) for entry in outcome.left_out_entries]
    which = listing(list(dict.fromkeys(places))) or f"{outcome.left_out} entries"
    return f"left out, {why.get(outcome.obstacle or Obstacle.NOISE, 'not measurable')}: {which}"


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


def _finding(problem: FlatProblem, outcome: Outcome, kind: str, mode: str) -> Finding:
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
        upstream=float(fault.upstream[fault.output]) if output else 1.0,
        remark=fault.remark,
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
        left_out=max(result.left_out for result in results),
        exhaustive=all(result.exhaustive for result in results),
        right=right,
        zero=[name for name in union("zero") if name not in wrong and name not in right],
        notes=union("notes") + [f"also inconclusive: {why}" for why in dict.fromkeys(unheard)],
        details={**details, "resolution_of_right": max(reach, default=0.0)},
    )
