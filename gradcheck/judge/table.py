"""Judges a small Jacobian, whose every column is measured."""

from __future__ import annotations

import numpy as np

from gradcheck import clock
from gradcheck.judge.comparator import Comparator
from gradcheck.judge.locate import narrow_cotangent
from gradcheck.judge.outcome import Obstacle, Outcome
from gradcheck.judge.remeasure import confirm
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.compare import compare
from gradcheck.numerics.differences import Slope
from gradcheck.numerics.directions import Effort, equal_weights
from gradcheck.numerics.layout import Array, Block, norm, peak
from gradcheck.numerics.slopes import Differences


def measure_columns(oracle: Differences, block: Block, among: Array, precision: float) -> Slope:
    """The slopes of all outputs (rows) in the flagged entries of one tensor (columns).

    A column gets more steps until its error is below `precision` of its neighbours' scale.
    """
    shape, units = (oracle.magnitudes.size, block.size), oracle.scales.of[block].units()
    table = Slope(np.zeros(shape), np.zeros(shape), np.ones(shape, bool))
    pending = among.copy()
    for effort in (e for e in oracle.efforts if e != Effort.SPARSE or e == oracle.efforts[-1]):
        still, rough = np.zeros(block.size, bool), np.flatnonzero(pending)
        for k, slope in zip(rough, oracle.along_entries(block.start + rough, effort), strict=True):
            oracle.columns[block.start + int(k)] = slope
            table.value[:, k], table.bound[:, k] = slope.value, slope.bound
            table.smooth[:, k], table.swing = slope.smooth, max(table.swing, slope.swing)
            still[k] = not (slope.swing or slope.value.any())
        size = np.abs(table.value) * units
        column = np.where(still, peak(size), size.max(axis=0, initial=0.0))
        row = size.max(axis=1, keepdims=True, initial=0.0)
        scale = np.where(size > 0, np.minimum(row, column), column)
        sharp = (table.bound * units <= precision * scale).all(axis=0)
        # A column that one tiny step leaves still may be on a staircase.
        pending &= ~sharp | (still & (effort == Effort.SINGLE))
        if effort == Effort.QUICK and (idle := pending & still).sum() > 1:
            pending &= ~idle | _moves_anything(oracle, block, idle)
        if not pending.any():
            break
    return table


def _moves_anything(oracle: Differences, block: Block, among: Array) -> bool:
    """One ladder for all the entries that seem to have no effect, in place of one for each."""
    scales = oracle.scales
    direction = scales.along([(block, scales.random(oracle.rng, block, among), 1.0)])
    slope = oracle.slopes(direction, oracle.efforts[-1])
    return bool(slope.swing or slope.value.any() or not slope.smooth.all())


def judge_tables(
    comparator: Comparator, outcomes: list[Outcome], free: Array, broken: bool
) -> None:
    """`broken` says that autodiff is known not to be finite everywhere."""
    tables = [_Table(comparator, outcome, free[outcome.block.span]) for outcome in outcomes]
    cotangents: list[Array] = []
    if not comparator.claims.forward_mode:
        # Each output weighs the same, however faint or noisy it is.
        sizes = np.max([table.row_sizes() for table in tables], axis=0)
        eps = comparator.problem.precision.eps
        sizes = np.where(sizes > peak(sizes) * eps, sizes, peak(sizes) or 1.0)
        cotangents = comparator.claims.cotangents(comparator.rng, equal_weights(sizes, eps))
    for table in tables:
        clock.doing(f"comparing every entry of '{table.block.name}'")
        if cotangents and table.agrees_in_sum(cotangents):
            continue
        if comparator.problem.outputs.size > 1:
            table.compare_sums(
                cotangents[:1], only_if_all_wrong=True
            )  # a pass for each row is dear
        if table.outcome.fault is None:
            table.compare_entries(broken)
            table.compare_sums(cotangents)


class _Table:
    """The Jacobian of all outputs (rows) by one input's entries (columns)."""

    def __init__(self, comparator: Comparator, outcome: Outcome, free: Array) -> None:
        self.comparator, self.outcome, self.block, self.free = (
            comparator,
            outcome,
            outcome.block,
            free,
        )
        clock.doing(f"moving each entry of '{self.block.name}'")
        precision = comparator.goal / limits.DECISIVE
        self.true = measure_columns(comparator.oracle, self.block, free, precision)
        self.units = comparator.claims.scales.of[self.block].units()
        self.kink, self.skipped = ~self.true.smooth, np.tile(~free, (len(self.true.value), 1))
        self.true.value[self.kink] = self.true.bound[self.kink] = 0
        self.tolerance = self.true.tolerance(comparator.allowance)
        self.claimed = self.true.value
        sizes = (np.abs(self.true.value) + self.true.bound) * self.units
        outcome.largest_slope, outcome.swing = norm(sizes.ravel()), self.true.swing
        outcome.surely_moves = bool(
            (np.abs(self.true.value) * limits.SHARP > self.true.bound).any()
        )

    def row_sizes(self) -> Array:
        sizes = (
            np.abs(self.true.value)
            + self.true.bound / self.comparator.allowance / limits.NEGLIGIBLE
        )
        return np.asarray((sizes * self.units).max(axis=1))

    def agrees_in_sum(self, cotangents: list[Array]) -> bool:
        """Most gradients are right, and two backward passes show it as well as one for each row."""
        if self.kink.any() or self.skipped.any():
            return False
        comparator, true = self.comparator, self.true
        # In a sum, the error of each measurement hides that much of every other entry's.
        if norm((true.bound * self.units).ravel()) > limits.QUIET_SUM * peak(
            true.value * self.units
        ):
            return False
        suspicion = true.tolerance(comparator.allowance * limits.SUSPICION)
        for cotangent in cotangents:
            weights = cotangent.astype(np.float64)
            claimed = comparator.claims.gradient(cotangent)[self.block.span]
            bound = np.linalg.norm(weights[:, None] * suspicion, axis=0)
            if (comparison := compare(claimed, weights @ true.value, bound)).disagrees:
                return False
        allowed = self.tolerance + true.bound + self._rounding_beside_neighbours()
        entries = compare(true.value, true.value, allowed)
        if comparison.resolution > comparator.goal:
            return False
        self.outcome.credit(comparison, entries.resolution)
        self.outcome.resolution += comparator.slack.rtol + comparator.slack.atol / entries.scale
        self.outcome.scale = entries.scale
        return True

    def compare_entries(self, broken: bool) -> None:
        comparator, outcome, true = self.comparator, self.outcome, self.true
        claimed = comparator.claims.jacobian[:, self.block.span]
        self.skipped |= broken & ~np.isfinite(claimed)
        self.claimed = np.where(self.skipped | self.kink, true.value, claimed)
        known = self._rounding_beside_neighbours()
        self.tolerance += known
        pending, glanced = self._wrong(), comparator.oracle.efforts[0] == Effort.SINGLE
        while pending.any() and outcome.fault is None:
            gap = np.nan_to_num(np.abs(self.claimed - true.value), nan=np.inf)
            row, column = divmod(int(np.where(pending, gap, -1).argmax()), self.block.size)
            pending[row, column] = False
            self._hear(row, column, float(known[row, column]))
            if glanced and outcome.fault is None:
                self._look_again(pending)
            pending, glanced = pending & self._wrong(), False
        left_out = self.kink | self.skipped
        outcome.leave_out(self.kink.any(axis=0), Obstacle.KINK)
        outcome.leave_out(self.skipped.any(axis=0), Obstacle.NON_FINITE)
        if outcome.fault is not None:
            return
        signal = np.where(left_out, 0, np.minimum(np.abs(self.claimed), np.abs(true.value)))
        if left_out.any(axis=0).all() and not (signal > self.tolerance).any():
            outcome.largest_slope = np.inf  # the entries that matter are the ones left out
            return
        claimed = np.where(left_out, true.value, self.claimed)
        slack = comparator.slack.of(true.value)
        outcome.credit(compare(claimed, true.value, self.tolerance + true.bound, slack, signal))
        if outcome.own_resolution <= limits.WORST_RESOLUTION:
            noisy = ~left_out & (
                self.tolerance > np.maximum(signal, limits.WORST_RESOLUTION * peak(signal))
            )
            outcome.leave_out(noisy.any(axis=0), Obstacle.NOISE)

    def _look_again(self, pending: Array) -> None:
        """A glance can miss its own noise. Longer steps cost less than hearing every such entry."""
        columns = np.flatnonzero(pending.any(axis=0))
        slopes = self.comparator.oracle.along_entries(self.block.start + columns, Effort.QUICK)
        for k, slope in zip(columns, slopes, strict=True):
            as_sharp = pending[:, k] & (slope.tolerance() <= self.tolerance[:, k])
            self.true.value[as_sharp, k] = slope.value[as_sharp]

    def _wrong(self) -> Array:
        slack = self.comparator.slack.of(self.true.value)
        wrong = compare(self.claimed, self.true.value, self.tolerance, slack).wrong
        return np.asarray(wrong & ~self.kink & ~self.skipped)

    def _rounding_beside_neighbours(self) -> Array:
        """A kernel rounds at the scale of an entry's row, or of its column in one output tensor."""
        problem = self.comparator.problem
        size = np.abs(self.true.value)
        natural = (size * self.units).max(axis=1, keepdims=True) / self.units
        neighbours = np.minimum(size.max(axis=1, keepdims=True), natural)
        for output in problem.outputs.blocks:
            near = neighbours[output.span]
            if output.width == 2:
                near[...] = np.maximum(near[::2], near[1::2]).repeat(2, axis=0)
            np.maximum(near, size[output.span].max(axis=0, initial=0.0) / 4, out=near)
        # An exact zero is a dropped term, not one with a constant in float32.
        share = limits.ALLOWANCE_64 * (self.claimed != 0)
        rounding = np.maximum(share, problem.precision.beside_neighbours) * neighbours
        return np.asarray(np.maximum(rounding - self.comparator.allowance * size, 0))  # not twice

    def _hear(self, row: int, column: int, known: float) -> None:
        comparator, outcome, entry = self.comparator, self.outcome, self.block.start + column
        problem, at = comparator.problem, (row, column)
        cotangent = problem.outputs.one_hot(row)
        hearing = confirm(comparator, cotangent, comparator.claims.scales.along_entry(entry), known)
        if hearing.is_fault:
            fault = hearing.as_fault(cotangent, entry, row)
            fault.wrong = np.asarray(self._wrong().any(axis=0))
            outcome.convict(
                comparator, fault, hearing.tolerance + hearing.slack, peak(self.true.value)
            )
        elif hearing.obstacle:
            self.kink[at] = True
            if not np.isfinite(hearing.analytic):
                outcome.non_finite = hearing.obstacle
        else:
            self.true.value[at], self.true.bound[at] = hearing.numeric, hearing.bound
            self.tolerance[at] = hearing.tolerance

    def compare_sums(self, cotangents: list[Array], only_if_all_wrong: bool = False) -> None:
        """One-hot upstream gradients cannot show a backward pass that bends them."""
        comparator, whole = self.comparator, ~(self.kink | self.skipped).any(axis=0)
        allowed = self.tolerance + comparator.slack.of(self.true.value)
        for cotangent in cotangents if self.outcome.fault is None else ():
            weights = cotangent.astype(np.float64)
            expected = weights @ self.claimed
            claimed = comparator.claims.gradient(cotangent)[self.block.span]
            usable = whole & np.isfinite(claimed)  # a large upstream gradient may overflow
            claimed = np.where(usable, claimed, expected)
            comparison = compare(claimed, expected, abs(weights) @ allowed)
            spared = ~comparison.wrong & ((claimed != 0) | self.true.value.any(axis=0) | ~usable)
            if not comparison.disagrees or only_if_all_wrong and spared.any():
                continue
            entry = self.block.start + comparison.entry
            direction = comparator.claims.scales.along_entry(entry)
            column = comparator.oracle.columns[entry]
            for shown in (narrow_cotangent(comparator, cotangent, direction, column), cotangent):
                if (hearing := confirm(comparator, shown, direction)).is_fault:
                    row = int(np.lexsort([abs(shown), abs(shown * column.value)])[-1])
                    fault = hearing.as_fault(shown, entry, row)
                    fault.wrong = comparison.wrong
                    self.outcome.convict(
                        comparator, fault, hearing.tolerance / abs(float(shown[row]))
                    )
                    return
