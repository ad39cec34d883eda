"""Follows the values that leave a framework, as through `item()` or `numpy()`.

Mostly that is logging. But a number may come back as a constant, which then hides a path from the
weights to the loss. A number that comes back as it is, or through plain arithmetic, is followed
like a tensor. For any other there is no proof, and the loss is marked as in doubt.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from gradcheck.frameworks import nests
from gradcheck.observing.nodes import Place

Arithmetic = Callable[[Callable[..., Any], Any, Any], Any]  # takes an operator and its operands
_ROUND_DENOMINATOR = 1000


def is_round(number: float) -> bool:
    """Whether it is a number that people write, such as 0.01 or 1/3.

    One that follows smoothly from a float32 loss is not. One that was rounded to so few digits is
    constant nearby, and so has no slope to hide.
    """
    if not math.isfinite(number) or math.frexp(number)[0] in (0.5, -0.5):
        return True
    candidates = (
        float(f"{number:.3e}"),
        float(Fraction(number).limit_denominator(_ROUND_DENOMINATOR)),
    )
    return any(math.isclose(number, each, rel_tol=1e-7) for each in candidates)


def _method(operation: Callable[[Any, Any], Any], swapped: bool = False) -> Any:
    def method(self: Number, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        return self.arithmetic(operation, *((other, self) if swapped else (self, other)))

    return method


class Number(float):
    """What `item()` gives while a loop is observed: a float that reports its arithmetic."""

    arithmetic: Arithmetic

    def __new__(cls, value: float, arithmetic: Arithmetic) -> Number:
        number = super().__new__(cls, value)
        number.arithmetic = arithmetic
        return number

    def __reduce__(self) -> Any:
        return float, (float(self),)

    __add__, __radd__ = _method(operator.add), _method(operator.add, swapped=True)
    __sub__, __rsub__ = _method(operator.sub), _method(operator.sub, swapped=True)
    __mul__, __rmul__ = _method(operator.mul), _method(operator.mul, swapped=True)
    __truediv__ = _method(operator.truediv)
    __rtruediv__ = _method(operator.truediv, swapped=True)


class Leaks:
    """Knows which constants may follow from a value that has left since the last backward pass."""

    def __init__(self, is_from_the_host: Callable[[Any], bool]) -> None:
        self._is_from_the_host = is_from_the_host
        self.place: Place | None = None  # where the first has left
        self._made: dict[int, tuple[Any, bool]] = {}  # since then, each with whether it may follow

    def clear(self) -> None:
        self.place, self._made = None, {}

    def may_have_made(self, leaf: Any) -> bool:
        if self.place is None:
            return False
        if isinstance(leaf, float | np.floating):
            return not is_round(float(leaf))
        if not nests.is_float(leaf):
            return False
        if id(leaf) in self._made:
            return self._made[id(leaf)][1]
        if not isinstance(leaf, np.ndarray) and not self._is_from_the_host(leaf):
            return False
        numbers = nests.to_numpy(leaf)
        return numbers.size != 1 or not is_round(float(numbers.real.item()))

    def note(self, given: Sequence[Any], made: Sequence[Any]) -> None:
        """What is computed from a constant that may follow from a leak may do so too."""
        if self.place is not None:
            follows = any(map(self.may_have_made, given))
            self._made.update((id(item), (item, follows)) for item in made)

    def doubt(self, place: Place | None) -> str:
        return (
            f"a value that depends on the weights is read into Python at {self.place}, and a "
            f"number that may follow from it comes back at {place}. Read it after the backward "
            "pass, or move both lines into a module, which can be called again"
        )
