"""Runs a concrete function's graph op by op, so that the recorder can see into a loaded model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from gradcheck.autodiff import private

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_LOOPS = ("While", "StatelessWhile")
_BRANCHES = ("If", "StatelessIf")


def _with_item(items: tuple[Any, ...], index: Any, item: Any) -> tuple[Any, ...]:
    padded = items + (None,) * (int(index) - len(items))
    return (*padded[: int(index)], item, *padded[int(index) + 1 :])


# A replay cannot move the inside of a variant tensor, so each list becomes a tuple of tensors.
_ON_TUPLES: dict[str, Callable[..., Any]] = {
    "EmptyTensorList": lambda shape, most: (),
    "TensorListReserve": lambda shape, count: (None,) * int(count),
    "TensorListFromTensor": lambda tensor, shape: tuple(tf.unstack(tensor)),
    "TensorListSetItem": _with_item,
    "TensorListPushBack": lambda items, item: (*items, item),
    "TensorListGetItem": lambda items, index, shape: tf.convert_to_tensor(items[int(index)]),
    "TensorListStack": lambda items, shape: tf.stack(items),
    "TensorListLength": lambda items: tf.constant(len(items)),
    "TensorListElementShape": lambda items: tf.constant(-1),  # unknown, as a tuple needs none
    "OptionalFromValue": lambda *values: values,
    "OptionalNone": lambda: (),
}


def can_interpret(graph: Any) -> bool:
    return all(map(_can_run, graph.get_operations()))


def _can_run(op: Any) -> bool:
    functions = [attr.name for attr in op.op_def.attr if "func" in attr.type]
    if op.type in _CALLS + _LOOPS + _BRANCHES:
        return all(can_interpret(private.called_graph(op, attr)) for attr in functions)
    opaque = any(tensor.dtype == tf.variant for tensor in (*op.inputs, *op.outputs))
    return not functions and (not opaque or op.type in (*_ON_TUPLES, "Identity", "Placeholder"))


def interpret(graph: Any, inputs: Sequence[Any]) -> list[Any]:
    """`inputs` ends with the captured tensors."""
    values = {source.name: tensor for source, tensor in zip(graph.inputs, inputs, strict=True)}

    def visit(op: Any) -> None:
        if op.type == "NoOp" or (op.outputs and op.outputs[0].name in values):
            return
        for tensor in op.inputs:  # building a loop's gradient gives it inputs that come after it
            visit(tensor.op)
        found = _run(op, [values[tensor.name] for tensor in op.inputs])
        values.update(zip((tensor.name for tensor in op.outputs), found, strict=True))

    for op in graph.get_operations():
        visit(op)
    return [values[tensor.name] for tensor in graph.outputs]


def _run(op: Any, inputs: list[Any]) -> list[Any]:
    if op.type in _CALLS:
        return interpret(private.called_graph(op, "f"), inputs)
    if op.type in _BRANCHES:
        taken = "then_branch" if inputs[0] else "else_branch"
        return interpret(private.called_graph(op, taken), inputs[1:])
    if op.type in _LOOPS:
        while interpret(private.called_graph(op, "cond"), inputs)[0]:
            inputs = interpret(private.called_graph(op, "body"), inputs)
        return inputs
    if op.type in _ON_TUPLES:
        return [_ON_TUPLES[op.type](*inputs)]
    if op.type == "Identity" and op.outputs[0].dtype in (tf.variant, tf.resource):
        return inputs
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
