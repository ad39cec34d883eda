"""Runs the body of a compiled step eagerly, so that its losses can be seen.

Its losses are later judged under the same compiler. A step that runs only as a graph, as one that
calls `tf.gradients` does, is traced anew, to return what its optimizers would get.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from gradcheck.adapters.tensorflow import private
from gradcheck.adapters.tensorflow.binding.users_code import functions_opened
from gradcheck.adapters.tensorflow.observing.optimizers import TensorFlowHooks
from gradcheck.errors import UsageError, first_line
from gradcheck.observing.observer import Observer


class Graphs:
    """The compiled calls that an armed observer meets."""

    def __init__(self, observer: Observer, hooks: TensorFlowHooks) -> None:
        self._observer, self._hooks = observer, hooks
        self.backend = "eager"  # of the code that is running, were it not opened
        self._needs_a_graph = False

    def run(self, function: Any, args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True
        before, updates = self.backend, len(self._observer.pending)
        self.backend = "xla" if private.is_jit_compiled(function) or before == "xla" else "function"
        try:
            return function.python_function(*args, **kwargs)
        except self._observer.framework.kernels.cannot_run() as error:
            is_outermost = before == "eager" and len(self._observer.pending) == updates
            if not is_outermost or isinstance(error, UsageError):
                raise
            try:
                return self._as_a_graph(function, args, kwargs, first_line(error, 120))
            except self._observer.framework.kernels.cannot_run():
                raise error from None
        finally:
            self.backend = before

    def _as_a_graph(self, function: Any, args: Any, kwargs: Any, why: str) -> Any:
        calls = self._hooks.symbolic = []

        def step() -> Any:
            returned = private.with_autograph(function.python_function)(*args, **kwargs)
            return returned, [gradients for _, gradients, _ in calls]

        try:
            with self._observer.paused(), functions_opened():
                graph = tf.function(step, autograph=False).get_concrete_function()
        finally:
            self._hooks.symbolic = None
        with self._observer.paused():
            returned, found = graph()
        self._needs_a_graph |= bool(calls)
        for (optimizer, _, variables), gradients in zip(calls, found, strict=True):
            optimizer.apply_gradients(list(zip(gradients, variables, strict=True)))
        for update in self._observer.pending:
            update.losses, update.unseen = [], f"the step runs only as a graph ({why})"
        return returned

    def as_the_step_runs(self, function: Callable[[], Any]) -> Callable[[], Any]:
        def opened() -> Any:
            __tracebackhide__ = True
            with functions_opened():  # XLA would draw another mask from one seed
                return function()

        if not self._needs_a_graph:
            return opened
        graph: Callable[[], Any] = tf.function(opened, autograph=False).get_concrete_function()
        return graph
