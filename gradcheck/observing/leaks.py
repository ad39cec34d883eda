"""Follows the values that leave a framework, as through `item()` or `numpy()`.

Mostly that is logging. But a number may come back as a constant, which then hides a path from the
weights to the loss. A number that comes back as it is, or through plain arithmetic, is followed
like a tensor. For any other there is no proof, and the loss is marked as in doubt.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

Arithmetic = Callable[[Callable[..., Any], Any, Any], Any]  # takes an operator and its operands
_SHORT = 10**4  # a ratio of whole numbers below this, or a decimal with as few digits


def is_round(number: float) -> bool:
    """Whether it is a number that people write, such as 0.01 or 1/3.

    One that follows smoothly from a float32 loss is not. One that was rounded to so few digits is
    constant nearby, and so has no slope to hide.
    """
    if not math.isfinite(number) or math.frexp(number)[0] in (0.5, -0.5):
        return True
    candidates = float(f"{number:.3e}"), float(Fraction(number).limit_denominator(_SHORT // 10))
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
