"""The writes to weights that no optimizer has made, so that they can be undone for a while."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple


class _Write(NamedTuple):
    variable: Any
    old: Any
    by_a_layer: bool


class Writes:
    """A sharpness-aware step, for one, takes its second loss at weights that it has moved."""

    def __init__(self, held: Callable[[Any], Any], assign: Callable[[Any, Any], None]) -> None:
        self._held, self._assign = held, assign
        self._writes: dict[tuple[int, int], _Write] = {}  # by position and the variable's id

    def note(self, position: int, variable: Any, by_a_layer: bool) -> None:
        """Before the write. `position` is that of the first node which comes after it."""
        if (position, id(variable)) not in self._writes:
            self._writes[position, id(variable)] = _Write(
                variable, self._held(variable), by_a_layer
            )

    def _oldest(self, after: int, with_layers: bool) -> list[_Write]:
        oldest: dict[int, _Write] = {}
        for (position, key), write in self._writes.items():
            if position > after and (with_layers or not write.by_a_layer):
                oldest.setdefault(key, write)
        return list(oldest.values())

    def by_the_loop(self) -> list[tuple[Any, Any]]:
        """Each variable that the loop itself has written to, with what it held before."""
        return [(write.variable, write.old) for write in self._oldest(-1, with_layers=False)]

    @contextmanager
    def rewound(self, position: int) -> Iterator[None]:
        """The weights hold what they held when that node ran."""
        writes = self._oldest(position, with_layers=True)
        now = [(write.variable, self._held(write.variable)) for write in writes]
        try:
            for write in writes:
                self._assign(write.variable, write.old)
            yield
        finally:
            for variable, value in now:
                self._assign(variable, value)
