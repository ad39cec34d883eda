"""A recorded forward and backward pass as data: numbered values, and the ops between them.

A program is straight-line code. Branches are taken, random draws are constants, and a loop is
unrolled or else is one op. Each tensor of the run is a value, which goes by its number.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import IntFlag, StrEnum, auto
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gradcheck.numerics.layout import Array

Tensor = Any  # a framework's own


class Value(NamedTuple):
    """The shape and type of one tensor of a program."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any] | None  # None for what holds no numbers, such as a list or a string
    eps: float  # the ulp of 1 in its type; 0 unless it is a float or complex number

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_choice(self) -> bool:
        """Whether it holds flags or integers."""
        return self.dtype is not None and not self.eps


class Kind(StrEnum):
    """Whether an op is a single kernel, or which sort of group it is."""

    OP = "op"
    CUSTOM_GRADIENT = "custom_gradient"
    GRAPH = "function"  # a call of a compiled function, which brings its own backward graph
    RULE = "rule"  # one run of a backward pass that belongs to another op


class Trait(IntFlag):
    """What a framework knows of an op. One with no traits is simply run."""

    EXACT = auto()  # only moves or chooses values, and so rounds nothing
    SUMS = auto()  # may keep a running sum in its own type
    STOPS = auto()  # hands a value on, and no gradient back
    ROUNDS = auto()  # makes a staircase on purpose, as `floor` does
    JUMPS = auto()  # may jump at some inputs, as a sampler does between cells
    CHOOSES = auto()  # compares, or takes a sign
    CASTS = auto()
    COPIES = auto()  # hands its one input on as it is
    REARRANGES = auto()  # reshapes, transposes or slices its one float input
    ADDS = auto()  # adds its two inputs
    CONTRACTS = auto()  # sums products, as a matmul or a convolution does
    FOREIGN = auto()  # its kernel is not the framework's
    OPAQUE = auto()  # runs Python or keeps state, so only a trial shows that it can be repeated
    ESCAPES = auto()  # writes over a buffer, or turns a float into bits: no twin can follow that
    COMPILED = auto()  # has a kernel only under a compiler
    CUSTOM_RULE = auto()  # its gradient is the user's choice
    BACKWARD = auto()  # ran as a part of a backward pass
    REPLAYS = auto()  # a forward op that a checkpoint runs again
    HOLDS_RULES = auto()  # a custom gradient inside which the user's own may run, as in a solver
    HOOK = auto()  # a rule that belongs to no op, and may replace the gradients that it is handed
    LOOPS = auto()  # a loop that is too long to unroll, and is compiled whole
    SCRATCH = auto()  # its last output is a workspace, whose layout differs between its kernels
    STRIDED = auto()  # a custom gradient's inputs, or a rule's cotangents, were not contiguous


@dataclass(frozen=True, eq=False)
class Op:
    """One kernel, or a group with other ops as its body.

    A group whose body was dropped is opaque, and runs as a whole through `rerun`.
    """

    name: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    kind: Kind = Kind.OP
    attrs: dict[str, Any] = field(default_factory=dict)
    traits: int = 0
    body: tuple[Op, ...] = ()
    rerun: Callable[..., list[Tensor]] | None = None  # runs a group on other inputs
    source: str | None = None  # "file:line"
    rule_source: str | None = None  # the same for a rule that the user registered for this op
    layers: tuple[Any, ...] = ()  # that were running, outermost first
    work: int = 0  # the entries that it computes besides its outputs, as a loop does
    # These three are for a rule. They hold the first output of the op that it belongs to, and pair
    # that op's outputs and inputs with the values that hold their cotangents.
    rule_of: int | None = None
    output_cotangents: tuple[tuple[int, int], ...] = ()
    input_cotangents: tuple[tuple[int, int], ...] = ()

    def has(self, trait: Trait) -> bool:
        return bool(self.traits & trait.value)

    @property
    def can_be_opaque(self) -> bool:
        """A graph cannot: it reads its weights through handles, which a twin cannot move."""
        return self.rerun is not None and self.kind != Kind.GRAPH


@dataclass(frozen=True)
class Program:
    """A tree of ops, with the values that go in and those that come out."""

    body: tuple[Op, ...]
    values: Sequence[Value]
    leaves: dict[int, int]  # the values that hold a leaf, with the leaf's position
    vectors: tuple[int, ...]  # the cotangents, or in forward mode the tangents
    outputs: tuple[int, ...]
    derivatives: tuple[int | None, ...]
    written: dict[int, Array]  # constants as the code has them, before their type rounded them
    data: frozenset[int]  # constants that were read from state, or drawn

    @cached_property
    def ops(self) -> list[Op]:
        """The ops to run, in order, with every group opened that has a body."""
        return list(flatten(self.body))

    @cached_property
    def results(self) -> tuple[int, ...]:
        return (*self.outputs, *(k for k in self.derivatives if k is not None))

    @cached_property
    def varying(self) -> set[int]:
        """The values that depend on a leaf or on one of the vectors."""
        return descendants(self.ops, [*self.leaves, *self.vectors])

    @cached_property
    def forward(self) -> list[Op]:
        """The ops between the leaves and the outputs."""
        return [op for op in ancestors(self.ops, self.outputs) if op.outputs[0] in self.varying]

    @cached_property
    def eps(self) -> float:
        """That of the narrowest type that the leaves pass through."""
        used = [*self.leaves, *(k for op in self.ops for k in op.outputs if k in self.varying)]
        return max((self.values[k].eps for k in used), default=0.0)

    @cached_property
    def uses_float16(self) -> bool:
        return any(value.dtype == np.float16 for value in self.values)

    @cached_property
    def owners(self) -> dict[int | None, Op]:
        """Each custom gradient, by its outputs, and so by the `rule_of` of its rule."""
        groups = (op for op in walk(self.body) if op.kind == Kind.CUSTOM_GRADIENT)
        return {k: op for op in groups for k in op.outputs}

    def iterates(self, ops: Iterable[Op]) -> bool:
        """Whether these ops test a value again and again, as a solver tests its tolerance."""
        ops = [op for op in ops if op.outputs[0] in self.varying]
        tests = (op for op in ops if op.has(Trait.CHOOSES) and self.values[op.outputs[0]].size == 1)
        counts = Counter(op.name for op in tests)
        return max(counts.values(), default=0) > 1 or any(op.has(Trait.LOOPS) for op in ops)

    def floats(self, values: Iterable[int]) -> list[int]:
        """The floats among `values` that vary, each once."""
        return [k for k in dict.fromkeys(values) if self.values[k].eps and k in self.varying]


@dataclass(frozen=True)
class Recording:
    """A program, with what its values held in the real run."""

    program: Program
    tensors: dict[int, Tensor]
    # The recorded run only stands in for the real one, which may round otherwise, or be compiled.
    stands_in: bool = False
    saw_graphs: bool = False  # compiled functions ran, whose ops have no source lines
    overwriter: Op | None = None  # a rule that wrote over the gradient that it was handed
    # Hashes of the random numbers that the forward and the backward pass drew.
    drawn: tuple[set[int], set[int]] = field(default_factory=lambda: (set(), set()))
    backward_iterates: bool = False  # it runs a solver, until that meets a tolerance
    # A part of the real function is compiled anew at each call, or is a loop that may never end.
    has_compiled_parts: bool = False

    @property
    def backward_draws_anew(self) -> bool:
        forward, backward = self.drawn
        return bool(backward - forward)

    def call_of(self, rule: Op) -> RuleCall:
        """For a custom gradient, whose inputs every recording holds."""
        varying = [bool(self.program.floats([k])) for k in rule.inputs]
        return RuleCall(rule, [self.tensors[k] for k in rule.inputs], varying)


class RuleCall(NamedTuple):
    """One call of a custom gradient, with all that it takes to judge that alone."""

    op: Op
    inputs: list[Tensor]
    varying: list[bool]  # for each input, whether it depends on a leaf


def flatten(ops: Iterable[Op]) -> Iterator[Op]:
    """The kernels and the opaque groups, in the order that they ran."""
    for op in ops:
        if op.body:
            yield from flatten(op.body)
        elif op.outputs and (op.kind == Kind.OP or op.has(Trait.OPAQUE)):
            yield op


def walk(ops: Iterable[Op]) -> Iterator[Op]:
    """Every op, a group before its body."""
    for op in ops:
        yield op
        yield from walk(op.body)


def descendants(ops: Iterable[Op], sources: Iterable[int]) -> set[int]:
    """`sources`, and all the values that are computed from them."""
    reached = set(sources)
    for op in ops:
        if not reached.isdisjoint(op.inputs):
            reached.update(op.outputs)
    return reached


def ancestors(ops: Sequence[Op], targets: Iterable[int], known: Collection[int] = ()) -> list[Op]:
    """The ops that it takes to compute `targets` from the `known` values."""
    needed, kept = {k for k in targets if k not in known}, []
    for op in reversed(ops):
        if not needed.isdisjoint(op.outputs):
            needed.update(k for k in op.inputs if k not in known)
            kept.append(op)
    return kept[::-1]


def with_opaque_groups(ops: Iterable[Op], chosen: Collection[Op]) -> tuple[Op, ...]:
    """`ops`, in which the `chosen` groups have lost their bodies."""

    def one(op: Op) -> Op:
        if op in chosen:
            return replace(op, body=(), traits=op.traits | Trait.OPAQUE.value)
        return replace(op, body=with_opaque_groups(op.body, chosen)) if op.body else op

    return tuple(map(one, ops))


def without_choices(program: Program) -> Program:
    """The program, with each flag and index that follows from a float turned into a constant."""

    def chooses(op: Op) -> bool:
        floats = [any(program.values[k].eps for k in side) for side in (op.inputs, op.outputs)]
        return floats == [True, False] and program.values[op.outputs[0]].dtype is not None

    choices = {op for op in program.forward if chooses(op)}
    # An op such as `max` gives an index beside a value. It stays, and its index goes unused.
    indices = {k for op in program.forward for k in op.outputs if program.values[k].is_choice}
    beside = {k for op in program.forward if program.floats(op.outputs) for k in op.outputs}
    spare = {k: len(program.values) + n for n, k in enumerate(sorted(indices & beside))}

    def kept(ops: Iterable[Op]) -> Iterator[Op]:
        for op in ops:
            if op.body:
                yield replace(op, body=tuple(kept(op.body)))
            elif not spare.keys().isdisjoint(op.outputs) and op.kind == Kind.OP:
                yield replace(op, outputs=tuple(spare.get(k, k) for k in op.outputs))
            elif op not in choices:
                yield op

    values = [*program.values, *(program.values[k] for k in spare)]
    return replace(program, body=tuple(kept(program.body)), values=values)
