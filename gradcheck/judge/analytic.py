"""What autodiff says."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from gradcheck.judge.problem import Problem
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.directions import signed_weights
from gradcheck.numerics.layout import EPS32, Array, Block, norm, peak, sparse_dot, underflow

_REMEMBERED = 2  # gradients of a large input; of a small one, as many as fit into LARGEST_KEPT


class AnalyticDerivative:
    def __init__(
        self, problem: Problem, opening: Array, vjp: Callable[[Array], Array] | None = None
    ) -> None:
        """`opening` is a dense upstream gradient. `vjp` stands in for the problem's own."""
        self.problem, self.scales, self.opening = problem, problem.scales, opening
        self.forward_mode, self._vjp = problem.forward_mode and vjp is None, vjp or problem.vjp
        self._latest: dict[tuple[Any, ...], Array] = {}
        size = max(problem.inputs.size, problem.outputs.size, limits.OP_OVERHEAD)
        self._room = max(_REMEMBERED, limits.LARGEST_KEPT // size)

    def remember(self, cotangent: Array, gradient: Array) -> None:
        self._latest[_key(cotangent)] = gradient

    def gradient(self, cotangent: Array) -> Array:
        """The gradient under test; in forward mode, only a guide."""
        if (key := _key(cotangent)) not in self._latest:
            if len(self._latest) >= self._room:
                del self._latest[next(iter(self._latest))]
            self._latest[key] = self._vjp(cotangent)
        return self._latest[key]

    def slope(self, cotangent: Array, vector: Array) -> float:
        """Of the weighted outputs along `vector`."""
        if self.forward_mode:
            return sparse_dot(cotangent, self.problem.jvp(vector))
        return sparse_dot(vector, self.gradient(cotangent))

    def entries(self, cotangent: Array, entries: Sequence[int]) -> Array:
        if not self.forward_mode:
            return self.gradient(cotangent)[list(entries)].astype(np.float64)
        return np.array([self.slope(cotangent, self.problem.inputs.one_hot(k)) for k in entries])

    @cached_property
    def jacobian(self) -> Array:
        problem = self.problem
        if self.forward_mode:
            tangents = map(problem.inputs.one_hot, range(problem.inputs.size))
            return np.array(list(map(problem.jvp, tangents)), np.float64).T
        rows = map(problem.outputs.one_hot, range(problem.outputs.size))
        return np.array([self.gradient(u) for u in rows], np.float64)

    def cotangents(self, rng: np.random.Generator, weights: Array) -> list[Array]:
        """A small upstream gradient; for a rule that may bend it, a large one of other signs."""
        outputs, sizes = self.problem.outputs, (limits.SMALL_COTANGENT, limits.LARGE_COTANGENT)
        if limits.is_half(self.problem.precision.eps):
            sizes = (peak(self.opening),) * 2
        # Their sizes are drawn apart, so that errors which cancel under one show under the other.
        small, large = (weights * signed_weights(rng, weights.size, bits=7) for _ in sizes)
        large = np.copysign(large, -small) * (sizes[1] * limits.OTHER_ROUNDING)
        both = [outputs.rounded(small * sizes[0]), outputs.rounded(large)]
        return both if self.problem.has_custom_rules else both[:1]

    @cached_property
    def strengths(self) -> dict[Block, float]:
        """How far the outputs move when each tensor moves by its natural scale."""
        gradient = self.gradient(self.opening)
        return {b: self._strength(gradient[b.span], b) for b in self.problem.inputs.blocks}

    def _strength(self, gradient: Array, block: Block) -> float:
        scale = self.scales.of[block]
        terms = gradient * (scale.units() * ~scale.huge if scale.huge.any() else scale.units())
        size = norm(terms) if np.isfinite(terms.sum()) else norm(terms[np.isfinite(terms)])
        return size if 0 < size < np.inf else peak(terms)  # its square may be out of range

    @cached_property
    def silent(self) -> set[Block]:
        """The tensors whose gradient is exactly zero, or zero but for its rounding.

        A bias before a batch norm has such a gradient. A faint one, unlike it, scales with the
        upstream gradient.
        """
        strengths, eps = self.strengths, self.problem.precision.eps
        scale = max(*strengths.values(), peak(self.opening))
        least = max(limits.rounding_of_a_run(eps), limits.FAINT) * scale
        faint = [block for block, strength in strengths.items() if 0 < strength <= least]
        silent = {block for block, strength in strengths.items() if not strength}
        if faint:
            change = self._rounded_otherwise() - self.gradient(self.opening)
            unsteady = {b: self._strength(change[b.span], b) / strengths[b] for b in faint}
            silent |= {b for b, share in unsteady.items() if share > limits.ZERO_IF_UNSTEADY}
        return silent

    def _rounded_otherwise(self) -> Array:
        problem = self.problem
        if problem.takes_cotangents:
            return self._vjp(self.opening * limits.OTHER_ROUNDING) / limits.OTHER_ROUNDING
        factor = np.float64(1 + limits.FEW_ULPS * problem.precision.eps)
        return problem.at(problem.x.astype(np.float64) * factor).vjp(self.opening)

    @property
    def underflow(self) -> float:
        return underflow(np.float32 if self.problem.precision.eps >= EPS32 else np.float64)


def _key(cotangent: Array) -> tuple[Any, ...]:
    return cotangent.dtype, hash(cotangent.tobytes())
