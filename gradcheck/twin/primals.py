"""The values of a twin's forward pass at one point, and the plan for computing them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import cached_property, partial

import numpy as np

from gradcheck import counting
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import EPS32, Array, Layout, widen
from gradcheck.numerics.vectors import Vector
from gradcheck.program.interpreter import Interpreter
from gradcheck.program.kernels import Width
from gradcheck.program.ordering import as_late_as_possible, as_soon_as_possible
from gradcheck.program.program import Kind, Op, Program, Tensor, Trait, descendants
from gradcheck.twin.real import packed_outputs
from gradcheck.twin.transients import is_a_view, transient_values
from gradcheck.twin.wide_program import WideProgram, wide_layout

Positions = tuple[int, ...]  # of some tensors among the leaves, or among the derivatives
_MOST_INTERPRETERS = 32  # that are kept for each pass


def work_of(program: Program) -> int:
    """What one forward pass costs, in entries computed."""
    sizes = (program.values[k].size for op in program.forward for k in op.outputs)
    return sum(sizes) + sum(op.work + limits.OP_OVERHEAD for op in program.forward)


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

    A small twin keeps all its values. A large one keeps only those that its derivative reads, and
    of those not the `transient` ones, which are weights.
    """

    def __init__(self, wide: WideProgram, inputs: Layout, outputs: Layout, masked: Array) -> None:
        self.wide, self.masked, program = wide, masked, wide.program
        self.inputs, self.outputs = wide_layout(inputs), wide_layout(outputs)
        sizes = [program.values[k].size for op in program.forward for k in op.outputs]
        self.largest = max([*sizes, *(block.size for block in inputs.blocks), 1])
        self.keeps_all = sum(sizes) + inputs.size <= limits.LARGEST_KEPT
        self.costly = work_of(program) + inputs.size > limits.COSTLY_WORK
        opaque = wide.opaque_eps(program.forward)
        # A staircase with stairs finer than float32 emulates rounding. A coarser one is real, even
        # if 16 bits would hide it.
        eps = min(program.eps, EPS32) if wide.width == Width.DOUBLE else program.eps
        self.largest_rounding = largest_rounding(program, max([eps, *opaque]), complete=True)
        self.has_opaque_ops = bool(opaque)
        self.transient = transient = transient_values(wide)
        in_order = as_late_as_possible(program.forward, lambda op: op.outputs[0] in transient)
        self.forward = Interpreter(in_order, program.outputs)
        backward = (op for op in wide.live if op.outputs[0] in wide.derivative_values)
        self._backward = as_soon_as_possible(backward, partial(is_a_view, wide))
        self._derivatives: dict[Positions, Interpreter] = {}
        self._forwards: dict[Positions, Interpreter] = {}
        read = {k for op in (*wide.live, *filter(None, transient.values())) for k in op.inputs}
        constants = read.union(program.results) - program.varying - transient.keys()
        folding = Interpreter(
            program.ops, constants, transient=transient.keys() & wide.given.keys()
        )
        self.constants = folding.run(wide.constant, wide.run)
        needed = (op for op in program.forward if self.keeps_all or op in wide.opaque)
        kept = self.derivative(tuple(range(len(program.derivatives)))).needs
        kept = kept.union(program.outputs, *(op.inputs + op.outputs for op in needed))
        self.kept = (kept & program.varying) - wide.derivative_values - transient.keys()
        self.primals = Interpreter(wide.live, self.kept, transient=transient)

    def derivative(self, positions: Positions) -> Interpreter:
        """The backward ops that lead to some tensors of the derivative."""
        if positions not in self._derivatives:
            results = self.derivative_values(positions)
            _make_room(self._derivatives)[positions] = Interpreter(
                self._backward, results, transient=self.transient
            )
        return self._derivatives[positions]

    def derivative_values(self, positions: Positions) -> list[int]:
        derivatives = (self.wide.program.derivatives[position] for position in positions)
        return [k for k in derivatives if k is not None]

    def forward_along(self, tangent: Vector) -> Interpreter:
        """The forward ops that a move reaches, and those that the primals do not stand in for."""
        positions, program = tuple(block.position for block in tangent.blocks), self.wide.program
        if positions not in self._forwards:
            leaves = [k for k, at in program.leaves.items() if self.inputs.blocks[at] in tangent]
            moved = descendants(self.forward.ops, leaves)
            _make_room(self._forwards)[positions] = Interpreter(
                self.forward.ops, program.outputs, self.kept - moved, self.transient.keys() - moved
            )
        return self._forwards[positions]

    def part_for(self, value: int, tangent: Vector) -> Array | None:
        """A leaf's part of a tangent, or of each of several. None if that is zero, or it is no
        leaf."""
        if (position := self.wide.program.leaves.get(value)) is None:
            return None
        block = self.inputs.blocks[position]
        if block not in tangent or not (part := tangent[block]).any():
            return None
        part = np.ascontiguousarray(part, np.float64).view("c16") if block.width == 2 else part
        return part.reshape(part.shape[:-1] + block.shape)


def _make_room(interpreters: dict[Positions, Interpreter]) -> dict[Positions, Interpreter]:
    if len(interpreters) >= _MOST_INTERPRETERS:
        del interpreters[next(iter(interpreters))]
    return interpreters


class Primals:
    """The primal values of a twin at one point: what its forward pass gives, with nothing moved."""

    def __init__(self, plan: Plan, shift: Vector | None = None) -> None:
        """`shift` is how far that point lies from the one at which the program was recorded."""
        self.plan, self.shift, self._known = plan, shift, dict[int, Tensor]()
        counting.count_runs()
        self._known = plan.primals.run(self.value, plan.wide.run)

    def value(self, value: int) -> Tensor:
        """A value that was kept, a transient one, a leaf or a constant."""
        plan, wide = self.plan, self.plan.wide
        if value in self._known:
            return self._known[value]
        if value in plan.constants:
            return plan.constants[value]
        if (op := plan.transient.get(value)) is not None:
            return wide.run(op, list(map(self.value, op.inputs)))[op.outputs.index(value)]
        if value not in wide.program.leaves:
            return wide.constant(value)
        if self.shift is None or plan.inputs.blocks[wide.program.leaves[value]] not in self.shift:
            return wide.cast(wide.given[value], value, wide.width)
        return wide.cast(wide.kernels.tensor(self.leaf(value)), value, wide.width)

    def leaf(self, value: int) -> Array:
        """Its numbers, which are not widened unless they are shifted."""
        wide = self.plan.wide
        numbers = wide.kernels.numbers(wide.given[value])
        if self.shift is None or (shift := self.plan.part_for(value, self.shift)) is None:
            return numbers
        moved = widen(numbers)
        moved += shift
        return moved

    def values(self, wanted: Iterable[int]) -> dict[int, Tensor]:
        """Any values that do not depend on the vectors, computed again if they were not kept."""
        plan, known = self.plan, self._known.keys() | self.plan.constants.keys()
        interpreter = Interpreter(plan.wide.program.ops, wanted, known, plan.transient)
        return interpreter.run(self.value, plan.wide.run)

    def outputs_of(self, op: Op, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if all(k in self._known for k in op.outputs):
            return [self._known[k] for k in op.outputs]
        return self.plan.wide.run(op, inputs)

    @cached_property
    def y(self) -> Array:
        wide, outputs = self.plan.wide, self.plan.wide.program.outputs
        found = [wide.kernels.numbers(wide.cast(self.value(k), k, Width.DOUBLE)) for k in outputs]
        return packed_outputs(found, self.plan.outputs, self.plan.masked)
