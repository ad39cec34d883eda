"""Turns the judge's faults, and gradients of the wrong form, into the findings of a result."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from gradcheck.calls.defects import Defect
from gradcheck.explain.patterns import thumbnail
from gradcheck.judge.fault import Diagnosis, Extent
from gradcheck.judge.outcome import Outcome
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import Block, Layout
from gradcheck.results.merging import severity
from gradcheck.results.result import Finding
from gradcheck.twin.real import RealProblem

_BESIDE = "these values are from a point just beside the given one, which lies on a kink"


def findings_of(
    real: RealProblem,
    outcomes: Sequence[Outcome],
    extents: Mapping[Block, Extent],
    diagnoses: Mapping[Block, Diagnosis],
    mode: str,
) -> tuple[list[Finding], list[Outcome]]:
    """The findings, worst first, and the outcomes of the tensors that have none."""
    by_block, findings, others = {outcome.block: outcome for outcome in outcomes}, [], []
    for position, block in enumerate(real.inputs.blocks):
        outcome, defect = by_block.get(block, Outcome(block)), real.defects.get(position)
        kind = real.engine.leaves[position].kind
        if defect is not None and defect.cause != "missing":
            findings.append(_of_defect(outcome, defect, kind, mode))
        elif (fault := outcome.fault) is not None:
            diagnosis = diagnoses.get(block, fault.diagnosis)
            if defect is not None:  # an op has no rule, and the framework's error says which
                diagnosis = Diagnosis("missing", defect.explanation)
            extent = extents.get(block, fault.extent)
            findings.append(_of_fault(outcome, extent, diagnosis, real.outputs, kind, mode))
        elif block.size:
            others.append(outcome)
    return sorted(findings, key=lambda finding: (-finding.error, -severity(finding))), others


def _of_defect(outcome: Outcome, defect: Defect, kind: str, mode: str) -> Finding:
    cause, explanation, block = defect.cause, defect.explanation, outcome.block
    resolved = outcome.agreement.resolution <= limits.WORST_RESOLUTION
    if defect.unsummed and outcome.fault is None and resolved:
        cause = "broadcast"
        explanation += "; summed over the broadcast axes it is right"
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
        tolerance=outcome.closest.tolerance,
        mode=mode,
    )


def _of_fault(
    outcome: Outcome, extent: Extent, diagnosis: Diagnosis, outputs: Layout, kind: str, mode: str
) -> Finding:
    block, fault = outcome.block, outcome.fault
    assert fault is not None
    output = outputs.find(fault.output) if outputs.size else None
    remarks = fault.remark, extent.remark, _BESIDE if outcome.beside else ""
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
        cause=diagnosis.cause,
        explanation=diagnosis.explanation,
        kind=kind,
        shape=block.shape,
        wrong=extent.count,
        pattern=extent.pattern,
        error=fault.error,
        tolerance=fault.tolerance,
        mode=mode,
        upstream=float(fault.cotangent[fault.output]) if output else 1.0,
        remark="; ".join(filter(None, remarks)),
        picture=() if extent.region is None else thumbnail(extent.region),
        steps=fault.curve,
    )
