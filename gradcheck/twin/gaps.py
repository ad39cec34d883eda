"""Measures how far a recorded derivative lies from its float64 value, and from the real one.

It takes one tensor at a time, as the replay completes it, so that neither has to be kept whole.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gradcheck.judge.recurrence import gap_beyond_rounding, stray_entries
from gradcheck.numerics.layout import Array, Block, distance, finite, norm
from gradcheck.twin.real import conform, without
from gradcheck.twin.record import RealRun
from gradcheck.twin.wide_program import wide_layout


@dataclass(frozen=True, eq=False)
class Gaps:
    """For one tensor of the derivative. The first two are norms."""

    size: float = 0.0  # of its float64 value
    rounding: float = 0.0  # from that to the recorded value; 0 unless both are finite
    # If the recorded run only stands in for the real one, and they differ by more than rounding:
    from_real: float = 0.0  # as a share of its size
    difference: Array | None = None  # the real value less the recorded one
    is_closer: bool = False  # the real run loses far less, as a fused kernel may


def measure_gaps(
    run: RealRun, derivatives: Sequence[int | None], replayed: Iterable[tuple[int, Array, Array]]
) -> dict[Block, Gaps]:
    """`replayed` has each value among `derivatives`, as it was recorded and in float64."""
    layout = run.problem.derivative_layout
    blocks: dict[int | None, list[tuple[Block, Block]]] = {}
    for value, *both in zip(derivatives, layout.blocks, wide_layout(layout).blocks, strict=True):
        blocks.setdefault(value, []).append((both[0], both[1]))
    found = {block: _gaps(run, block, wide, None, None) for block, wide in blocks.get(None, [])}
    for value, recorded, exact in replayed:
        for block, wide in blocks[value]:
            found[block] = _gaps(run, block, wide, recorded, exact)
        del recorded, exact  # or else they would live on while the next ones are computed
    return found


def _gaps(
    run: RealRun, block: Block, wide: Block, recorded: Array | None, exact: Array | None
) -> Gaps:
    real = run.problem
    recorded = block.flat(conform(recorded, block)[0], real.derivative_layout.dtype)
    exact = wide.flat(conform(exact, wide)[0], wide.real_dtype)
    if real.forward_mode:
        recorded, exact = (without(each, real.masked, block) for each in (recorded, exact))
    size, rounding = norm(exact), distance(recorded, exact)
    gaps = Gaps(size, rounding) if math.isfinite(rounding) else Gaps()
    if run.recording is None or not run.recording.stands_in:
        return gaps
    if np.array_equal(found := run.derivative[block], recorded):
        return gaps
    if (own := distance(found, exact)) < rounding / 2:
        gaps = Gaps(size, own, is_closer=True)
    if not math.isfinite(rounding):
        rounding = distance(finite(recorded), finite(exact))
    if share := gap_beyond_rounding(found, recorded, rounding, real.precision.eps):
        return replace(gaps, from_real=share, difference=found - recorded)
    if (stray := stray_entries(found, recorded, exact, real.precision.eps)).any():
        return replace(gaps, difference=np.where(stray, found - recorded, 0))
    return gaps
