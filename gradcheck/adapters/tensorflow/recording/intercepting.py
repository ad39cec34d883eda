"""Runs a TensorFlow call with its stops, custom gradients, layers and listed ops intercepted."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from gradcheck.adapters.intercepting import Interceptor
from gradcheck.adapters.tensorflow import private
from gradcheck.adapters.tensorflow.binding import op_kinds
from gradcheck.adapters.tensorflow.binding.users_code import functions_opened
from gradcheck.adapters.tensorflow.recording.hooks import TensorFlowListener
from gradcheck.frameworks.engine import BoundCall
from gradcheck.frameworks.keras.layers import layer_classes
from gradcheck.frameworks.protocol import CHECKPOINT, Site
from gradcheck.frameworks.signatures import name_of
from gradcheck.frameworks.tensors import Named

_RECOMPUTES = tf.recompute_grad.__module__


class TensorFlowInterceptor(Interceptor, TensorFlowListener):
    """The user's `tf.function`s run eagerly under it, so that it sees inside them."""

    def __init__(self, call: BoundCall, items: Sequence[Any]) -> None:
        super().__init__(call, items)
        kinds = [item if isinstance(item, type) else type(item) for item in items]
        own = [kind for kind in kinds if issubclass(kind, tf.Module) and "__call__" in dir(kind)]
        own = [kind for kind in own if not issubclass(kind, layer_classes())]
        self._modules = [*layer_classes(), *dict.fromkeys(own)]
        self._op_types = {item for item in items if isinstance(item, str)}
        self._on_the_slow_path = False

    def run(self, sources: Sequence[Any]) -> Named:
        with functions_opened(), self.hooks(self._modules):
            return self.call.run(sources)[0]

    def on_module(self, arguments: Any, proceed: Callable[[], Any]) -> Any:
        return super().on_module(arguments, proceed) if tf.executing_eagerly() else proceed()

    def on_custom_gradient(self, f: Any, args: Any, kwargs: Any, proceed: Callable[[], Any]) -> Any:
        names = [name_of(f)]
        if names[0] in op_kinds.CHECKPOINTS and getattr(f, "__module__", "") == _RECOMPUTES:
            names.insert(0, CHECKPOINT)
        site = Site(tuple(names), f, getattr(f, "__code__", type(f)))
        return self.offer(site, (args, kwargs), proceed)

    def around_op(self, run: Any, context: Any, op_type: str, name: Any, *arguments: Any) -> Any:
        stops = op_type in op_kinds.STOP_GRADIENTS
        if self._on_the_slow_path or not (stops or op_type in self._op_types):
            return run(context, op_type, name, *arguments)
        proceed = functools.partial(self._run_op, run, context, op_type, name, *arguments)
        if stops:
            return self.offer_stop(op_type, proceed)
        return self.offer(Site((op_type,)), (name, *arguments), proceed)

    def _run_op(self, run: Any, context: Any, op_type: str, name: Any, *arguments: Any) -> Any:
        """If its fast path refuses the arguments, TensorFlow would run the op outside our hook."""
        try:
            return run(context, op_type, name, *arguments)
        except Exception as error:
            if not private.is_a_refusal(error):
                raise
        with self.setting("_on_the_slow_path", True):
            return private.by_the_slow_path(op_type, arguments)
