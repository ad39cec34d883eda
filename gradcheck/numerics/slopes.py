"""Measures slopes by finite differences, with as much effort as the caller asks for.

This is the numerical side of every check. It runs the function, and leaves the reading of the
differences to `differences.py` and `smoothness.py`.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.differences import Slope, Sweep, Windows
from gradcheck.numerics.directions import Direction, Effort, StepSizes
from gradcheck.numerics.function import Function
from gradcheck.numerics.layout import CHUNK, EPS32, Array, Block, dot, norm, peak
from gradcheck.numerics.scales import Scales
from gradcheck.numerics.smoothness import is_plainly_kinked, is_smooth, is_too_rough, slopes_add
from gradcheck.numerics.staircases import hidden_noise
from gradcheck.numerics.vectors import Flags, Vector


@dataclass
class Reading:
    """The slope of one weighted sum of the outputs, measured to settle a disagreement."""

    slope: Slope
    step_size: float  # the finest that still tells the slope from autodiff's
    curve: list[tuple[float, float]] = field(default_factory=list)  # the slope at each step size


class Differences:
    """Takes finite differences of one function at one point."""

    def __init__(self, function: Function, scales: Scales, rng: np.random.Generator) -> None:
        self.function, self.scales, self.rng = function, scales, rng
        self.magnitudes = function.magnitudes
        self.columns: dict[int, Slope] = {}  # the sharpest reading of each entry so far

    @property
    def efforts(self) -> list[Effort]:
        """The efforts that suit this function, from the least."""
        function = self.function
        first = Effort.QUICK if function.eps >= EPS32 else Effort.SINGLE
        if function.costly and first == Effort.SINGLE:
            last: Effort = first  # it has so many kinks that longer step sizes cross some
        elif function.has_inner_differences:
            last = Effort.QUICK
        elif function.costly or self.magnitudes.size > limits.LARGEST_FULL_SWEEP:
            last = Effort.SPARSE
        else:
            last = Effort.FULL
        return [effort for effort in Effort if first <= effort <= last]

    @property
    def is_expensive(self) -> bool:
        """Whether moving each entry alone is slow: there are many, and each needs a sweep."""
        return self.function.eps >= EPS32 and self.scales.layout.size > limits.EXPENSIVE_ENTRIES

    def slopes(self, direction: Direction, effort: Effort) -> Slope:
        """The slope of every output along a direction."""
        return self._read(self.function, direction, effort)

    def along_entries(self, entries: Array, effort: Effort) -> Iterator[Slope]:
        """The same for each of some entries of one tensor. Many are moved in one batch."""
        function, directions = self.function, map(self.scales.along_entry, entries.tolist())
        # Each effort takes about four times the step sizes of the one before.
        each = max(self.scales.layout.size, self.magnitudes.size) * 4**effort
        while batch := list(itertools.islice(directions, max(limits.LARGEST_KEPT // each, 1))):
            step_sizes = [direction.step_sizes(effort, function.eps) for direction in batch]
            (block,), counts = batch[0].tangent.blocks, [2 * len(own) for own in step_sizes]
            one_hots = np.repeat([direction.tangent[block] for direction in batch], counts, axis=0)
            tangents = Vector.of(self.scales.layout, {block: one_hots})
            rows = function.changes(tangents, _both_ways(itertools.chain(*step_sizes)))
            for direction, own in zip(batch, step_sizes, strict=True):
                part, rows = rows[: 2 * len(own)], rows[2 * len(own) :]
                sweep = Sweep.of(part, own, self.magnitudes, function.eps, direction)
                yield self._read(function, direction, effort, sweep)

    def at_step_sizes(self, direction: Direction, step_sizes: StepSizes) -> Slope:
        value, bound = Windows(self._sweep(self.function, direction, step_sizes)).best()
        return Slope(value, bound, np.isfinite(bound))

    def _sweep(
        self,
        function: Function,
        direction: Direction,
        step_sizes: StepSizes,
        cotangent: Array | None = None,
    ) -> Sweep:
        """The changes of every output, or of their sum under `cotangent`."""
        both = _both_ways(step_sizes)
        if cotangent is None:
            rows, magnitudes = function.changes(direction.tangent, both), self.magnitudes
        else:
            rows = self._weighted(function, cotangent, direction.tangent, both)[:, None]
            magnitudes = np.array([norm(cotangent * self.magnitudes)])
        return Sweep.of(rows, step_sizes, magnitudes, function.eps, direction)

    @staticmethod
    def _weighted(
        function: Function, cotangent: Array, tangent: Vector, step_sizes: list[float]
    ) -> Array:
        used, batch = np.flatnonzero(cotangent), 2 * max(limits.LARGEST_KEPT // cotangent.size, 1)
        starts = range(0, len(step_sizes), batch)
        parts = (function.changes(tangent, step_sizes[k : k + batch]) for k in starts)
        return np.concatenate([rows[:, used] @ cotangent[used].astype(float) for rows in parts])

    def _read(
        self, function: Function, direction: Direction, effort: Effort, sweep: Sweep | None = None
    ) -> Slope:
        """The slopes, with their bounds and smoothness, from a sweep that may be given."""
        sweep = sweep or self._sweep(
            function, direction, direction.step_sizes(effort, function.eps)
        )
        if effort == Effort.SINGLE:
            value, bound = sweep.central()
            return Slope(value, bound, np.isfinite(bound))
        parts = []
        for start in range(0, max(self.magnitudes.size, 1), CHUNK):
            span = slice(start, start + CHUNK)
            windows = Windows(part := sweep.columns(span))
            if effort > Effort.QUICK:

                def change(step_size: float, span: slice = span) -> Array:
                    return np.asarray(function.changes(direction.tangent, [step_size])[0, span])

                noise = hidden_noise(windows, change, function.largest_rounding)
                windows = Windows(part, noise) if noise.any() else windows
            value, bound = windows.best()
            if effort == Effort.QUICK:  # if only the finest is flat, it may be a staircase
                flat = (part.up[-1] == 0) & (part.down[-1] == 0)
                bound = np.fmax(bound, flat * np.abs(windows.value[0]))
            smooth = is_smooth(windows, value, bound, function.largest_rounding)
            if (
                effort == Effort.QUICK
                and function.eps < EPS32
                and not function.has_inner_differences
            ):
                smooth &= ~is_plainly_kinked(part, function.largest_rounding)
            parts.append((value, bound, smooth))
        near = np.array(sweep.step_sizes) <= 2 * direction.unit
        swing = max(peak(sweep.up[near]), peak(sweep.down[near]))
        value, bound, smooth = map(np.concatenate, zip(*parts, strict=True))
        return Slope(value, bound, smooth, swing)

    def column(self, entry: int) -> Slope:
        """The slopes in one entry, with as much effort as it takes to see them sharply."""
        if entry not in self.columns:
            direction = self.scales.along_entry(entry)
            for effort in self.efforts[: 2 if self.function.costly or self.is_expensive else 3]:
                self.columns[entry] = slope = self.slopes(direction, effort)
                if slope.bound.max(initial=0.0) <= limits.SHARP * peak(slope.value):
                    break
                if effort == Effort.QUICK and not slope.swing:
                    break
        return self.columns[entry]

    def gradient(self, cotangent: Array, entries: Sequence[int]) -> Slope:
        """The slope of the outputs' weighted sum, in each of `entries`."""
        columns, used = [self.column(entry) for entry in entries], cotangent != 0
        value = np.array([dot(cotangent[used], column.value[used]) for column in columns])
        bound = np.array([norm(cotangent[used] * column.tolerance()[used]) for column in columns])
        return Slope(value, bound, np.array([column.smooth[used].all() for column in columns]))

    def quick_reading(self, direction: Direction, cotangent: Array) -> Reading | None:
        """Tries two central differences at step sizes far apart, where a sweep would be slow.

        None unless both are sharp and they agree.
        """
        function = self.function
        if function.eps >= EPS32 or not (function.has_inner_differences or function.costly):
            return None
        first, last = limits.PAIR_EXPONENTS
        for exponent in (last, round((first + last) / 2)):
            step_sizes = direction.at((first, exponent), function.eps)
            sweep = self._sweep(function, direction, step_sizes, cotangent)
            (coarse, coarse_bound), (fine, fine_bound) = sweep.central(0), sweep.central(-1)
            apart = np.abs(coarse - fine)
            if coarse_bound + fine_bound + apart < limits.SHARP * np.abs(fine):
                # One central difference cannot estimate its own error, so the gap is added to it.
                slope = Slope(fine, fine_bound + apart, np.ones(1, bool))
                return Reading(slope, step_sizes[-1], _curve(sweep))
            # One weight of a deep model may move an output by little more than its rounding. Then a
            # longer second step size is tried.
            drowned = coarse_bound < fine_bound and apart <= limits.DECISIVE * fine_bound
            if not (drowned and function.costly):
                break
        return None

    def full_reading(self, direction: Direction, cotangent: Array, analytic: float) -> Reading:
        """A whole sweep, which also looks for hidden rounding, kinks and roughness."""
        function = self.function
        effort = Effort.SPARSE if function.costly or function.has_inner_differences else Effort.FULL
        sweep = self._sweep(
            function, direction, direction.step_sizes(effort, function.eps), cotangent
        )

        def change(step_size: float) -> Array:
            return self._weighted(function, cotangent, direction.tangent, [step_size])

        # An output that never moves may have saturated at the scale of its neighbours.
        noise = np.zeros(1)
        if not (sweep.up.any() or sweep.down.any()):
            noise += function.eps / 4 * peak(cotangent) * (peak(self.magnitudes) or 1.0)
        windows = Windows(sweep, noise)
        # The rounding of one type may hide the coarser staircase of another.
        while (more := hidden_noise(windows, change, function.largest_rounding)) > noise:
            windows = Windows(sweep, noise := more)
        value, bound = windows.best()
        gap = abs(analytic - value[0]) if np.isfinite(analytic) else abs(value[0])
        # A bend that is far smaller than the gap cannot be its cause. The error of an opaque op's
        # slope looks like one.
        least_bend = gap * limits.NEGLIGIBLE if np.isfinite(analytic) else 0.0
        smooth = is_smooth(windows, value, bound, function.largest_rounding, least_bend)
        smooth &= not is_too_rough(windows, direction.unit)
        telling = windows.bound[:, 0] <= max(gap * limits.NEGLIGIBLE, bound[0])
        step_size = sweep.step_sizes[int(np.flatnonzero(telling).max(initial=0)) + 2]
        return Reading(Slope(value, bound, smooth), step_size, _curve(sweep))

    def is_tie(
        self,
        direction: Direction,
        cotangent: Array,
        reading: Reading,
        analytic: float,
        without_gradient: Callable[[], Flags],
    ) -> bool:
        """Whether the point lies on a tie, so that a gap to `analytic` is no fault.

        It does if the slope along `direction` changes as soon as other entries move too.
        `without_gradient` flags the entries at which autodiff gives zero.
        """
        gap = abs(analytic - float(reading.slope.value[0]))
        threshold = max(
            gap * limits.NEGLIGIBLE, limits.NOISE_MARGIN * float(reading.slope.bound[0])
        )
        change = functools.partial(self._weighted, self.function, cotangent)
        step_size = max(
            reading.step_size, limits.TIE_ULPS * direction.smallest_step_size(self.function.eps)
        )
        step_sizes, tangent = {step_size}, direction.tangent
        if direction.entry is not None and self.scales.x.entry(direction.entry) == 0:
            # A move away from zero can be so tiny that an iterative kernel ignores it.
            step_sizes.add(max(step_size, direction.unit * 2.0 ** limits.PAIR_EXPONENTS[0]))
        others = list(self._others(direction, without_gradient))
        if self.function.has_inner_differences:
            # An opaque op's error grows with all that moves, and is as steady as a tie.
            joint = max(abs(change(other, [step_size])[0]) for other in others) / step_size
            threshold = max(threshold, limits.ALLOWANCE_32 * joint)
        return not all(slopes_add(change, tangent, others, t, threshold) for t in step_sizes)

    def _others(
        self, direction: Direction, without_gradient: Callable[[], Flags]
    ) -> Iterator[Vector]:
        """The moves of the other entries that may reveal a tie."""
        scales, entry, reach = self.scales, direction.entry, direction.tangent.peak
        own = {b: part != 0 for b, part in direction.tangent.parts()} if entry is not None else {}
        for _ in range(1 if self.function.costly else limits.TIE_DIRECTIONS):
            other = scales.random(self.rng, still=own).map(
                lambda _, part: np.clip(part / direction.unit, -reach, reach)
            )
            yield other
        if entry is None:
            return
        tied, value = Flags(), scales.x.entry(entry)
        for block, x in scales.x.parts():
            tied.add(block, (x == 0) | (x == value))
        if sum(map(np.count_nonzero, tied.values())) < 2:
            return

        def apart(block: Block) -> Array:
            order = np.sign(np.arange(block.start, block.span.stop) - entry)
            return np.asarray(2 * order * tied[block], scales.layout.dtype)

        # The equal entries all move up. Then they move apart in the order in which a stable sort
        # would break their tie. Last, only the entries that have a gradient move.
        yield Vector(scales.layout, tied, lambda block: np.abs(other[block]) * tied[block])
        yield Vector(scales.layout, tied, apart)
        still = without_gradient()
        yield other.map(lambda block, part: part * ~still.of(block))


def _both_ways(step_sizes: Iterable[float]) -> list[float]:
    return [sign * step_size for step_size in step_sizes for sign in (1, -1)]


def _curve(sweep: Sweep) -> list[tuple[float, float]]:
    slopes = (sweep.up - sweep.down)[:, 0] / (2 * np.array(sweep.step_sizes))
    return list(zip(sweep.step_sizes, slopes.tolist(), strict=True))
