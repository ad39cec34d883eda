"""Measures slopes by finite differences, with as many steps as it is asked for."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.differences import Ladder, Slope, Windows
from gradcheck.numerics.directions import Direction, Effort, Scales, Steps
from gradcheck.numerics.function import Function
from gradcheck.numerics.layout import EPS32, Array, dot, norm, peak
from gradcheck.numerics.smoothness import hidden_noise, is_smooth, is_too_rough, slopes_add

_CHUNK = 1 << 15  # outputs read at once: keeps temporaries in cache


class Oracle(Protocol):
    def slopes(self, direction: Direction, effort: Effort) -> Slope:
        """The slope of every output along `direction`."""

    def gradient(self, upstream: Array, entries: Sequence[int]) -> Slope:
        """The slope of the weighted sum of the outputs, in each of `entries`."""


@dataclass
class Reading:
    """One weighted sum's slope, measured as well as a disagreement with a claim requires."""

    slope: Slope
    step: float  # the finest that still tells the slope from the claim
    curve: list[tuple[float, float]] = field(default_factory=list)  # (step, central difference)


class Differences:
    """Finite differences of a function, or of its twin."""

    def __init__(self, function: Function, scales: Scales, rng: np.random.Generator) -> None:
        self.function, self.scales, self.rng = function, scales, rng
        self.level = function.level
        self.columns: dict[int, Slope] = {}  # the sharpest reading of each entry so far

    @property
    def efforts(self) -> list[Effort]:
        function = self.function
        first = Effort.QUICK if function.eps >= EPS32 else Effort.GLANCE
        large = function.costly or self.level.size > limits.LARGEST_LADDER
        last = Effort.QUICK if function.blurred else Effort.SPARSE if large else Effort.FULL
        if function.costly and first == Effort.GLANCE:  # any longer step would cross its kinks
            last = first
        return [effort for effort in Effort if first <= effort <= last]

    @property
    def is_dear(self) -> bool:
        """Whether each entry takes a whole ladder, and there are many."""
        return self.function.eps >= EPS32 and self.scales.x.size > 4 * limits.TINY_INPUT

    def slopes(self, direction: Direction, effort: Effort) -> Slope:
        return self._read(self.function, direction, effort)

    def along_entries(self, entries: Array, effort: Effort) -> Iterator[Slope]:
        """The slopes in each entry. As many as memory allows are moved in one run."""
        function, directions = self.function, map(self.scales.along_entry, entries.tolist())
        # Each effort takes about four times the steps of the one before.
        each = max(self.scales.x.size, self.level.size) * 4**effort
        while batch := list(itertools.islice(directions, max(limits.LARGEST_KEPT // each, 1))):
            steps = [direction.steps(effort, function.eps) for direction in batch]
            vectors = np.repeat([d.vector for d in batch], [2 * len(own) for own in steps], axis=0)
            rows = function.changes(vectors, _both_ways(itertools.chain(*steps)))
            for direction, own in zip(batch, steps, strict=True):
                part, rows = rows[: 2 * len(own)], rows[2 * len(own) :]
                ladder = Ladder.of(part, own, self.level, function.eps, direction)
                yield self._read(function, direction, effort, ladder)

    def at_steps(self, direction: Direction, steps: Steps) -> Slope:
        value, bound = Windows(self._climb(self.function, direction, steps)).best()
        return Slope(value, bound, np.isfinite(bound))

    def _climb(
        self, function: Function, direction: Direction, steps: Steps, upstream: Array | None = None
    ) -> Ladder:
        """Of every output, or of their sum under `upstream`."""
        both = _both_ways(steps)
        if upstream is None:
            rows, level = function.changes(direction.vector, both), self.level
        else:
            rows = self._weighted(function, upstream, direction.vector, both)[:, None]
            level = np.array([norm(upstream * self.level)])
        return Ladder.of(rows, steps, level, function.eps, direction)

    @staticmethod
    def _weighted(function: Function, upstream: Array, vector: Array, steps: list[float]) -> Array:
        used, batch = np.flatnonzero(upstream), 2 * max(limits.LARGEST_KEPT // upstream.size, 1)
        starts = range(0, len(steps), batch)
        parts = (function.changes(vector, steps[k : k + batch]) for k in starts)
        return np.concatenate([rows[:, used] @ upstream[used].astype(float) for rows in parts])

    def _read(
        self, function: Function, direction: Direction, effort: Effort, ladder: Ladder | None = None
    ) -> Slope:
        ladder = ladder or self._climb(function, direction, direction.steps(effort, function.eps))
        if effort == Effort.GLANCE:
            value, bound = ladder.central()
            return Slope(value, bound, np.isfinite(bound))
        parts = []
        for start in range(0, max(self.level.size, 1), _CHUNK):
            span = slice(start, start + _CHUNK)
            windows = Windows(part := ladder.columns(span))
            if effort > Effort.QUICK:

                def change(step: float, span: slice = span) -> Array:
                    return np.asarray(function.changes(direction.vector, [step])[0, span])

                noise = hidden_noise(windows, change, function.largest_rounding)
                windows = Windows(part, noise) if noise.any() else windows
            value, bound = windows.best()
            if effort == Effort.QUICK:  # flat at the finest step alone: it may be a staircase
                flat = (part.up[-1] == 0) & (part.down[-1] == 0)
                bound = np.fmax(bound, flat * np.abs(windows.value[0]))
            smooth = is_smooth(windows, value, bound, function.largest_rounding)
            parts.append((value, bound, smooth))
        near = np.array(ladder.steps) <= 2 * direction.unit
        swing = max(peak(ladder.up[near]), peak(ladder.down[near]))
        value, bound, smooth = map(np.concatenate, zip(*parts, strict=True))
        return Slope(value, bound, smooth, swing)

    def column(self, entry: int) -> Slope:
        """The slopes in one entry, with as much effort as it takes to see them sharply."""
        if entry not in self.columns:
            direction = self.scales.along_entry(entry)
            for effort in self.efforts[: 2 if self.function.costly or self.is_dear else 3]:
                self.columns[entry] = slope = self.slopes(direction, effort)
                if slope.bound.max(initial=0.0) <= limits.SHARP * peak(slope.value):
                    break
                if effort == Effort.QUICK and not slope.swing:
                    break
        return self.columns[entry]

    def gradient(self, upstream: Array, entries: Sequence[int]) -> Slope:
        columns, used = [self.column(entry) for entry in entries], upstream != 0
        value = np.array([dot(upstream[used], column.value[used]) for column in columns])
        bound = np.array([norm(upstream[used] * column.tolerance()[used]) for column in columns])
        return Slope(value, bound, np.array([column.smooth[used].all() for column in columns]))

    def quick_reading(self, direction: Direction, upstream: Array) -> Reading | None:
        """Of a weighted sum, from two steps far apart.

        None unless both are sharp and they agree, or if a ladder would cost little more.
        """
        function = self.function
        if function.eps >= EPS32 or not (function.blurred or function.costly):
            return None
        first, last = limits.SECOND_GLANCES
        for exponent in (last, round((first + last) / 2)):
            steps = direction.at((first, exponent), function.eps)
            ladder = self._climb(function, direction, steps, upstream)
            (coarse, coarse_bound), (fine, fine_bound) = ladder.central(0), ladder.central(-1)
            apart = np.abs(coarse - fine)
            if coarse_bound + fine_bound + apart < limits.SHARP * np.abs(fine):
                # One even difference can miss the noise by luck, so the coarse step vouches for it.
                slope = Slope(fine, fine_bound + apart, np.ones(1, bool))
                return Reading(slope, steps[-1], _curve(ladder))
            # One weight of a deep model may move an output by little more than its rounding.
            drowned = coarse_bound < fine_bound and apart <= limits.DECISIVE * fine_bound
            if not (drowned and function.costly):
                break
        return None

    def full_reading(self, direction: Direction, upstream: Array, claim: float) -> Reading:
        function = self.function
        effort = Effort.SPARSE if function.costly or function.blurred else Effort.FULL
        ladder = self._climb(function, direction, direction.steps(effort, function.eps), upstream)

        def change(step: float) -> Array:
            return self._weighted(function, upstream, direction.vector, [step])

        # An output that never moves may have saturated at the scale of its neighbours.
        still = not (ladder.up.any() or ladder.down.any())
        noise = np.array([still * function.eps / 4 * peak(upstream) * (peak(self.level) or 1.0)])
        windows = Windows(ladder, noise)
        # The rounding of one type may hide the coarser staircase of another.
        while (more := hidden_noise(windows, change, function.largest_rounding)) > noise:
            windows = Windows(ladder, noise := more)
        value, bound = windows.best()
        smooth = is_smooth(windows, value, bound, function.largest_rounding)
        smooth &= not is_too_rough(windows, direction.unit)
        gap = abs(claim - value[0]) if np.isfinite(claim) else abs(value[0])
        telling = windows.bound[:, 0] <= max(gap * limits.EXPLAINS, bound[0])
        step = ladder.steps[int(np.flatnonzero(telling).max(initial=0)) + 2]
        return Reading(Slope(value, bound, smooth), step, _curve(ladder))

    def is_tie(
        self, direction: Direction, upstream: Array, reading: Reading, claim: float, gradient: Array
    ) -> bool:
        """Whether the slope along `direction` changes as soon as other entries move too."""
        gap = abs(claim - float(reading.slope.value[0]))
        threshold = max(gap * limits.EXPLAINS, limits.NOISE_MARGIN * float(reading.slope.bound[0]))
        change = functools.partial(self._weighted, self.function, upstream)
        step = max(reading.step, limits.JUMP_PLACES * direction.smallest_step(self.function.eps))
        steps, vector = {step}, direction.vector
        if direction.entry is not None and self.scales.x[direction.entry] == 0:
            # Steps from zero are so fine that an iterative kernel may take them for zero.
            steps.add(max(step, direction.unit * 2.0 ** limits.SECOND_GLANCES[0]))
        others = list(self._others(direction, gradient))
        return not all(slopes_add(change, vector, others, t, threshold) for t in steps)

    def _others(self, direction: Direction, gradient: Array) -> Iterator[Array]:
        scales, entry, reach = self.scales, direction.entry, peak(direction.vector)
        for _ in range(1 if self.function.costly else limits.ATTEMPTS):
            other = np.concatenate([scales.random(self.rng, block) for block in scales.of])
            other = np.clip(other / direction.unit, -reach, reach)
            if entry is not None:
                other[entry] = 0
            yield other
        if entry is not None and (tied := np.isin(scales.x, [0, scales.x[entry]])).sum() > 1:
            # All one way; apart by position, as sorting breaks ties; and only those that act.
            yield np.abs(other) * tied
            yield (2 * np.sign(np.arange(other.size) - entry) * tied).astype(other.dtype)
            yield other * (gradient != 0)


def _both_ways(steps: Iterable[float]) -> list[float]:
    return [sign * step for step in steps for sign in (1, -1)]


def _curve(ladder: Ladder) -> list[tuple[float, float]]:
    slopes = (ladder.up - ladder.down)[:, 0] / (2 * np.array(ladder.steps))
    return list(zip(ladder.steps, slopes.tolist(), strict=True))
