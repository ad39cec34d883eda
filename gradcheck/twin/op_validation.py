"""Ties a twin to the real run: holds each recorded step to what float64 gives from its inputs.

A step that computes something else in float64, or has no such kernel, is sealed: the twin runs it
in the widest type that does agree. So a kernel that is wrong in its own type is wrong in the twin.
The same sweep runs the backward pass in float64 from the real activations, which gives `rounding`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import ml_dtypes
import numpy as np

from gradcheck import counting
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.compare import local_scale
from gradcheck.numerics.directions import signed_weights
from gradcheck.numerics.layout import EPS64, Array, norm, peak, thinned, widen
from gradcheck.numerics.noise import jitter
from gradcheck.program.interpreter import Interpreter
from gradcheck.program.kernels import Width
from gradcheck.program.program import Kind, Op, Tensor, Trait, ancestors, descendants
from gradcheck.twin.wide_program import WideProgram


class NoTwinError(LookupError):
    """A step cannot be run again to the result that it had."""


class Tie:
    def __init__(self, wide: WideProgram, real: dict[int, Tensor], takes_cotangents: bool) -> None:
        """Seals steps of `wide` as needed. `real` has what every value held."""
        self._wide_program, self._real, program = wide, real, wide.program
        self._program, self._kernels = program, wide.kernels
        forward = set(ancestors(program.ops, program.outputs))
        backward = [op for op in program.ops if op not in forward and not op.has(Trait.REPLAYS)]
        if not takes_cotangents:  # then they hold a forward pass of their own
            rules = (k for op in backward if op.has(Trait.BACKWARD) for k in op.outputs)
            reached = descendants(backward, [*rules, *program.vectors])
            backward = [op for op in backward if op.outputs[0] in reached]
        self._backward = set(backward)
        # A kernel may leave an output that nothing reads unwritten.
        self._read = set(program.results).union(*(op.inputs for op in program.ops))
        self._read -= {op.outputs[-1] for op in program.ops if op.has(Trait.SCRATCH)}
        self._lost: dict[int, float] = {}  # the share of each backward value that rounding took
        self._jumps: dict[Op, list[Array]] = {}  # in a step's results, which are no rounding
        counting.count_runs()
        found = Interpreter(program.ops, program.results).run(lambda _: None, self._apply)
        # What the derivatives are in float64, from the real activations.
        self.derivatives: list[Array | None] = [
            None if k is None else self._kernels.numbers(self._wide(k, found[k]))
            for k in program.derivatives
        ]
        del self._real, self._jumps

    def loser_of_digits(self, position: int) -> Op | None:
        """The step from which on most of one derivative is lost."""
        makers = {k: op for op in self._backward for k in op.outputs}
        op = makers.get(self._program.derivatives[position] or -1)
        while op is not None:
            worst = max(op.inputs, key=lambda k: self._lost.get(k, 0.0))
            if self._lost.get(worst, 0.0) < limits.LOST / 2:
                break
            op = makers[worst]
        return op

    def _wide(self, value: int, carried: Tensor | None) -> Tensor:
        """None stands for the real value, which is widened only when it is needed."""
        if carried is not None:
            return carried
        return self._wide_program.cast(self._real[value], value, Width.DOUBLE)

    def _apply(self, op: Op, carried: list[Tensor | None]) -> Sequence[Tensor | None]:
        values = self._program.values
        lists = any(values[k].dtype is None for k in op.outputs)
        trusted = op.has(Trait.EXACT) or max(values[k].eps for k in op.inputs + op.outputs) <= EPS64
        if op not in self._backward and not lists:
            if not trusted:
                self._settle(op, carried)
            return [None] * len(op.outputs)
        inputs = list(map(self._wide, op.inputs, carried))
        found = self._attempt(op, inputs, Width.DOUBLE) if self._may_widen(op) or trusted else None
        if found is None or not (trusted or self._fits(op, found, 0.0)):
            self._settle(op, carried)
            found = (
                self._wide_program.run(op, inputs)
                if found is None or op in self._wide_program.opaque
                else found
            )
        if (jumps := self._jumps.pop(op, None)) is not None:
            sums = map(np.add, map(self._kernels.numbers, found), jumps)
            found = list(map(self._kernels.tensor, sums))
        for k, tensor in zip(op.outputs, found, strict=True) if op in self._backward else ():
            inherited = max((self._lost.get(j, 0.0) for j in op.inputs), default=0.0)
            self._lost[k] = (
                inherited if trusted or not values[k].eps else self._share_lost(k, tensor)
            )
        return found

    @staticmethod
    def _may_widen(op: Op) -> bool:
        """Python that is handed float64 may round to float32 out of sight."""
        return op.kind == Kind.OP and not (op.has(Trait.OPAQUE) and op.has(Trait.FOREIGN))

    def _settle(self, op: Op, carried: list[Tensor | None]) -> None:
        """Finds the widest arithmetic in which a step gives what it really gave."""
        values = self._program.values
        own = [
            self._real[k] if values[k].dtype is not None or tensor is None else tensor
            for k, tensor in zip(op.inputs, carried, strict=True)
        ]
        for width in self._widths(op):
            inputs = self._wide_program.narrowed(op, own, width)
            found = self._attempt(op, inputs, width)
            if found is not None and (
                any(self._fits(op, found, size) for size in self._scales(op, inputs, found, width))
                or (width == Width.DOUBLE and self._takes_other_sides(op, inputs, found))
            ):
                if width != Width.DOUBLE:
                    self._wide_program.opaque[op] = width
                return
        raise NoTwinError(op.name)

    def _widths(self, op: Op) -> list[Width]:
        half = any(limits.is_half(self._program.values[k].eps) for k in op.inputs + op.outputs)
        return [*[Width.DOUBLE] * self._may_widen(op), *[Width.SINGLE] * half, Width.OWN]

    def _attempt(self, op: Op, inputs: Sequence[Tensor], width: Width) -> list[Tensor] | None:
        try:
            found = self._wide_program.prepared(op, width)(*inputs)
        except self._kernels.cannot_run:
            return None
        described = [self._program.values[k] for k in op.outputs]
        typed = len(found) == len(described) and all(
            value.dtype is None or self._kernels.numbers(tensor).dtype == width.dtype(value)
            for tensor, value in zip(found, described, strict=True)
        )
        return found if typed else None

    def _scales(
        self, op: Op, inputs: list[Tensor], found: list[Tensor], width: Width
    ) -> Iterator[float]:
        """The sizes at which a step may round besides that of its result, the cheapest first."""
        yield 0.0
        floats = [j for j, k in enumerate(op.inputs) if self._program.values[k].eps]
        if not op.has(Trait.FOREIGN) and op.kind == Kind.OP:
            if op not in self._backward:  # as cross-entropy does, in `probability - label`
                yield max((peak(self._kernels.numbers(inputs[j])) for j in floats), default=0.0)
            if op.has(Trait.SUMS) and limits.is_half(self._program.values[op.outputs[0]].eps):
                yield math.inf  # the sum may stall, which is rounding and no other arithmetic
        rng, moved = np.random.default_rng(0), list(inputs)
        for j in floats:
            moved[j] = self._kernels.tensor(
                jitter(self._kernels.numbers(inputs[j]), limits.CANCELLATION_MOVE, rng)
            )
        if (there := self._attempt(op, moved, width)) is not None:  # its terms may cancel
            pairs = (map(self._kernels.numbers, pair) for pair in self._floats(op, there, found))
            yield (
                max((peak(a - b) for a, b in pairs if a.shape == b.shape), default=0.0)
                / limits.CANCELLATION_MOVE
            )

    def _takes_other_sides(self, op: Op, inputs: list[Tensor], found: list[Tensor]) -> bool:
        """A kernel that chooses by a value which it has rounded, as a sampler chooses its cell, may
        land across a jump. Each entry then lies among those of inputs a few last places away."""
        values, numbers = self._program.values, self._kernels.numbers
        kinds = [values[k].dtype for k in op.outputs]
        if not op.has(Trait.JUMPS) or any(kind is None or kind.kind not in "fV" for kind in kinds):
            return False
        exact, reals = list(map(numbers, found)), [numbers(self._real[k]) for k in op.outputs]
        if [real.shape for real in reals] != [array.shape for array in exact]:
            return False
        rng, low, high = np.random.default_rng(0), list(exact), list(exact)

        def moved(tensor: Tensor, value: int) -> Tensor:
            if not (eps := values[value].eps):
                return tensor
            x = numbers(tensor)
            signs = signed_weights(rng, x.size).reshape(x.shape)
            return self._kernels.tensor(x + limits.FEW_ULPS * eps * local_scale(x) * signs)

        for _ in range(limits.JITTERED_RUNS):
            there = self._attempt(op, list(map(moved, inputs, op.inputs)), Width.DOUBLE)
            for j, array in enumerate(map(numbers, there or ())):
                low[j], high[j] = np.fmin(low[j], array), np.fmax(high[j], array)
        nearest = list(map(np.clip, map(widen, reals), low, high))
        if fits := self._fits(op, list(map(self._kernels.tensor, nearest)), 0.0):
            self._jumps[op] = list(map(np.subtract, nearest, exact))
        return fits

    def _floats(self, op: Op, *tensors: list[Tensor]) -> list[list[Tensor]]:
        rows = zip(op.outputs, *tensors, strict=True)
        return [row for k, *row in rows if self._program.values[k].eps and k in self._read]

    def _samples(self, value: int, tensor: Tensor, whole: bool) -> tuple[Array, Array] | None:
        real, found = map(self._kernels.numbers, (self._real[value], tensor))
        if real.shape != found.shape:
            return None
        real, found = (np.ravel(a) if whole else thinned(np.ravel(a)) for a in (real, found))
        return widen(real), widen(found)

    def _fits(self, op: Op, found: list[Tensor], scale: float) -> bool:
        """Overflow and underflow are rounding too."""
        foreign = op.has(Trait.FOREIGN) or op.kind != Kind.OP
        eps = max(self._program.values[k].eps for k in op.inputs + op.outputs)
        share = (
            limits.rounding_of_a_sum(eps) if foreign else min(limits.OTHER_ARITHMETIC * eps, 1 / 4)
        )
        for k, tensor in zip(op.outputs, found, strict=True):
            if (value := self._program.values[k]).dtype is None or k not in self._read:
                continue
            if (samples := self._samples(k, tensor, foreign or not value.eps)) is None:
                return False
            gap = peak(samples[0] - samples[1])
            least = float(ml_dtypes.finfo(value.dtype).tiny) if value.eps else 0.0
            if gap > (least + share * max(peak(samples[1]), scale) if value.eps else 0):
                return False
        return True

    def _share_lost(self, value: int, tensor: Tensor) -> float:
        if (samples := self._samples(value, tensor, whole=False)) is None:
            return 0.0
        gap, size = (norm(np.abs(a)) for a in (samples[0] - samples[1], samples[1]))
        return 0.0 if not gap else gap / size if size and math.isfinite(gap) else math.inf
