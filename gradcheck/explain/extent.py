"""Localises a fault within its tensor: how many entries are wrong, and where they lie.

If the judge has compared every entry, this only describes them. Otherwise it probes parts of the
tensor, to cut away the slices that are right, and measures a few entries of what is left.
"""

from __future__ import annotations

import itertools

import numpy as np

from gradcheck import counting
from gradcheck.counting import Stage
from gradcheck.explain.evidence import Evidence
from gradcheck.explain.patterns import borders, describe
from gradcheck.judge.fault import Extent
from gradcheck.numerics.compare import Ruling
from gradcheck.numerics.layout import Array, some_of
from gradcheck.numerics.thresholds import MOST_UNCOUNTED, SAMPLE

_SOMEWHERE = "in one place or more"


@counting.stage(Stage.LOCALISE)
def localise(evidence: Evidence) -> Extent:
    if (wrong := evidence.fault.wrong) is not None:
        return _from_flags(evidence, wrong)
    block, fault = evidence.block, evidence.fault
    known = np.zeros(block.shape, bool)
    known[block.index(fault.entry)] = True
    if not fault.shows_only_jointly:
        rest = evidence.ruling(~known)
        if rest == Ruling.AGREES:
            return Extent("one entry", 1, known, (fault.entry,))
        if rest == Ruling.UNRESOLVED:
            return Extent(_SOMEWHERE, None, known, (fault.entry,))
    return _by_sampling(evidence)


def _from_flags(evidence: Evidence, flags: Array) -> Extent:
    block, fault, wrong = evidence.block, evidence.fault, flags
    if not wrong[fault.entry - block.start]:
        wrong = flags.copy()
        wrong[fault.entry - block.start] = True
    if fault.sample is not None and (fault.was_measured or not evidence.thorough):
        sample = fault.sample.entries
    else:
        others = (block.start + place for place in some_of(wrong, 4 * SAMPLE, evidence.rng))
        sample = _unique(fault.entry, *others)
    region = block.entries(wrong)
    count, pattern = int(np.count_nonzero(region)), describe(region)
    if fault.undecided > MOST_UNCOUNTED * count:
        return Extent(f"in {count} places or more ({pattern})", None, region, sample)
    if fault.undecided:
        remark = f"the count is an estimate: {fault.undecided} more are too faint to tell"
        return Extent(pattern, count, region, sample, remark)
    return Extent(pattern, count, region, sample)


def _by_sampling(evidence: Evidence) -> Extent:
    block, fault = evidence.block, evidence.fault
    region = np.ones(block.shape, bool)
    tried, wrong = _sample(evidence, region)
    sample = _unique(fault.entry, *wrong)
    if len(wrong) == tried:
        return Extent(f"all {tried} that were sampled", None, region, sample)
    if fault.shows_only_jointly:
        return Extent("all over", None, region, sample)
    known, indices = block.index(fault.entry), np.array(list(map(block.index, sample)))
    for axis in range(region.ndim):
        _trim(evidence, region, axis, indices[:, axis])
    if region.sum() > region.size / 4:
        for border in borders(block.shape):
            if border[known] and evidence.agrees(region & ~border):
                region &= border
                break
    if not region.all():
        tried, wrong = _sample(evidence, region)
    anywhere = "all over" if wrong else _SOMEWHERE
    where = anywhere if region.all() else f"within {describe(region)}"
    pattern = f"{where} ({len(wrong)} of {tried} sampled there)"
    return Extent(pattern, None, region, _unique(*sample, *wrong))


def _sample(evidence: Evidence, region: Array) -> tuple[int, list[int]]:
    """Measures a few entries of the region. Returns how many, and those that are wrong."""
    block = evidence.block
    places = some_of(np.repeat(region.ravel(), block.width), SAMPLE, evidence.rng)
    entries = [block.start + place for place in places]
    cotangent = evidence.cotangents(entries)[0]
    value, bound = evidence.true(cotangent, entries)
    wrong = ~(np.abs(evidence.analytic(cotangent, entries) - value) <= bound)
    return len(entries), list(itertools.compress(entries, wrong))


def _trim(evidence: Evidence, region: Array, axis: int, known: Array) -> None:
    """Takes the slices that are right off both ends of one axis, by binary search.

    `known` has the indices along that axis of some entries that are wrong.
    """
    positions = np.arange(region.shape[axis]).reshape([-1] + [1] * (region.ndim - axis - 1))
    for distance in (positions, positions.size - 1 - positions):
        right, doubtful = 0, int(distance.ravel()[known].min())
        # Most often all is right up to the known entries, or else the very first slice is wrong.
        guesses = [doubtful, 1]
        while right < doubtful:
            cut = guesses.pop(0) if guesses else (right + doubtful + 1) // 2
            if evidence.agrees(region & (distance < cut)):
                right = cut
            else:
                doubtful = cut - 1
        region &= distance >= right


def _unique(*entries: int) -> tuple[int, ...]:
    return tuple(dict.fromkeys(entries))
