"""A recorded function and its derivative, run in float64, as a Problem.

The twin drifts from the real run, but it is exactly consistent with itself. So if its rules are
right, its gradient equals its own central difference, whatever type the function runs in.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from gradcheck import counting
from gradcheck.judge.problem import Precision
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.directions import Scales
from gradcheck.numerics.function import Function, RealFunction
from gradcheck.numerics.layout import EPS32, EPS64, Array, peak, sparse_dot
from gradcheck.program.interpreter import Interpreter
from gradcheck.program.kernels import Width
from gradcheck.program.program import Kind, Op, Tensor, Trait, walk
from gradcheck.twin.ledger import absorbed
from gradcheck.twin.perturbed import OpByOpRun, PerturbedRun
from gradcheck.twin.primals import Plan, Primals
from gradcheck.twin.real import RealProblem, conformed, without
from gradcheck.twin.rounding import ConstantNoise, RoundingNoise
from gradcheck.twin.wide_program import WideProgram


class Twin:
    def __init__(self, wide: WideProgram, real: RealProblem, safe_move: float) -> None:
        self.wide, self.safe_move, self.forward_mode = wide, safe_move, real.forward_mode
        self._kernels, self._program = wide.kernels, wide.program
        self.inputs, self.takes_cotangents = real.inputs, real.takes_cotangents
        self.plan = Plan(wide, real.inputs, real.outputs, real.masked, real.x)
        self.outputs, self.x, self.scales = self.plan.outputs, real.x, real.scales
        self.primals: Primals | None = Primals(self.plan, self.x)
        self.backward_draws_anew, self._op_by_op = real.backward_draws_anew, False
        sealed = [wide.eps_of(op) for op in wide.live if op in wide.opaque]
        rounded = [self._program.values[k].eps / 2 for k in wide.rounded_constants]
        constants = max([min(self._program.eps, EPS32), *rounded])
        self.precision = Precision(max([EPS64, *sealed]), constants)
        own = (s.has(Trait.CUSTOM_RULE) or s.kind == Kind.RULE for s in walk(self._program.body))
        self.has_custom_rules = any(own) or not self.takes_cotangents

    @property
    def y(self) -> Array:
        return self.primals.y if self.primals else np.full(self.outputs.size, np.nan)

    @cached_property
    def function(self) -> Function:
        if self.primals is None:
            return RealFunction(lambda _: self.y, self.x, self.y, self.outputs, EPS64)
        return self.moving

    @property
    def moving(self) -> PerturbedRun:
        assert self.primals is not None
        return (OpByOpRun if self._op_by_op else PerturbedRun)(self.primals)

    def faintest_activation(self) -> float:
        """Of the matmuls and convolutions that give more than zeros, the least peak."""
        primals, peaks = self.primals, list[float]()

        def noted(op: Op, inputs: list[Tensor]) -> Sequence[Tensor]:
            found = self.wide.run(op, inputs)
            peaks.extend(peak(self._kernels.numbers(t)) for t in found if op.has(Trait.CONTRACTS))
            return found

        if primals is not None:
            counting.count_runs()
            self.plan.forward.run(primals.value, noted)
        return min(filter(None, peaks), default=np.inf)

    def _copy(self) -> Twin:
        other = copy.copy(self)
        vars(other).pop("function", None)
        return other

    def op_by_op(self) -> Twin:
        """The same, with each step differenced at its own scale."""
        other = self._copy()
        other._op_by_op = True
        return other

    def at(self, x: Array) -> Twin:
        moved = self._copy()
        moved.x = x
        moved.scales = Scales(self.inputs, x.astype(self.x.dtype))
        try:
            moved.primals = Primals(self.plan, x)
        except self._kernels.cannot_run:
            moved.primals = None
        return moved

    def vectors(self, vector: Array) -> dict[int, Tensor]:
        if self.forward_mode:
            arrays = self.plan.inputs.unpack(vector)
        else:
            arrays = self.outputs.unpack(without(vector, self.plan.masked))
        tensors = zip(self._program.vectors, map(self._kernels.tensor, arrays), strict=True)
        return {k: self.wide.cast(tensor, k, self.wide.width) for k, tensor in tensors}

    def _derive(
        self,
        vector: Array,
        interpreter: Interpreter,
        apply: Callable[[Op, list[Tensor]], Sequence[Tensor]],
    ) -> Array:
        layout, vectors = (
            self.outputs if self.forward_mode else self.plan.inputs,
            self.vectors(vector),
        )
        if (primals := self.primals) is None:
            return np.full(layout.size, np.nan)
        counting.count_runs()
        try:
            found = interpreter.run(
                lambda k: vectors[k] if k in vectors else primals.value(k), apply
            )
        except self._kernels.cannot_run:
            return np.full(layout.size, np.nan)
        numbers = [
            k if k is None else self._kernels.numbers(self.wide.cast(found[k], k, Width.DOUBLE))
            for k in self._program.derivatives
        ]
        flat = conformed(numbers, layout)
        return without(flat, self.plan.masked) if self.forward_mode else flat

    def derivative(self, vector: Array) -> Array:
        """The pull or the push that is under test."""
        return self._derive(vector, self.plan.derivative, self.wide.run)

    jvp = derivative

    def vjp(self, cotangent: Array) -> Array:
        if not self.forward_mode:
            return self.derivative(cotangent)
        opinion = self.built_in_vjp(cotangent)
        return np.full(self.inputs.size, np.nan) if opinion is None else opinion

    def built_in_vjp(self, cotangent: Array) -> Array | None:
        """The framework's own rules for the recorded ops, and no other rule or stop."""
        if (primals := self.primals) is None:
            return None
        leaves = {k: at for k, at in self._program.leaves.items() if k in self.plan.forward.needs}

        def opened(op: Op, inputs: list[Tensor]) -> Sequence[Tensor]:
            return inputs if op.has(Trait.STOPS) else self.wide.run(op, inputs)

        def forward(*sources: Tensor) -> list[Tensor]:
            given = dict(zip(leaves, sources, strict=True))
            found = self.plan.forward.run(
                lambda k: given[k] if k in given else primals.value(k), opened
            )
            return [found[k] for k in self._program.outputs]

        cotangents = map(
            self._kernels.tensor, self.outputs.unpack(without(cotangent, self.plan.masked))
        )
        total = np.zeros(self.inputs.size)
        counting.count_runs()
        try:
            found = (
                self._kernels.vjp(forward, list(map(primals.value, leaves)), list(cotangents))
                if leaves
                else []
            )
            for position, gradient in zip(leaves.values(), found, strict=True):
                if gradient is not None:
                    part = np.ravel(self._kernels.numbers(gradient)).view(np.float64)
                    total[self.inputs.blocks[position].span] += part
        except self._kernels.cannot_run:  # an op has no rule of its own
            return None
        return total

    def rounding_estimate(self, cotangent: Array, vector: Array, step_size: float) -> float:
        """How the derivative varies when every value is off by a last place or two, and how much
        of the slope the forward pass absorbs.

        The run as it stands is not among those, so a fault at that very point is no doubt.
        """
        given, weights = (vector, cotangent) if self.forward_mode else (cotangent, vector)
        derivatives = [k for k in self._program.derivatives if k is not None]
        rng, choices = np.random.default_rng(0), self._choices()
        live, every = (Interpreter(ops, derivatives) for ops in (self.wide.live, self._program.ops))

        def slope(interpreter: Interpreter, apply: RoundingNoise | ConstantNoise) -> float:
            nudged = self._derive(given, interpreter, apply)
            return sparse_dot(weights, np.nan_to_num(nudged, posinf=0, neginf=0))

        def claim(apart: float) -> float:
            return slope(live, RoundingNoise(self.wide, rng, apart, choices))

        runs = limits.ROUNDING_RUNS_COSTLY if self.plan.costly else limits.ROUNDING_RUNS
        found = [claim(0.0) for _ in range(runs)]
        # Equal inputs round apart too. A change of side would pass for that, unless it is far
        # too small for a move of many last places.
        far = max(abs(claim(limits.BESIDE_A_KINK) - found[0]) for _ in range(runs // 2))
        spread = float(np.ptp(found)) + far / limits.BESIDE_A_KINK
        lost = (
            absorbed(self.moving, cotangent, vector, step_size)
            if step_size and self.primals
            else 0.0
        )
        # These moves are as large as they can be, and so need no margin.
        count = runs if self.wide.constants_of_rules else 0
        others = (ConstantNoise(self.wide, rng) for _ in range(count))
        moves = (abs(slope(every, other) - found[0]) for other in others)
        return limits.NOISE_MARGIN * spread + 2 * lost + max(moves, default=0.0)

    def _choices(self) -> dict[int, Tensor]:
        """The flags and indices that the inputs lead to, as they stand."""
        if (primals := self.primals) is None:
            return {}
        made = (
            k for op in self.wide.live for k in op.outputs if k not in self.wide.derivative_values
        )
        wanted = [k for k in made if self._program.values[k].is_choice]
        if wanted:
            counting.count_runs()
        return Interpreter(self.wide.live, wanted).run(primals.value, self.wide.run)
