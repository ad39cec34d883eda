"""Arithmetic on the gradients of several weights, and the one rule for comparing two."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import Array, distance, dot, finite, norm
from gradcheck.observing.events import Weight
from gradcheck.results.result import Finding

Gradient = dict[Weight, Array]  # each one flat and real. A weight that is missing has zeros


def flat(array: Array) -> Array:
    array = np.ascontiguousarray(array).reshape(-1)
    if array.dtype.kind == "c":
        return array.view(array.real.dtype)
    return array if array.dtype.itemsize >= 4 else array.astype(np.float32)


def flattened(arrays: Mapping[Weight, Array | None]) -> Gradient:
    return {weight: flat(array) for weight, array in arrays.items() if array is not None}


def scaled(gradient: Gradient, factor: float) -> Gradient:
    return gradient if factor == 1 else {w: part * float(factor) for w, part in gradient.items()}


def added(one: Gradient, other: Gradient) -> Gradient:
    return {**one, **{w: one[w] + part if w in one else part for w, part in other.items()}}


def length(gradient: Gradient) -> float:
    return math.hypot(*(norm(finite(part)) for part in gradient.values()))


def factor_between(actual: Gradient, expected: Gradient) -> float:
    """The one that brings `expected` nearest to `actual`."""
    shared = [(finite(actual[w]), finite(part)) for w, part in expected.items() if w in actual]
    size = sum(dot(part, part) for _, part in shared)
    return sum(dot(*pair) for pair in shared) / size if size else 0.0


@dataclass(frozen=True)
class Mistake:
    """One way to go wrong, with the gradient that it would give."""

    cause: str
    explanation: str
    gradient: Gradient


@dataclass
class Comparison:
    """Of one gradient with those that it might be, tensor by tensor.

    Both sides come from autodiff on the same ops, so they differ by little more than the order of
    their sums. No difference is taken here: the slopes are judged elsewhere, and in float64.
    """

    actual: Gradient
    eps: float  # of the weights
    inner_eps: Callable[[], float]  # is asked only if that is too strict, as it costs a run
    terms: dict[Weight, float] = field(default_factory=dict)  # the sizes of what has been summed
    slack: dict[Weight, float] = field(default_factory=dict)  # what else `actual` may be off by

    @cached_property
    def _widest_eps(self) -> float:
        return max(self.eps, self.inner_eps())

    @cached_property
    def _typical_entry(self) -> float:
        return length(self.actual) / math.sqrt(sum(p.size for p in self.actual.values()) or 1)

    def _gap(self, weight: Weight, expected: Array | None, eps: float) -> tuple[float, float]:
        """And its bound. A gradient that is all rounding is measured by those of the others."""
        actual = self.actual[weight]
        expected = np.zeros_like(actual) if expected is None else expected
        gap = distance(actual, expected)
        if not math.isfinite(gap):
            return math.inf, 0.0
        size = max(norm(expected), norm(actual), self.terms.get(weight, 0.0))
        share = max(limits.allowance(eps), limits.rounding_of_a_run(eps))
        noise = limits.rounding_of_a_sum(eps) * self._typical_entry * math.sqrt(actual.size)
        return gap, share * size + noise + self.slack.get(weight, 0.0)

    def _beyond(self, expected: Gradient, weights: Iterable[Weight], eps: float) -> list[Weight]:
        gaps = ((weight, self._gap(weight, expected.get(weight), eps)) for weight in weights)
        return [weight for weight, (gap, bound) in gaps if gap > bound]

    def wrong(self, expected: Gradient) -> list[Weight]:
        wrong = self._beyond(expected, self.actual, self.eps)
        return self._beyond(expected, wrong, self._widest_eps) if wrong else []

    def fits(self, expected: Gradient) -> bool:
        return not self.wrong(expected)

    def first_fit(self, mistakes: Iterable[Mistake]) -> Mistake | None:
        return next((mistake for mistake in mistakes if self.fits(mistake.gradient)), None)

    def findings(
        self,
        expected: Gradient,
        cause: str,
        explanation: str,
        labels: tuple[str, str],
        weights: Iterable[Weight] | None = None,
    ) -> list[Finding]:
        """For the tensors that are wrong, or else for these."""
        chosen = self.wrong(expected) if weights is None else weights
        return [self._finding(w, expected.get(w), cause, explanation, labels) for w in chosen]

    def _finding(
        self, weight: Weight, expected: Array | None, cause: str, why: str, labels: tuple[str, str]
    ) -> Finding:
        actual, shape = self.actual[weight], tuple(weight.variable.shape)
        gap, bound = self._gap(weight, expected, self._widest_eps)
        expected = np.zeros_like(actual) if expected is None else expected
        gaps = np.nan_to_num(np.abs(actual - expected), nan=np.inf)
        worst, width = int(gaps.argmax()), actual.size // math.prod(shape)
        size = max(norm(finite(expected)), norm(finite(actual))) or 1.0
        beyond = gaps.reshape(-1, width).max(1) >= min(
            bound / math.sqrt(actual.size), gaps[worst] / 2
        )
        return Finding(
            input=weight.name,
            input_index=tuple(map(int, np.unravel_index(worst // width, shape))),
            input_part=("real", "imag")[worst % 2] if width == 2 else "",
            analytic=float(actual[worst]),
            numeric=float(expected[worst]),
            cause=cause,
            explanation=why,
            kind="weight",
            shape=shape,
            wrong=int(beyond.sum()),
            error=gap / size,
            tolerance=min(bound, gap / 2) / size if math.isfinite(gap) else 0.0,
            labels=labels,
        )
