"""The interface through which the judge sees a function and its autodiff derivative."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.function import Function
from gradcheck.numerics.layout import EPS32, Array, Block, Layout
from gradcheck.numerics.scales import Scales
from gradcheck.numerics.vectors import Parts, Vector


@dataclass(frozen=True)
class Precision:
    """How precisely a derivative is computed, which decides how far off a right one may be."""

    eps: float  # of the narrowest type that the derivative is computed in
    constants: float  # the relative error of the constants in its code, such as 1/3 in bfloat16
    # The backward pass runs a solver, whose tolerance is absolute and suits a usual cotangent.
    iterates: bool = False
    # The outputs are a derivative that a solver gave. It is only as exact as the allowance, so a
    # slope that moves it by less says nothing: it is what the solver has left of a zero.
    differentiates_a_solver: bool = False

    @property
    def allowance(self) -> float:
        """The relative error that is never held against an entry."""
        return max(limits.allowance(self._narrowest), self.constants)

    @property
    def of_outputs(self) -> float:
        """The share of the outputs by which a tensor may move them, and still have no slope."""
        return self.allowance if self.differentiates_a_solver else 0.0

    @property
    def beside_neighbours(self) -> float:
        """How far off an entry may be as a share of its neighbours, since its terms may cancel."""
        return max(limits.rounding_of_a_sum(self._narrowest), self.constants)

    @property
    def takes_a_tiny_cotangent(self) -> bool:
        """16 bits lack the range for one, and a solver would stop before it has begun."""
        return not (self.iterates or limits.is_half(self.eps))

    @property
    def takes_a_huge_cotangent(self) -> bool:
        """A solver lacks the digits to meet its tolerance under one, unless it runs in float64."""
        return self.eps < EPS32 or self.takes_a_tiny_cotangent

    @property
    def _narrowest(self) -> float:
        return max(self.eps, min(self.constants, EPS32))


class Problem(Protocol):
    """A function and the derivative under test, at one point.

    The outputs are packed into one flat real array. The inputs and their gradients come one tensor
    at a time, since they may be all the weights of a model.
    """

    inputs: Layout
    outputs: Layout
    x: Vector
    forward_mode: bool  # if so, `jvp` is under test; otherwise `vjp` is
    precision: Precision
    safe_move: float  # the share of their scale by which `moved` may move the inputs
    has_custom_rules: bool  # whether `built_in_vjp` may differ from the derivative under test
    # How many entries pass through a rule that `built_in_vjp` cannot stand in for. Of those, a
    # probe sees only a sum.
    closed_entries: float

    @property
    def scales(self) -> Scales:
        """The natural scale of each input entry."""

    @property
    def y(self) -> Array:
        """The outputs at `x`."""

    @property
    def function(self) -> Function:
        """How the outputs change as `x` moves."""

    @property
    def backward_draws_anew(self) -> bool:
        """Whether the backward pass draws random numbers that the forward pass did not."""

    def moved(self, move: Vector) -> Problem:
        """The same problem at `x + move`. Outside the domain, all that it gives is NaN."""

    def vjp(self, cotangent: Array, blocks: Sequence[Block]) -> Parts:
        """The vector-Jacobian product for some tensors, in the order that they are completed.

        In forward mode it only guides the choice of directions.
        """

    def jvp(self, tangent: Vector) -> Array:
        """The Jacobian-vector product."""

    def built_in_vjp(self, cotangent: Array, blocks: Sequence[Block]) -> Parts:
        """The VJP by the framework's own rules alone, without custom rules and stops.

        NaN where there is none. It may be wrong too, so it counts only once a probe agrees with it.
        """

    def rounding_estimate(self, cotangent: Array, tangent: Vector, step_size: float) -> float:
        """How far rounding may put the analytic slope from a difference at this step size."""
