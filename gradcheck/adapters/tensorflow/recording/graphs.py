"""Runs a graph op by op, so that the recorder sees what a compiled function computes."""

from __future__ import annotations

import functools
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


class GraphRunner:
    def __init__(self, run_compiled: RunCompiled) -> None:
        self._run_compiled = run_compiled
        self._kernel = functools.cache(_kernel)
        self._constant = functools.cache(_constant)
        self.op: Any = None  # the one that is running

    def can_run(self, function: Any) -> bool:
        """An op that applies a function in a way of its own, as a dataset does, stays closed."""
        return all(
            all(map(self.can_run, _functions_of(op)))
            if op.type in _CALLS + _LOOPS + _BRANCHES + _CASES
            else not any("func" in attr.type for attr in op.op_def.attr)
            for op in private.signature_of(function)[0].get_operations()
        )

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
            while call("cond", inputs)[0]:
                inputs = call("body", inputs)
            return inputs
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
