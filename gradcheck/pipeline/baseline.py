"""The expected side of a comparison of two runs, with how far rounding alone moves it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np

from gradcheck.calls.engine import Engine
from gradcheck.calls.runs import Slot
from gradcheck.frameworks.engine import Keep
from gradcheck.frameworks.loading import refusals
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.compare import compare, local_scale
from gradcheck.numerics.layout import EPS32, Array, epsilon, is_inexact, underflow, widen
from gradcheck.numerics.noise import jitter, moves, typical
from gradcheck.pipeline.two_runs import Pair, differ, usual_rounding
from gradcheck.program.program import Recording

Run = Callable[[Sequence[Array], Sequence[Array]], list[Array]]  # (point, upstream) -> tensors


class Baseline:
    """Runs the expected side, and again with its inputs a few ulps off, to set the bounds."""

    def __init__(
        self,
        run: Run,
        point: Sequence[Array],
        cotangents: Sequence[Array],
        rng: np.random.Generator,
        known: list[Array] | None = None,
    ) -> None:
        """`known` is what `run` gives at the point itself, if that has been run already."""
        self._run, self._point, self._cotangents, self._rng = run, point, cotangents, rng
        self.expected = run(point, cotangents) if known is None else known
        floats = [array for array in (*point, *self.expected) if is_inexact(array)]
        self.eps = max((epsilon(array.dtype) for array in floats), default=0.0)

    def _vary(self, change: Callable[[Array], Array]) -> list[Array]:
        cotangents = [jitter(u, 2 * self.eps, self._rng) for u in self._cotangents]
        try:
            return self._run([change(array) for array in self._point], cotangents)
        except refusals():
            return []

    @cached_property
    def _scaled(self) -> list[list[Array]]:
        """A common factor keeps ties and zeros, where a jump would pass for noise."""
        nudges = limits.INPUT_NUDGES_16 if limits.is_half(self.eps) else limits.INPUT_NUDGES

        def scaled(k: int, array: Array) -> Array:
            return np.asarray(widen(array) * (1 + k * self.eps)).astype(array.dtype)

        return [self._vary(partial(scaled, k)) for k in nudges]

    @cached_property
    def _jittered(self) -> list[list[Array]]:
        size = self.eps * (1 if limits.is_half(self.eps) else limits.FEW_ULPS)
        return [
            self._vary(lambda a: jitter(a, size, self._rng)) for _ in range(limits.JITTERED_RUNS)
        ]

    def _moves(self, runs: list[list[Array]], k: int) -> Array:
        expected = self.expected[k]
        return moves(expected, [run[k] for run in runs if run and run[k].shape == expected.shape])

    def repeats(self) -> bool:
        again = self._run(self._point, self._cotangents)
        return not any(differ(a, b, self.eps) for a, b in zip(again, self.expected, strict=True))

    def pairs(
        self,
        slots: Sequence[Slot],
        actual: Sequence[Array],
        inner_eps: Callable[[], float],
        find_zeros: bool = True,
    ) -> list[Pair]:
        """`inner_eps` is the precision inside the function, asked for only after a mismatch."""
        pairs = []
        for k, (slot, got, expected) in enumerate(zip(slots, actual, self.expected, strict=True)):
            pairs.append(pair := Pair(slot, got, expected, 0.0))
            if got.shape != expected.shape or not is_inexact(expected):
                continue
            pair.allowed = usual_rounding(expected, self.eps)
            # Noise is measured only where it could explain something, or hide a zero.
            if compare(got, expected, pair.allowed).disagrees or (slot.is_gradient and find_zeros):
                pair.allowed = self._allowed(k)
            if compare(got, expected, pair.allowed).disagrees:
                self.eps = max(self.eps, inner_eps())
                self._allow_for_independent_rounding(k, pair)
        return pairs

    def _allowed(self, k: int) -> Array:
        """A jump shows on one side only, so it widens the bound of its own entries alone."""
        moved, expected = self._moves(self._scaled, k), self.expected[k]
        noise = np.maximum(
            moved.max(axis=0), limits.NOISE_MARGIN * typical(moved.min(axis=0), expected)
        )
        gain = limits.RUN_MARGIN_16 if limits.is_half(self.eps) else limits.RUN_MARGIN
        return np.asarray(usual_rounding(expected, self.eps) + gain * noise)

    def _allow_for_independent_rounding(self, k: int, pair: Pair) -> None:
        """That brings about noise, which is steady, and kinks, which only some runs cross."""
        moved = self._moves(self._jittered, k)
        steady = np.sort(moved, axis=0)[len(moved) // 4]
        steady = limits.RUN_MARGIN * np.maximum(steady, typical(steady, pair.expected))
        noise = np.minimum(steady, limits.MOST_RUN_NOISE * local_scale(pair.expected))
        # Below the smallest normal number, an ulp no longer shrinks with the values.
        subnormal = underflow(np.float32 if self.eps >= EPS32 else np.float64)
        allowed = self._allowed(k) + noise + subnormal
        gap = np.abs(widen(pair.actual) - widen(pair.expected))
        on_kink = (gap > allowed) & (gap <= limits.KINK_MARGIN * moved.max(axis=0))
        pair.left_out, pair.allowed = int(on_kink.sum()), np.where(on_kink, 2 * gap, allowed)


def _forward_pass(engine: Engine) -> Recording | None:
    (engine := engine.eager()).wanted = []
    try:
        return engine.record(engine.point, [], Keep(0))
    except engine.kernels.cannot_run():
        return None


def inner_eps(engine: Engine) -> float:
    """The ulp of the narrowest type that the inputs pass through."""
    recording = _forward_pass(engine)
    return recording.program.eps if recording else 0.0


def draws_random(engine: Engine) -> bool:
    recording = _forward_pass(engine)
    return bool(recording and recording.drawn[0])
