"""The one loop that runs a program. Each use brings its own meaning for a value and an op."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TypeVar

from gradcheck import clock
from gradcheck.program.program import Op, ancestors

T = TypeVar("T")


class Interpreter:
    """Runs the ops that lead from the `known` values to `results`."""

    def __init__(
        self, ops: Sequence[Op], results: Iterable[int], known: Collection[int] = ()
    ) -> None:
        self.results = list(dict.fromkeys(results))
        self.ops = ancestors(ops, self.results, known)
        last_use = {k: op for op in self.ops for k in (*op.outputs, *op.inputs)}
        for k in self.results:
            last_use.pop(k, None)
        self._spent: dict[Op, list[int]] = {op: [] for op in self.ops}
        for k, op in last_use.items():
            self._spent[op].append(k)

    @property
    def needs(self) -> set[int]:
        """The values that it asks for."""
        used = {k for op in self.ops for k in op.inputs}.union(self.results)
        return used.difference(k for op in self.ops for k in op.outputs)

    def run(
        self, given: Callable[[int], T], apply: Callable[[Op, list[T]], Sequence[T]]
    ) -> dict[int, T]:
        """`given` is asked once for each value that no op makes, when it is first needed.

        A value is dropped after its last use.
        """
        values: dict[int, T] = {}

        def lookup(k: int) -> T:
            if k not in values:
                values[k] = given(k)
            return values[k]

        for op in self.ops:
            clock.tick()
            values.update(zip(op.outputs, apply(op, [*map(lookup, op.inputs)]), strict=True))
            for k in self._spent[op]:
                del values[k]
        return {k: lookup(k) for k in self.results}
