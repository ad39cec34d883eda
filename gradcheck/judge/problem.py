"""All that the judge knows of a function and of its autodiff derivative."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.directions import Scales
from gradcheck.numerics.function import Function
from gradcheck.numerics.layout import EPS32, Array, Layout


@dataclass(frozen=True)
class Precision:
    """What a right derivative may be off by."""

    eps: float  # the last place of the narrowest type that it is computed in
    constants: float  # how far the constants in its code may be from what they stand for

    @property
    def allowance(self) -> float:
        """The relative error that is never held against an entry."""
        narrowest = max(self.eps, min(self.constants, EPS32))
        return max(limits.allowance(narrowest), self.constants)

    @property
    def beside_neighbours(self) -> float:
        """The share of its neighbours that an entry may be off by, where their terms cancel."""
        narrowest = max(self.eps, min(self.constants, EPS32))
        return max(limits.rounding_of_a_sum(narrowest), self.constants)


class Problem(Protocol):
    """A function and the derivative under test at one point, over flat real arrays."""

    inputs: Layout
    outputs: Layout
    x: Array
    forward_mode: bool  # whether `jvp` or `vjp` is the derivative under test
    precision: Precision
    safe_move: float  # the share of their scale by which the inputs may move, for `at`
    takes_cotangents: (
        bool  # false where the gradient is given, and an upstream one only multiplies it
    )
    has_custom_rules: bool  # whether the second opinion may differ from the derivative under test

    @property
    def scales(self) -> Scales: ...

    @property
    def y(self) -> Array: ...

    @property
    def function(self) -> Function:
        """How the outputs change as `x` moves."""

    def at(self, x: Array) -> Problem:
        """The same at another point. Outside the domain, all that it gives is NaN."""

    def vjp(self, cotangent: Array) -> Array:
        """The vector-Jacobian product. In forward mode it only guides the choice of directions."""

    def jvp(self, tangent: Array) -> Array:
        """The Jacobian-vector product."""

    def built_in_vjp(self, cotangent: Array) -> Array | None:
        """The gradient by another route, if there is one. Only a measurement can vouch for it."""

    def rounding_estimate(self, cotangent: Array, tangent: Array, step_size: float) -> float:
        """How far its own arithmetic may put the derivative from a difference at this step."""

    @property
    def backward_draws_anew(self) -> bool:
        """Whether the backward pass draws random numbers that the forward pass did not."""
