"""What the numerics found for one input tensor."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from gradcheck.numerics.problem import Array, Block

WORST_RESOLUTION = 1e-2  # that a pass may have


@dataclass
class Fault:
    """One confirmed disagreement, at flat positions."""

    entry: int
    output: int
    analytic: float
    numeric: float
    uncertainty: float
    cotangent: Array  # shows it
    curve: list[tuple[float, float]] = field(default_factory=list)
    wrong: Array | None = None  # flags over the input's flat places, where all are known
    region: Array | None = None  # flags over its entries, outside which all is right
    sample: list[int] = field(default_factory=list)  # entries that were found wrong
    count: int | None = None
    where: str = ""
    cause: str = "unknown"
    explanation: str = ""
    remark: str = ""


@dataclass
class Outcome:
    block: Block
    resolution: float = math.inf
    measured_resolution: float = math.inf  # without the user's overrides
    error: float = 0.0
    tolerance: float = 0.0
    scale: float = 0.0
    largest_error: float = 0.0  # which may be far from failing
    compared: bool = False
    zero: bool = False
    suspect: bool = False  # disagrees like other inputs that were confirmed wrong
    left_out: int = 0
    left_out_entries: list[int] = field(default_factory=list)
    obstacle: str = ""  # why entries were left out: a reason code
    non_finite: str = ""  # why a non-finite gradient was not held against it: a reason code
    fault: Fault | None = None

    def record(self, error: float, tolerance: float, scale: float) -> None:
        """Keeps the comparison that came closest to failing."""
        if not (scale > 0 and 0 < tolerance < math.inf):
            return
        self.largest_error = max(self.largest_error, error / scale)
        if not self.tolerance or not error / tolerance <= self.error / self.tolerance:
            self.error, self.tolerance, self.scale = error / scale, tolerance / scale, scale

    def resolve(self, signal: float, gap: float, tolerance: float, override: float) -> None:
        """Notes what a comparison would have shown. Counting its gap keeps that honest."""
        self.compared = True
        if signal > 0:
            self.resolution = min(self.resolution, (tolerance + override + gap) / signal)
            measured = (tolerance + max(gap - override, 0.0)) / signal
            self.measured_resolution = min(self.measured_resolution, measured)

    def convict(self, fault: Fault, tolerance: float, scale: float = 0.0) -> None:
        self.fault, self.compared = fault, True
        finite = [abs(v) for v in (fault.analytic, fault.numeric, scale) if math.isfinite(v)]
        self.scale = max(finite, default=0.0) or 1.0
        gap = abs(fault.analytic - fault.numeric)
        self.error = gap / self.scale if math.isfinite(gap) else math.inf
        self.tolerance = tolerance / self.scale
