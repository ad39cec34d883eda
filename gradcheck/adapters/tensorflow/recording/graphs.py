"""Runs a graph op by op, so that the recorder sees what a compiled function computes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from gradcheck.adapters.tensorflow import private
from gradcheck.adapters.tensorflow.binding import op_kinds
from gradcheck.adapters.tensorflow.recording.kernels import under_xla

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_LOOPS = ("While", "StatelessWhile")
_BRANCHES = ("If", "StatelessIf")
_CASES = ("Case", "StatelessCase")
# Takes the op, its attributes, its inputs and a function that runs it under XLA.
RunCompiled = Callable[[Any, dict[str, Any], list[Any], Callable[..., list[Any]]], list[Any]]


def _functions_of(op: Any) -> list[Any]:
    attrs = (attr.name for attr in op.op_def.attr if "func" in attr.type)
    return [function for attr in attrs for function in private.called_function(op, attr)]


def has_a_solver(function: Any, is_a_test: bool = False) -> bool:
    """Whether a graph has a loop that goes on until some floats pass a test, which may be never."""
    for op in private.signature_of(function)[0].get_operations():
        if is_a_test and any(tensor.dtype.is_floating for tensor in op.inputs):
            return True
        tests = private.called_function(op, "cond") if op.type in _LOOPS else []
        if any(has_a_solver(inner, is_a_test or inner in tests) for inner in _functions_of(op)):
            return True
    return False


def interruptible(function: Callable[..., Any], *example: Any) -> Callable[..., Any]:
    """The same function, with its solvers run op by op. Nothing can end a loop inside a graph."""
    runner = GraphRunner(lambda op, attrs, inputs, run: run(*inputs))
    is_opened = functools.cache(lambda graph: has_a_solver(graph) and runner.can_run(graph))

    def around(run: Any, graph: Any, *inputs: Any) -> Any:
        if tf.executing_eagerly() and is_opened(graph):
            return runner.in_place_of(graph, inputs)
        return run(graph, *inputs)

    def opened(*given: Any) -> Any:
        with private.around_graph_runs(around):
            return function(*given)

    return opened


class GraphRunner:
    """Goes through the ops of a graph in order, and runs each eagerly."""

    def __init__(self, run_compiled: RunCompiled) -> None:
        self._run_compiled = run_compiled
        self._kernel = functools.cache(_kernel)
        self._constant = functools.cache(_constant)
        self.op: Any = None  # the one that is running
        self.on_iteration: Callable[[int], None] = lambda _: None  # takes a loop's count so far

    def can_run(self, function: Any) -> bool:
        """An op that applies a function in a way of its own, as a dataset does, stays closed."""
        return all(
            all(map(self.can_run, _functions_of(op)))
            if op.type in _CALLS + _LOOPS + _BRANCHES + _CASES
            else not any("func" in attr.type for attr in op.op_def.attr)
            for op in private.signature_of(function)[0].get_operations()
        )

    def in_place_of(self, function: Any, inputs: Sequence[Any]) -> list[Any]:
        """What a run of the graph itself would return."""
        with private.tapes_paused():
            found = self.call(function, list(map(tf.convert_to_tensor, inputs)))
            # A tape tells the outputs from the inputs, and from each other, by their identity.
            return [t if t.dtype == tf.resource else private.identity(t) for t in found]

    def call(self, function: Any, inputs: Sequence[Any], compiled: bool = False) -> list[Any]:
        """`inputs` ends with the captured tensors."""
        graph, count, jit = private.signature_of(function)
        values = {source.name: t for source, t in zip(graph.inputs, inputs, strict=True)}
        done = {source.op.name for source in graph.inputs}

        def visit(op: Any) -> None:
            if op.type == "NoOp" or op.name in done:
                return
            done.add(op.name)
            for tensor in op.inputs:  # building a loop's gradient gives it inputs that come later
                visit(tensor.op)
            found = self._run(op, [values[tensor.name] for tensor in op.inputs], compiled or jit)
            values.update(zip((tensor.name for tensor in op.outputs), found, strict=True))

        for op in graph.get_operations():
            visit(op)
        self.op = None
        return [values[tensor.name] for tensor in graph.outputs[:count]]

    def _run(self, op: Any, inputs: list[Any], compiled: bool) -> list[Any]:
        def call(attr: str, given: list[Any], which: int = 0) -> list[Any]:
            return self.call(private.called_function(op, attr)[which], given, compiled)

        if op.type in _CALLS:
            return call("f", inputs)
        if op.type in _BRANCHES:
            return call("then_branch" if inputs[0] else "else_branch", inputs[1:])
        if op.type in _CASES:
            known = 0 <= int(inputs[0]) < len(op.get_attr("branches"))
            return call("branches", inputs[1:], int(inputs[0]) if known else -1)
        if op.type in _LOOPS:
            for count in itertools.count():
                if not call("cond", inputs)[0]:
                    return inputs
                self.on_iteration(count)
                inputs = call("body", inputs)
        if op.type == "Identity" and op.outputs[0].dtype == tf.resource:
            return inputs
        if op.type == "Const":
            return [self._constant(op)]
        self.op, (attrs, eager) = op, self._kernel(op)
        # From the same seed, XLA draws other numbers than an eager kernel does.
        if not (compiled and op.type.startswith("Stateless") and op_kinds.is_random(op.type)):
            try:
                return eager(*inputs) or []
            except tf.errors.OpError:
                if not compiled:
                    raise
        return self._run_compiled(op, attrs, inputs, under_xla(op.type, attrs, len(op.outputs)))


def _kernel(op: Any) -> tuple[dict[str, Any], Callable[..., list[Any]]]:
    attrs = {attr.name: _eager_form(op.get_attr(attr.name), attr.type) for attr in op.op_def.attr}
    return attrs, private.op_runner(op.type, attrs, len(op.outputs))


def _constant(op: Any) -> Any:
    tensor = tf.constant(tf.make_ndarray(op.get_attr("value")), op.outputs[0].dtype)
    private.set_written_value(tensor, private.written_value(op.outputs[0]))
    return tensor


def _eager_form(value: Any, kind: str) -> Any:
    if kind.startswith("list"):
        return [_eager_form(item, kind[5:-1]) for item in value]
    if kind == "shape":
        return None if value.unknown_rank else [axis.size for axis in value.dim]
    return value.as_datatype_enum if kind == "type" else value
