"""What the numerics found for one input tensor."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from gradcheck.judge.analytic import AnalyticDerivative
from gradcheck.judge.comparator import Comparator
from gradcheck.numerics.compare import Comparison, Ruling, rule
from gradcheck.numerics.layout import Array, Block
from gradcheck.numerics.thresholds import WORST_RESOLUTION


class Obstacle(StrEnum):
    """Why something was not compared. The values are reason codes."""

    KINK = "kink"
    NON_FINITE = "non_finite"
    NOISE = "noise"
    TIME = "time"


@dataclass
class Fault:
    """One confirmed disagreement, at flat positions."""

    entry: int
    output: int
    analytic: float
    numeric: float
    uncertainty: float
    cotangent: Array  # shows it
    curve: list[tuple[float, float]] = field(default_factory=list)  # (step, discrepancy)
    wrong: Array | None = None  # flags over the input's flat places, where all are known
    undecided: int = 0  # further places that may be wrong
    region: Array | None = None  # flags over its entries, outside which all is right
    sample: list[int] = field(default_factory=list)  # entries that were found wrong
    count: int | None = None
    where: str = ""
    cause: str = "unknown"
    explanation: str = ""
    remark: str = ""
    relative_error: float = 0.0  # set where it is small and even, so that an `rtol` may be due


@dataclass(eq=False)
class Outcome:
    block: Block
    resolution: float = math.inf
    own_resolution: float = math.inf  # without the user's slack
    error: float = 0.0
    tolerance: float = 0.0
    scale: float = 0.0
    largest_error: float = 0.0  # which may be far from failing
    largest_slope: float = math.inf  # that the measurements allow, along a step of natural size
    surely_moves: bool = False  # a slope was measured that is certainly not zero
    swing: float = 0.0  # how far the outputs were seen to change over such a step
    zero: bool = False
    suspect: bool = False  # disagrees like other inputs that were confirmed wrong
    skipped: Array | None = None  # flags over its flat places, which were not compared
    lost_outputs: int = 0  # whose slopes in it could not be measured
    obstacle: Obstacle | None = None
    non_finite: Obstacle | None = None  # why a non-finite gradient was not held against it
    fault: Fault | None = None
    comparator: Comparator | None = (
        None  # that found the fault, perhaps at a point beside the user's
    )
    truth: AnalyticDerivative | None = (
        None  # the gradient that convicted it, if that was no measurement
    )
    remark: str = ""
    negligible: bool = False  # it counts as zero, unless another measurement resolves it
    compared_beside: bool = False  # all of it lies on kinks

    @property
    def ruling(self) -> Ruling:
        resolution = math.inf if self.non_finite else 0.0 if self.zero else self.own_resolution
        return rule(self.fault is not None or self.suspect, resolution, WORST_RESOLUTION)

    @property
    def left_out(self) -> int:
        return 0 if self.skipped is None else int(self.block.entries(self.skipped).sum())

    def credit(self, comparison: Comparison, floor: float = 0.0) -> None:
        """Notes what a comparison would have shown, if errors below `floor` are not pursued."""
        self.resolution = min(self.resolution, comparison.resolution + floor)
        self.own_resolution = min(self.own_resolution, comparison.own_resolution + floor)
        if not math.isfinite(comparison.resolution):
            return
        self.largest_error = max(self.largest_error, comparison.largest_error)
        error, tolerance = comparison.error, max(comparison.tolerance, comparison.error)
        if not self.tolerance or error * self.tolerance > self.error * tolerance:
            self.error, self.tolerance, self.scale = error, tolerance, comparison.scale

    def leave_out(self, places: Any, obstacle: Obstacle) -> None:
        """`places` flags the input's flat places."""
        if places.any():
            self.skipped = places if self.skipped is None else self.skipped | places
            self.obstacle = self.obstacle or obstacle

    def adopt(self, part: Outcome) -> None:
        """Takes what was found for some of the input's entries as the finding for all of it."""
        vars(self).update(vars(part))

    def convict(
        self, comparator: Comparator, fault: Fault, tolerance: float, scale: float = 0.0
    ) -> None:
        self.comparator, self.fault = comparator, fault
        finite = [abs(v) for v in (fault.analytic, fault.numeric, scale) if math.isfinite(v)]
        self.scale = max(finite, default=0.0) or 1.0
        gap = abs(fault.analytic - fault.numeric)
        self.error = gap / self.scale if math.isfinite(gap) else math.inf
        self.tolerance = tolerance / self.scale
