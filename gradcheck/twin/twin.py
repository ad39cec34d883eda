"""The twin: a recorded function and its derivative, replayed in float64.

Finite differences need about twice the digits that they are to resolve, and float32 or 16 bits do
not have them. The twin does. Its values drift from the real run's, but it is exactly consistent
with itself. So if its rules are right, its gradient equals its own central difference, whatever
type the real function runs in.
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
from gradcheck.twin.ledger import absorbed_slope
from gradcheck.twin.op_by_op import OpByOpRun
from gradcheck.twin.perturbed import PerturbedRun
from gradcheck.twin.primals import Plan, Primals
from gradcheck.twin.real import RealProblem, conformed, without
from gradcheck.twin.rounding import ConstantNoise, RoundingNoise
from gradcheck.twin.wide_program import WideProgram

Apply = Callable[[Op, list[Tensor]], Sequence[Tensor]]


class Twin:
    """A recorded program at one point, as a `Problem` for the judge.

    Its forward pass has already run, and the results are in `primals`. A VJP runs only the recorded
    backward ops on them, and finite differences run only the forward ops.
    """

    def __init__(self, wide: WideProgram, real: RealProblem, safe_move: float) -> None:
        self.wide, self._real, self.safe_move = wide, real, safe_move
        self._kernels, self._program = wide.kernels, wide.program
        self.forward_mode, self.takes_cotangents = real.forward_mode, real.takes_cotangents
        self.backward_draws_anew = real.backward_draws_anew
        self.plan = Plan(wide, real.inputs, real.outputs, real.masked, real.x)
        self.inputs, self.outputs = real.inputs, self.plan.outputs
        self.x, self.scales = real.x, real.scales
        self.primals: Primals | None = Primals(self.plan, self.x)  # None outside the domain
        # The derivative that was computed to try the twin out, until the judge takes it over.
        self.first_derivative: Array | None = None
        self._run_class = PerturbedRun
        opaque = [wide.eps_of(op) for op in wide.live if op in wide.opaque]
        rounded = [self._program.values[k].eps / 2 for k in wide.rounded_constants]
        constants = max([min(self._program.eps, EPS32), *rounded])
        self.precision = Precision(max([EPS64, *opaque]), constants)
        custom = (
            op.has(Trait.CUSTOM_RULE) or op.kind == Kind.RULE for op in walk(wide.program.body)
        )
        self.has_custom_rules = any(custom) or not self.takes_cotangents

    @property
    def y(self) -> Array:
        return self.primals.y if self.primals else np.full(self.outputs.size, np.nan)

    @cached_property
    def function(self) -> Function:
        if self.primals is None:
            return RealFunction(lambda _: self.y, self.x, self.y, self.outputs, EPS64)
        return self.perturbed_run()

    def perturbed_run(self) -> PerturbedRun:
        assert self.primals is not None
        return self._run_class(self.primals)

    def op_by_op(self) -> Twin:
        """The same twin, with each op differenced at a step size of its own."""
        other = self._copy()
        other._run_class = OpByOpRun
        return other

    def in_own_types(self) -> Twin:
        """The recorded ops without widening, which repeat the recorded run at any point."""
        own = WideProgram(self._program, self._kernels, self.wide.given, Width.OWN)
        return Twin(own, self._real, self.safe_move)

    def at(self, x: Array) -> Twin:
        moved = self._copy()
        moved.x = x
        moved.scales = Scales(self.inputs, x.astype(self.x.dtype))
        try:
            moved.primals = Primals(self.plan, x)
        except self._kernels.cannot_run:
            moved.primals = None
        return moved

    def _copy(self) -> Twin:
        other = copy.copy(self)
        vars(other).pop("function", None)
        other.first_derivative = None
        return other

    def vectors(self, vector: Array) -> dict[int, Tensor]:
        """A flat cotangent, or in forward mode a flat tangent, as the program's values."""
        if self.forward_mode:
            arrays = self.plan.inputs.unpack(vector)
        else:
            arrays = self.outputs.unpack(without(vector, self.plan.masked))
        tensors = zip(self._program.vectors, map(self._kernels.tensor, arrays), strict=True)
        return {k: self.wide.cast(tensor, k, self.wide.width) for k, tensor in tensors}

    def derivative(self, vector: Array) -> Array:
        """The VJP or the JVP that is under test."""
        return self._derivative(vector, self.plan.derivative, self.wide.run)

    jvp = derivative

    def vjp(self, cotangent: Array) -> Array:
        if not self.forward_mode:
            return self.derivative(cotangent)
        built_in = self.built_in_vjp(cotangent)  # no backward pass was recorded
        return np.full(self.inputs.size, np.nan) if built_in is None else built_in

    def _derivative(self, vector: Array, interpreter: Interpreter, apply: Apply) -> Array:
        layout = self.outputs if self.forward_mode else self.plan.inputs
        if (primals := self.primals) is None:
            return np.full(layout.size, np.nan)
        given = self.vectors(vector)
        counting.count_runs()
        try:
            found = interpreter.run(lambda k: given[k] if k in given else primals.value(k), apply)
        except self._kernels.cannot_run:
            return np.full(layout.size, np.nan)
        numbers = [
            k if k is None else self._kernels.numbers(self.wide.cast(found[k], k, Width.DOUBLE))
            for k in self._program.derivatives
        ]
        flat = conformed(numbers, layout)
        return without(flat, self.plan.masked) if self.forward_mode else flat

    def built_in_vjp(self, cotangent: Array) -> Array | None:
        """Differentiates the forward ops with the framework's own rules, and passes over stops."""
        if (primals := self.primals) is None:
            return None
        leaves = {k: at for k, at in self._program.leaves.items() if k in self.plan.forward.needs}

        def apply(op: Op, inputs: list[Tensor]) -> Sequence[Tensor]:
            return inputs if op.has(Trait.STOPS) else self.wide.run(op, inputs)

        def forward(*sources: Tensor) -> list[Tensor]:
            given = dict(zip(leaves, sources, strict=True))
            found = self.plan.forward.run(
                lambda k: given[k] if k in given else primals.value(k), apply
            )
            return [found[k] for k in self._program.outputs]

        total = np.zeros(self.inputs.size)
        if not leaves:
            return total
        arrays = self.outputs.unpack(without(cotangent, self.plan.masked))
        counting.count_runs()
        try:
            sources, cotangents = map(primals.value, leaves), map(self._kernels.tensor, arrays)
            found = self._kernels.vjp(forward, list(sources), list(cotangents))
            for position, gradient in zip(leaves.values(), found, strict=True):
                if gradient is not None:
                    part = np.ravel(self._kernels.numbers(gradient)).view(np.float64)
                    total[self.inputs.blocks[position].span] += part
        except self._kernels.cannot_run:  # an op has no built-in rule
            return None
        return total

    def rounding_estimate(self, cotangent: Array, tangent: Array, step_size: float) -> float:
        """Adds up three ways in which rounding can part the analytic slope from a difference.

        The slope varies when every value is an ulp or two off. The forward pass loses a change that
        is too small for some value to show. And a rule's 16-bit constants may be rounded. Every run
        here is disturbed, so a fault that shows at exactly this point is not taken for rounding.
        """
        vector, weights = (tangent, cotangent) if self.forward_mode else (cotangent, tangent)
        derivatives = [k for k in self._program.derivatives if k is not None]
        rng, choices = np.random.default_rng(0), self._choices()
        live, every = (Interpreter(ops, derivatives) for ops in (self.wide.live, self._program.ops))

        def slope(interpreter: Interpreter, apply: Apply) -> float:
            disturbed = self._derivative(vector, interpreter, apply)
            return sparse_dot(weights, np.nan_to_num(disturbed, posinf=0, neginf=0))

        def rounded_anew(leaf_ulps: float = 0.0) -> float:
            return slope(live, RoundingNoise(self.wide, rng, leaf_ulps, choices))

        runs = limits.ROUNDING_RUNS_COSTLY if self.plan.costly else limits.ROUNDING_RUNS
        found = [rounded_anew() for _ in range(runs)]
        # Those runs keep equal values equal, though real rounding may not. So the leaves also move
        # apart, by many ulps, and the effect is scaled down. That makes a crossed kink negligible.
        far = max(abs(rounded_anew(limits.BESIDE_A_KINK) - found[0]) for _ in range(runs // 2))
        estimate = limits.NOISE_MARGIN * (float(np.ptp(found)) + far / limits.BESIDE_A_KINK)
        if step_size and self.primals:
            estimate += 2 * absorbed_slope(self.perturbed_run(), cotangent, tangent, step_size)
        if self.wide.constants_of_rules:  # these are as far off as they can be, so need no margin
            slopes = (slope(every, ConstantNoise(self.wide, rng)) for _ in range(runs))
            estimate += max(abs(other - found[0]) for other in slopes)
        return estimate

    def _choices(self) -> dict[int, Tensor]:
        """The flags and indices that the forward pass computes at this point."""
        wide = self.wide
        made = (k for op in wide.live for k in op.outputs if k not in wide.derivative_values)
        wanted = [k for k in made if self._program.values[k].is_choice]
        if self.primals is None or not wanted:
            return {}
        counting.count_runs()
        return Interpreter(wide.live, wanted).run(self.primals.value, wide.run)

    def faintest_activation(self) -> float:
        """The smallest peak among the results of matmuls and convolutions, apart from zero."""
        peaks = list[float]()

        def apply(op: Op, inputs: list[Tensor]) -> Sequence[Tensor]:
            found = self.wide.run(op, inputs)
            if op.has(Trait.CONTRACTS):
                peaks.extend(peak(self._kernels.numbers(tensor)) for tensor in found)
            return found

        if self.primals is not None:
            counting.count_runs()
            self.plan.forward.run(self.primals.value, apply)
        return min(filter(None, peaks), default=np.inf)
