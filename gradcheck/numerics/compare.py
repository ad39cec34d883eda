"""The one rule by which two values are compared, everywhere in gradcheck.

They disagree if they differ by more than a bound. Otherwise they agree, but only if that bound is
tight enough to have shown a 1% error. If it is not, the comparison is unresolved.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from gradcheck.errors import require_tolerance
from gradcheck.numerics.directions import huge_entries
from gradcheck.numerics.layout import Array, is_inexact, peak, widen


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
) -> Comparison:
    """Entry by entry. Whatever widens `bound` widens the resolution by as much.

    `signal` is the size of what is being judged, where that is only a part of `expected`.
    Equal infinities agree, and so do two NaNs, but they resolve nothing. Integers must be equal.
    """
    actual, expected = np.asarray(actual), np.asarray(expected)
    if not expected.size:
        return Comparison(np.zeros(expected.shape, bool), 0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0)
    with np.errstate(all="ignore"):
        gap = _gaps(actual, expected)
        size = np.abs(widen(expected)) if signal is None else np.asarray(signal, float)
        size, bound, slack = (np.where(np.isfinite(a), a, 0.0) for a in (size, bound, slack))
        allowed = np.broadcast_to(bound + slack, gap.shape)
        visible = np.where(size > 0, (allowed + gap) / size, np.inf)
        own = np.where(size > 0, (bound + np.maximum(gap - slack, 0)) / size, np.inf)
        excess = np.where(gap > 0, gap / np.maximum(allowed, np.finfo(float).tiny), 0)
        entry = int(excess.argmax() if gap.any() else visible.argmin())
        wrong = np.asarray(gap > allowed)
        # A small entry may be off by the same share as the wrong ones, and yet stay within bounds.
        like = float(np.median(gap[wrong] / (size + gap)[wrong])) / 2 if wrong.any() else math.inf
    scale = peak(size) or peak(widen(actual)) or 1.0
    error, tolerance = float(gap.flat[entry]) / scale, float(allowed.flat[entry]) / scale
    resolutions = float(visible.min()), float(own.min())
    undecided = int(np.count_nonzero(~wrong & (gap > size * min(like, 1.0)))) if like < 1 else 0
    largest = peak(gap) / scale
    return Comparison(wrong, entry, error, tolerance, scale, largest, *resolutions, undecided)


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
