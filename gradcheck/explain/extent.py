"""Says how the wrong entries of an input lie: all, one row, the last block, the border."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import numpy as np

from gradcheck import counting
from gradcheck.counting import Stage
from gradcheck.explain.evidence import Evidence
from gradcheck.judge.outcome import Fault
from gradcheck.numerics.compare import Ruling
from gradcheck.numerics.layout import Array, Block
from gradcheck.numerics.thresholds import MOST_UNCOUNTED, SAMPLE

_MAP_SIDE = 48
_UNPLACED = "in one place or more"


@counting.stage(Stage.LOCALISE)
def survey(evidence: Evidence, block: Block, fault: Fault) -> None:
    """Fills in the fault's count, pattern and a sample of wrong entries."""
    if fault.wrong is not None:
        wrong = fault.wrong.copy()
        wrong[fault.entry - block.start] = True
        places = block.start + np.flatnonzero(wrong)
        others = evidence.rng.choice(places, min(len(places), 4 * SAMPLE), replace=False)
        fault.sample = list(dict.fromkeys([fault.entry, *others.tolist()]))
        fault.region = block.entries(wrong)
        fault.count, fault.where = int(fault.region.sum()), describe(fault.region)
        if fault.undecided > MOST_UNCOUNTED * fault.count:
            fault.count, fault.where = None, f"in {fault.count} places or more ({fault.where})"
        elif fault.undecided:
            rounding_estimate = (
                f"the count is an estimate: {fault.undecided} more are too faint to tell"
            )
            fault.remark = "; ".join(filter(None, (fault.remark, rounding_estimate)))
        return
    fault.sample = [fault.entry]
    fault.region = region = np.zeros(block.shape, bool)
    region[block.index(fault.entry)] = True
    if not fault.remark and (rest := evidence.ruling(block, ~region)) != Ruling.DISAGREES:
        alone = rest == Ruling.AGREES
        fault.count, fault.where = (1, "one entry") if alone else (None, _UNPLACED)
        return
    region[...] = True
    tried, wrong_count = _sample(evidence, block, fault, region)
    if wrong_count == tried or fault.remark:
        fault.where = f"all {tried} that were sampled" if wrong_count == tried else "all over"
        return
    for axis in range(region.ndim):
        _trim(lambda among: evidence.agrees(block, among), region, axis, block.index(fault.entry))
    for rim in _rims(block.shape) if region.sum() > region.size / 4 else ():
        if rim[block.index(fault.entry)] and evidence.agrees(block, region & ~rim):
            region &= rim
            break
    tried, wrong_count = _sample(evidence, block, fault, region)
    anywhere = "all over" if wrong_count else _UNPLACED
    where = anywhere if region.all() else f"within {describe(region)}"
    fault.where = f"{where} ({wrong_count} of {tried} sampled there)"


def _sample(evidence: Evidence, block: Block, fault: Fault, region: Array) -> tuple[int, int]:
    """Measures a few entries of the region; returns how many, and how many were wrong."""
    places = block.start + np.flatnonzero(np.repeat(region.ravel(), block.width))
    entries = evidence.rng.choice(places, min(SAMPLE, len(places)), replace=False).tolist()
    cotangent = evidence.cotangents(entries)[0]
    value, bound = evidence.true(cotangent, entries)
    wrong = ~(np.abs(evidence.claimed(cotangent, entries) - value) <= bound)
    fault.sample += [e for e in itertools.compress(entries, wrong) if e not in fault.sample]
    return len(entries), int(wrong.sum())


def _trim(
    agrees: Callable[[Array], bool], region: Array, axis: int, known: tuple[int, ...]
) -> None:
    """Cuts right slices off both ends of one axis, by binary search."""
    positions = np.arange(region.shape[axis]).reshape([-1] + [1] * (region.ndim - axis - 1))
    for distance in (positions, positions.size - 1 - positions):
        right, doubtful = 0, int(distance.ravel()[known[axis]])
        cut = doubtful  # most often everything up to the known entry is right
        while right < doubtful:
            if agrees(region & (distance < cut)):
                right = cut
            else:
                doubtful = cut - 1
            cut = (right + doubtful + 1) // 2
        region &= distance >= right


def _rims(shape: tuple[int, ...]) -> list[Array]:
    """The borders of each pair of neighbouring axes (or of the only axis)."""
    grids = np.indices(shape, sparse=True)
    edges = [(grid == 0) | (grid == size - 1) for grid, size in zip(grids, shape, strict=True)]
    groups = [(a, a + 1) for a in range(len(shape) - 1)] or [(0, 0)] * len(shape)
    return [
        np.broadcast_to(edges[a] | edges[b], shape)
        for a, b in groups
        if min(shape[a], shape[b]) > 3
    ]


def describe(wrong: Array) -> str:
    count = int(wrong.sum())
    if count == wrong.size:
        return "all"
    if count == 1:
        return "one entry"
    if patch := name_patch(wrong):
        return patch
    if any(not (wrong & ~rim).any() and count > rim.sum() / 3 for rim in _rims(wrong.shape)):
        return "the border"
    if wrong.ndim == 2 and count == min(wrong.shape) and wrong.diagonal().all():
        return "the diagonal"
    _, cut, box = _bounding_box(wrong)
    return f"scattered within {box}" if cut else "scattered"


def name_patch(wrong: Array) -> str | None:
    """If the flagged entries make up one row, column, slice or block of their tensor."""
    if (count := int(wrong.sum())) in (1, wrong.size):
        return None
    spans, cut, box = _bounding_box(wrong)
    filled = count == np.prod([stop - start for start, stop in spans])
    long = [a for a, (start, stop) in enumerate(spans) if stop - start > 1]
    if filled and set(cut).isdisjoint(long):
        if len(long) == 1:
            return f"one {'row' if long[0] == wrong.ndim - 1 else 'column'} {box}"
        return f"one slice {box}"
    if wrong.ravel()[-count:].all():
        return f"the last block, of {count} entries" + (f" {box}" if filled else "")
    last = all(spans[a][1] == wrong.shape[a] for a in cut)
    first = all(spans[a][0] == 0 for a in cut)
    which = "the last" if last else "the first" if first else "one"
    return f"{which} block {box}" if filled else None


def _bounding_box(wrong: Array) -> tuple[list[tuple[int, int]], list[int], str]:
    """Its span along each axis, the axes that it does not cover, and its slices as text."""
    axes = range(wrong.ndim)
    hits = [np.flatnonzero(wrong.any(axis=tuple(b for b in axes if b != a))) for a in axes]
    spans = [(int(hit[0]), int(hit[-1]) + 1) for hit in hits]
    cut = [a for a in axes if spans[a] != (0, wrong.shape[a])]
    box = ", ".join(_slice_text(*spans[a]) if a in cut else ":" for a in axes)
    return spans, cut, f"[{box}]"


def _slice_text(start: int, stop: int) -> str:
    return str(start) if stop == start + 1 else f"{start}:{stop}"


def thumbnail(wrong: Array) -> tuple[str, ...]:
    """A coarse picture, as rows of '#' and '.', with the last axis across."""
    grid = wrong.reshape(-1, wrong.shape[-1] if wrong.ndim else 1)
    for axis in (0, 1):
        starts = np.unique(np.linspace(0, grid.shape[axis], _MAP_SIDE, endpoint=False).astype(int))
        grid = np.logical_or.reduceat(grid, starts, axis=axis)
    return tuple("".join(".#"[cell] for cell in row) for row in grid.tolist())
