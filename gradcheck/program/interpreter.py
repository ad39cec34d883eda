"""The one loop that runs a program. Each use brings its own meaning for a value and an op."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import TypeVar

from gradcheck import clock
from gradcheck.program.program import Op, ancestors

T = TypeVar("T")
Apply = Callable[[Op, list[T]], Sequence[T]]


class Interpreter:
    """Runs the ops that lead from the `known` values to `results`.

    A `transient` value is known too, but is too large to hold: it is asked for at each use.
    """

    def __init__(
        self,
        ops: Sequence[Op],
        results: Iterable[int],
        known: Collection[int] = (),
        transient: Collection[int] = (),
    ) -> None:
        self.results, self._transient = dict.fromkeys(results), transient
        self.ops = ancestors(ops, self.results, {*known, *transient})
        self._last_use = {k: op for op in self.ops for k in (*op.outputs, *op.inputs)}
        # The values that each op is the last to use.
        self.spent: dict[Op, list[int]] = {op: [] for op in self.ops}
        for k, op in self._last_use.items():
            self.spent[op].append(k)
        made = {k for op in self.ops for k in op.outputs}
        self._given_results = [k for k in self.results if k not in made]
        self.needs = (self._last_use.keys() | self.results) - made  # the values that it asks for

    def run(self, given: Callable[[int], T], apply: Apply[T]) -> dict[int, T]:
        """`given` is asked for each value that no op makes, when that is first needed."""
        return dict(self.stream(given, apply))

    def stream(self, given: Callable[[int], T], apply: Apply[T]) -> Iterator[tuple[int, T]]:
        """Gives each result as soon as it is made. A value is dropped after its last use."""
        values: dict[int, T] = {}

        def lookup(k: int) -> T:
            if k in values:
                return values[k]
            if k in self._transient or k not in self._last_use:
                return given(k)
            return values.setdefault(k, given(k))

        for k in self._given_results:
            yield k, lookup(k)
        for op in self.ops:
            clock.tick()
            values.update(zip(op.outputs, apply(op, [*map(lookup, op.inputs)]), strict=True))
            done = [(k, values[k]) for k in op.outputs if k in self.results]
            for k in self.spent[op]:
                values.pop(k, None)
            while done:
                yield done.pop()
