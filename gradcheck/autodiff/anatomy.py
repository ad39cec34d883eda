"""Looks at the ops inside a function, for its working precision and deliberate steps."""

from __future__ import annotations

import contextlib
from typing import Any

import tensorflow as tf

from gradcheck.autodiff.backends import dense, sources_of, trace
from gradcheck.autodiff.call import Program
from gradcheck.autodiff.nests import is_differentiable
from gradcheck.numerics.problem import Anatomy, epsilon, peak

_ROUNDING = (
    "Floor",
    "Ceil",
    "Round",
    "Rint",
    "Mod",
    "Truncate",
    "FakeQuant",
    "Quantize",
    "Bucketize",
)
_STEPPING = (
    *_ROUNDING, "Sign", "Less", "Greater", "Equal", "NotEqual", "Arg", "PyFunc", "EagerPyFunc",
    "CropAndResize", "ImageProjective", "Angle", "Atan2", "ReluGrad", "Relu6Grad", "LeakyReluGrad",
    "SeluGrad", "MaxPoolGrad", "MaxPool3DGrad", "Dilation2DBackprop",
)  # fmt: skip
_READS_NO_VALUES = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike", "VariableShape")


def is_random_op(op_type: str) -> bool:
    return any(word in op_type for word in ("Random", "Rng", "TruncatedNormal", "Multinomial"))


def inspect_program(program: Program) -> Anatomy:
    """Assumes steps, and no narrower type, where the function cannot be traced."""
    forward: list[Any] = []

    def body(tensors: list[Any]) -> list[Any]:
        sources = sources_of(program.leaves, tensors)
        with tf.GradientTape() as tape:
            tape.watch(sources)
            outputs = program(sources)
        forward[:] = tf.compat.v1.get_default_graph().get_operations()
        with contextlib.suppress(Exception):  # the check itself reports a broken backward pass
            return [dense(g) for g in tape.gradient(outputs, sources, outputs)]
        return outputs

    arrays = [leaf.value for leaf in program.leaves if leaf.variable is None]
    level = 0.0 if program is program.root else max(map(peak, program.root.outputs), default=0.0)
    program.root.evaluations += 1
    try:
        specs = [tf.TensorSpec(array.shape, array.dtype) for array in arrays]
        graph = trace(program.root, body, [specs]).graph
    except Exception:
        return Anatomy(undifferentiated_level=level)
    handles = [leaf.variable.handle for leaf in program.leaves if leaf.variable is not None]
    varying = {tensor.name for tensor in graph.inputs[: len(arrays)]}
    varying |= {inner.name for outer, inner in graph.captures if any(outer is h for h in handles)}
    eps, has_steps, rounds, in_forward = 0.0, False, False, set(forward)
    for op in graph.get_operations():
        if op.type in _READS_NO_VALUES or not any(t.name in varying for t in op.inputs):
            continue
        floats = [t for t in op.outputs if is_differentiable(t.dtype)]
        varying |= {t.name for t in (*floats, *(t for t in op.outputs if t.dtype == tf.variant))}
        eps = max([eps, *(epsilon(t.dtype.as_numpy_dtype) for t in floats)])
        if op in in_forward:
            has_steps |= _may_step(op.type) or (bool(op.outputs) and not floats)
            # An op that chooses by index, as sorting does, has a kink; its derivative has a step.
            has_steps |= program is not program.root and any(t.dtype.is_integer for t in op.outputs)
            rounds |= op.type.startswith(_ROUNDING) or (op.type == "Cast" and not floats)
    nested = [node for f in graph.as_graph_def().library.function for node in f.node_def]
    for node in nested:
        has_steps |= node.op.startswith(_STEPPING)
        rounds |= node.op.startswith(_ROUNDING)
        if node.op == "Cast":
            source, target = (tf.as_dtype(node.attr[key].type) for key in ("SrcT", "DstT"))
            if source.is_floating and target.is_floating and target.size < source.size:
                eps = max(eps, epsilon(target.as_numpy_dtype))
            has_steps |= source.is_floating and target.is_integer
    types = {op.type for op in forward} | {node.op for node in nested}
    return Anatomy(eps, has_steps, any(map(is_random_op, types)), rounds, level)


def _may_step(op_type: str) -> bool:
    return op_type.startswith(_STEPPING) or not hasattr(tf.raw_ops, op_type)
