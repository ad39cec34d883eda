"""Judges a small Jacobian, by moving each input entry alone and filling in a table of slopes.

Building autodiff's side of the table takes a backward pass for each row. Most gradients are right,
so the table is first compared with one or two VJPs, and only after a mismatch row by row.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from gradcheck import clock
from gradcheck.judge.comparator import Comparator
from gradcheck.judge.narrowing import narrow_cotangent
from gradcheck.judge.outcome import Obstacle, Outcome, Outcomes, SlopeSize
from gradcheck.judge.remeasure import measure_again
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.columns import measure_columns
from gradcheck.numerics.compare import compare
from gradcheck.numerics.directions import Effort, equal_weights
from gradcheck.numerics.layout import Array, norm, peak
from gradcheck.numerics.vectors import Flags


def judge_tables(comparator: Comparator, outcomes: Outcomes, still: Flags, broken: bool) -> None:
    """`broken` says that autodiff is already known not to be finite everywhere."""
    tables = [_Table(comparator, each, ~still.of(block)) for block, each in outcomes.items()]
    cotangents = [] if comparator.problem.forward_mode else _cotangents(comparator, tables)
    for table in tables:
        clock.doing(f"comparing every entry of '{table.block.name}'")
        outcomes.put(table.judge(cotangents, broken))


def _cotangents(comparator: Comparator, tables: list[_Table]) -> list[Array]:
    """Random ones under which each output counts the same, however faint or noisy it is."""
    sizes, eps = np.max([t.row_sizes() for t in tables], axis=0), comparator.problem.precision.eps
    sizes = np.where(sizes > peak(sizes) * eps, sizes, peak(sizes) or 1.0)
    return comparator.analytic.random_cotangents(comparator.rng, equal_weights(sizes, eps))


class _Table:
    """The Jacobian of all outputs (rows) by the entries of one input tensor (columns)."""

    def __init__(self, comparator: Comparator, outcome: Outcome, movable: Array) -> None:
        self.comparator, self.block = comparator, outcome.block
        clock.doing(f"moving each entry of '{self.block.name}'")
        precision = comparator.goal / limits.DECISIVE
        self.measured = slope = measure_columns(comparator.numeric, self.block, movable, precision)
        self.units = comparator.problem.scales.units(self.block)
        self.kink, self.non_finite = ~slope.smooth, np.tile(~movable, (len(slope.value), 1))
        slope.value[self.kink] = slope.bound[self.kink] = 0
        self.tolerance = slope.tolerance(comparator.allowance)
        self.analytic = slope.value  # autodiff's own entries replace these if they are needed
        at_most = norm(((np.abs(slope.value) + slope.bound) * self.units).ravel())
        surely_not_zero = bool((np.abs(slope.value) * limits.SHARP > slope.bound).any())
        self.outcome = replace(outcome, slope=SlopeSize(at_most, slope.swing, surely_not_zero))

    def row_sizes(self) -> Array:
        slope, allowance = self.measured, self.comparator.allowance
        sizes = np.abs(slope.value) + slope.bound / allowance / limits.NEGLIGIBLE
        return np.asarray((sizes * self.units).max(axis=1))

    def judge(self, cotangents: list[Array], broken: bool) -> Outcome:
        if cotangents and self._agrees_in_sum(cotangents):
            return self.outcome
        if self.comparator.problem.outputs.size > 1:  # if all is wrong, the rows would add nothing
            self._compare_sums(cotangents[:1], only_if_all_wrong=True)
        if self.outcome.fault is None:
            self._compare_entries(broken)
        if self.outcome.fault is None:
            self._compare_sums(cotangents)
        return self.outcome

    def _agrees_in_sum(self, cotangents: list[Array]) -> bool:
        """Whether the VJPs of random cotangents agree as finely as the rows one by one would."""
        if self.kink.any() or self.non_finite.any():
            return False
        comparator, slope = self.comparator, self.measured
        # In a sum, the error of each measurement could hide a fault of that size in any other.
        noise = norm((slope.bound * self.units).ravel())
        if noise > limits.QUIET_SUM * peak(slope.value * self.units):
            return False
        suspicion = slope.tolerance(comparator.allowance * limits.SUSPICION)
        for cotangent in cotangents:
            weights = cotangent.astype(np.float64)
            analytic = comparator.analytic.gradients.part(cotangent, self.block)
            bound = np.linalg.norm(weights[:, None] * suspicion, axis=0)
            if (comparison := compare(analytic, weights @ slope.value, bound)).disagrees:
                return False
        if comparison.resolution > comparator.goal:
            return False
        allowed = self.tolerance + slope.bound + self._rounding_beside_neighbours()
        entries, slack = compare(slope.value, slope.value, allowed), comparator.slack
        agreement = self.outcome.agreement.including(comparison, entries.resolution)
        resolution = agreement.resolution + (slack.rtol + slack.atol / entries.scale)
        agreement = replace(agreement, resolution=resolution, scale=entries.scale)
        self.outcome = replace(self.outcome, agreement=agreement)
        return True

    def _compare_entries(self, broken: bool) -> None:
        """Compares autodiff's whole Jacobian, and measures each mismatch again, the worst first."""
        comparator, slope = self.comparator, self.measured
        jacobian = comparator.analytic.jacobian[:, self.block.span]
        if broken:
            self.non_finite |= ~np.isfinite(jacobian)
        self.analytic = np.where(self.non_finite | self.kink, slope.value, jacobian)
        known = self._rounding_beside_neighbours()
        self.tolerance += known
        pending, unconfirmed = self._wrong(), comparator.numeric.efforts[0] == Effort.SINGLE
        while pending.any() and self.outcome.fault is None:
            gap = np.nan_to_num(np.abs(self.analytic - slope.value), nan=np.inf)
            row, column = divmod(int(np.where(pending, gap, -1).argmax()), self.block.size)
            pending[row, column] = False
            self._measure_entry_again(row, column, float(known[row, column]))
            if unconfirmed and self.outcome.fault is None:
                self._measure_columns_again(pending)
            pending, unconfirmed = pending & self._wrong(), False
        for flags, obstacle in ((self.kink, Obstacle.KINK), (self.non_finite, Obstacle.NON_FINITE)):
            self.outcome = self.outcome.leaving_out(np.asarray(flags.any(axis=0)), obstacle)
        if self.outcome.fault is None:
            self._credit_entries()

    def _credit_entries(self) -> None:
        """Notes the resolution of the entries that were compared, and leaves out the noisy ones."""
        slope, left_out = self.measured, self.kink | self.non_finite
        signal = np.where(left_out, 0, np.minimum(np.abs(self.analytic), np.abs(slope.value)))
        if left_out.any(axis=0).all() and not (signal > self.tolerance).any():
            # What was compared is zero, but the slopes that matter may be the ones left out.
            self.outcome = self.outcome.with_slope_at_most(np.inf)
            return
        analytic = np.where(left_out, slope.value, self.analytic)
        allowed, slack = self.tolerance + slope.bound, self.comparator.slack.of(slope.value)
        self.outcome = self.outcome.credited(compare(analytic, slope.value, allowed, slack, signal))
        if self.outcome.agreement.own_resolution <= limits.WORST_RESOLUTION:
            visible = np.maximum(signal, limits.WORST_RESOLUTION * peak(signal))
            noisy = ~left_out & (self.tolerance > visible)
            self.outcome = self.outcome.leaving_out(noisy.any(axis=0), Obstacle.NOISE)

    def _measure_columns_again(self, pending: Array) -> None:
        """One central difference cannot estimate its own error, and one mismatch was just noise.

        The others probably are too. A few longer step sizes for all of them cost far less than a
        sweep for each.
        """
        columns = np.flatnonzero(pending.any(axis=0))
        slopes = self.comparator.numeric.along_entries(self.block.start + columns, Effort.QUICK)
        for k, slope in zip(columns, slopes, strict=True):
            as_sharp = pending[:, k] & (slope.tolerance() <= self.tolerance[:, k])
            self.measured.value[as_sharp, k] = slope.value[as_sharp]

    def _wrong(self) -> Array:
        slack = self.comparator.slack.of(self.measured.value)
        wrong = compare(self.analytic, self.measured.value, self.tolerance, slack).wrong
        return np.asarray(wrong & ~self.kink & ~self.non_finite)

    def _rounding_beside_neighbours(self) -> Array:
        """A kernel rounds at the scale of an entry's row, or of its column in one output tensor."""
        problem = self.comparator.problem
        size = np.abs(self.measured.value)
        natural = (size * self.units).max(axis=1, keepdims=True) / self.units
        neighbours = np.minimum(size.max(axis=1, keepdims=True), natural)
        for output in problem.outputs.blocks:
            near = neighbours[output.span]
            if output.width == 2:
                near[...] = np.maximum(near[::2], near[1::2]).repeat(2, axis=0)
            np.maximum(near, size[output.span].max(axis=0, initial=0.0) / 4, out=near)
        # A constant in float32 may put an entry slightly off. It does not make one exactly zero.
        share = np.where(self.analytic != 0, limits.ALLOWANCE_64, 0.0)
        rounding = np.maximum(share, problem.precision.beside_neighbours) * neighbours
        # The tolerance already holds each entry's own allowance.
        return np.asarray(np.maximum(rounding - self.comparator.allowance * size, 0))

    def _measure_entry_again(self, row: int, column: int, known: float) -> None:
        problem, entry, at = self.comparator.problem, self.block.start + column, (row, column)
        cotangent, direction = problem.outputs.one_hot(row), problem.scales.along_entry(entry)
        found = measure_again(self.comparator, cotangent, direction, known)
        if found.is_fault:
            wrong, neighbours = np.asarray(self._wrong().any(axis=0)), peak(self.measured.value)
            fault = replace(found.as_fault(entry, row), wrong=wrong, neighbours=neighbours)
            self.outcome = self.outcome.with_fault(fault)
        elif found.on_a_kink:
            self.kink[at] = True
            if not np.isfinite(found.analytic):
                self.outcome = self.outcome.with_non_finite(Obstacle.KINK)
        else:
            self.measured.value[at], self.measured.bound[at] = found.numeric, found.bound
            self.tolerance[at] = found.tolerance

    def _compare_sums(self, cotangents: list[Array], only_if_all_wrong: bool = False) -> None:
        """Rows come from one-hot cotangents, which cannot show a rule that is not linear."""
        comparator, slope = self.comparator, self.measured
        whole = ~(self.kink | self.non_finite).any(axis=0)
        allowed = self.tolerance + comparator.slack.of(slope.value)
        for cotangent in cotangents:
            weights = cotangent.astype(np.float64)
            expected = weights @ self.analytic
            analytic = comparator.analytic.gradients.part(cotangent, self.block)
            usable = whole & np.isfinite(analytic)  # a large cotangent may overflow
            analytic = np.where(usable, analytic, expected)
            comparison = compare(analytic, expected, abs(weights) @ allowed)
            # A column that is zero on both sides says nothing about the rest.
            right = ~comparison.wrong & ((analytic != 0) | slope.value.any(axis=0) | ~usable)
            if not comparison.disagrees or (only_if_all_wrong and right.any()):
                continue
            entry = self.block.start + comparison.entry
            direction = comparator.problem.scales.along_entry(entry)
            column = comparator.numeric.columns[entry]
            for shown in (narrow_cotangent(comparator, cotangent, direction, column), cotangent):
                if (found := measure_again(comparator, shown, direction)).is_fault:
                    row = int(np.lexsort([abs(shown), abs(shown * column.value)])[-1])
                    allowed_here = found.tolerance / abs(float(shown[row]))
                    fault = found.as_fault(entry, row)
                    fault = replace(fault, wrong=comparison.wrong, allowed=allowed_here)
                    self.outcome = self.outcome.with_fault(fault)
                    return
