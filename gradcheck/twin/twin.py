"""The twin: a recorded function and its derivative, replayed in float64.

Finite differences need about twice the digits that they are to resolve, and float32 or 16 bits do
not have them. The twin does. Its values drift from the real run's, but it is exactly consistent
with itself. So if its rules are right, its gradient equals its own central difference, whatever
type the real function runs in.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from gradcheck import counting
from gradcheck.fatal import passing_over
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.function import Function, RealFunction
from gradcheck.numerics.layout import EPS32, EPS64, Array, Block, finite, peak
from gradcheck.numerics.scales import Scales
from gradcheck.numerics.vectors import Parts, Vector, undefined
from gradcheck.program.interpreter import Interpreter
from gradcheck.program.kernels import Width
from gradcheck.program.program import Kind, Op, Tensor, Trait, walk
from gradcheck.twin.built_in_rules import built_in_gradients
from gradcheck.twin.inner_precision import is_closed
from gradcheck.twin.ledger import absorbed_slope
from gradcheck.twin.op_by_op import OpByOpRun
from gradcheck.twin.perturbed import PerturbedRun
from gradcheck.twin.primals import Plan, Primals
from gradcheck.twin.real import RealProblem, conform, without
from gradcheck.twin.rounding import ConstantNoise, RoundingNoise, Sides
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
        self.forward_mode = real.forward_mode
        self.backward_draws_anew = real.backward_draws_anew
        self.plan = Plan(wide, real.inputs, real.outputs, real.masked)
        self.inputs, self.outputs = real.inputs, self.plan.outputs
        self.x, self.scales = real.x, real.scales
        if replaced := wide.replaced_leaves:
            point = [replaced.get(position, array) for position, array in enumerate(real.point)]
            self.x = Vector.of_arrays(real.inputs, point)
            self.scales = Scales(self.x)
        self.primals: Primals | None = Primals(self.plan)  # None outside the domain
        self._shift: Vector | None = None  # from the user's point
        self._run_class = PerturbedRun
        opaque = wide.opaque_eps(wide.live)
        rounded = [self._program.values[k].eps / 2 for k in wide.rounded_constants]
        constants = max([min(self._program.eps, EPS32), *rounded])
        self.precision = replace(real.precision, eps=max([EPS64, *opaque]), constants=constants)
        custom = (
            op.has(Trait.CUSTOM_RULE) or op.kind == Kind.RULE for op in walk(wide.program.body)
        )
        self.has_custom_rules = any(custom)
        closed = (k for op in self._program.forward if is_closed(op) for k in op.inputs)
        self.closed_entries: float = max((self._program.values[k].size for k in closed), default=0)

    @property
    def y(self) -> Array:
        return self.primals.y if self.primals else np.full(self.outputs.size, np.nan)

    @cached_property
    def function(self) -> Function:
        if self.primals is None:
            return RealFunction(lambda _: self.y, self.y, self.outputs, EPS64)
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
        return Twin(self.wide.in_own_types(), self._real, self.safe_move)

    def moved(self, move: Vector) -> Twin:
        moved, dtype = self._copy(), self.inputs.dtype
        moved._shift = move if self._shift is None else self._shift + move
        moved.x = (self.x + move).map(lambda _, part: part.astype(dtype, copy=False))
        moved.scales = Scales(moved.x)
        try:
            moved.primals = Primals(self.plan, moved._shift)
        except self._kernels.cannot_run():
            moved.primals = None
        return moved

    def _copy(self) -> Twin:
        other = copy.copy(self)
        vars(other).pop("function", None)
        return other

    def given(self, vector: Vector) -> Callable[[int], Tensor]:
        """What a derivative reads: the primals, and this cotangent or in forward mode tangent."""
        primals, wide = self.primals, self.wide
        assert primals is not None
        if not self.forward_mode and self.plan.masked.size:
            vector = Vector.split(self.outputs, without(vector.joined(), self.plan.masked))
        layout = self.plan.inputs if self.forward_mode else self.outputs
        blocks = dict(zip(self._program.vectors, layout.blocks, strict=True))

        def lookup(value: int) -> Tensor:
            if (block := blocks.get(value)) is None:
                return primals.value(value)
            return wide.cast(self._kernels.tensor(block.shaped(vector[block])), value, wide.width)

        return lookup

    def backward_values(self, cotangent: Array, wanted: Iterable[int]) -> dict[int, Tensor]:
        """Any values of the recorded backward pass, under this cotangent."""
        wide, given = self.wide, self.given(Vector.split(self.outputs, cotangent))
        assert self.primals is not None
        backward = [op for op in self._program.ops if op.outputs[0] in wide.derivative_values]
        interpreter = Interpreter(backward, wanted)
        counting.count_runs()
        needed = interpreter.needs - wide.derivative_values - self.plan.transient.keys()
        held = self.primals.values(needed)
        return interpreter.run(lambda k: held[k] if k in held else given(k), wide.run)

    def derivative(self, vector: Vector, blocks: Sequence[Block]) -> Parts:
        """Some tensors of the VJP or the JVP that is under test."""
        interpreter = self.plan.derivative(tuple(block.position for block in blocks))
        return self._derivative(vector, blocks, interpreter, self.wide.run)

    def jvp(self, tangent: Vector) -> Array:
        return Vector.of(self.outputs, dict(self.derivative(tangent, self.outputs.blocks))).joined()

    def vjp(self, cotangent: Array, blocks: Sequence[Block]) -> Parts:
        if self.forward_mode:  # no backward pass was recorded
            return self.built_in_vjp(cotangent, blocks)
        return self.derivative(Vector.split(self.outputs, cotangent), blocks)

    def _derivative(
        self, vector: Vector, blocks: Sequence[Block], interpreter: Interpreter, apply: Apply
    ) -> Parts:
        positions: dict[int | None, list[int]] = {}
        for block in blocks:
            positions.setdefault(self._program.derivatives[block.position], []).append(
                block.position
            )

        def tensors() -> Iterator[tuple[int, Tensor | None]]:
            yield from ((position, None) for position in positions.get(None, []))
            for value, tensor in interpreter.stream(self.given(vector), apply):
                tensor = self.wide.cast(tensor, value, Width.DOUBLE)
                yield from ((position, tensor) for position in positions[value])
                del tensor

        return self._as_parts(tensors, blocks, of_outputs=self.forward_mode)

    def built_in_vjp(self, cotangent: Array, blocks: Sequence[Block]) -> Parts:
        def tensors() -> Iterator[tuple[int, Tensor | None]]:
            assert self.primals is not None
            arrays = self.outputs.unpack(without(cotangent, self.plan.masked))
            cotangents = list(map(self._kernels.tensor, arrays))
            return built_in_gradients(self.primals, cotangents, {b.position for b in blocks})

        return self._as_parts(tensors, blocks, of_outputs=False)

    def _as_parts(
        self,
        tensors: Callable[[], Iterator[tuple[int, Tensor | None]]],
        blocks: Sequence[Block],
        of_outputs: bool,
    ) -> Parts:
        """Flattens the tensors of one run. Those that it cannot give are NaN."""
        wide_blocks = (self.outputs if of_outputs else self.plan.inputs).blocks
        left = {block.position: block for block in blocks}
        if self.primals is not None:
            counting.count_runs()
            with passing_over(self._kernels.cannot_run):  # as where an op has no built-in rule
                for position, tensor in tensors():
                    block = wide_blocks[position]
                    array = None if tensor is None else self._kernels.numbers(tensor)
                    part = block.flat(conform(array, block)[0], block.real_dtype)
                    yield (
                        left.pop(position),
                        without(part, self.plan.masked, block) if of_outputs else part,
                    )
                    del tensor, array, part  # the next one needs their room
        yield from undefined(left.values())

    def rounding_estimate(self, cotangent: Array, tangent: Vector, step_size: float) -> float:
        """Adds up three ways in which rounding can part the analytic slope from a difference.

        The slope varies when every value is an ulp or two off. The forward pass loses a change that
        is too small for some value to show. And a rule's 16-bit constants may be rounded. Every run
        here is disturbed, so a fault that shows at exactly this point is not taken for rounding.
        """
        vector, weights = Vector.split(self.outputs, cotangent), tangent
        if self.forward_mode:
            vector, weights = weights, vector
        wanted = self.plan.derivative_values(tuple(block.position for block in weights.blocks))
        rng, transient = np.random.default_rng(0), self.plan.transient
        sides = Sides.at(self.primals) if self.primals else Sides({}, {})
        live, every = (
            Interpreter(ops, wanted, transient=transient)
            for ops in (self.wide.live, self._program.ops)
        )

        def slope(interpreter: Interpreter, apply: Apply) -> float:
            disturbed = self._derivative(vector, weights.blocks, interpreter, apply)
            return weights.dot((block, finite(part)) for block, part in disturbed)

        def rounded_anew(leaf_ulps: float = 0.0) -> float:
            return slope(live, RoundingNoise(self.plan, rng, leaf_ulps, sides))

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
