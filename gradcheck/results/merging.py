"""Makes one result of several, as of the orders and modes of one check."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Protocol

from gradcheck.results.result import Condition, Result, Verdict, amended

_RANK = {Verdict.PASS: 0, Verdict.INCONCLUSIVE: 1, Verdict.FAIL: 2}


class Measured(Protocol):
    """Anything that has an error, and a tolerance for it."""

    @property
    def error(self) -> float: ...

    @property
    def tolerance(self) -> float: ...


def severity(item: Measured) -> float:
    """The error as a multiple of its tolerance. Above 1 it is a failure."""
    if math.isnan(item.error) or (item.error and not item.tolerance):
        return math.inf
    return item.error / item.tolerance if item.tolerance else 0.0


def merge(results: Sequence[Result]) -> Result:
    """A failure outweighs an inconclusive result, and that outweighs a pass."""
    worst = max(results, key=lambda r: (_RANK[r.verdict], severity(r), r.tolerance))
    others = [result for result in results if result is not worst]
    findings = [finding for result in (worst, *others) for finding in result.findings]
    wrong = {finding.input or finding.output for finding in findings}

    def union(field: str) -> list[str]:
        return list(dict.fromkeys(item for r in results for item in getattr(r, field)))

    right = [name for name in union("right") if name not in wrong]
    of_right = [r.details.get("resolution_of_right", r.resolution) for r in results if r.right]
    details = {key: value for result in (*others, worst) for key, value in result.details.items()}
    details["largest_error"] = max(r.details.get("largest_error", r.error) for r in results)
    details["resolution_of_right"] = max(of_right, default=0.0)
    conditions = worst._conditions
    for other in others:  # a kink matters only if it is the reason for the verdict
        conditions |= other._conditions & ~Condition.NOT_FINITE_ON_KINK
    reasons = dict.fromkeys(r.reason for r in others if r.reason and r.reason != worst.reason)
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
        notes=union("notes") + [f"also inconclusive: {reason}" for reason in reasons],
        details=details,
        _conditions=conditions,
    )
