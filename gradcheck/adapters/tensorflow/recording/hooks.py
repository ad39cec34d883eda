"""The hooks into TensorFlow that serve both recording and `intended`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

from gradcheck.adapters.listening import Listener
from gradcheck.adapters.tensorflow import private
from gradcheck.frameworks.patching import all_of, patched


class TensorFlowListener(Listener, ABC):
    """Is called around each op, each custom gradient, and each call of some classes of modules."""

    def hooks(self, modules: Iterable[type]) -> AbstractContextManager[None]:
        def custom_gradient(run: Any, f: Any, args: Any, kwargs: Any) -> Any:
            return self.on_custom_gradient(f, args, kwargs, lambda: run(f, args, kwargs))

        own = private.around_ops(self.around_op), private.around_custom_gradients(custom_gradient)
        return all_of([*own, *(patched(kind, "__call__", self.around_module) for kind in modules)])

    @abstractmethod
    def around_op(self, run: Any, context: Any, op_type: str, name: Any, *arguments: Any) -> Any:
        """`run` takes the other arguments, and runs the op."""

    @abstractmethod
    def on_custom_gradient(self, f: Any, args: Any, kwargs: Any, proceed: Callable[[], Any]) -> Any:
        """`f` is the function that `tf.custom_gradient` has wrapped."""
