"""Judges autodiff by another function's gradients instead of by finite differences."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gradcheck.numerics.agreement import agree, jitter, spread
from gradcheck.numerics.diagnose import diagnose
from gradcheck.numerics.directions import signed_weights
from gradcheck.numerics.extent import survey
from gradcheck.numerics.gauge import Gauge
from gradcheck.numerics.outcome import Fault, Outcome
from gradcheck.numerics.problem import Array, Block, Problem, dot, norm, peak
from gradcheck.numerics.truth import Truth, claimed_gradient

_MOST_ROWS = 512


class ReferenceTruth:
    def __init__(self, gauge: Gauge, reference: Problem, x: Array) -> None:
        self.gauge, self.reference, self.x = gauge, reference, x
        self.problem, self.rng = gauge.problem, gauge.rng
        self._rows: Array | None = None

    def claimed(self, cotangent: Array, entries: Sequence[int]) -> Array:
        return claimed_gradient(self.problem, self.x, cotangent, entries)

    def gradient(self, cotangent: Array, entries: Sequence[int]) -> tuple[Array, Array]:
        value = claimed_gradient(self.reference, self.x, cotangent, entries)
        return value, self._bound(value)

    def _bound(self, value: Array) -> Array:
        return np.asarray(self.gauge.allowance * np.abs(value) + 64 * self.gauge.eps * peak(value))

    def along(self, vector: Array) -> tuple[Array, Array] | None:
        outputs = self.reference.outputs
        if outputs.size > _MOST_ROWS or outputs.size * self.x.size > 1 << 22:
            return None
        if self._rows is None:
            rows = [self.reference.pull(outputs.one_hot(j), self.x) for j in range(outputs.size)]
            self._rows = np.array(rows, np.float64)
        return self._rows @ vector, self._bound(np.abs(self._rows) @ np.abs(vector))

    def cotangent(self, entries: Sequence[int]) -> Array:
        return signed_weights(self.rng, self.gauge.y.size).astype(self.problem.outputs.dtype)

    def disagrees(self, block: Block, among: Array) -> bool:
        return True  # the comparison is entry by entry, so the wrong ones are known already

    def elsewhere(self) -> Truth | None:
        return ReferenceTruth(self.gauge, self.reference, jitter(self.x, 0.25, self.rng))


def judge_against(gauge: Gauge, reference: Problem, blocks: list[Block]) -> list[Outcome]:
    gauge.eps = max(gauge.eps, reference.inputs.eps, reference.outputs.eps)
    truth, outcomes = ReferenceTruth(gauge, reference, gauge.x), [Outcome(b) for b in blocks]
    for outcome in outcomes:
        outcome.zero = True
    for size in (1.0, -128.0, 2.0**-12):
        cotangent = truth.cotangent(()) * size
        if size == -128.0 and cotangent.size == 1:
            cotangent = -np.abs(cotangent)
        elif cotangent.size == 1:
            cotangent = np.abs(cotangent)
        _compare(truth, cotangent, [o for o in outcomes if o.fault is None])
    for outcome in outcomes:
        if outcome.fault is not None:
            survey(truth, outcome.block, outcome.fault)
            diagnose(truth, outcome.block, outcome.fault)
    return outcomes


def _compare(truth: ReferenceTruth, cotangent: Array, outcomes: list[Outcome]) -> None:
    gauge, reference = truth.gauge, truth.reference
    expected = reference.pull(cotangent, gauge.x)
    # Scaling the cotangent rounds differently; moving the input shows the conditioning.
    variants = [
        reference.pull(cotangent * factor, jitter(gauge.x, 4 * gauge.eps, gauge.rng)) / factor
        for factor in (1.1, 0.7, 1.3)
    ]
    actual = _claimed(truth, cotangent, expected)
    for outcome in outcomes:
        span = outcome.block.span
        want, got = expected[span].astype(np.float64), actual[span].astype(np.float64)
        undefined = ~np.isfinite(want)
        if undefined.any():
            outcome.left_out, outcome.obstacle = int(undefined.sum()), "non_finite"
            outcome.non_finite = "non_finite"
            want[undefined] = got[undefined] = 0
        # At a kink the variants jump. That is no noise, so only their steadiest counts.
        noise = np.min([spread(want, [variant[span]]) for variant in variants], axis=0)
        noise = np.maximum(noise, np.median(spread(want, [v[span] for v in variants])))
        if norm(want) > 4 * norm(noise):
            noise = np.minimum(noise, 1e-4 * peak(want))
        override = gauge.rtol * np.abs(want) + gauge.atol * peak(cotangent)

        def bound(want: Array = want, noise: Array = noise) -> Array:
            return np.asarray(
                gauge.allowance * np.abs(want) + 32 * (noise + gauge.eps * peak(want))
            )

        if not agree(got, want, bound() + override).holds:
            gauge.look_inside()
            gauge.eps = max(gauge.eps, reference.anatomy().eps)
        allowed = bound()
        result = agree(got, want, allowed + override)
        outcome.zero &= bool((np.abs(want) <= allowed).all())
        if result.holds:
            best = int(np.abs(want).argmax())
            gap = abs(got[best] - want[best])
            outcome.resolve(abs(want[best]), gap, allowed[best], override[best])
            outcome.record(
                result.error * result.scale, result.tolerance * result.scale, result.scale
            )
            continue
        fault = _narrow(truth, cotangent, outcome.block.start + result.entry)
        fault.wrong = result.wrong
        outcome.convict(fault, 0.0)
        outcome.error, outcome.tolerance = result.error, result.tolerance


def _claimed(truth: ReferenceTruth, cotangent: Array, expected: Array) -> Array:
    """Autodiff's gradient. Forward mode has none: it is built by columns, or else by halves."""
    problem, x = truth.problem, truth.x
    if not problem.forward_mode:
        return problem.pull(cotangent, x)
    if x.size <= _MOST_ROWS:
        return truth.claimed(cotangent, range(x.size))
    claimed = expected.astype(np.float64)
    weights = signed_weights(truth.rng, x.size).astype(x.dtype)

    def gap(entries: Array) -> float:
        tangent = np.zeros_like(weights)
        tangent[entries] = weights[entries]
        found = abs(dot(cotangent, problem.push(tangent, x)) - dot(tangent, expected))
        return np.inf if np.isnan(found) else found

    for block in problem.inputs.blocks:
        entries = np.arange(block.start, block.span.stop)
        while len(entries) > 1:
            entries = max(np.array_split(entries, 2), key=gap)
        claimed[entries] = truth.claimed(cotangent, entries.tolist())
    return claimed


def _narrow(truth: ReferenceTruth, cotangent: Array, entry: int) -> Fault:
    """Bisects the cotangent to the output that contributes most to the entry's error."""

    def measure(outputs: Array) -> tuple[float, float, float, Array]:
        part = np.zeros_like(cotangent)
        part[outputs] = cotangent[outputs]
        value, bound = truth.gradient(part, [entry])
        return float(truth.claimed(part, [entry])[0]), float(value[0]), float(bound[0]), part

    def gap(outputs: Array) -> float:
        claimed, value, _, _ = measure(outputs)
        return float(np.nan_to_num(abs(claimed - value), nan=np.inf))

    outputs = np.arange(cotangent.size)
    while len(outputs) > 1:
        outputs = max(np.array_split(outputs, 2), key=gap)
    claimed, value, bound, part = measure(outputs)
    weight = float(cotangent[outputs[0]])
    return Fault(
        entry, int(outputs[0]), claimed / weight, value / weight, bound / abs(weight), part
    )
