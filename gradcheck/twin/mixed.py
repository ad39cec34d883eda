"""A `Problem` that takes its derivative from one problem, and its slope from another."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from gradcheck.judge.problem import Problem
from gradcheck.numerics.function import Function
from gradcheck.numerics.layout import Array, Block, finite
from gradcheck.numerics.scales import Scales
from gradcheck.numerics.vectors import Parts, Vector


class MixedProblem:
    """Serves a compiled gradient against the twin's slope, or any against a NumPy reference's."""

    has_custom_rules = True

    def __init__(self, derivative: Problem, slope: Problem, is_its_twin: bool = False) -> None:
        """If `slope` is the twin of `derivative`, it also supplies the built-in rules."""
        self._derivative, self._slope, self._is_its_twin = derivative, slope, is_its_twin
        self.inputs, self.outputs, self.x = derivative.inputs, derivative.outputs, derivative.x
        self.forward_mode, self.precision = derivative.forward_mode, derivative.precision
        self.safe_move = min(derivative.safe_move, slope.safe_move)
        self.closed_entries = (slope if is_its_twin else derivative).closed_entries
        self.backward_draws_anew = derivative.backward_draws_anew

    @property
    def scales(self) -> Scales:
        return self._derivative.scales

    @property
    def y(self) -> Array:
        return self._slope.y

    @cached_property
    def function(self) -> Function:
        return self._slope.function

    def moved(self, move: Vector) -> MixedProblem:
        moved = self._derivative.moved(move)
        # Each side rounds the move to its own types, so the slope's side gets the rounded one.
        rounded = move.map(lambda block, _: finite(moved.x[block].astype(float) - self.x[block]))
        return MixedProblem(moved, self._slope.moved(rounded), self._is_its_twin)

    def vjp(self, cotangent: Array, blocks: Sequence[Block]) -> Parts:
        return self._derivative.vjp(cotangent, blocks)

    def jvp(self, tangent: Vector) -> Array:
        return self._derivative.jvp(tangent)

    def built_in_vjp(self, cotangent: Array, blocks: Sequence[Block]) -> Parts:
        source = self._slope if self._is_its_twin else self._derivative
        return source.built_in_vjp(cotangent, blocks)

    def rounding_estimate(self, cotangent: Array, tangent: Vector, step_size: float) -> float:
        return self._derivative.rounding_estimate(cotangent, tangent, 0.0)
