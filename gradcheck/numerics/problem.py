"""What the numerics know of a function and of its autodiff derivative."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

import numpy as np

from gradcheck.numerics.layout import Array, Layout
from gradcheck.numerics.thresholds import TINY_JUMP


class Problem(Protocol):
    """A function and the derivative under test, over flat real arrays."""

    inputs: Layout
    outputs: Layout
    x: Array
    forward_mode: bool  # whether `push` or `pull` is the derivative under test

    @property
    def eps(self) -> float:
        """The last place of the narrowest type that the function works in."""

    def evaluate(self, x: Array) -> Array:
        """The outputs at `x`; NaN where `x` is outside the domain."""

    def pull(self, upstream: Array, x: Array) -> Array:
        """The vector-Jacobian product at `x`."""

    def push(self, tangent: Array, x: Array) -> Array:
        """The Jacobian-vector product at `x`."""

    def guide(self, upstream: Array) -> Array:
        """A gradient to choose directions by: `pull`, wherever that is a real backward pass."""

    def roundings(self, upstream: Array, opened: bool) -> Iterable[Array]:
        """How far the gradient (if `opened`, the second opinion) moves as its steps round."""

    def backward_draws_anew(self) -> bool:
        """Whether the backward pass draws random numbers that the forward pass did not."""

    @property
    def has_second_opinion(self) -> bool: ...

    def second_opinion(self, upstream: Array) -> Array:
        """The gradient by another route. It is trusted only once a probe has measured it."""


class Function(Protocol):
    """What can be differenced: the real function, or a replay of it."""

    level: Array  # the size at which each output is rounded
    eps: float  # of the arithmetic that `changes` is done in
    largest_rounding: float  # the share of an output's swing up to which a jump is rounding
    costly: bool

    @property
    def blurred(self) -> bool:
        """Whether a part of it is itself measured, and so hides its kinks and its noise."""

    def changes(self, vector: Array, steps: Sequence[float]) -> Array:
        """A row for each step: how far the outputs move. NaN outside the domain.

        `vector` may have a row for each step too.
        """


class Side(Enum):
    """Of a kink in the body of a custom gradient, whose rule may take either."""

    TENSORFLOWS = auto()
    OTHER = auto()
    NEITHER = auto()


class Replay(Function, Protocol):
    def held(self, side: Side) -> HeldReplay:
        """The same, with each entry that a step would take across a kink kept on its branch."""


class HeldReplay(Function, Protocol):
    has_kinks: bool  # whether any of its ops can have one
    ties: int  # how many entries the latest `changes` held
    all_tied: bool  # if so, nothing was left to measure
    ties_in_custom_rules: int  # whose side of the kink is the rule's own choice
    rule_ranks_ties: bool  # some are sorted, so that no step bounds what the rule may choose


@dataclass
class RealFunction:
    evaluate: Callable[[Array], Array]
    x: Array
    y: Array
    outputs: Layout
    eps: float
    largest_rounding: float = TINY_JUMP
    costly: bool = False
    blurred = False

    def __post_init__(self) -> None:
        self.level = self.outputs.magnitudes(self.y)

    def changes(self, vector: Array, steps: Sequence[float]) -> Array:
        rows = np.empty((len(steps), self.y.size), self.y.dtype)
        vectors = np.broadcast_to(vector, (len(steps), self.x.size))
        for row, along, step in zip(rows, vectors, steps, strict=True):
            np.subtract(self.evaluate(self.x + along * self.x.dtype.type(step)), self.y, out=row)
        return rows
