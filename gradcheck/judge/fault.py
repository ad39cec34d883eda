"""A confirmed disagreement between autodiff and the slope, and what is known about it."""

from __future__ import annotations

import math
from dataclasses import dataclass

from gradcheck.judge.analytic import AnalyticDerivative
from gradcheck.judge.comparator import Comparator
from gradcheck.numerics.layout import Array


@dataclass(frozen=True, eq=False)
class Extent:
    """Where in its tensor a fault's wrong entries lie."""

    pattern: str = ""  # in words, such as "one row [3, :]"
    count: int | None = None  # None if the entries were only sampled
    region: Array | None = None  # flags over the tensor's entries, outside which all is right
    sample: tuple[int, ...] = ()  # flat positions that were found to be wrong
    remark: str = ""


@dataclass(frozen=True)
class Diagnosis:
    """What kind of mistake a fault is. docs/failures.md lists the causes."""

    cause: str = "unknown"
    explanation: str = ""
    relative_error: float = 0.0  # set if the error is so small and even that an `rtol` may be due


@dataclass(frozen=True, eq=False)
class Sample:
    """A few wrong entries of one tensor's gradient, beside their right values."""

    cotangent: Array
    entries: tuple[int, ...]
    analytic: Array
    right: Array
    rounding: float  # how far each of the right values may be off


@dataclass(frozen=True, eq=False)
class Fault:
    """One entry of the Jacobian that is wrong. `entry` and `output` are flat positions."""

    comparator: Comparator  # that found it, perhaps at a point beside the user's
    entry: int
    output: int
    analytic: float
    numeric: float
    uncertainty: float  # of `numeric`
    cotangent: Array  # under which the fault shows
    allowed: float = 0.0  # the gap between the two values that would have passed
    neighbours: float = 0.0  # the size of the largest entry beside it, if that is known
    # The relative error and tolerance of many entries together, if they show the fault better.
    overall: tuple[float, float] | None = None
    curve: tuple[tuple[float, float], ...] = ()  # the gap at each step size of a sweep
    wrong: Array | None = None  # flags over the tensor's flat positions, if all were compared
    undecided: int = 0  # further positions that may be wrong, but are too faint to tell
    standard: AnalyticDerivative | None = None  # a right gradient to compare with, if there is one
    sample: Sample | None = None  # from the comparison with that gradient
    remark: str = ""  # set if it takes several outputs or several entries at once to show it
    # The judge fills these in only where they follow from how it found the fault.
    extent: Extent = Extent()
    diagnosis: Diagnosis = Diagnosis()

    @property
    def was_measured(self) -> bool:
        """Whether finite differences confirmed this very entry."""
        return bool(self.curve)

    @property
    def shows_only_jointly(self) -> bool:
        return bool(self.remark)

    @property
    def scale(self) -> float:
        """What `error` and `tolerance` are relative to."""
        values = (self.analytic, self.numeric, self.neighbours)
        return max((abs(value) for value in values if math.isfinite(value)), default=0.0) or 1.0

    @property
    def error(self) -> float:
        if self.overall is not None:
            return self.overall[0]
        gap = abs(self.analytic - self.numeric)
        return gap / self.scale if math.isfinite(gap) else math.inf

    @property
    def tolerance(self) -> float:
        return self.allowed / self.scale if self.overall is None else self.overall[1]
