"""Records the ops, custom gradients and layers that an eager call goes through."""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import keras
import tensorflow as tf

from gradcheck.autodiff import nests, private
from gradcheck.autodiff.discovery import is_library


@dataclass(eq=False)
class Step:
    kind: str  # "op", "custom_gradient" or "layer"
    name: str
    inputs: list[Any]
    run: Callable[..., list[Any]]  # on other inputs
    outputs: list[Any] = field(default_factory=list)
    source: str | None = None
    attrs: dict[str, Any] = field(default_factory=dict)
    children: list[Step] = field(default_factory=list)  # of a layer
    owner: Any = None  # the layer, or the function with the custom gradient

    @property
    def repeatable(self) -> bool:
        if self.kind != "op":
            return True
        return bool(self.outputs) and not private.is_stateful(self.name)


def flatten(steps: Sequence[Step]) -> list[Step]:
    """The ops and custom gradients in the order that they ran, with layers opened."""
    return [leaf for s in steps for leaf in (flatten(s.children) if s.kind == "layer" else [s])]


def source_of(fn: Any) -> str | None:
    """Where a function, or a layer's `call`, is defined."""
    target = type(fn).call if isinstance(fn, keras.Layer) else fn
    target = getattr(target, "func", getattr(target, "python_function", target))
    code = getattr(inspect.unwrap(target), "__code__", None)
    return code and f"{code.co_filename}:{code.co_firstlineno}"


@contextmanager
def recording(structure: bool = False) -> Iterator[list[Step]]:
    """The ops that run inside. With `structure`, layers and custom gradients are steps too."""
    recorder = _Recorder(structure)
    with ExitStack() as stack:
        stack.callback(tf.config.run_functions_eagerly, tf.config.functions_run_eagerly())
        tf.config.run_functions_eagerly(True)
        stack.enter_context(private.listening_to_ops(recorder.op))
        if structure:
            stack.enter_context(private.around_custom_gradients(recorder.custom_gradient))
            original = keras.Layer.__call__
            stack.callback(setattr, keras.Layer, "__call__", original)
            keras.Layer.__call__ = lambda layer, *a, **k: recorder.layer(original, layer, a, k)
        yield recorder.open[0]


class _Recorder:
    def __init__(self, with_sources: bool) -> None:
        self.open: list[list[Step]] = [[]]
        self._with_sources, self._thread = with_sources, threading.get_ident()

    def op(self, name: str, inputs: list[Any], attrs: dict[str, Any], outputs: list[Any]) -> None:
        def run(*tensors: Any) -> list[Any]:
            return private.run_op(name, tensors, attrs, len(outputs))

        source = _calling_line() if self._with_sources else None
        self.open[-1].append(Step("op", name, inputs, run, outputs, source, attrs))

    def custom_gradient(self, original: Any, f: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(f, "__name__", type(f).__name__)
        again = tf.custom_gradient(f)
        step = Step("custom_gradient", name, *_repeater(again, args, kwargs), owner=f)
        return self._enclose(step, lambda: original(f, args, kwargs))

    def layer(self, original: Any, layer: Any, args: Any, kwargs: Any) -> Any:
        step = Step("layer", layer.name, *_repeater(layer, args, kwargs), owner=layer)
        return self._enclose(step, lambda: original(layer, *args, **kwargs))

    def _enclose(self, step: Step, proceed: Callable[[], Any]) -> Any:
        if threading.get_ident() != self._thread or not tf.executing_eagerly():
            return proceed()
        self.open.append(step.children)
        try:
            result = proceed()
        finally:
            self.open.pop()
        step.outputs, step.source = _tensors(result), source_of(step.owner)
        self.open[-1].append(step)
        return result


def _tensors(nest: Any) -> list[Any]:
    return [leaf for _, leaf in nests.leaves(nest, "") if isinstance(leaf, tf.Tensor)]


def _repeater(fn: Any, args: Any, kwargs: Any) -> tuple[list[Any], Callable[..., list[Any]]]:
    """The tensors among the arguments, and `fn` as a function of them."""

    def run(*tensors: Any) -> list[Any]:
        rest = iter(tensors)
        positional, named = nests.map_leaves(
            lambda _, leaf: next(rest) if isinstance(leaf, tf.Tensor) else leaf, (args, kwargs), ""
        )
        return _tensors(fn(*positional, **named))

    return _tensors((args, kwargs)), run


def _calling_line() -> str | None:
    """The innermost line of the user's code on the stack, unless gradcheck's call is nearer."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") != "gradcheck.autodiff.call":
        if not is_library(frame.f_globals.get("__name__")):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return None


def replay(steps: Sequence[Step], changed: dict[int, Any]) -> dict[int, Any]:
    """Follows other values, keyed by the id of a recorded tensor, through the later steps."""
    values = dict(changed)
    for step in steps:
        if step.repeatable and any(id(tensor) in values for tensor in step.inputs):
            outputs = step.run(*(values.get(id(tensor), tensor) for tensor in step.inputs))
            for old, new in zip(step.outputs, outputs, strict=True):
                values.setdefault(id(old), new)
    return values
