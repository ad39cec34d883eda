"""Deals with a compiled function or a module that runs a backward pass itself.

Such a call cannot be kept as one call of a trace, and that shows only once it has run. So it is
undone, and run again with the observer looking inside, and with the compiler off. What the compiled
run gave is kept, to be compared with that.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from gradcheck.adapters.torch import private
from gradcheck.adapters.torch.observing.accumulation import gradient_of, stamp_of
from gradcheck.frameworks import nests
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import Array, epsilon
from gradcheck.observing.events import Update, Weight
from gradcheck.observing.nodes import Node

if TYPE_CHECKING:
    from gradcheck.adapters.torch.observing.observer import TorchObserver

_OTHER_DRAWS = (
    "the compiled step gives other values than its ops do, as it may with dropout, so its own "
    "gradients were not compared"
)


class _DifferentiatesError(Exception):
    """Gives up the node of a call that has turned out to run a backward pass."""

    def __init__(self, node: Node, result: Any) -> None:
        self.node, self.result = node, result


class WholeSteps:
    """Runs each call of the user's code for an observer."""

    def __init__(self, observer: TorchObserver) -> None:
        self._observer = observer
        self.is_opened = False
        self._is_inside = False  # a call that is meant to be one node
        self._handed: dict[Weight, Array] = {}  # to the optimizers inside that call
        self._compiled: dict[Weight, Array] = {}
        self._notes: list[str] = []

    def takes(self, update: Update) -> bool:
        """Whether the update comes from a run that will be undone."""
        if self._is_inside:
            self._handed |= {w: g for w, g in update.gradients.items() if g is not None}
        elif self._compiled or self._notes:
            update.compiled, update.notes = self._compiled, self._notes
        return self._is_inside

    def call(self, function: Any, arguments: Any, proceed: Callable[[], Any]) -> Any:
        observer, before = self._observer, dict[Weight, Any]()

        def checked(node: Node | None) -> Any:
            weights = observer.read() if node else []
            before.update((w, (w.variable.grad, stamp_of(w.variable))) for w in weights)
            self._is_inside, self._handed = True, {}
            try:
                result = proceed()
            finally:
                self._is_inside = False
            moved = (stamp_of(w.variable) not in (old, None) for w, (_, old) in before.items())
            if node and (self._handed or any(moved)):
                raise _DifferentiatesError(node, result)
            return result

        with observer.under_way():
            try:
                with observer.lifted():
                    return observer.trace.call_of_users_code(function, arguments, checked)
            except _DifferentiatesError as error:
                node, first = error.node, error.result
            with observer.paused():
                compiled = self._undo(node, before)
            result = self._opened(function, arguments)
            with observer.paused():
                self._keep(compiled, _are_alike(first, result))
            return result

    def _undo(self, node: Node, before: dict[Weight, Any]) -> dict[Weight, Array]:
        """Returns the gradients that the call has handed over, or has left in `.grad`."""
        left = {weight: gradient_of(weight) for weight in before}
        found = self._handed or {w: g for w, g in left.items() if g is not None}
        for weight, (gradient, stamp) in before.items():
            if gradient is not None and stamp[1] != private.version_of(gradient):
                found.pop(weight, None)  # what it held cannot be had back
                self._observer.spoil("a step that is compiled whole added to an earlier gradient")
                gradient = None
            weight.variable.grad = gradient
        assert node.snapshot is not None
        node.snapshot.restore({})
        return found

    def _opened(self, function: Any, arguments: Any) -> Any:
        before, self.is_opened = self.is_opened, True
        try:
            with private.uncompiled():
                return private.body_of(function)(*arguments[0], **arguments[1])
        finally:
            self.is_opened = before

    def _keep(self, compiled: dict[Weight, Array], are_alike: bool) -> None:
        if not are_alike:
            self._notes = [_OTHER_DRAWS]
        self._compiled = compiled if are_alike else {}
        for update in self._observer.pending:
            update.compiled, update.notes = self._compiled, [*update.notes, *self._notes]


def _are_alike(one: Any, other: Any) -> bool:
    def floats(nest: Any) -> list[Array]:
        leaves = nests.leaves_of_any(nest)
        return [nests.to_numpy(x) for x in leaves if isinstance(x, float) or nests.is_float(x)]

    def are_close(a: Array, b: Array) -> bool:
        share = limits.other_arithmetic(max(epsilon(a.dtype), epsilon(np.float32)))
        return a.shape == b.shape and np.allclose(a, b, rtol=share, atol=share * np.abs(b).max())

    return all(map(are_close, floats(one), floats(other)))
