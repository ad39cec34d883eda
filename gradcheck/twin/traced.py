"""What tracing has found out about one derivative of a function. Later stages only read it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from gradcheck import counting
from gradcheck.judge.analytic import AnalyticDerivative
from gradcheck.numerics.layout import Block
from gradcheck.numerics.vectors import Vector
from gradcheck.program.interpreter import Interpreter
from gradcheck.program.program import Op, Program, RuleCall, Tensor, Trait
from gradcheck.program.proof import Proof
from gradcheck.twin.lost_rows import Loss
from gradcheck.twin.real import RealProblem
from gradcheck.twin.twin import Twin


class Mismatch(Enum):
    """How the real run differs from its twin by more than rounding."""

    NONE = auto()
    VALUES = auto()  # the compiled function computes something else than the recorded ops do
    DERIVATIVE = auto()  # its values agree, and its derivative does not
    NOT_FINITE = auto()  # the real derivative is NaN or infinite, and the twin's is not


class Rounding(NamedTuple):
    """What the function's own type costs one tensor of the derivative."""

    share: float  # of that tensor's size
    origin: Op | None  # the op from which on most of it is lost
    loss: Loss | None = None  # an op on its way that loses a row


@dataclass(frozen=True, eq=False)
class TracedFunction:
    """The real function, its twin if it has one, and how far that twin can be trusted."""

    real: RealProblem
    vector: Vector  # the cotangent of the first run, or in forward mode its tangent
    derivative: Vector | None  # what the real function gave for it; a failure has no use for it
    program: Program | None  # None if the run could not be recorded
    proof: Proof
    derivative_is_finite: bool
    has_zero_gradient: bool  # in one tensor at least
    stands_in: bool  # the recorded run was not the real one itself
    saw_graphs: bool  # it ran compiled functions, whose ops have no source lines
    idle_rules: tuple[RuleCall, ...]
    tensors: Mapping[int, Tensor]  # the real inputs of groups and opaque ops, if it has sources
    has_sources: bool  # its ops have the source lines and layers that `blame` needs
    notes: tuple[str, ...]
    redrawn: frozenset[int]  # the random values that only the backward pass drew
    twin: Twin | None = None  # `blame` gets one even of a recording that is not proved
    analytic: AnalyticDerivative | None = None  # the twin's, under that first cotangent
    mismatch: Mismatch = Mismatch.NONE
    stops_went_astray: bool = False  # they may do harm in the twin that they do not really do
    rounding: Mapping[Block, Rounding] = field(default_factory=dict)

    @property
    def proved_twin(self) -> Twin | None:
        """The twin, if it is known to be the whole function. Only then can it give a verdict."""
        return self.twin if self.proof.complete else None

    @property
    def has_custom_rules(self) -> bool:
        """With no twin, that cannot be ruled out."""
        return self.twin is None or self.twin.has_custom_rules

    def real_inputs(self, ops: Iterable[Op]) -> dict[int, Tensor]:
        """What some forward ops read in the real run.

        To keep every activation would cost too much, so most are computed again.
        """
        assert self.twin is not None
        wide, wanted = self.twin.wide, {k for op in ops for k in op.inputs}
        known, own = {**wide.given, **self.tensors}, wide.in_own_types()
        interpreter = Interpreter(wide.program.ops, wanted, known)
        if interpreter.ops:
            counting.count_runs()
        return interpreter.run(known.__getitem__, own.run)

    @property
    def was_too_long_to_record(self) -> bool:
        return self.program is None and self.real.work > 0

    @property
    def has_long_loops(self) -> bool:
        return self.program is not None and any(op.has(Trait.LOOPS) for op in self.program.forward)

    @property
    def half_type(self) -> str:
        """The 16-bit type that the function computes in, if there is one."""
        if self.program is None:
            return ""
        values = (self.program.values[k] for k in self.program.varying)
        names = {value.dtype.name for value in values if value.dtype is not None and value.eps}
        return next((name for name in ("bfloat16", "float16") if name in names), "")
