"""A program together with the type that each of its ops is run in."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import numpy as np

from gradcheck import watchdog
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import EPS32, EPS64, Array, Layout
from gradcheck.program.kernels import Kernels, Run, Width
from gradcheck.program.program import Op, Program, Tensor, Trait, ancestors, descendants


class WideProgram:
    """Runs ops in one width, usually float64, and casts around those that are opaque."""

    def __init__(
        self,
        program: Program,
        kernels: Kernels,
        given: dict[int, Tensor],
        width: Width,
        opaque: Mapping[Op, Width] | None = None,
    ) -> None:
        """`given` holds the leaves and the constants, as the real run had them."""
        self.program, self.kernels, self.given, self.width = program, kernels, given, width
        self.opaque = dict(opaque or {})  # the ops that cannot run in `width`, each with its own
        self.inner_eps: dict[Op, float] = {}  # of those among them that are narrower inside
        self.replaced_leaves: dict[int, Array] = {}  # by position, if they are not the user's
        self._runs: dict[tuple[Op, Width], Run] = {}

    def replace_leaves(self, arrays: Mapping[int, Array]) -> None:
        """Puts the twin at another point than the real run."""
        self.given |= {k: self.kernels.tensor(array) for k, array in arrays.items()}
        self.replaced_leaves |= {self.program.leaves[k]: array for k, array in arrays.items()}

    def as_program(self, program: Program, constants: Mapping[int, Tensor]) -> WideProgram:
        """For another form of the same program, in which some more values are constants."""
        other = WideProgram(
            program, self.kernels, {**self.given, **constants}, self.width, self.opaque
        )
        other.inner_eps, other.replaced_leaves = self.inner_eps, self.replaced_leaves
        return other

    def in_own_types(self) -> WideProgram:
        """The recorded ops without widening, which repeat the recorded run."""
        return WideProgram(self.program, self.kernels, self.given, Width.OWN)

    def cast(self, tensor: Tensor, value: int, width: Width) -> Tensor:
        described = self.program.values[value]
        return self.kernels.cast(tensor, width.dtype(described)) if described.eps else tensor

    def constant(self, value: int) -> Tensor:
        """With the digits that the code wrote it with, where those are known."""
        if self.width == Width.DOUBLE and value in self.program.written:
            return self.kernels.tensor(self.program.written[value])
        return self.cast(self.given[value], value, self.width)

    def prepared(self, op: Op, width: Width) -> Run:
        if (op, width) not in self._runs:
            run = self.kernels.prepare(op, width)
            self._runs[op, width] = _as_probe(run) if op.has(Trait.OPAQUE) else run
        return self._runs[op, width]

    def narrowed(self, op: Op, inputs: Sequence[Tensor], width: Width) -> list[Tensor]:
        return [self.cast(t, k, width) for t, k in zip(inputs, op.inputs, strict=True)]

    def run(self, op: Op, inputs: Sequence[Tensor]) -> list[Tensor]:
        if (width := self.opaque.get(op)) is None:
            return self.prepared(op, self.width)(*inputs)
        outputs = self.prepared(op, width)(*self.narrowed(op, inputs, width))
        return [self.cast(t, k, self.width) for t, k in zip(outputs, op.outputs, strict=True)]

    def eps_of(self, op: Op) -> float:
        """That of the type that an op runs in."""
        own = max(self.program.values[k].eps for k in (*op.inputs, *op.outputs))
        width = self.opaque.get(op, self.width)
        outer = min(own, {Width.OWN: own, Width.SINGLE: EPS32, Width.DOUBLE: EPS64}[width])
        return max(outer, self.inner_eps.get(op, 0.0))

    def opaque_eps(self, ops: Iterable[Op]) -> list[float]:
        """Of each opaque op among these that gives floats. Indices are not rounded."""
        opaque = (op for op in ops if op in self.opaque)
        return [self.eps_of(op) for op in opaque if self.program.floats(op.outputs)]

    @cached_property
    def live(self) -> list[Op]:
        """The ops between the leaves or the vectors and the results."""
        varying = self.program.varying
        return [
            op
            for op in ancestors(self.program.ops, self.program.results)
            if op.outputs[0] in varying
        ]

    @cached_property
    def derivative_values(self) -> set[int]:
        """The values that depend on the cotangents, or in forward mode on the tangents."""
        return descendants(self.program.ops, self.program.vectors)

    @cached_property
    def rounded_constants(self) -> set[int]:
        """The constants that arrived in 16 bits, and may stand for a number with more digits."""
        program = self.program
        used = {k for op in ancestors(program.ops, program.results) for k in op.inputs}
        unknown = used.intersection(self.given) - program.varying - program.data
        return {
            k
            for k in unknown.difference(program.written)
            if limits.is_half(program.values[k].eps)
            and program.values[k].size <= limits.SMALL_CONSTANT
            and not _are_round(self.kernels.numbers(self.given[k]))
        }

    @cached_property
    def constants_of_rules(self) -> set[int]:
        """Those among them that only the backward pass has.

        A constant that both passes use is rounded alike in both, and so causes no gap.
        """
        program = self.program
        used = {k for op in ancestors(program.ops, program.outputs) for k in op.inputs}
        bits = {k: self.kernels.numbers(self.given[k]).tobytes() for k in self.rounded_constants}
        shared = {bits[k] for k in used.intersection(bits)}
        return {k for k in bits if bits[k] not in shared}


def _as_probe(run: Run) -> Run:
    """An opaque op is the user's own code, and a solver in it may not converge at a moved point."""
    timer = watchdog.RunTimer()

    def bounded(*inputs: Tensor) -> list[Tensor]:
        with timer.running(is_probe=True):
            return run(*inputs)

    return bounded


def wide_layout(layout: Layout) -> Layout:
    """The same tensors in float64, or in complex128."""
    return Layout((b.name, b.shape, "c16" if b.width == 2 else "f8") for b in layout.blocks)


def _are_round(values: Array) -> bool:
    """Whether they are numbers such as 0, 0.5 or 6. In bfloat16, even 1.125 may stand for 2/√π."""
    digits = 4 * np.frexp(np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0))[0]
    return bool((digits == np.round(digits)).all())
