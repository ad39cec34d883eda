"""Measures a tensor's columns of the Jacobian, by moving each of its entries alone."""

from __future__ import annotations

import numpy as np

from gradcheck.numerics.differences import Slope
from gradcheck.numerics.directions import Effort
from gradcheck.numerics.layout import Array, Block, peak
from gradcheck.numerics.slopes import Differences


def measure_columns(numeric: Differences, block: Block, among: Array, precision: float) -> Slope:
    """The slopes of all outputs (rows) in the flagged entries of one tensor (columns).

    A column gets more step sizes until its error is below `precision` of its neighbours' scale.
    """
    shape, units = (numeric.magnitudes.size, block.size), numeric.scales.units(block)
    table = Slope(np.zeros(shape), np.zeros(shape), np.ones(shape, bool))
    pending, efforts = among.copy(), numeric.efforts
    for effort in (each for each in efforts if each != Effort.SPARSE or each == efforts[-1]):
        flat, chosen = np.zeros(block.size, bool), np.flatnonzero(pending)
        slopes = numeric.along_entries(block.start + chosen, effort)
        for k, slope in zip(chosen, slopes, strict=True):
            numeric.columns[block.start + int(k)] = slope
            table.value[:, k], table.bound[:, k] = slope.value, slope.bound
            table.smooth[:, k], table.swing = slope.smooth, max(table.swing, slope.swing)
            flat[k] = not (slope.swing or slope.value.any())
        size = np.abs(table.value) * units
        column = np.where(flat, peak(size), size.max(axis=0, initial=0.0))
        row = size.max(axis=1, keepdims=True, initial=0.0)
        scale = np.where(size > 0, np.minimum(row, column), column)
        # More step sizes would not give a slope on a kink. They may, within the domain's edge.
        on_a_kink = ~table.smooth & np.isfinite(table.bound)
        sharp = (on_a_kink | (table.bound * units <= precision * scale)).all(axis=0)
        if effort == Effort.SINGLE:  # what is flat at one tiny step size may be a staircase
            sharp &= ~flat
        pending &= ~sharp
        idle = pending & flat
        if effort <= Effort.QUICK and idle.sum() > 1 and not _has_a_slope(numeric, block, idle):
            pending &= ~idle
        if not pending.any():
            break
    return table


def _has_a_slope(numeric: Differences, block: Block, among: Array) -> bool:
    """One sweep for all the entries that seem to have no effect costs less than one for each.

    A jump further out, as where a suppressed entry overtakes its neighbour, is no slope.
    """
    scales = numeric.scales
    direction = scales.along(scales.random(numeric.rng, [block], {block: ~among}))
    slope = numeric.slopes(direction, numeric.efforts[-1])
    return bool((slope.smooth & (np.abs(slope.value) > slope.tolerance())).any())
