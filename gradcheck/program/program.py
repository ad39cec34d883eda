"""A recorded forward and backward pass as data: numbered values, and the steps between them."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import IntFlag, StrEnum, auto
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gradcheck.numerics.layout import Array

Tensor = Any  # a framework's own


class Value(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any] | None  # None for what holds no numbers, such as a list or a string
    eps: float  # its last place; 0 unless it is a float or complex number

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_choice(self) -> bool:
        """Whether it holds flags or integers."""
        return self.dtype is not None and not self.eps


class Kind(StrEnum):
    OP = "op"
    CUSTOM_GRADIENT = "custom_gradient"
    GRAPH = "function"  # a call of a compiled function, which brings its own backward graph
    RULE = "rule"  # one run of a backward pass that belongs to another step


class Trait(IntFlag):
    """What a framework knows of an op. One with no traits is simply run."""

    EXACT = auto()  # only moves or chooses values, and so rounds nothing
    SUMS = auto()  # may keep a running sum in its own type
    STOPS = auto()  # hands a value on, and no gradient back
    ROUNDS = auto()  # makes a whole staircase on purpose
    JUMPS = auto()  # may jump elsewhere
    CHOOSES = auto()  # compares, or takes a sign
    CASTS = auto()
    COPIES = auto()  # hands its one input on as it is
    ADDS = auto()  # its two inputs
    CONTRACTS = auto()  # sums products, as a matmul or a convolution does
    FOREIGN = auto()  # its kernel is not the framework's
    OPAQUE = auto()  # runs Python or keeps state, so only a trial shows that it can be repeated
    ESCAPES = auto()  # writes over a buffer, or turns a float into bits: no twin can follow that
    COMPILED = auto()  # has a kernel only under a compiler
    OWN_RULE = auto()  # its gradient is the user's choice
    BACKWARD = auto()  # ran as a part of a backward pass
    REPLAYS = auto()  # a forward op that a checkpoint runs again
    SCRATCH = auto()  # its last output is a workspace, whose layout differs between its kernels


@dataclass(frozen=True, eq=False)
class Step:
    """An op, or a group of steps. A group that has lost its body is sealed, and runs as a whole."""

    name: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    kind: Kind = Kind.OP
    attrs: dict[str, Any] = field(default_factory=dict)
    traits: int = 0
    body: tuple[Step, ...] = ()
    again: Callable[..., list[Tensor]] | None = None  # runs a group on other inputs
    source: str | None = None  # "file:line"
    layers: tuple[Any, ...] = ()  # that were running, outermost first
    # Of a rule: its step's first output, and for each of that step's outputs and inputs the
    # gradient that came in and that went out. These are recorded for blame alone.
    of: int | None = None
    received: tuple[tuple[int, int], ...] = ()
    handed_on: tuple[tuple[int, int], ...] = ()

    def has(self, trait: Trait) -> bool:
        return bool(self.traits & trait.value)

    @property
    def can_be_sealed(self) -> bool:
        """A graph reads its weights through handles, which a twin cannot move."""
        return self.again is not None and self.kind != Kind.GRAPH


@dataclass(frozen=True)
class Program:
    steps: tuple[Step, ...]
    values: Sequence[Value]
    leaves: dict[int, int]  # the values that hold a leaf, with the leaf's position
    seeds: tuple[int, ...]  # the upstream gradients, or in forward mode the tangents
    outputs: tuple[int, ...]
    derivatives: tuple[int | None, ...]
    written: dict[int, Array]  # constants as the code has them, before their type rounded them
    data: frozenset[int]  # constants that were read from state, or drawn

    @cached_property
    def ops(self) -> list[Step]:
        return list(flatten(self.steps))

    @cached_property
    def results(self) -> tuple[int, ...]:
        return (*self.outputs, *(k for k in self.derivatives if k is not None))

    @cached_property
    def varying(self) -> set[int]:
        """The values that depend on a leaf or a seed."""
        return downstream(self.ops, [*self.leaves, *self.seeds])

    @cached_property
    def forward(self) -> list[Step]:
        """The ops between the leaves and the outputs."""
        return [op for op in upstream(self.ops, self.outputs) if op.outputs[0] in self.varying]

    @cached_property
    def eps(self) -> float:
        """The last place of the narrowest type that the leaves pass through."""
        used = [*self.leaves, *(k for op in self.ops for k in op.outputs if k in self.varying)]
        return max((self.values[k].eps for k in used), default=0.0)

    def floats(self, values: Iterable[int]) -> list[int]:
        """Those that vary and can have a gradient, each once."""
        return [k for k in dict.fromkeys(values) if self.values[k].eps and k in self.varying]


@dataclass
class Recording:
    """A program, with what its values held in the real run."""

    program: Program
    tensors: dict[int, Tensor]
    stands_in: bool = False  # for the real run, which may round otherwise or be compiled wrongly
    saw_graphs: bool = False  # whose steps have no places
    overwriter: Step | None = None  # a rule that wrote over the gradient that it was handed
    drawn: tuple[set[int], set[int]] = field(default_factory=lambda: (set(), set()))

    @property
    def backward_draws_anew(self) -> bool:
        forward, backward = self.drawn
        return bool(backward - forward)


def flatten(steps: Iterable[Step]) -> Iterator[Step]:
    """The ops and the sealed groups, in the order that they ran."""
    for step in steps:
        if step.body:
            yield from flatten(step.body)
        elif step.outputs and (step.kind == Kind.OP or step.has(Trait.OPAQUE)):
            yield step


def walk(steps: Iterable[Step]) -> Iterator[Step]:
    """Every step, a group before its body."""
    for step in steps:
        yield step
        yield from walk(step.body)


def downstream(ops: Iterable[Step], sources: Iterable[int]) -> set[int]:
    reached = set(sources)
    for op in ops:
        if not reached.isdisjoint(op.inputs):
            reached.update(op.outputs)
    return reached


def upstream(
    ops: Sequence[Step], targets: Iterable[int], known: Collection[int] = ()
) -> list[Step]:
    """The ops that it takes to compute `targets` from the `known` values."""
    needed, kept = {k for k in targets if k not in known}, []
    for op in reversed(ops):
        if not needed.isdisjoint(op.outputs):
            needed.update(k for k in op.inputs if k not in known)
            kept.append(op)
    return kept[::-1]


def sealed(steps: Iterable[Step], chosen: Collection[Step]) -> tuple[Step, ...]:
    """`steps`, in which the `chosen` groups run as a whole."""

    def one(step: Step) -> Step:
        if step in chosen:
            return replace(step, body=(), traits=step.traits | Trait.OPAQUE.value)
        return replace(step, body=sealed(step.body, chosen)) if step.body else step

    return tuple(map(one, steps))


def without_choices(program: Program) -> Program:
    """The program, in which each flag and index that follows from a float is a constant."""

    def chooses(op: Step) -> bool:
        floats = [any(program.values[k].eps for k in side) for side in (op.inputs, op.outputs)]
        return floats == [True, False] and program.values[op.outputs[0]].dtype is not None

    choices = {op for op in program.forward if chooses(op)}
    # An op that gives an index beside a value stays, and its index goes to no one.
    indices = {k for op in program.forward for k in op.outputs if program.values[k].is_choice}
    beside = {k for op in program.forward if program.floats(op.outputs) for k in op.outputs}
    spare = {k: len(program.values) + n for n, k in enumerate(sorted(indices & beside))}

    def kept(steps: Iterable[Step]) -> Iterator[Step]:
        for step in steps:
            if step.body:
                yield replace(step, body=tuple(kept(step.body)))
            elif not spare.keys().isdisjoint(step.outputs) and step.kind == Kind.OP:
                yield replace(step, outputs=tuple(spare.get(k, k) for k in step.outputs))
            elif step not in choices:
                yield step

    values = [*program.values, *(program.values[k] for k in spare)]
    return replace(program, steps=tuple(kept(program.steps)), values=values)
