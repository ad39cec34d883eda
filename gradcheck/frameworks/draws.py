"""Makes the random numbers that a function draws the same in each run."""

from __future__ import annotations

import copy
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

    def stretches_of(self, longer: Draws) -> list[Draws]:
        """Each run of consecutive draws in `longer` that could stand in for these."""
        own, others, found = list(self.first), list(longer.first.items()), []
        for start in range(len(others) - len(own) + 1):
            stretch = others[start : start + len(own)]
            if [draw.what for draw in own] == [draw.what for draw, _ in stretch]:
                found.append(copy.copy(self))
                found[-1].first = dict(zip(own, (drawn for _, drawn in stretch), strict=True))
        return found
