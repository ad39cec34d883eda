"""The analytic side of a check: the VJPs and JVPs that autodiff gives."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gradcheck.judge.gradients import Backward, Gradients, Product
from gradcheck.judge.problem import Problem
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import EPS32, Array, Block, peak, sparse_dot, underflow
from gradcheck.numerics.sampling import signed_weights
from gradcheck.numerics.vectors import Flags, Parts, Vector, side_by_side


class _Survey(NamedTuple):
    """What the first VJP shows of each tensor."""

    sensitivities: dict[Block, float]
    non_finite: Flags


class AnalyticDerivative:
    """Asks autodiff for slopes, entries or a whole Jacobian, in either mode."""

    def __init__(self, problem: Problem, cotangent: Array, vjp: Backward | None = None) -> None:
        """`cotangent` is a random one with no zeros, for wherever any cotangent will do.

        If `vjp` is given, it replaces the problem's own.
        """
        self.problem, self.scales, self.cotangent = problem, problem.scales, cotangent
        self.forward_mode = problem.forward_mode and vjp is None
        # These are under test. In forward mode they only guide the choice of directions.
        self.gradients = Gradients(vjp or problem.vjp, problem.inputs, problem.outputs)

    def slope(self, cotangent: Array, tangent: Vector) -> float:
        """The slope of the outputs' weighted sum along `tangent`."""
        if self.forward_mode:
            return sparse_dot(cotangent, self.problem.jvp(tangent))
        return Product.total(self.gradients.products(cotangent, tangent).values()).value

    def entries(self, cotangent: Array, entries: Sequence[int]) -> Array:
        """Some entries of one tensor's gradient. In forward mode each costs a JVP."""
        if not self.forward_mode:
            return self.gradients.entries(cotangent, entries)[0]
        inputs = self.problem.inputs
        return np.array([self.slope(cotangent, Vector.one_hot(inputs, k)) for k in entries])

    @cached_property
    def jacobian(self) -> Array:
        """A row for each output, and a column for each input entry."""
        inputs, outputs = self.problem.inputs, self.problem.outputs
        if self.forward_mode:
            tangents = (Vector.one_hot(inputs, entry) for entry in range(inputs.size))
            return np.array(list(map(self.problem.jvp, tangents)), np.float64).T
        rows = np.zeros((outputs.size, inputs.size))
        for output, row in enumerate(rows):
            for block, part in self.gradients.parts(outputs.one_hot(output), inputs.blocks):
                row[block.span] = part
        return rows

    def random_cotangents(self, rng: np.random.Generator, weights: Array) -> list[Array]:
        """A small random cotangent, and with custom rules also a large one of opposite signs.

        The second shows a rule that is not linear in its cotangent, such as one that clips it.
        """
        outputs, precision = self.problem.outputs, self.problem.precision
        usual = peak(self.cotangent)
        sizes = (
            limits.SMALL_COTANGENT if precision.takes_a_tiny_cotangent else usual,
            limits.LARGE_COTANGENT if precision.takes_a_huge_cotangent else usual,
        )
        # Each gets magnitudes of its own, so that errors which cancel under one show in the other.
        small, large = (weights * signed_weights(rng, weights.size, bits=7) for _ in sizes)
        cotangents = [outputs.rounded(small * sizes[0])]
        if self.problem.has_custom_rules:
            large = np.copysign(large, -small) * (sizes[1] * limits.OTHER_ROUNDING)
            cotangents.append(outputs.rounded(large))
        return cotangents

    @cached_property
    def _survey(self) -> _Survey:
        blocks = self.problem.inputs.blocks
        survey = _Survey(dict.fromkeys(blocks, 0.0), Flags())
        for block, gradient in self.gradients.parts(self.cotangent, blocks):
            survey.sensitivities[block] = self.scales.sensitivity(block, gradient)
            if not math.isfinite(gradient.sum()):
                survey.non_finite.add(block, ~np.isfinite(gradient))
        return survey

    @property
    def sensitivities(self) -> dict[Block, float]:
        """How far the outputs move when each tensor moves by its natural scale."""
        return self._survey.sensitivities

    @property
    def non_finite(self) -> Flags:
        """The entries at which the VJP of that cotangent is not finite."""
        return self._survey.non_finite

    @cached_property
    def zero_gradients(self) -> set[Block]:
        """The tensors whose gradient is exactly zero, or consists of rounding noise alone.

        A bias before a batch norm has such a gradient. To tell it from a faint gradient that is
        real, the backward pass is made to round differently: only noise then changes.
        """
        sizes, eps = self.sensitivities, self.problem.precision.eps
        scale = max(*sizes.values(), peak(self.cotangent))
        least = max(limits.rounding_of_a_run(eps), limits.FAINT) * scale
        zero = {block for block, size in sizes.items() if not size}
        if faint := [block for block, size in sizes.items() if 0 < size <= least]:
            both = self.gradients.parts(self.cotangent, faint), self._rounded_otherwise(faint)
            for block, first, again in side_by_side(*both):
                change = self.scales.sensitivity(block, again - first)
                if change > limits.ZERO_IF_UNSTEADY * sizes[block]:
                    zero.add(block)
        return zero

    def _rounded_otherwise(self, blocks: list[Block]) -> Parts:
        factor = limits.OTHER_ROUNDING
        parts = self.gradients.backward(self.cotangent * factor, blocks)
        return ((block, part / factor) for block, part in parts)

    @property
    def underflow(self) -> float:
        """A gradient below this may have lost its digits, or have been flushed to zero."""
        return underflow(np.float32 if self.problem.precision.eps >= EPS32 else np.float64)
