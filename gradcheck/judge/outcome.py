"""What the judge found for each input tensor.

An `Outcome` never changes. Each new measurement gives a new one, which takes the place of the old
one in `Outcomes`. So if time runs out, `Outcomes` still holds all that was found until then.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import StrEnum

from gradcheck.judge.fault import Fault
from gradcheck.numerics.compare import Comparison, Ruling, rule
from gradcheck.numerics.layout import Array, Block
from gradcheck.numerics.thresholds import WORST_RESOLUTION


class Obstacle(StrEnum):
    """Why something was not compared. The values are the reason codes of a result."""

    KINK = "kink"
    NON_FINITE = "non_finite"
    NOISE = "noise"
    TIME = "time"


@dataclass(frozen=True)
class Agreement:
    """How well autodiff and the slope agree, over all the comparisons that found no fault."""

    resolution: float = math.inf  # the smallest relative error that would have shown
    own_resolution: float = math.inf  # the same, without the user's `rtol` and `atol`
    # These three belong to the comparison that came closest to failing.
    error: float = 0.0
    tolerance: float = 0.0
    scale: float = 0.0
    largest_error: float = 0.0  # of any comparison, however far from failing
    # The smallest relative error in one typical entry that would have shown. It is known only
    # where just sums of entries were compared.
    in_one_entry: float | None = None

    def including(self, comparison: Comparison, floor: float) -> Agreement:
        """With one more comparison, in which errors below `floor` were not followed up."""
        sharper = replace(
            self,
            resolution=min(self.resolution, comparison.resolution + floor),
            own_resolution=min(self.own_resolution, comparison.own_resolution + floor),
        )
        if not math.isfinite(comparison.resolution):
            return sharper
        error, tolerance = comparison.error, max(comparison.tolerance, comparison.error)
        if not self.tolerance or error * self.tolerance > self.error * tolerance:
            sharper = replace(sharper, error=error, tolerance=tolerance, scale=comparison.scale)
        return replace(sharper, largest_error=max(self.largest_error, comparison.largest_error))


@dataclass(frozen=True)
class SlopeSize:
    """How large the measured slope is, which decides whether a gradient of zero is right."""

    at_most: float = math.inf  # along a move of the tensor's natural size
    swing: float = 0.0  # how far the outputs were seen to change over such a move
    surely_not_zero: bool = False


@dataclass(frozen=True, eq=False)
class LeftOut:
    """The part of a tensor's Jacobian that was not compared, and why."""

    entries: Array | None = None  # flags over the tensor's flat positions
    outputs: int = 0  # how many outputs had no measurable slope in this tensor
    obstacle: Obstacle | None = None
    non_finite: Obstacle | None = None  # set if the gradient is not finite, yet that is no fault


@dataclass(frozen=True, eq=False)
class Outcome:
    """All that was found for one input tensor."""

    block: Block
    agreement: Agreement = Agreement()
    slope: SlopeSize = SlopeSize()
    left_out: LeftOut = LeftOut()
    fault: Fault | None = None
    suspect: bool = False  # it disagrees as other wrong tensors do, and was not looked into
    zero: bool = False  # autodiff and the slope are both zero
    negligible: bool = False  # it counts as zero, unless another route can resolve it
    beside: bool = False  # it lies on kinks, so all of this was found at a point just beside

    @property
    def is_wrong(self) -> bool:
        return self.fault is not None or self.suspect

    @property
    def closest(self) -> Fault | Agreement:
        """The comparison that failed, or else the one that came closest to failing."""
        return self.fault or self.agreement

    @property
    def ruling(self) -> Ruling:
        resolution = 0.0 if self.zero else self.agreement.own_resolution
        if self.left_out.non_finite:
            resolution = math.inf
        return rule(self.is_wrong, resolution, WORST_RESOLUTION)

    @property
    def entries_left_out(self) -> int:
        flags = self.left_out.entries
        return 0 if flags is None else int(self.block.entries(flags).sum())

    def credited(self, comparison: Comparison, floor: float = 0.0) -> Outcome:
        """With one more comparison that found no fault."""
        return replace(self, agreement=self.agreement.including(comparison, floor))

    def resolving_one_entry(self, resolution: float) -> Outcome:
        best = min(resolution, self.agreement.in_one_entry or math.inf)
        return replace(self, agreement=replace(self.agreement, in_one_entry=best))

    def leaving_out(self, flags: Array, obstacle: Obstacle) -> Outcome:
        """With more entries that were not compared. The first obstacle stays the reason."""
        if not flags.any():
            return self
        before = self.left_out
        entries = flags if before.entries is None else before.entries | flags
        left_out = replace(before, entries=entries, obstacle=before.obstacle or obstacle)
        return replace(self, left_out=left_out)

    def with_obstacle(self, obstacle: Obstacle | None) -> Outcome:
        return replace(self, left_out=replace(self.left_out, obstacle=obstacle))

    def with_non_finite(self, excuse: Obstacle) -> Outcome:
        """With the reason why a gradient that is not finite is no fault here."""
        return replace(self, left_out=replace(self.left_out, non_finite=excuse))

    def with_slope_at_most(self, size: float) -> Outcome:
        return replace(self, slope=replace(self.slope, at_most=size))

    def with_fault(self, fault: Fault | None) -> Outcome:
        return replace(self, fault=fault)


class Outcomes(dict[Block, Outcome]):
    """The latest outcome for each tensor that is being judged."""

    @classmethod
    def blank(cls, blocks: Iterable[Block]) -> Outcomes:
        return cls((block, Outcome(block)) for block in blocks)

    @property
    def faults(self) -> list[Fault]:
        return [outcome.fault for outcome in self.values() if outcome.fault is not None]

    def put(self, outcome: Outcome) -> None:
        self[outcome.block] = outcome

    @contextmanager
    def only(self, blocks: Iterable[Block]) -> Iterator[Outcomes]:
        """The outcomes of some tensors. What is put into them is kept, even if time runs out."""
        part = Outcomes((block, self[block]) for block in blocks)
        try:
            yield part
        finally:
            self.update(part)
