"""Runs a twin with every value off by a last place or two, to see what its rounding can do."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import EPS64, Array
from gradcheck.program.program import Op, Tensor, Trait
from gradcheck.twin.wide_program import WideProgram


class RoundingNoise:
    """Runs a step, and moves its results. Equal activations stay equal, so that no tie breaks."""

    def __init__(
        self, wide: WideProgram, rng: np.random.Generator, apart: float, choices: dict[int, Tensor]
    ) -> None:
        """Unless `apart` is 0, each entry of a leaf moves on its own, by that many last places.

        `choices` are held: a change of side is no rounding.
        """
        self._places, self._choices = apart, choices
        self._wide_program, self._rng, self._forward = wide, rng, set(wide.program.forward)
        self._salt = np.uint64(rng.integers(1 << 62) | 1)

    def __call__(self, op: Op, inputs: list[Tensor]) -> Sequence[Tensor]:
        wide = self._wide_program
        eps = wide.eps_of(op)
        for j, k in enumerate(op.inputs):
            if k in wide.program.leaves:
                own = np.random.default_rng([int(self._salt), k]) if self._places else None
                inputs[j] = self._nudged(inputs[j], k, EPS64 * (self._places or 1), own)
            if op in wide.opaque and op not in self._forward:  # so that it rounds anew
                inputs[j] = self._nudged(inputs[j], k, eps, self._apart(k))
        made = zip(op.outputs, wide.run(op, inputs), strict=True)
        found = [self._choices.get(k, tensor) for k, tensor in made]
        if op.has(Trait.EXACT | Trait.CASTS):
            return found
        return [
            t if j and self._is_a_mask(t, k) else self._nudged(t, k, eps, self._apart(k))
            for j, (t, k) in enumerate(zip(found, op.outputs, strict=True))
        ]

    def _is_a_mask(self, tensor: Tensor, value: int) -> bool:
        """A kernel may save flags for its backward pass as floats, beside its result."""
        is_float = bool(self._wide_program.program.values[value].eps)
        return is_float and bool(np.isin(self._wide_program.kernels.numbers(tensor), (0, 1)).all())

    def _apart(self, value: int) -> np.random.Generator | None:
        return self._rng if value in self._wide_program.derivative_values else None

    def _nudged(
        self, tensor: Tensor, value: int, eps: float, rng: np.random.Generator | None
    ) -> Tensor:
        if not self._wide_program.program.values[value].eps:
            return tensor
        numbers = self._wide_program.kernels.numbers(tensor)
        parts = np.ravel(numbers).view(np.float64)
        if rng is None:  # a hash of the leading digits, which a recomputation shares
            choices: Array = (parts.view(np.uint64) >> np.uint64(8)) * self._salt >> np.uint64(62)
        else:
            choices = rng.integers(4, size=parts.size)
        moved = parts * (1 + eps * np.array(limits.RESULT_NUDGES)[choices])
        return self._wide_program.kernels.tensor(moved.view(numbers.dtype).reshape(numbers.shape))


class ConstantNoise:
    """Runs a step with each constant of a rule as far off as 16 bits may have put it."""

    def __init__(self, wide: WideProgram, rng: np.random.Generator) -> None:
        self._run, self._moved, kernels = wide.run, {}, wide.kernels
        for k in sorted(wide.constants_of_rules):
            numbers = kernels.numbers(wide.constant(k))
            share = wide.program.values[k].eps / 2 * rng.choice([-1, 1], numbers.shape)
            self._moved[k] = kernels.tensor(np.asarray(numbers * (1 + share)))

    def __call__(self, op: Op, inputs: list[Tensor]) -> Sequence[Tensor]:
        return self._run(op, list(map(self._moved.get, op.inputs, inputs)))
