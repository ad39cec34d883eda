"""What an adapter is handed when it is to run, compile or record a derivative.

The classes that implement these protocols are in `gradcheck.calls`, one layer up.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Flag, auto
from typing import Any, Protocol

from gradcheck.frameworks.state import State, Watch
from gradcheck.frameworks.tensors import Named
from gradcheck.numerics.layout import Array
from gradcheck.program.program import Tensor

Pass = tuple[list[Tensor], list[Tensor | None]]  # the outputs, and their VJP or JVP
Differentiate = Callable[[list[Tensor], list[Tensor]], Pass]  # takes the leaves and the vectors


@dataclass(eq=False)
class Leaf:
    """A tensor to differentiate by: an array among the arguments, or a variable."""

    name: str
    value: Array
    variable: Any = None
    argument: str | None = None  # the name of the argument that holds it
    like: Tensor = None  # the user's own tensor, for its device and its memory layout
    needs_gradient: bool = True  # in the call as the user gave it

    @property
    def kind(self) -> str:
        return "weight" if self.argument is None else "input"


class Keep(Flag):
    """What a recording holds, besides its constants and what a proof needs."""

    VALUES = auto()  # the result of every op
    SOURCES = auto()  # each op's source line and layers, and the cotangents that each rule saw
    OPENED = auto()  # the user's compiled functions run as plain ones, so that their ops have lines
    UNROLLED = auto()  # a long loop is recorded op by op too
    SHORT = auto()  # a compiled loop that is too long to unroll raises `LongLoopError`


class LongLoopError(Exception):
    """A recording was given up. The real function runs such a loop far faster than a twin would."""

    def __init__(self, ops: int) -> None:
        self.ops = ops  # recorded until then


class BoundCall(Protocol):
    """The user's function with its arguments and its state."""

    fn: Any  # a compiling backend puts its own version here for a while
    state: State
    candidates: list[Leaf]  # the float arrays among the arguments

    def run(self, sources: Sequence[Tensor]) -> tuple[Named, Any]:
        """The named float outputs with these tensors for the leaves, and what `fn` returned."""

    def require_room(self, passes: int = 1, watch: Watch | None = None) -> None:
        """Raises if a check will not fit into memory. `watch` has the size of the activations."""


class Function(Protocol):
    """A function of a flat list of tensors, with an item for each of its leaves."""

    leaves: list[Leaf]

    @property
    def root(self) -> BoundCall:
        """The call that it is made from."""

    def __call__(self, sources: Sequence[Tensor]) -> list[Tensor]: ...


class Engine(Protocol):
    """One derivative of a function, in one mode and on one backend."""

    backend: str
    mode: str  # "reverse" or "forward"
    wanted: list[int] | None  # the positions of the leaves whose gradients are needed, if not all

    @property
    def function(self) -> Function: ...

    def sources(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """An item for each leaf: its tensor, or its variable if the framework reads that itself."""

    def differentiate(self, tensors: list[Tensor], vectors: list[Tensor]) -> Pass:
        """Runs the function and its derivative eagerly."""

    def runner(self, tensors: list[Tensor], vectors: list[Tensor]) -> Differentiate:
        """`differentiate`, as the backend runs it."""
