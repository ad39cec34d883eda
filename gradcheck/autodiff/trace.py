"""Records the ops, custom gradients, graphs and layers that an eager call goes through."""

from __future__ import annotations

import inspect
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from types import FrameType
from typing import Any

import tensorflow as tf

from gradcheck.autodiff import nests, private
from gradcheck.autodiff.channels import channels_last_if_needed
from gradcheck.autodiff.discovery import is_library
from gradcheck.autodiff.failures import CANNOT_RUN
from gradcheck.autodiff.graphs import can_interpret, interpret
from gradcheck.autodiff.layers import is_layer, layer_classes
from gradcheck.autodiff.patching import patched


class Kind(StrEnum):
    OP = "op"
    CUSTOM_GRADIENT = "custom_gradient"
    GRAPH = "function"  # a concrete function


@dataclass(eq=False)
class Step:
    kind: Kind
    name: str
    inputs: list[Any]
    outputs: list[Any] = field(default_factory=list)
    attrs: dict[str, Any] = field(default_factory=dict)
    again: Callable[..., list[Any]] | None = None  # runs what is no op, on other inputs
    body: Callable[..., list[Any]] | None = None  # the same, where no gradient is wanted
    children: list[Step] = field(default_factory=list)  # the body of what is no op, if it is open
    source: str | None = None
    layers: tuple[Any, ...] = ()  # that were running, outermost first

    @cached_property
    def run(self) -> Callable[..., list[Any]]:
        return self.again or private.op_runner(self.name, self.attrs, len(self.outputs))

    def retyped(self, types: Mapping[Any, Any]) -> Callable[..., list[Any]]:
        """`run` of an op, for inputs of other types."""
        attrs = private.retyped(self.name, self.attrs, types)
        return private.op_runner(self.name, attrs, len(self.outputs))

    @property
    def repeatable(self) -> bool:
        """Whether it is an op whose outputs follow from its inputs."""
        return self.kind == Kind.OP and bool(self.outputs) and not private.is_stateful(self.name)


def operations(steps: Sequence[Step]) -> list[Step]:
    """The ops and closed graphs, in the order that they ran."""
    opened = (
        operations(s.children) if s.children or s.kind == Kind.CUSTOM_GRADIENT else [s]
        for s in steps
    )
    return [step for part in opened for step in part]


def source_of(fn: Any) -> str | None:
    """Where a function, or a layer's `call`, is defined."""
    target = type(fn).call if is_layer(fn) else fn
    target = getattr(target, "func", getattr(target, "python_function", target))
    code = getattr(inspect.unwrap(target), "__code__", None)
    return code and f"{code.co_filename}:{code.co_firstlineno}"


@contextmanager
def functions_opened() -> Iterator[None]:
    """Runs the body of each `tf.function` eagerly."""
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        with warnings.catch_warnings(), channels_last_if_needed():
            warnings.filterwarnings("ignore", module="tensorflow")  # tf.data warns of the switch
            yield
    finally:
        tf.config.run_functions_eagerly(before)


@contextmanager
def recording(places: bool = False, into_graphs: bool = False) -> Iterator[list[Step]]:
    """The steps that run inside. With `places`, each has its source line and its layers."""
    recorder = _Recorder(places, into_graphs)
    with ExitStack() as stack:
        stack.enter_context(functions_opened())
        stack.enter_context(private.listening_to_ops(recorder.op))
        stack.enter_context(private.around_custom_gradients(recorder.custom_gradient))
        stack.enter_context(private.around_concrete_functions(recorder.graph))
        for kind in layer_classes() if places else ():
            stack.enter_context(patched(kind, "__call__", recorder.layer))
        yield recorder.open[0]


class _Recorder:
    def __init__(self, places: bool, into_graphs: bool) -> None:
        self.open: list[list[Step]] = [[]]
        self._into_graphs = into_graphs
        self._places, self._layers = places, tuple[Any, ...]()

    def op(self, name: str, inputs: list[Any], attrs: dict[str, Any], outputs: list[Any]) -> None:
        source = _calling_line() if self._places else None
        step = Step(Kind.OP, name, inputs, outputs, attrs, source=source, layers=self._layers)
        self.open[-1].append(step)

    def layer(self, original: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
        outer, self._layers = self._layers, (*self._layers, layer)
        try:
            return original(layer, *args, **kwargs)
        finally:
            self._layers = outer

    def custom_gradient(self, original: Any, f: Any, args: Any, kwargs: Any) -> Any:
        def apply(function: Any, tensors: Sequence[Any]) -> Any:
            if not kwargs and all(isinstance(arg, tf.Tensor) for arg in args):
                return function(*tensors)
            rest = iter(tensors)
            given = tf.nest.map_structure(
                lambda leaf: next(rest) if isinstance(leaf, tf.Tensor) else leaf,
                (args, kwargs),
                expand_composites=True,
            )
            return function(*given[0], **given[1])

        def body(*tensors: Any) -> list[Any]:
            results = tf.nest.flatten(apply(f, tensors)[0], expand_composites=True)
            return list(map(tf.convert_to_tensor, results))

        name = getattr(f, "__name__", type(f).__name__)
        step = Step(Kind.CUSTOM_GRADIENT, name, _tensors((args, kwargs)), body=body)
        step.again = lambda *tensors: _tensors(apply(tf.custom_gradient(f), tensors))
        step.source = source_of(f) if self._places else None
        if self._places and is_library(getattr(f, "__module__", None)):
            step.source = _calling_line() or step.source
        return self._enclose(step, lambda: original(f, args, kwargs))

    def graph(self, original: Any, function: Any, inputs: Any, captured_inputs: Any) -> Any:
        def again(*tensors: Any) -> list[Any]:
            return _tensors(private.call_graph(function, tensors[:count], tensors[count:]))

        if not tf.executing_eagerly():
            return original(function, inputs, captured_inputs)
        tensors = [t.handle if isinstance(t, tf.Variable) else t for t in inputs]
        count = len(tensors)
        step = Step(Kind.GRAPH, function.graph.name, [*tensors, *captured_inputs], again=again)
        step.source = _calling_line() if self._places else None

        def proceed() -> Any:
            # A tape would take the ops' own gradient rules for those of the graph.
            if self._into_graphs and not private.a_tape_is_active():
                with suppress(*CANNOT_RUN):  # as where an op has a kernel only under XLA
                    if can_interpret(function.graph):
                        found = interpret(function.graph, step.inputs)
                        return function.function_type.pack_output(found)
            result = original(function, inputs, captured_inputs)
            step.children.clear()
            return result

        return self._enclose(step, proceed)

    def _enclose(self, step: Step, proceed: Callable[[], Any]) -> Any:
        self.open.append(step.children)
        try:
            result = proceed()
        finally:
            self.open.pop()
        step.outputs, step.layers = _tensors(result), self._layers
        self.open[-1].append(step)
        return result


def _tensors(nest: Any) -> list[Any]:
    flat = tf.nest.flatten(nest, expand_composites=True)
    return [leaf for leaf in flat if isinstance(leaf, tf.Tensor) and not nests.is_variable(leaf)]


def _calling_line() -> str | None:
    """The innermost line of the user's code on the stack, unless gradcheck's call is nearer."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") != "gradcheck.autodiff.call":
        if not is_library(frame.f_globals.get("__name__")):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return None
