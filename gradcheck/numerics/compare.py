"""The one rule by which two values are compared, everywhere in gradcheck.

They disagree if they differ by more than a bound. Otherwise they agree, but only if that bound is
tight enough to have shown a 1% error. If it is not, the comparison is unresolved.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from gradcheck.errors import require_tolerance
from gradcheck.numerics.layout import CHUNK, Array, chunks, finite, is_inexact, peak, thinned, widen
from gradcheck.numerics.scales import huge_entries


class Ruling(Enum):
    """The three ways in which a comparison can end."""

    AGREES = auto()
    DISAGREES = auto()
    UNRESOLVED = auto()


@dataclass(frozen=True)
class Slack:
    """The user's `rtol` and `atol`."""

    rtol: float = 0.0
    atol: float = 0.0

    def of(self, expected: Array | float, weight: float = 1.0) -> Array:
        """The extra gap that they allow. If `expected` is a weighted sum, `weight` scales `atol` to
        it."""
        return np.asarray(self.atol * weight + (self.rtol * np.abs(expected) if self.rtol else 0))


def require_slack(rtol: object, atol: object) -> Slack:
    return Slack(require_tolerance("rtol", rtol), require_tolerance("atol", atol))


@dataclass(frozen=True)
class Comparison:
    """Two arrays, compared entry by entry.

    `error` and `tolerance` belong to `entry`, the one that came closest to failing, and are
    relative to `scale`.
    """

    wrong: Array
    entry: int
    error: float
    tolerance: float
    scale: float
    largest_error: float  # which may be far from failing
    resolution: float  # the smallest e for which `actual` times 1 + e would have disagreed
    own_resolution: float  # the same without the user's slack
    undecided: int = 0  # entries within their bound that may be wrong like the others

    @property
    def disagrees(self) -> bool:
        return bool(self.wrong.any())

    def ruling(self, worst_resolution: float) -> Ruling:
        return rule(self.disagrees, self.own_resolution, worst_resolution)


def rule(disagrees: bool, resolution: float, worst_resolution: float) -> Ruling:
    """A disagreement counts at any resolution, and an agreement only at a fine one."""
    if disagrees:
        return Ruling.DISAGREES
    return Ruling.AGREES if resolution <= worst_resolution else Ruling.UNRESOLVED


def compare(
    actual: Array | float,
    expected: Array | float,
    bound: Array | float,
    slack: Array | float = 0.0,
    signal: Array | float | None = None,
    share: float = 0.0,
) -> Comparison:
    """Entry by entry. Whatever widens `bound` widens the resolution by as much.

    The bound grows by `share` of each expected entry. `signal` is the size of what is being
    judged, where that is only a part of `expected`. Equal infinities agree, and so do two NaNs, but
    they resolve nothing. Integers must be equal.
    """
    actual, expected = np.asarray(actual), np.asarray(expected)
    if not expected.size:
        return Comparison(np.zeros(expected.shape, bool), 0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0)

    def pieces() -> Iterator[_Piece]:
        return (_piece(*each, share) for each in _split(actual, expected, bound, slack, signal))

    with np.errstate(all="ignore"):
        parts = list(map(_summary, pieces()))
        wrong = np.concatenate([part.wrong for part in parts]).reshape(expected.shape)
        # A small entry may be off by the same share as the wrong ones, and yet stay within bounds.
        errors, undecided = np.concatenate([part.errors for part in parts]), 0
        if errors.size and (like := float(np.median(errors)) / 2) < 1:
            faint = ((p.gap <= p.bound + p.slack) & (p.gap > p.size * like) for p in pieces())
            undecided = sum(map(int, map(np.count_nonzero, faint)))
    number = max(range(len(parts)), key=lambda k: parts[k].closeness)
    closest, scale = parts[number], max(part.scale for part in parts) or peak(widen(actual)) or 1.0
    return Comparison(
        wrong,
        entry=number * CHUNK + closest.entry,
        error=closest.gap / scale,
        tolerance=closest.allowed / scale,
        scale=scale,
        largest_error=max(part.largest_gap for part in parts) / scale,
        resolution=min(part.resolution for part in parts),
        own_resolution=min(part.own_resolution for part in parts),
        undecided=undecided,
    )


class _Piece(NamedTuple):
    """The terms of a comparison, for as many entries as fit into the cache."""

    gap: Array
    size: Array
    bound: Array
    slack: Array


class _Summary(NamedTuple):
    """What a `Comparison` needs to know of one piece. `gap` and `allowed` belong to `entry`."""

    wrong: Array
    errors: Array  # a sample of the relative errors of the wrong entries
    entry: int
    closeness: float  # of that entry to failing; below zero if there is no gap at all
    gap: float
    allowed: float
    scale: float
    largest_gap: float
    resolution: float
    own_resolution: float


def _split(*arrays: Any) -> Iterator[Sequence[Any]]:
    """Flat pieces of arrays that broadcast to the second. A single number stays as it is."""
    shape, size = arrays[1].shape, arrays[1].size
    flat = [np.broadcast_to(a, shape) if np.ndim(a) and a.shape != shape else a for a in arrays]
    flat = [a.ravel() if k < 2 or np.ndim(a) else a for k, a in enumerate(flat)]
    if size <= CHUNK:
        yield flat
        return
    for span in chunks(size):
        yield [a[span] if np.ndim(a) else a for a in flat]


def _piece(actual: Array, expected: Array, *terms: Any) -> _Piece:
    bound, slack, signal, share = terms
    size = np.abs(widen(expected)) if signal is None else np.asarray(signal, float)
    if share:
        bound = bound + share * np.abs(expected)
    size, bound, slack = (finite(np.asarray(a)) for a in (size, bound, slack))
    return _Piece(_gaps(actual, expected), size, bound, slack)


def _summary(piece: _Piece) -> _Summary:
    gap, size, bound, slack = piece
    allowed, unseen = np.broadcast_to(bound + slack, gap.shape), size <= 0
    visible = own = np.where(unseen, np.inf, (allowed + gap) / size)
    if slack.any():
        own = np.where(unseen, np.inf, (bound + np.maximum(gap - slack, 0)) / size)
    wrong, resolution = gap > allowed, float(visible.min())
    entry, closeness = int(visible.argmin()), -resolution
    if gap.any():
        excess = gap / np.maximum(allowed, np.finfo(float).tiny)
        closeness = float(excess[(entry := int(excess.argmax()))])
    errors = thinned((gap / (size + gap))[wrong]) if wrong.any() else gap[:0]
    sizes = float(gap[entry]), float(allowed[entry]), peak(size), peak(gap)
    return _Summary(wrong, errors, entry, closeness, *sizes, resolution, float(own.min()))


def _gaps(actual: Array, expected: Array) -> Array:
    if not is_inexact(actual) and not is_inexact(expected):  # float64 cannot hold every int64
        return np.asarray(np.abs(actual.astype(object) - expected.astype(object)), float)
    actual, expected = widen(actual), widen(expected)
    gap = np.abs(actual - expected)
    if math.isfinite(gap.sum()):
        return np.asarray(gap)
    same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    return np.where(same, 0, np.where(np.isnan(gap), np.inf, gap))


def local_scale(values: Array) -> Array | float:
    """The magnitude at which each entry is rounded: its tensor's, leaving out huge constants."""
    sizes = np.abs(widen(values))
    if not (huge := huge_entries(sizes)).any():
        return peak(sizes)
    return np.where(huge, sizes, max(peak(sizes[~huge]), 1.0))
