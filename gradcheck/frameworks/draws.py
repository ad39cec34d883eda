"""Makes the random numbers that a function draws the same in each run."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple


class Draw(NamedTuple):
    """Identifies one call of a random op within a run."""

    seeds: tuple[Any, ...]
    number: int  # among those with these seeds
    what: tuple[Any, ...]  # the op, the shape and the type


class Draws:
    """Hands each run the random numbers of the first. This base is for where they repeat anyway."""

    def __init__(self) -> None:
        self.first: dict[Draw, Any] = {}

    def held(self) -> AbstractContextManager[Any]:
        """For one run, its backward pass included."""
        return nullcontext()
