"""Turns two computations of the same tensors into a result."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradcheck.calls.runs import Slot
from gradcheck.explain.patterns import describe, thumbnail
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.compare import Comparison, Ruling, Slack, compare, local_scale
from gradcheck.numerics.layout import Array, epsilon, is_inexact, peak, widen
from gradcheck.results.inconclusive import inconclusive
from gradcheck.results.merging import severity
from gradcheck.results.result import Finding, Result, Verdict
from gradcheck.text import short

NO_SLACK = Slack()


@dataclass
class Pair:
    """One tensor from both computations, and how far apart rounding may put them."""

    slot: Slot
    actual: Array
    expected: Array
    allowed: Array | float
    left_out: int = 0
    cause: tuple[str, str] | None = None  # with its explanation, if already proved


def usual_rounding(values: Array, eps: float | None = None) -> Array | float:
    """How far two runs may differ, whatever was measured."""
    if not is_inexact(values):
        return 0.0
    return limits.rounding_of_a_run(eps or epsilon(values.dtype)) * local_scale(values)


def differ(again: Array, first: Array, eps: float | None = None) -> bool:
    """Whether two runs differ by more than a changing order of summation explains."""
    allowed = limits.DECISIVE * usual_rounding(first, eps)
    return again.shape != first.shape or compare(again, first, allowed).disagrees


def tally(
    pairs: Sequence[Pair], labels: tuple[str, str], slack: Slack = NO_SLACK, eps: float = 0.0
) -> Result:
    """The verdict on all pairs, each of which must also be resolved well enough to mean it."""
    findings: dict[tuple[str, str], Finding] = {}
    sound: list[tuple[Pair, Comparison]] = []
    for pair in pairs:
        if pair.actual.shape != pair.expected.shape:
            finding = _misshapen(pair, labels)
        else:
            extra = slack.of(widen(pair.expected)) if is_inexact(pair.actual) else 0.0
            comparison = compare(pair.actual, pair.expected, pair.allowed, extra)
            if not comparison.disagrees:
                sound.append((pair, comparison))
                continue
            finding = _finding(pair, comparison, labels)
        key = (pair.slot.name, pair.slot.kind)
        findings[key] = max(findings.get(key, finding), finding, key=severity)
    sound = [(p, c) for p, c in sound if (p.slot.name, p.slot.kind) not in findings]
    limit = limits.worst_resolution_of_runs(eps)
    best, zero = _best_of_each(sound, eps)
    right = {slot: c for slot, c in best.items() if c.ruling(limit) == Ruling.AGREES}
    worst_first = sorted(findings.values(), key=lambda f: (-f.error, -severity(f)))
    scaled = [c for pair, c in sound if _tensor(pair) not in zero]
    closest = max(scaled, key=lambda c: (severity(c), c.tolerance), default=None)
    worst = worst_first[0] if findings else closest
    left_out = sum(
        max(p.left_out, _too_noisy(p, limit)) if _tensor(p) in right else p.left_out
        for p, _ in sound
    )
    fields: dict[str, Any] = {
        "error": worst.error if worst else 0.0,
        "tolerance": worst.tolerance if worst else 0.0,
        "scale": closest.scale if closest else 0.0,
        "resolution": max((c.resolution for s, c in best.items() if s.is_of_input), default=0.0),
        "right": [_title(slot) for slot in right if slot.is_of_input],
        "zero": [slot.name for slot in zero if slot.is_of_input],
        "left_out": left_out,
        "exhaustive": True,
        "notes": [f"left out, as rounding alone moves them too far: {left_out} entries"]
        if left_out
        else [],
    }
    if findings:
        return Result(verdict=Verdict.FAIL, findings=worst_first, **fields)
    for pair, _ in sound:
        if not np.isfinite(widen(pair.expected)).all() and pair.slot.kind != "state":
            what = pair.slot.phrase
            reason = f"{what} is not finite in either run. Choose inputs inside the domain"
            return inconclusive("non_finite", reason, **fields)
    for slot in (slot for slot in best if slot not in right):
        reach = best[slot].own_resolution
        shown = f"only errors above {short(reach)}" if reach < 1 else "no error"
        reason = (
            f"rounding alone moves the result for '{_title(slot)}' so far that {shown} would "
            "show. Use a wider type, or centre or rescale the inputs"
        )
        return inconclusive("noise", reason, **fields)
    return Result(verdict=Verdict.PASS, **fields)


def failure_of(findings: list[Finding]) -> Result | None:
    """A result with these findings alone, the worst first. None if there is none."""
    if not findings:
        return None
    worst = findings[0]
    return Result(
        verdict=Verdict.FAIL, findings=findings, error=worst.error, tolerance=worst.tolerance
    )


def _tensor(pair: Pair) -> Slot:
    return Slot(pair.slot.name, pair.slot.kind)


def _title(slot: Slot) -> str:
    return f"reconstructed {slot.name}" if slot.kind == "reconstruction" else slot.name


def _too_noisy(pair: Pair, limit: float) -> int:
    scale = np.maximum(np.abs(widen(pair.expected)), limit * local_scale(pair.expected))
    return int(np.count_nonzero(pair.allowed > scale))


def _best_of_each(
    sound: list[tuple[Pair, Comparison]], eps: float
) -> tuple[dict[Slot, Comparison], list[Slot]]:
    """The sharpest comparison of each float tensor, and the tensors that are zero instead."""
    judged = [
        (p, c)
        for p, c in sound
        if p.expected.size and is_inexact(p.actual) and p.slot.kind != "state"
    ]
    limit, best, zero = limits.worst_resolution_of_runs(eps), dict[Slot, Comparison](), []
    for pair, comparison in judged:
        resolved = (
            c.scale
            for p, c in judged
            if c.own_resolution <= limit and p.slot.is_gradient == pair.slot.is_gradient
        )
        if comparison.own_resolution > limit and _is_zero(pair, max(resolved, default=0.0), eps):
            zero.append(_tensor(pair))
        else:
            known = best.get(_tensor(pair), comparison)
            best[_tensor(pair)] = min(known, comparison, key=lambda c: c.own_resolution)
    return best, [slot for slot in dict.fromkeys(zero) if slot not in best]


def _is_zero(pair: Pair, others: float, eps: float) -> bool:
    """Both are zero within rounding, and that rounding is small beside the other tensors."""
    size, noise = peak(widen(pair.expected)), peak(np.asarray(pair.allowed, float))
    if limits.is_half(eps):  # the expected value is from float32, so it knows whether it is zero
        small = limits.worst_resolution_of_runs(eps) * max(others, 1.0)
        return size <= limits.WORST_RESOLUTION * noise and noise <= small
    return size <= noise <= max(limits.WORST_RESOLUTION * others, limits.ZERO_ALONE)


def _place(slot: Slot, index: tuple[int, ...]) -> dict[str, Any]:
    if slot.is_of_input:
        return {"input": slot.name, "input_index": index, "kind": slot.kind, "mode": slot.where}
    where = {"output": slot.name, "output_index": index, "kind": slot.kind, "mode": slot.where}
    return {"input": "", **where}


def _misshapen(pair: Pair, labels: tuple[str, str]) -> Finding:
    return Finding(
        **_place(pair.slot, ()),
        analytic=math.nan,
        numeric=math.nan,
        cause="shape",
        explanation=f"{labels[0]} has shape {pair.actual.shape}, {labels[1]} {pair.expected.shape}",
        shape=pair.expected.shape,
        error=math.inf,
        labels=labels,
    )


def _finding(pair: Pair, comparison: Comparison, labels: tuple[str, str]) -> Finding:
    actual, expected, wrong = widen(pair.actual), widen(pair.expected), comparison.wrong
    index = tuple(map(int, np.unravel_index(comparison.entry, expected.shape)))
    allowed = np.broadcast_to(pair.allowed, wrong.shape)
    cause, explanation = pair.cause or simple_cause(actual, expected, allowed, wrong)
    exact = not is_inexact(pair.actual) and not is_inexact(pair.expected)
    return Finding(
        **_place(pair.slot, index),
        analytic=(pair.actual if exact else actual)[index].item(),
        numeric=(pair.expected if exact else expected)[index].item(),
        uncertainty=float(allowed[index]),
        cause=cause,
        explanation=explanation,
        shape=expected.shape,
        wrong=int(wrong.sum()),
        pattern=describe(wrong),
        error=comparison.error,
        tolerance=comparison.tolerance,
        labels=labels,
        picture=thumbnail(wrong),
    )


def simple_cause(actual: Array, expected: Array, allowed: Array, wrong: Array) -> tuple[str, str]:
    """What two tensors alone can prove about their difference."""
    factor = float(np.vdot(expected, actual).real / (np.vdot(expected, expected).real or np.nan))
    if not np.isfinite(actual[wrong] - expected[wrong]).all():
        return "non_finite", "one of the two is not finite"
    if not actual[wrong].any():
        return "missing", "it is zero or None where it should not be"
    if actual.dtype.kind == "c" and not compare(actual.conj(), expected, allowed).disagrees:
        return "conjugate", "a complex conjugate is missing, or one too many"
    if not compare(-actual, expected, allowed).disagrees:
        return "sign", "it is the negative of the expected value"
    fits = not compare(actual, factor * expected, allowed * max(abs(factor), 1)).disagrees
    if fits and wrong.sum() > 1 and factor != 1:
        return "scale", f"every entry is {factor:.3g} times the expected value"
    return "unknown", ""
