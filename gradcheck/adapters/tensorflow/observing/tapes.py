"""Follows the tapes of a loop: which ones record each call, and what each is asked for."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

import tensorflow as tf

from gradcheck.adapters.tensorflow import private
from gradcheck.adapters.tensorflow.binding.tape import unwrap
from gradcheck.adapters.tensorflow.observing import trace
from gradcheck.adapters.tensorflow.observing.trace import Tapes
from gradcheck.frameworks import nests
from gradcheck.frameworks.patching import all_of, patched
from gradcheck.observing.nodes import Role
from gradcheck.observing.tracing import TracingObserver

_NONE = Tapes(())


class TapeHooks:
    """A gradient by the weights is that of a loss. One by an input is a part of a loss."""

    def __init__(self, observer: TracingObserver, on_loss: Callable[..., None]) -> None:
        """`on_loss` takes the targets, their cotangents, and each weight with its gradient."""
        self._observer, self._on_loss = observer, on_loss
        self._now = ContextVar("gradcheck_tapes", default=_NONE)
        self._count, self._numbers = itertools.count(), WeakKeyDictionary[Any, int]()

    def now(self) -> Tapes:
        return self._now.get()

    def observing(self) -> AbstractContextManager[None]:
        hooks: dict[str, Any] = {"watch": self._watch, "gradient": self._gradient}
        patches = (patched(tf.GradientTape, name, hook) for name, hook in hooks.items())
        return all_of([private.around_recording(self._start, self._end), *patches])

    def _number_of(self, tape: Any) -> int:
        if tape not in self._numbers:
            self._numbers[tape] = next(self._count)
        return self._numbers[tape]

    def _start(self, tape: Any) -> None:
        if self._observer.is_observing:
            self._now.set(Tapes((*self.now().open, self._number_of(tape))))

    def _end(self, tape: Any) -> None:
        if self._observer.is_observing:
            self._now.set(Tapes(tuple(k for k in self.now().open if k != self._numbers.get(tape))))

    @contextmanager
    def _on(self, tape: Any) -> Iterator[None]:
        if tape not in self._numbers:
            self._observer.spoil("its tape was opened before this step")
        token = self._now.set(self.now()._replace(own=self._number_of(tape)))
        try:
            with self._observer.paused():
                yield
        finally:
            self._now.reset(token)

    def _watch(self, watch: Any, tape: Any, tensor: Any) -> None:
        watch(tape, tensor)
        own = self._observer.trace
        if self._observer.is_observing and not any(map(nests.is_variable, own.leaves(tensor))):
            with self._on(tape):
                own.add(own.node(trace.watch, ((tensor,), {}), Role.COMPUTES), own.leaves(tensor))

    def _gradient(
        self,
        run: Any,
        tape: Any,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        arguments, own = (target, sources, output_gradients, *args), self._observer.trace
        proceed = functools.partial(run, tape, *arguments, **kwargs)
        if not self._observer.is_observing:
            return proceed()
        with self._on(tape):
            found = own.call(trace.gradient, (arguments, kwargs), proceed)
            pairs = zip(tf.nest.flatten(sources), tf.nest.flatten(found), strict=False)
            if weights := [(source, g) for source, g in pairs if own.is_weight(source)]:
                targets = list(map(unwrap, tf.nest.flatten(target)))
                given = [None] * len(targets) if output_gradients is None else output_gradients
                reached = [(weight, g) for weight, g in weights if g is not None]
                self._on_loss(targets, tf.nest.flatten(given), reached)
        return found
