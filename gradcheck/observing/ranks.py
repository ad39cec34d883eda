"""The processes that train one model together."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import Enum, auto
from typing import Any, TypeVar

from gradcheck.numerics.layout import Array

T = TypeVar("T")


class Exchange(Enum):
    """How a loss that is computed again exchanges values with the other ranks."""

    AS_WRITTEN = auto()  # so all ranks must run it together
    EXACT = auto()  # together too, and each exchange hands every gradient back to its rank
    FROZEN = auto()  # alone: the others' values stay as they were in the run under EXACT


class Ranks:
    """This base is a process on its own. Each rank must call the same methods in the same order."""

    size, rank = 1, 0

    def gather(self, item: T) -> list[T]:
        """That of each rank."""
        return [item]

    def mean(self, array: Array) -> Array:
        return array

    def exchanging(self, loss: Any, way: Exchange) -> AbstractContextManager[Any]:
        """Around one run of a loss's function."""
        return nullcontext()

    def exchanges_in(self, loss: Any) -> list[tuple[str, str | None]]:
        """The name and line of each exchange that a run of this loss has made."""
        return []

    @contextmanager
    def alone(self) -> Iterator[None]:
        """In here an exchange that is not followed raises, where it would wait for ever."""
        yield
