"""Turns two computations of the same tensors into a result."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradcheck.autodiff.runs import Slot
from gradcheck.checks.verdicts import inconclusive, severity
from gradcheck.numerics.agreement import Agreement, agree, jitter, spread, widen
from gradcheck.numerics.extent import describe, thumbnail
from gradcheck.numerics.outcome import WORST_RESOLUTION
from gradcheck.numerics.problem import Array, epsilon, peak
from gradcheck.result import Finding, Result, Verdict
from gradcheck.text import short

Run = Callable[[Sequence[Array], Sequence[Array]], list[Array]]  # (point, upstream) -> tensors


@dataclass
class Pair:
    """One tensor from both computations, and how far apart rounding may put them."""

    slot: Slot
    actual: Array
    expected: Array
    allowed: Array | float
    left_out: int = 0
    cause: tuple[str, str] | None = None  # with its explanation, if already proved


def is_inexact(array: Array) -> bool:
    return array.dtype.kind in "fc" or array.dtype.name == "bfloat16"


def last_places(eps: float) -> float:
    """The rounding error that is allowed whatever was measured, relative to a tensor's scale."""
    return eps * (4 if eps > 1e-4 else 256)


def resolution_limit(eps: float) -> float:
    """The worst resolution that a pass may have. bfloat16's last place is already 0.8%."""
    return 0.1 if eps > 2e-3 else WORST_RESOLUTION


class Baseline:
    """The expected tensors, and how much they move under rounding-sized changes of the input."""

    def __init__(
        self, run: Run, point: Sequence[Array], upstream: Sequence[Array], rng: np.random.Generator
    ) -> None:
        self._run, self._point, self._upstream, self._rng = run, point, upstream, rng
        self.expected = run(point, upstream)
        floats = [array for array in (*point, *self.expected) if is_inexact(array)]
        self.eps = max((epsilon(array.dtype) for array in floats), default=0.0)
        # A common factor keeps ties and zeros, where a jump would pass for noise.
        factors = (1, -1, 2) if self.eps > 1e-4 else (3, -5, 7)
        variants = [self._vary(lambda a, k=k: _times(a, 1 + k * self.eps)) for k in factors]  # type: ignore[misc]
        self._spreads = [
            spread(expected, [v[k] for v in variants if v and v[k].shape == expected.shape])
            for k, expected in enumerate(self.expected)
        ]
        self._jittered: list[list[Array]] = []

    def _vary(self, change: Callable[[Array], Array]) -> list[Array]:
        upstream = [jitter(u, 2 * self.eps, self._rng) for u in self._upstream]
        try:
            return self._run([change(array) for array in self._point], upstream)
        except Exception:  # outside the domain
            return []

    def repeats(self) -> bool:
        """Whether a second run gives the same tensors, up to the order of summation."""
        again = self._run(self._point, self._upstream)
        return all(
            a.shape == b.shape and agree(a, b, 4 * last_places(self.eps) * peak(widen(b))).holds
            for a, b in zip(again, self.expected, strict=True)
        )

    def pairs(
        self, slots: Sequence[Slot], actual: Sequence[Array], inner_eps: Callable[[], float]
    ) -> list[Pair]:
        """`inner_eps` is the precision inside the function, asked for only after a mismatch."""
        pairs = []
        for k, (slot, got, expected) in enumerate(zip(slots, actual, self.expected, strict=True)):
            pair = Pair(slot, got, expected, self._allowed(k))
            if got.shape == expected.shape and not agree(got, expected, pair.allowed).holds:
                self.eps = max(self.eps, inner_eps())
                self._excuse(k, pair)
            pairs.append(pair)
        return pairs

    def _allowed(self, k: int) -> Array | float:
        if not is_inexact(self.expected[k]):
            return 0.0
        gain = 2 if self.eps > 1e-4 else 8
        floor = last_places(self.eps) * peak(widen(self.expected[k]))
        return np.asarray(floor + gain * self._spreads[k])

    def _excuse(self, k: int, pair: Pair) -> None:
        """Allows for what independent rounding of the inputs brings about: noise and kinks."""
        if not self._jittered:
            size = self.eps * (1 if self.eps > 1e-4 else 4)
            self._jittered = [self._vary(lambda a: jitter(a, size, self._rng)) for _ in range(16)]
        variants = [v[k] for v in self._jittered if v and v[k].shape == pair.expected.shape]
        moves = [spread(pair.expected, [variant]) for variant in variants]
        steady = np.sort(moves, axis=0)[len(moves) // 4] if moves else 0.0
        limit = 1e-3 * peak(widen(pair.expected))
        pair.allowed = self._allowed(k) + np.minimum(8 * steady, limit) * is_inexact(pair.expected)
        gap = np.abs(widen(pair.actual) - widen(pair.expected))
        on_kink = (gap > pair.allowed) & (gap <= 1.5 * spread(pair.expected, variants, floor=False))
        pair.left_out, pair.allowed = int(on_kink.sum()), np.where(on_kink, 2 * gap, pair.allowed)


def _times(array: Array, factor: float) -> Array:
    return np.asarray(widen(array) * factor).astype(array.dtype)


def tally(
    pairs: Sequence[Pair],
    labels: tuple[str, str],
    rtol: float = 0.0,
    atol: float = 0.0,
    worst_resolution: float = WORST_RESOLUTION,
) -> Result:
    """The verdict on all pairs. Gradients must also be resolved well enough to mean something."""
    findings: dict[tuple[str, str], Finding] = {}
    sound: list[tuple[Pair, Agreement, float]] = []
    for pair in pairs:
        if pair.actual.shape != pair.expected.shape:
            finding = _misshapen(pair, labels)
        else:
            override = atol + rtol * np.abs(widen(pair.expected)) if rtol or atol else 0.0
            agreement = agree(pair.actual, pair.expected, pair.allowed + override)
            if agreement.holds:
                own = agree(pair.expected, pair.expected, pair.allowed) if rtol or atol else None
                sound.append((pair, agreement, (own or agreement).resolution))
                continue
            finding = _finding(pair, agreement, labels)
        key = (pair.slot.name, pair.slot.kind)
        findings[key] = max(findings.get(key, finding), finding, key=severity)
    sound = [s for s in sound if (s[0].slot.name, s[0].slot.kind) not in findings]
    reach, measured, zero = _resolutions(sound)
    worst_first = sorted(findings.values(), key=lambda f: (-f.error, -severity(f)))
    scaled = [a for pair, a, _ in sound if not (pair.slot.is_gradient and pair.slot.name in zero)]
    closest = max(scaled, key=lambda a: (severity(a), a.tolerance), default=None)
    worst = worst_first[0] if findings else closest
    left_out = sum(pair.left_out for pair in pairs)
    fields: dict[str, Any] = {
        "error": worst.error if worst else 0.0,
        "tolerance": worst.tolerance if worst else 0.0,
        "scale": closest.scale if closest else 0.0,
        "resolution": max(reach.values(), default=0.0),
        "right": [name for name in reach if measured[name] <= worst_resolution],
        "zero": zero,
        "left_out": left_out,
        "exhaustive": True,
        "notes": [f"left out, within rounding of a kink: {left_out} entries"] if left_out else [],
    }
    if findings:
        return Result(verdict=Verdict.FAIL, findings=worst_first, **fields)
    for pair, _, _ in sound:
        if not np.isfinite(widen(pair.expected)).all() and pair.slot.kind != "state":
            what = "the gradient to " * pair.slot.is_gradient + f"'{pair.slot.name}'"
            reason = f"{what} is not finite in either run. Choose inputs inside the domain"
            return inconclusive("non_finite", reason, **fields)
    for name, resolution in measured.items():
        if resolution > worst_resolution:
            reason = (
                f"rounding alone moves the result for '{name}' so far that only errors above "
                f"{short(resolution)} would show. Use a wider type, or centre or rescale the inputs"
            )
            return inconclusive("noise", reason, **fields)
    return Result(verdict=Verdict.PASS, **fields)


def _resolutions(
    sound: list[tuple[Pair, Agreement, float]],
) -> tuple[dict[str, float], dict[str, float], list[str]]:
    """Each gradient's best resolution, with and without overrides, and those that are zero."""
    reach: dict[str, float] = {}
    measured: dict[str, float] = {}
    zero: dict[str, None] = {}
    for pair, agreement, own in sound:
        name = pair.slot.name
        if not pair.slot.is_of_input or not pair.expected.size:
            continue
        if own >= 1 and (pair.slot.is_gradient or not pair.expected.any()):
            zero[name] = None
        else:
            name = name if pair.slot.is_gradient else f"reconstructed {name}"
            reach[name] = min(reach.get(name, math.inf), agreement.resolution)
            measured[name] = min(measured.get(name, math.inf), own)
    return reach, measured, [name for name in zero if name not in reach]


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


def _finding(pair: Pair, agreement: Agreement, labels: tuple[str, str]) -> Finding:
    actual, expected, wrong = widen(pair.actual), widen(pair.expected), agreement.wrong
    index = tuple(map(int, np.unravel_index(agreement.entry, expected.shape)))
    allowed = np.broadcast_to(pair.allowed, wrong.shape)
    cause, explanation = pair.cause or simple_cause(actual, expected, allowed, wrong)
    return Finding(
        **_place(pair.slot, index),
        analytic=actual[index].item(),
        numeric=expected[index].item(),
        uncertainty=float(allowed[index]),
        cause=cause,
        explanation=explanation,
        shape=expected.shape,
        wrong=int(wrong.sum()),
        pattern=describe(wrong),
        error=agreement.error,
        tolerance=agreement.tolerance,
        labels=labels,
        picture=thumbnail(wrong),
    )


def simple_cause(actual: Array, expected: Array, allowed: Array, wrong: Array) -> tuple[str, str]:
    """What two tensors alone can prove about their difference."""
    if not np.isfinite(actual[wrong] - expected[wrong]).all():
        return "non_finite", "one of the two is not finite"
    if not actual[wrong].any():
        return "missing", "it is zero or None where it should not be"
    if actual.dtype.kind == "c" and agree(actual.conj(), expected, allowed).holds:
        return "conjugate", "a complex conjugate is missing, or one too many"
    if agree(-actual, expected, allowed).holds:
        return "sign", "it is the negative of the expected value"
    factor = float(np.vdot(expected, actual).real / (np.vdot(expected, expected).real or np.nan))
    fits = agree(actual, factor * expected, allowed * max(abs(factor), 1)).holds
    if fits and wrong.sum() > 1:
        return "scale", f"every entry is {factor:.3g} times the expected value"
    return "unknown", ""
