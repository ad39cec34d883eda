"""A way in which real programs call a function, beside the plain calls that it must equal."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gradcheck.calls.runs import Slot
from gradcheck.numerics.layout import Array

Arrays = Sequence[Array]


class NotApplicableError(Exception):
    """Its text says why a context cannot be run on this function."""


@dataclass
class Situation:
    """`actual()` must give what `expected(point, cotangents)` does: a tensor for each slot."""

    slots: list[Slot]
    actual: Callable[[], list[Array]]
    expected: Callable[[Arrays, Arrays], list[Array]]
    point: Arrays
    cotangents: Arrays
