"""Compares a small Jacobian entry by entry."""

from __future__ import annotations

import numpy as np

from gradcheck.numerics.confirm import confirm
from gradcheck.numerics.directions import signed_weights
from gradcheck.numerics.gauge import ALLOWANCE_64, Effort, Gauge
from gradcheck.numerics.locate import fault_at, narrow_cotangent
from gradcheck.numerics.outcome import Outcome
from gradcheck.numerics.problem import Array, peak

# A backward pass must be linear: for upstream gradients of either sign, large or small.
_UPSTREAM_SIZES = (1.0, -128.0, 2.0**-12)


def analytic_jacobian(gauge: Gauge) -> Array:
    problem = gauge.problem
    if problem.forward_mode:
        tangents = map(problem.inputs.one_hot, range(problem.inputs.size))
        return np.stack([problem.push(v, gauge.x) for v in tangents], axis=1).astype(np.float64)
    cotangents = map(problem.outputs.one_hot, range(problem.outputs.size))
    return np.stack([problem.pull(u, gauge.x) for u in cotangents]).astype(np.float64)


def compare_tables(gauge: Gauge, outcomes: list[Outcome], excuse_non_finite: bool) -> None:
    analytic = analytic_jacobian(gauge)
    tables = [
        _Table(gauge, outcome, analytic[:, outcome.block.span], excuse_non_finite)
        for outcome in outcomes
    ]
    for table in tables:
        table.measure()
        table.settle()
        table.summarize()
    if not gauge.problem.forward_mode:
        bound = np.max([table.output_bounds() for table in tables], axis=0)
        moved = np.any([table.value.any(axis=1) for table in tables], axis=0)
        weights = np.abs(gauge.cotangent(bound, np.isfinite(bound), moved))
        signs = np.sign(signed_weights(gauge.rng, weights.size))
        for size in _UPSTREAM_SIZES:
            cotangent = weights * signs * size
            gradient = gauge.problem.pull(cotangent, gauge.x)
            for table in tables:
                table.check_linearity(cotangent, gradient)


class _Table:
    """The Jacobian of all outputs (rows) by one input's entries (columns), both ways."""

    def __init__(self, gauge: Gauge, outcome: Outcome, analytic: Array, excuse: bool) -> None:
        self.gauge, self.outcome, self.block = gauge, outcome, outcome.block
        self.value, self.bound, self.tolerance = np.zeros((3, *analytic.shape))
        self.unnoticed = np.zeros(analytic.shape)  # errors that would prompt no closer look
        self.kink = np.zeros(analytic.shape, bool)
        self.skipped = ~gauge.scales.movable[self.block.span] | (excuse & ~np.isfinite(analytic))
        self.analytic = np.where(self.skipped, 0, analytic)
        self.units = gauge.scales.even[self.block.span].astype(np.float64)
        self.size = np.nan_to_num(np.abs(self.analytic), nan=0.0, posinf=0.0)
        # Each output's largest response, as a slope in each column's units.
        reach = np.where(gauge.x[self.block.span] != 0, gauge.scales.relative[self.block.span], 0)
        response = (self.size * np.where(reach > 0, reach, self.units)).max(axis=1, keepdims=True)
        self.row_scale = response / self.units
        # Autodiff rounds at the scale of the row, or of the column within one output tensor.
        self.neighbours = self.row_scale.copy()
        for output in gauge.problem.outputs.blocks:
            near = self.neighbours[output.span]
            if output.width == 2:
                near[...] = np.maximum(near[::2], near[1::2]).repeat(2, axis=0)
            np.maximum(near, self.size[output.span].max(axis=0, initial=0.0) / 4, out=near)

    @property
    def left_out(self) -> Array:
        return np.asarray(self.kink | self.skipped)

    def _excess(self, columns: int | slice = slice(None)) -> Array:
        """Each discrepancy as a multiple of what is allowed."""
        at = (slice(None), columns)
        gap = np.abs(self.analytic[at] - self.value[at])
        excess = gap / (self.tolerance[at] + self.gauge.override(self.value[at]) + 1e-300)
        return np.where(self.kink[at] | self.skipped[at], 0, np.nan_to_num(excess, nan=np.inf))

    def _slack(self, column: int) -> Array:
        # An exact zero is a dropped term, not a rounded one.
        share = np.maximum(16 * self.gauge.eps, ALLOWANCE_64 * (self.size[:, column] > 0))
        return np.asarray(share * self.neighbours[:, column])

    def _read(self, column: int, effort: Effort) -> Array:
        entry = self.block.start + column
        slopes = self.gauge.slopes(self.gauge.entry_direction(entry), effort)
        self.gauge.columns[entry] = slopes
        value, bound = slopes.value.astype(np.float64), slopes.bound.astype(np.float64)
        self.value[:, column], self.bound[:, column] = value, bound
        self.tolerance[:, column] = self.gauge.tolerance(value, bound) + self._slack(column)
        self.kink[:, column] = slopes.kink
        return slopes.moved

    def measure(self) -> None:
        whole_scale, reach = peak(self.size * self.units), np.full(self.block.size, np.inf)
        for column in np.flatnonzero(~self.skipped.all(axis=0)).tolist():
            moved = self._read(column, Effort.QUICK)
            size = np.abs(self.value[:, column])
            column_scale = peak(size) if moved.any() else whole_scale / self.units[column]
            row_scale = np.maximum(self.row_scale[:, column], size)
            scale = np.where(moved, np.minimum(row_scale, column_scale), column_scale)
            # A still output may hide a slope below its own rounding, which matters unless
            # this entry is seen to act elsewhere.
            precise = self.bound[:, column] <= self.gauge.goal * scale
            if moved.any():
                precise |= ~moved & (self.size[:, column] == 0)
            excess = self._excess(column)
            if precise.all():
                self.unnoticed[:, column] = self.tolerance[:, column] + self.bound[:, column]
                reach[column] = self._reach(column)
            if not precise.all() or ((excess > 0.5) & (excess < 4)).any():
                self._read(column, Effort.FULL)
            if not precise.all():
                reach[column] = self._reach(column)
        self._sharpen(reach)

    def _reach(self, column: int) -> float:
        """The smallest relative error that the column's present reading would show."""
        needed = self.tolerance[:, column] + 2 * self.bound[:, column]
        seen = ~(self.kink[:, column] | self.skipped[:, column]) & (self.value[:, column] != 0)
        return float(np.min(needed / np.abs(self.value[:, column]), where=seen, initial=np.inf))

    def _sharpen(self, reach: Array) -> None:
        """Spends full ladders on the most telling columns, if the quick ones resolve little.

        The choice ignores autodiff's values, so that a faulty gradient would get the same look.
        """
        measured = reach[np.isfinite(reach)]
        if not measured.size or np.median(measured) <= self.gauge.goal:
            return
        # Among noisy columns, a sharp quick reading is luck, and promises nothing.
        quick = np.asarray(self.unnoticed.any(axis=0))
        self.unnoticed[:, quick] = np.inf
        for column in np.argsort(reach)[: min(3, measured.size)].tolist():
            if quick[column]:
                self.unnoticed[:, column] = 0
                self._read(column, Effort.FULL)
            if self._reach(column) <= self.gauge.goal:
                return

    def settle(self) -> None:
        """Takes each disagreement to `confirm`, worst first, until one turns out a fault."""
        pending = self._excess() > 1
        while pending.any() and self.outcome.fault is None:
            gap = np.nan_to_num(np.abs(self.analytic - self.value), nan=np.inf)
            worst = np.where(pending, gap, -1).argmax()
            row, column = map(int, np.unravel_index(worst, gap.shape))
            pending[row, column] = False
            entry = self.block.start + column
            cotangent = self.gauge.problem.outputs.one_hot(row)
            slack, scale = self._slack(column)[row], self.row_scale[row, column]
            direction = self.gauge.entry_direction(entry)
            ruling = confirm(self.gauge, cotangent, direction, float(slack), float(scale))
            if ruling.kind == "fault" and self._jumps(column):
                self.kink[:, column] = True  # autodiff may have taken the other side's branch
            elif ruling.kind == "fault":
                fault = fault_at(ruling, cotangent, entry, row)
                fault.wrong = np.asarray((self._excess() > 1).any(axis=0))
                override = float(self.gauge.override(np.array(ruling.numeric)))
                self.outcome.convict(fault, ruling.tolerance + override, peak(self.value))
            elif ruling.kind == "agrees":
                if ruling.bound > 2 * self.bound[row, column]:
                    self._read(column, Effort.FULL)
                self.value[row, column], self.bound[row, column] = ruling.numeric, ruling.bound
                self.tolerance[row, column] = ruling.tolerance
            elif ruling.kind == "overflow":
                self.skipped[row, column], self.outcome.non_finite = True, "non_finite"
            else:
                x = self.gauge.x[self.block.span]
                self.kink[row, x == x[column]] = True  # all that share the tie
                if not np.isfinite(ruling.analytic):
                    self.outcome.non_finite = "kink"
            pending &= self._excess() > 1

    def _jumps(self, column: int) -> bool:
        return bool(self.gauge.columns[self.block.start + column].jumps)

    def summarize(self) -> None:
        outcome, left_out = self.outcome, self.left_out
        columns = np.asarray(left_out.any(axis=0))
        outcome.left_out = int(self.block.entries(columns).sum())
        outcome.left_out_entries = (self.block.start + np.flatnonzero(columns)).tolist()
        if columns.any():
            outcome.obstacle = "kink" if self.kink.any() else "non_finite"
        if outcome.fault is not None:
            return
        signal = np.where(left_out, 0, self.size)
        if columns.all() and not (signal > self.tolerance).any():
            return
        gap = np.where(left_out, 0, np.abs(self.analytic - self.value))
        override = self.gauge.override(self.value)
        # A second look may find more noise.
        needed = np.maximum(self.tolerance + 2 * self.bound, self.unnoticed)
        for column in np.flatnonzero(signal.any(axis=0)).tolist():
            at, direction = (
                (slice(None), column),
                self.gauge.entry_direction(self.block.start + column),
            )
            needed[at] += self.gauge.excusable(signal[at], self.bound[at], direction)
        best = np.where(signal > 0, (needed + gap) / signal, np.inf).argmin()
        outcome.resolve(*(float(a.flat[best]) for a in (signal, gap, needed, override)))
        excess = self._excess()
        worst = excess.argmax() if excess.any() else best
        allowed = float(self.tolerance.flat[worst] + override.flat[worst])
        outcome.record(float(gap.flat[worst]), allowed, peak(signal))
        outcome.largest_error = peak(gap) / (peak(signal) or np.inf)
        silent = ((np.abs(self.value) <= self.tolerance) | left_out).all()
        quiet = peak(np.where(left_out, 0, self.bound) * self.units) <= 1e-2 * max(
            peak(self.gauge.level), peak(self.units)
        )
        outcome.zero = bool(silent and quiet)

    def output_bounds(self) -> Array:
        return np.asarray(np.where(self.left_out, 0, self.bound * self.units).max(axis=1))

    def check_linearity(self, cotangent: Array, gradient: Array) -> None:
        """One-hot upstream gradients cannot show a backward pass that bends them."""
        if self.outcome.fault is not None:
            return
        weights = cotangent.astype(np.float64)
        allowed = np.abs(weights) @ (self.tolerance + self.gauge.override(self.value))
        gap = np.abs(gradient[self.block.span] - weights @ self.analytic)
        excess = np.nan_to_num(gap / (allowed + 1e-300), nan=np.inf)
        excess[self.left_out.any(axis=0)] = 0
        for column in np.argsort(-excess)[:3].tolist():
            if excess[column] <= 1:
                return
            entry = self.block.start + column
            direction = self.gauge.entry_direction(entry)
            narrowed = narrow_cotangent(self.gauge, cotangent, direction, self.gauge.columns[entry])
            for candidate in (narrowed, cotangent):
                ruling = confirm(self.gauge, candidate, direction)
                if ruling.kind == "fault":
                    row = int(np.abs(candidate * (np.abs(self.value[:, column]) + 1e-30)).argmax())
                    fault = fault_at(ruling, candidate, entry, row)
                    fault.wrong = excess > 1
                    self.outcome.convict(fault, ruling.tolerance / abs(float(candidate[row])))
                    return
