"""Makes the calls that led to one value again, as a function of the weights."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from gradcheck import clock
from gradcheck.frameworks.modules import is_module
from gradcheck.frameworks.patching import all_of
from gradcheck.observing.nodes import Node, Role, Source, Value
from gradcheck.observing.trace import Trace, first_of


class Replay:
    """Gives the result of one node of a trace.

    A node that only reports a loss, as `loss.item() / 2` does, runs with its gradient intact. That
    is so for all but those in `computing`, if that is given. It has the loss that each computes.
    """

    __name__ = "loss"

    def __init__(self, trace: Trace, last: int, computing: dict[int, Node] | None = None) -> None:
        # A check saves each tensor that its function leads to, so this must not lead to them all.
        self._trace: Trace = weakref.proxy(trace)
        self._last, self._computing = trace.nodes[last], computing
        self.nodes = {k: trace.nodes[k] for k in sorted(self._needed(trace, last))}

    def _is_computing(self, number: int) -> bool:
        return self._computing is None or number in self._computing

    def _loss_of(self, number: int) -> Node:
        return self._last if self._computing is None else self._computing[number]

    def _follows(self, number: int, source: Source) -> bool:
        return (
            source.constant is None or source.value is not None and not self._is_computing(number)
        )

    def _needed(self, trace: Trace, last: int) -> set[int]:
        needed, pending = set[int](), [last]
        while pending:
            if (number := pending.pop()) in needed or number > last:
                continue
            needed.add(number)
            node = trace.nodes[number]
            followed = (s.value for s in node.sources.values() if self._follows(number, s))
            pending += [value.node for value in (*followed, *node.held.values()) if value]
            pending += [*node.after, *trace.hooks.get(number, ())]
        return needed

    @property
    def gap(self) -> str:
        return next(filter(None, (node.gap for node in self.nodes.values())), "")

    @property
    def doubt(self) -> str:
        return next(filter(None, (node.doubt for node in self.nodes.values())), "")

    @property
    def model(self) -> Any:
        """The module that has all of its weights, if one has."""
        called = {
            id(n.function): n.function for n in self.nodes.values() if n.variables and n.snapshot
        }
        return next(filter(is_module, called.values()), None) if len(called) == 1 else None

    def __call__(self) -> Any:
        __tracebackhide__ = True
        results: dict[int, list[Any]] = {}
        shared: dict[Any, Any] = {"nodes": self.nodes}
        for number, node in self.nodes.items():
            clock.tick()
            results[number] = self._run(number, node, results, shared)
        return results[max(results)][0]

    def _run(
        self, number: int, node: Node, results: dict[int, list[Any]], shared: Any
    ) -> list[Any]:
        __tracebackhide__ = True
        trace, positions = self._trace, itertools.count()

        def found(value: Value) -> Any:
            item = results[value.node][value.position]
            if not self._is_computing(number):
                return item
            return trace.handed_on(item, self.nodes[value.node], node, self._loss_of(number))

        def fill(leaf: Any) -> Any:
            if (source := node.sources.get(next(positions))) is None:
                return leaf
            if source.value is not None and self._follows(number, source):
                return found(source.value)
            is_tensor = trace.framework.is_tensor(source.constant)
            return trace.copy(source.constant) if is_tensor else source.constant

        args, kwargs = arguments = trace.map(fill, node.template)
        if node.role == Role.CUTS and not self._is_computing(number):
            return [trace.framework.renewed(first_of(arguments))]
        call = functools.partial(node.function, *args, **kwargs)
        if node.place is not None:
            call = functools.partial(node.place.call, node.function, args, kwargs)
        if node.snapshot is not None:
            node.snapshot.restore({key: found(value) for key, value in node.held.items()})

        def proceed() -> list[Any]:
            drawing = nullcontext() if node.draws is None else trace.drawing_from(node.draws)
            with drawing:
                if node.snapshot is not None:
                    return trace.results_of(call, arguments, node.snapshot)[1]
                result = call()
            return trace.leaves(first_of(arguments) if node.role == Role.WRITES else result)

        made: list[Any] = trace.run(node, proceed, shared, not self._is_computing(number))
        return made

    @contextmanager
    def circumstances(self) -> Iterator[None]:
        """Around its runs."""
        snapshots = (node.snapshot for node in self.nodes.values() if node.snapshot)
        with (
            all_of(snapshot.undone_afterwards() for snapshot in snapshots),
            self._trace.writes.rewound(min(self.nodes)),
        ):
            yield

    @contextmanager
    def in_its_place(self, start: Any, end: Any) -> Iterator[Callable[[], bool]]:
        """For `Loss.in_its_place`. The marks are of the random streams, before and after it."""
        for node in reversed(self.nodes.values()):
            if node.snapshot is not None:
                node.snapshot.restore({})
        with self._trace.drawing_from(start) as mark:
            yield lambda: bool(mark() == end)
