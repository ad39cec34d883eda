"""Two ways to run a twin's ops with small errors put in, to see how much its derivative moves.

`Twin.rounding_estimate` uses both. Each is an `apply` function for the interpreter.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradcheck import counting
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import EPS64, Array
from gradcheck.program.interpreter import Interpreter
from gradcheck.program.program import Op, Tensor, Trait
from gradcheck.twin.primals import Plan, Primals
from gradcheck.twin.wide_program import WideProgram


class Sides(NamedTuple):
    """What decides on which side of each kink a point lies."""

    choices: dict[int, Tensor]  # flags and indices
    # Flags on the entries in which terms cancel exactly, as in 4t - 2 at 0.5. A kernel behind them
    # may take a sign, and no flag shows that.
    zeros: dict[int, Array]

    @classmethod
    def at(cls, primals: Primals) -> Sides:
        plan, sides = primals.plan, cls({}, {})
        wide, values = plan.wide, plan.wide.program.values
        made = (k for op in wide.live for k in op.outputs if k not in wide.derivative_values)
        rounding = (op for op in wide.program.forward if not op.has(Trait.EXACT | Trait.CASTS))
        wanted = [k for k in made if values[k].is_choice]
        wanted += [k for op in rounding for k in op.outputs if values[k].eps]
        counting.count_runs()
        interpreter = Interpreter(wide.live, wanted, transient=plan.transient)
        for k, tensor in interpreter.stream(primals.value, wide.run):
            if values[k].is_choice:
                sides.choices[k] = tensor
            elif (zeros := wide.kernels.numbers(tensor) == 0).any():
                sides.zeros[k] = zeros
        return sides


class RoundingNoise:
    """Runs an op, and moves each of its results by an ulp or two, as another kernel might.

    In the forward pass, equal numbers get equal moves, so that no tie is broken. In the derivative
    each number moves on its own.
    """

    def __init__(
        self,
        plan: Plan,
        rng: np.random.Generator,
        leaf_ulps: float,
        sides: Sides,
    ) -> None:
        """If `leaf_ulps` is not 0, each entry of a leaf moves on its own, by that many ulps.

        The `sides` stay as they are, since crossing a kink is not rounding.
        """
        self._wide, self._rng, self._leaf_ulps, self._sides = plan.wide, rng, leaf_ulps, sides
        program = plan.wide.program
        self._forward = set(program.forward)
        # A large leaf reaches most ops as a view, which is not computed in this run.
        self._leaves = program.leaves.keys() | plan.transient.keys() & program.varying
        self._salt = np.uint64(rng.integers(1 << 62) | 1)

    def __call__(self, op: Op, inputs: list[Tensor]) -> Sequence[Tensor]:
        wide, eps = self._wide, self._wide.eps_of(op)
        for j, k in enumerate(op.inputs):
            if k in self._leaves:
                # The seed follows from the leaf, so that every op that reads it sees the same.
                own = np.random.default_rng([int(self._salt), k]) if self._leaf_ulps else None
                inputs[j] = self._moved(inputs[j], k, EPS64 * (self._leaf_ulps or 1), own)
            if op in wide.opaque and op not in self._forward:  # its own type must see the move
                inputs[j] = self._moved(inputs[j], k, eps, self._rng_for(k))
        made = zip(op.outputs, wide.run(op, inputs), strict=True)
        found = [self._on_its_side(k, tensor) for k, tensor in made]
        if op.has(Trait.EXACT | Trait.CASTS):
            return found
        return [
            t if j and self._is_a_mask(t, k) else self._moved(t, k, eps, self._rng_for(k))
            for j, (t, k) in enumerate(zip(found, op.outputs, strict=True))
        ]

    def _on_its_side(self, value: int, tensor: Tensor) -> Tensor:
        # The effect of many ulps is scaled down afterwards, and so is that of a kink they cross.
        if self._leaf_ulps or (zeros := self._sides.zeros.get(value)) is None:
            return self._sides.choices.get(value, tensor)
        numbers = self._wide.kernels.numbers(tensor)
        return self._wide.kernels.tensor(np.where(zeros, 0, numbers))

    def _is_a_mask(self, tensor: Tensor, value: int) -> bool:
        """A kernel may save flags for its backward pass as floats, beside its first result."""
        is_float = bool(self._wide.program.values[value].eps)
        return is_float and bool(np.isin(self._wide.kernels.numbers(tensor), (0, 1)).all())

    def _rng_for(self, value: int) -> np.random.Generator | None:
        return self._rng if value in self._wide.derivative_values else None

    def _moved(
        self, tensor: Tensor, value: int, eps: float, rng: np.random.Generator | None
    ) -> Tensor:
        """With no `rng`, a hash of each number's leading digits picks its move."""
        if not self._wide.program.values[value].eps:
            return tensor
        numbers = self._wide.kernels.numbers(tensor)
        parts = np.ravel(numbers).view(np.float64)
        if rng is None:
            picks: Array = (parts.view(np.uint64) >> np.uint64(8)) * self._salt >> np.uint64(62)
        else:
            picks = rng.integers(4, size=parts.size)
        moved = parts * (1 + eps * np.array(limits.RESULT_NUDGES)[picks])
        return self._wide.kernels.tensor(moved.view(numbers.dtype).reshape(numbers.shape))


class ConstantNoise:
    """Runs an op with each 16-bit constant of a rule half an ulp off, as rounding may leave it."""

    def __init__(self, wide: WideProgram, rng: np.random.Generator) -> None:
        self._run, self._moved, kernels = wide.run, {}, wide.kernels
        for k in sorted(wide.constants_of_rules):
            numbers = kernels.numbers(wide.constant(k))
            share = wide.program.values[k].eps / 2 * rng.choice([-1, 1], numbers.shape)
            self._moved[k] = kernels.tensor(np.asarray(numbers * (1 + share)))

    def __call__(self, op: Op, inputs: list[Tensor]) -> Sequence[Tensor]:
        return self._run(op, list(map(self._moved.get, op.inputs, inputs)))
