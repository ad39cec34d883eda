"""The values of a twin's forward pass at one point, and the plan for computing them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from gradcheck import counting
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import EPS32, Array, Layout
from gradcheck.program.interpreter import Interpreter
from gradcheck.program.kernels import Width
from gradcheck.program.program import Kind, Op, Program, Tensor, Trait
from gradcheck.twin.real import packed_outputs
from gradcheck.twin.wide_program import WideProgram, wide_layout


def work_of(program: Program) -> int:
    """What one forward pass costs, in entries computed."""
    sizes = (program.values[k].size for op in program.forward for k in op.outputs)
    return sum(sizes) + limits.OP_OVERHEAD * len(program.forward)


def largest_rounding(program: Program, eps: float, complete: bool) -> float:
    """The share of an output's swing up to which a jump is taken for rounding.

    The fewer ops there are that can really jump, the larger it is. `eps` is that of the type that
    the program runs in, and `complete` says that it has all of the function's ops.
    """
    ops = program.forward
    discrete = [op for op in ops if any(not program.values[k].eps for k in op.outputs)]
    if any(op.has(Trait.ROUNDS) for op in ops) or any(op.has(Trait.CASTS) for op in discrete):
        return limits.STAIRCASE_ULPS * eps
    jumps = any(op.kind != Kind.OP or op.has(Trait.FOREIGN | Trait.JUMPS) for op in ops)
    return limits.TINY_JUMP if discrete or jumps or not complete else math.inf


class Plan:
    """What a twin needs at every point: its folded constants, and an interpreter for each pass.

    A small twin keeps all its values. A large one keeps only those that its derivative reads.
    """

    def __init__(
        self, wide: WideProgram, inputs: Layout, outputs: Layout, masked: Array, x: Array
    ) -> None:
        """`x` is the point at which the program was recorded."""
        self.wide, self.masked, self.x, program = wide, masked, x, wide.program
        self.inputs, self.outputs = wide_layout(inputs), wide_layout(outputs)
        sizes = [program.values[k].size for op in program.forward for k in op.outputs]
        self.largest = max([*sizes, *(block.size for block in inputs.blocks), 1])
        self.keeps_all = sum(sizes) + inputs.size <= limits.LARGEST_KEPT
        self.costly = work_of(program) + inputs.size > limits.COSTLY_WORK
        opaque = [wide.eps_of(op) for op in program.forward if op in wide.opaque]
        # A staircase with stairs finer than float32 emulates rounding. A coarser one is real, even
        # if 16 bits would hide it.
        eps = min(program.eps, EPS32) if wide.width == Width.DOUBLE else program.eps
        self.largest_rounding = largest_rounding(program, max([eps, *opaque]), complete=True)
        self.has_opaque_ops = bool(opaque)
        self.forward = Interpreter(program.forward, program.outputs)
        backward = [op for op in wide.live if op.outputs[0] in wide.derivative_values]
        self.derivative = Interpreter(backward, (k for k in program.derivatives if k is not None))
        constants = {k for op in wide.live for k in op.inputs}.union(program.results)
        folding = Interpreter(program.ops, constants - program.varying)
        self.constants = folding.run(wide.constant, wide.run)
        needed = (op for op in program.forward if self.keeps_all or op in wide.opaque)
        kept = self.derivative.needs.union(*(op.inputs + op.outputs for op in needed))
        kept = kept.union(program.outputs) & program.varying - wide.derivative_values
        self.primals = Interpreter(wide.live, kept)

    def part_for(self, value: int, tangent: Array) -> Array | None:
        """A leaf's part of a tangent, or of each of several. None if that is zero, or it is no
        leaf."""
        if (position := self.wide.program.leaves.get(value)) is None:
            return None
        block = self.inputs.blocks[position]
        if not (part := tangent[..., block.span]).any():
            return None
        part = np.ascontiguousarray(part, np.float64).view("c16") if block.width == 2 else part
        return part.reshape(tangent.shape[:-1] + block.shape)


class Primals:
    """The primal values of a twin at one point: what its forward pass gives, with nothing moved."""

    def __init__(self, plan: Plan, x: Array) -> None:
        self.plan, self._shift = plan, None if x is plan.x else x - plan.x.astype(np.float64)
        if self._shift is not None:
            self._shift[~np.isfinite(plan.x)] = 0
        counting.count_runs()
        self._known = plan.primals.run(self.source, plan.wide.run)

    def source(self, value: int) -> Tensor:
        """A leaf or a constant."""
        plan, wide = self.plan, self.plan.wide
        if value in plan.constants:
            return plan.constants[value]
        if value not in wide.program.leaves:
            return wide.constant(value)
        shift = None if self._shift is None else plan.part_for(value, self._shift)
        if shift is None:
            return wide.cast(wide.given[value], value, wide.width)
        moved = wide.kernels.numbers(wide.cast(wide.given[value], value, Width.DOUBLE)) + shift
        return wide.cast(wide.kernels.tensor(moved), value, wide.width)

    def value(self, value: int) -> Tensor:
        """A value that was kept, a leaf or a constant."""
        return self._known[value] if value in self._known else self.source(value)

    def any_value(self, value: int) -> Tensor:
        """Any value that does not depend on the vectors, computed again if it was not kept."""
        wide = self.plan.wide
        known = self._known.keys() | self.plan.constants.keys()
        if value in known:
            return self.value(value)
        return Interpreter(wide.program.ops, [value], known).run(self.value, wide.run)[value]

    def outputs_of(self, op: Op, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if all(k in self._known for k in op.outputs):
            return [self._known[k] for k in op.outputs]
        return self.plan.wide.run(op, inputs)

    @cached_property
    def y(self) -> Array:
        wide, outputs = self.plan.wide, self.plan.wide.program.outputs
        found = [wide.kernels.numbers(wide.cast(self.value(k), k, Width.DOUBLE)) for k in outputs]
        return packed_outputs(found, self.plan.outputs, self.plan.masked)
