"""Stands between a call and its stops, custom gradients, layers and chosen ops."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from gradcheck.calls.call import Call
from gradcheck.calls.modules import title_of
from gradcheck.calls.signatures import name_of
from gradcheck.calls.source_lines import calling_line
from gradcheck.frameworks.keras.layers import layer_classes
from gradcheck.frameworks.patching import all_of, patched
from gradcheck.frameworks.protocol import STOP, Around, Interceptor, Named, Site
from gradcheck.frameworks.tensorflow import private
from gradcheck.frameworks.tensorflow.recording import op_kinds
from gradcheck.frameworks.tensorflow.recording.users_code import functions_opened


def interceptor(call: Call, items: Sequence[Any]) -> Interceptor:
    kinds = [item if isinstance(item, type) else type(item) for item in items]
    own = [kind for kind in kinds if issubclass(kind, tf.Module) and "__call__" in dir(kind)]
    own = [kind for kind in own if not issubclass(kind, layer_classes())]
    modules = [*layer_classes(), *dict.fromkeys(own)]

    def run(sources: Sequence[Any], around: Around) -> Named:
        with _intercepting(around, modules, {item for item in items if isinstance(item, str)}):
            return call.run(sources)[0]

    return run


@contextmanager
def _intercepting(around: Around, modules: Sequence[type], op_types: set[str]) -> Iterator[None]:
    path: list[str] = []
    refused: list[str] = []

    def eagerly(site: Callable[[], Site], arguments: Any, proceed: Callable[[], Any]) -> Any:
        return around(site(), arguments, proceed) if tf.executing_eagerly() else proceed()

    def custom(run: Any, f: Any, args: Any, kwargs: Any) -> Any:
        site = Site((name_of(f),), f, getattr(f, "__code__", type(f)))
        return around(site, (args, kwargs), lambda: run(f, args, kwargs))

    def module(call: Any, subject: Any, *args: Any, **kwargs: Any) -> Any:
        path.append(title_of(subject))
        try:
            site = Site((path[-1], "/".join(path)), subject)
            return eagerly(lambda: site, (args, kwargs), lambda: call(subject, *args, **kwargs))
        finally:
            path.pop()

    def whole(run: Any, context: Any, op_type: str, name: Any, *arguments: Any) -> Any:
        try:
            return run(context, op_type, name, *arguments)
        except Exception as error:
            if not private.is_a_refusal(error):
                raise
        refused.append(op_type)  # TensorFlow would go on where nothing stands in between
        try:
            return private.by_the_slow_path(op_type, arguments)
        finally:
            refused.pop()

    def op(run: Any, context: Any, op_type: str, *arguments: Any) -> Any:
        if refused:
            return run(context, op_type, *arguments)
        if op_type in op_kinds.STOP_GRADIENTS:
            site, arguments_seen = Site((STOP, op_type), code=calling_line() or STOP), ()
        elif op_type in op_types:
            site, arguments_seen = Site((op_type,)), arguments
        else:
            return run(context, op_type, *arguments)
        return around(site, arguments_seen, lambda: whole(run, context, op_type, *arguments))

    hooks = [functions_opened(), private.around_custom_gradients(custom), private.around_ops(op)]
    with all_of([*hooks, *(patched(kind, "__call__", module) for kind in modules)]):
        yield
