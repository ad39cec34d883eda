"""The analytic side of a check: the VJPs and JVPs that autodiff gives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from gradcheck.judge.problem import Problem
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.directions import signed_weights
from gradcheck.numerics.layout import EPS32, Array, Block, norm, peak, sparse_dot, underflow


class AnalyticDerivative:
    """Asks autodiff for slopes, entries or a whole Jacobian, in either mode.

    A backward pass is expensive, so the latest VJPs are kept.
    """

    def __init__(
        self, problem: Problem, cotangent: Array, vjp: Callable[[Array], Array] | None = None
    ) -> None:
        """`cotangent` is the comparator's. If `vjp` is given, it replaces the problem's own."""
        self.problem, self.scales, self.cotangent = problem, problem.scales, cotangent
        self.forward_mode, self._vjp = problem.forward_mode and vjp is None, vjp or problem.vjp
        self._kept: dict[tuple[Any, ...], Array] = {}
        fitting = limits.LARGEST_KEPT // max(problem.inputs.size, problem.outputs.size, 1)
        self._room = min(max(fitting, limits.FEWEST_KEPT_VJPS), limits.MOST_KEPT_VJPS)

    def remember(self, cotangent: Array, gradient: Array) -> None:
        """Takes a VJP that an earlier stage has computed."""
        self._kept[_key(cotangent)] = gradient

    def vjp(self, cotangent: Array) -> Array:
        """The gradient under test. In forward mode it only guides the choice of directions."""
        if (key := _key(cotangent)) not in self._kept:
            if len(self._kept) >= self._room:
                del self._kept[next(iter(self._kept))]
            self._kept[key] = self._vjp(cotangent)
        return self._kept[key]

    @property
    def gradient(self) -> Array:
        """The VJP of the comparator's cotangent."""
        return self.vjp(self.cotangent)

    def slope(self, cotangent: Array, tangent: Array) -> float:
        """The slope of the outputs' weighted sum along `tangent`."""
        if self.forward_mode:
            return sparse_dot(cotangent, self.problem.jvp(tangent))
        return sparse_dot(tangent, self.vjp(cotangent))

    def entries(self, cotangent: Array, entries: Sequence[int]) -> Array:
        """Some entries of the gradient. In forward mode each costs a JVP."""
        if not self.forward_mode:
            return self.vjp(cotangent)[list(entries)].astype(np.float64)
        return np.array([self.slope(cotangent, self.problem.inputs.one_hot(k)) for k in entries])

    @cached_property
    def jacobian(self) -> Array:
        """A row for each output, and a column for each input entry."""
        problem = self.problem
        if self.forward_mode:
            tangents = map(problem.inputs.one_hot, range(problem.inputs.size))
            return np.array(list(map(problem.jvp, tangents)), np.float64).T
        cotangents = map(problem.outputs.one_hot, range(problem.outputs.size))
        return np.array(list(map(self.vjp, cotangents)), np.float64)

    def random_cotangents(self, rng: np.random.Generator, weights: Array) -> list[Array]:
        """A small random cotangent, and with custom rules also a large one of opposite signs.

        The second shows a rule that is not linear in its cotangent, such as one that clips it.
        """
        outputs, sizes = self.problem.outputs, (limits.SMALL_COTANGENT, limits.LARGE_COTANGENT)
        if limits.is_half(self.problem.precision.eps):
            sizes = (peak(self.cotangent),) * 2
        # Each gets magnitudes of its own, so that errors which cancel under one show in the other.
        small, large = (weights * signed_weights(rng, weights.size, bits=7) for _ in sizes)
        large = np.copysign(large, -small) * (sizes[1] * limits.OTHER_ROUNDING)
        both = [outputs.rounded(small * sizes[0]), outputs.rounded(large)]
        return both if self.problem.has_custom_rules else both[:1]

    @cached_property
    def sensitivities(self) -> dict[Block, float]:
        """How far the outputs move when each tensor moves by its natural scale."""
        gradient = self.gradient
        return {b: self._sensitivity(gradient[b.span], b) for b in self.problem.inputs.blocks}

    def _sensitivity(self, gradient: Array, block: Block) -> float:
        scale = self.scales.of[block]
        terms = gradient * (scale.units() * ~scale.huge if scale.huge.any() else scale.units())
        size = norm(terms) if np.isfinite(terms.sum()) else norm(terms[np.isfinite(terms)])
        return size if 0 < size < np.inf else peak(terms)  # the squares may be out of range

    @cached_property
    def zero_gradients(self) -> set[Block]:
        """The tensors whose gradient is exactly zero, or consists of rounding noise alone.

        A bias before a batch norm has such a gradient. To tell it from a faint gradient that is
        real, the backward pass is made to round differently: only noise then changes.
        """
        sizes, eps = self.sensitivities, self.problem.precision.eps
        scale = max(*sizes.values(), peak(self.cotangent))
        least = max(limits.rounding_of_a_run(eps), limits.FAINT) * scale
        faint = [block for block, size in sizes.items() if 0 < size <= least]
        zero = {block for block, size in sizes.items() if not size}
        if faint:
            change = self._rounded_otherwise() - self.gradient
            unsteady = {b: self._sensitivity(change[b.span], b) / sizes[b] for b in faint}
            zero |= {block for block, share in unsteady.items() if share > limits.ZERO_IF_UNSTEADY}
        return zero

    def _rounded_otherwise(self) -> Array:
        problem = self.problem
        if problem.takes_cotangents:
            return self._vjp(self.cotangent * limits.OTHER_ROUNDING) / limits.OTHER_ROUNDING
        factor = np.float64(1 + limits.FEW_ULPS * problem.precision.eps)
        return problem.at(problem.x.astype(np.float64) * factor).vjp(self.cotangent)

    @property
    def underflow(self) -> float:
        """A gradient below this may have lost its digits, or have been flushed to zero."""
        return underflow(np.float32 if self.problem.precision.eps >= EPS32 else np.float64)


def _key(cotangent: Array) -> tuple[Any, ...]:
    return cotangent.dtype, hash(cotangent.tobytes())
