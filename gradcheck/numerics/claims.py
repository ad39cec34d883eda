"""What autodiff says, and how much of that is its own rounding."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.directions import Scales, signed_weights
from gradcheck.numerics.layout import EPS32, Array, Block, dot, norm, peak, sparse_dot, underflow
from gradcheck.numerics.problem import Problem

_REMEMBERED = 3  # gradients of a large input; of a small one, as many as fit into LARGEST_KEPT


class Claims:
    def __init__(
        self,
        problem: Problem,
        scales: Scales,
        opening: tuple[Array, Array | None],
        pull: Callable[[Array], Array] | None = None,
        push: Callable[[Array], Array] | None = None,
    ) -> None:
        """`opening` is a dense upstream gradient, with its guide if that is known already.

        `pull` or `push` is another derivative at the user's point, in place of the problem's own.
        """
        self.problem, self.scales, (self.opening, self._guide) = problem, scales, opening
        self.forward_mode, self._other_pull = problem.forward_mode and pull is None, pull
        self._push = push or (lambda tangent: problem.push(tangent, problem.x))
        self._latest: dict[tuple[Any, ...], Array] = {}
        size = max(problem.inputs.size, problem.outputs.size, limits.OP_OVERHEAD)
        self._room = max(_REMEMBERED, limits.LARGEST_KEPT // size)
        if self._guide is not None and self._room > _REMEMBERED:
            self._latest[_key(self.opening, None)] = self._guide

    def gradient(self, upstream: Array, x: Array | None = None) -> Array:
        """The gradient under test; in forward mode, only a guide."""
        if (key := _key(upstream, x)) not in self._latest:
            if len(self._latest) >= self._room:
                del self._latest[next(iter(self._latest))]
            if x is None and (self._other_pull or self.forward_mode):
                self._latest[key] = (self._other_pull or self.problem.guide)(upstream)
            else:
                self._latest[key] = self.problem.pull(upstream, self.problem.x if x is None else x)
        return self._latest[key]

    def slope(self, upstream: Array, vector: Array, x: Array | None = None) -> float:
        """Of the weighted outputs along `vector`, at `x` or at the user's point."""
        if self.forward_mode:
            pushed = self._push(vector) if x is None else self.problem.push(vector, x)
            return sparse_dot(upstream, pushed)
        return sparse_dot(vector, self.gradient(upstream, x))

    def entries(self, upstream: Array, entries: Sequence[int]) -> Array:
        if not self.forward_mode:
            return self.gradient(upstream)[list(entries)].astype(np.float64)
        return np.array([self.slope(upstream, self.problem.inputs.one_hot(k)) for k in entries])

    @cached_property
    def jacobian(self) -> Array:
        problem = self.problem
        if self.forward_mode:
            tangents = map(problem.inputs.one_hot, range(problem.inputs.size))
            return np.array(list(map(self._push, tangents)), np.float64).T
        rows = map(problem.outputs.one_hot, range(problem.outputs.size))
        return np.array([self.gradient(u) for u in rows], np.float64)

    def upstreams(self, rng: np.random.Generator, weights: Array) -> tuple[Array, Array]:
        """A small and a large upstream gradient of opposite signs, which round differently."""
        outputs, sizes = self.problem.outputs, (limits.SMALL_UPSTREAM, limits.LARGE_UPSTREAM)
        if limits.is_half(self.problem.eps):
            sizes = (peak(self.opening),) * 2
        # Their sizes are drawn apart, so that errors which cancel under one show under the other.
        small, large = (weights * signed_weights(rng, weights.size, bits=7) for _ in sizes)
        large = np.copysign(large, -small) * (sizes[1] * limits.OTHER_ROUNDING)
        return outputs.rounded(small * sizes[0]), outputs.rounded(large)

    @cached_property
    def _strength_and_noise(self) -> dict[Block, tuple[float, float]]:
        pull = self._other_pull or self.problem.guide
        first = pull(self.opening) if self._guide is None else self._guide
        second, self._guide = pull(self.opening * limits.OTHER_ROUNDING), None
        found = {}
        for block, scale in self.scales.of.items():
            units = scale.units() * ~scale.huge if scale.huge.any() else scale.units()
            one, other = first[block.span], second[block.span] / limits.OTHER_ROUNDING
            found[block] = _finite_norm(one * units), _finite_norm((one - other) * units)
        return found

    def strength(self, block: Block) -> float:
        """How far the outputs move when one tensor moves by its natural scale."""
        return self._strength_and_noise[block][0]

    def noise(self, block: Block) -> float:
        """The share of one tensor's gradient that is rounding."""
        strength, noise = self._strength_and_noise[block]
        return min(noise / strength, 1.0) if strength else float(noise > 0)

    def is_only_noise(self, block: Block) -> bool:
        """As the gradient of a bias before a batch norm is; or else it is exactly zero."""
        return not self.strength(block) or self.noise(block) > limits.ONLY_NOISE

    def usual_rounding(self, upstream: Array, block: Block) -> float:
        """How far any entry of one tensor's gradient may be off."""
        share = limits.places_of_a_sum(self.problem.eps) + limits.NOISE_MARGIN * self.noise(block)
        return share * peak(self.gradient(upstream)[block.span])

    def rounding(self, upstream: Array, vector: Array | None, opened: bool = False) -> Array:
        """How far rounding moves the slope along `vector`, or each entry of the gradient."""
        found = np.zeros(self.problem.inputs.size if vector is None else ())
        for change in self.problem.roundings(upstream, opened):
            change = np.where(np.isfinite(change), change, 0)
            found = np.maximum(found, np.abs(change if vector is None else dot(change, vector)))
        return np.asarray(limits.NOISE_MARGIN * found)

    def scatter(self, upstream: Array, vector: Array) -> float:
        """The same, from outside: how the slope varies among points a few last places away.

        The user's own point is not among them, so a fault at that very point is no scatter.
        """
        problem, found = self.problem, []
        signs = np.sign(signed_weights(np.random.default_rng(0), problem.x.size))
        for places in limits.NUDGES:
            factor = 1 + (limits.OTHER_ROUNDING - 1) * places
            x = problem.x * (1 + signs.astype(problem.x.dtype) * (places * problem.inputs.eps))
            found.append(self.slope(upstream * factor, vector, x) / factor)
        if not np.isfinite(found).all():
            return 0.0
        # A steady trend is the function's own curvature.
        trend = np.polynomial.Polynomial.fit(limits.NUDGES, found, 1)(np.array(limits.NUDGES))
        return limits.NOISE_MARGIN * float(np.ptp(found - trend))

    @property
    def underflow(self) -> float:
        return underflow(np.float32 if self.problem.eps >= EPS32 else np.float64)


def _key(upstream: Array, x: Array | None) -> tuple[Any, ...]:
    return upstream.dtype, upstream.tobytes(), x is None or hash(x.tobytes())


def _finite_norm(values: Array) -> float:
    return size if np.isfinite(size := norm(values)) else norm(values[np.isfinite(values)])
