"""Runs a concrete function's graph op by op, so that the recorder can see into a loaded model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from gradcheck.autodiff import private

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")


def can_interpret(graph: Any) -> bool:
    """Not loops and branches, whose bodies are functions of their own."""
    return all(
        can_interpret(private.called_graph(op))
        if op.type in _CALLS
        else not any("func" in attr.type for attr in op.op_def.attr)
        for op in graph.get_operations()
    )


def interpret(graph: Any, inputs: Sequence[Any]) -> list[Any]:
    """`inputs` ends with the captured tensors."""
    values = {source.name: tensor for source, tensor in zip(graph.inputs, inputs, strict=True)}
    for op in graph.get_operations():  # each comes after all that it waits for
        if op.type != "NoOp" and not (op.outputs and op.outputs[0].name in values):
            found = _run(op, [values[tensor.name] for tensor in op.inputs])
            values.update(zip((tensor.name for tensor in op.outputs), found, strict=True))
    return [values[tensor.name] for tensor in graph.outputs]


def _run(op: Any, inputs: list[Any]) -> list[Any]:
    if op.type in _CALLS:
        return interpret(private.called_graph(op), inputs)
    if op.type == "Const":
        return [tf.constant(tf.make_ndarray(op.get_attr("value")), op.outputs[0].dtype)]
    attrs = {attr.name: _eager_form(op.get_attr(attr.name), attr.type) for attr in op.op_def.attr}
    return private.op_runner(op.type, attrs, len(op.outputs))(*inputs) or []


def _eager_form(value: Any, kind: str) -> Any:
    if kind.startswith("list"):
        return [_eager_form(item, kind[5:-1]) for item in value]
    if kind == "shape":
        return None if value.unknown_rank else [axis.size for axis in value.dim]
    return value.as_datatype_enum if kind == "type" else value
