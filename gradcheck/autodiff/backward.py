"""Looks at the ops of a backward pass: how they round, and whether they draw random numbers."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gradcheck import clock
from gradcheck.autodiff import op_kinds
from gradcheck.autodiff.backends import Engine
from gradcheck.autodiff.call import Call
from gradcheck.autodiff.failures import CANNOT_RUN
from gradcheck.autodiff.nests import is_differentiable, to_numpy
from gradcheck.autodiff.private import NARROW, binary_op, eager_tensor
from gradcheck.autodiff.replay import WIDER, wide
from gradcheck.autodiff.trace import Step, operations, recording
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import Array, epsilon, widen


class BackwardPass:
    """One recorded forward and backward pass."""

    def __init__(self, differentiate: Callable[[], tuple[Sequence[Any], Sequence[Any]]]) -> None:
        """`differentiate` returns outputs, which are the last thing before the backward pass."""
        with recording(into_graphs=True) as steps:
            outputs, self.gradients = differentiate()
        ops, last = operations(steps), set(map(id, outputs))
        end = max((k + 1 for k, op in enumerate(ops) if last & set(map(id, op.outputs))), default=0)
        self._forward, self._backward = ops[:end], ops[end:]

    def draws(self) -> tuple[bool, bool]:
        """Whether it draws random numbers, and whether any differ from the forward pass's."""

        def drawn(ops: list[Step]) -> set[bytes]:
            random = (op for op in ops if op_kinds.is_random(op.name))
            floats = (t for op in random for t in op.outputs if t.dtype.is_floating)
            return {to_numpy(tensor).tobytes() for tensor in floats}

        backward = drawn(self._backward)
        return bool(backward), bool(backward - drawn(self._forward))

    def roundings(self, count: int, carried: bool) -> Iterator[list[Array | None]]:
        """How far the gradients move when every result is off by a last place or two.

        Only if `carried` do the forward pass's errors reach its later ops. Otherwise every
        activation stays on its side of its kink.
        """
        rng, read = np.random.default_rng(0), {id(t) for op in self._backward for t in op.inputs}
        saved = [op for op in self._forward if _rounds(op) and read & set(map(id, op.outputs))]
        # Max pooling's rule compares what was saved, so those ties must stay.
        compared = {id(t) for op in self._backward if op_kinds.may_jump(op.name) for t in op.inputs}
        last_use = {id(t): op for op in self._backward for t in op.inputs}
        last_use |= dict.fromkeys(map(id, self.gradients))  # type: ignore[arg-type]
        for number in range(count):
            whole = carried and number % 2
            values = self._carried_errors(rng, compared) if whole else {}
            for op in () if whole else saved:
                results = op.outputs if number else _correctly_rounded(op, op.inputs, op.outputs)
                for t, y in zip(op.outputs, results, strict=True):
                    apart = number % 2 and id(t) not in compared
                    values[id(t)] = _scattered(y, rng) if apart else _nudged(y, rng, False)
            for op in self._backward:
                if _computes_floats(op):
                    inputs = [values.get(id(t), t) for t in op.inputs]
                    results = _run_again(op, inputs)
                    if not number and _may_stall(op):
                        results = _correctly_rounded(op, inputs, results)
                    for t, y in zip(op.outputs, results, strict=True):
                        if is_differentiable(t.dtype) or t.dtype == tf.variant:
                            values[id(t)] = _nudged(y, rng) if _rounds(op) else y
                for tensor in op.inputs:
                    if last_use[id(tensor)] is op:
                        values.pop(id(tensor), None)
            yield [
                None if g is None else widen(to_numpy(values.get(id(g), g))) - widen(to_numpy(g))
                for g in self.gradients
            ]

    def _carried_errors(self, rng: np.random.Generator, kept: set[int]) -> dict[int, Any]:
        """The forward pass's results, each computed from the nudged ones before it."""
        values: dict[int, Any] = {}
        for op in filter(_computes_floats, self._forward):
            results = _run_again(op, [values.get(id(t), t) for t in op.inputs])
            for t, y in zip(op.outputs, results, strict=True):
                if is_differentiable(t.dtype) and id(t) not in kept:
                    values[id(t)] = _scattered(y, rng) if _rounds(op) else y
        return values


def _computes_floats(op: Step) -> bool:
    return op.repeatable and any(is_differentiable(t.dtype) for t in op.outputs)


def _run_again(op: Step, inputs: Sequence[Any]) -> list[Any]:
    clock.tick()
    try:
        return op.run(*inputs)
    except tf.errors.InvalidArgumentError:  # a guard
        return op.outputs


def _rounds(op: Step) -> bool:
    widens = op.name == "Cast" and op.outputs[0].dtype.size >= op.inputs[0].dtype.size
    return op.repeatable and op.name not in op_kinds.EXACT and not widens


def _may_stall(op: Step) -> bool:
    """Some kernels keep a running sum in 16 bits, which stops growing after a few hundred terms."""
    return op_kinds.sums(op.name) and op.outputs[0].dtype.name in NARROW


def _correctly_rounded(op: Step, inputs: Sequence[Any], results: list[Any]) -> list[Any]:
    """A kernel can lose digits inside itself, as cross-entropy does in `probability - label`."""
    try:
        exact = op.retyped(WIDER)(*map(wide, inputs))
    except tf.errors.OpError:  # no float64 kernel
        return results
    pairs = zip(exact, results, strict=True)
    return [tf.cast(y, t.dtype) if t.dtype in WIDER and y.shape == t.shape else t for y, t in pairs]


@functools.cache
def _nudge(places: int, dtype: Any) -> tuple[Any, Any]:
    """A factor, and a term for what underflow loses. Only float16 is not flushed to zero."""
    kind = dtype.real_dtype.as_numpy_dtype
    lost = {tf.float16: 2.0**-24, tf.float64: 2.0**-1022}.get(dtype.real_dtype, 2.0**-126)
    return tf.constant(1 + places * epsilon(kind), dtype), tf.constant(places * lost, dtype)


def _nudged(tensor: Any, rng: np.random.Generator, may_underflow: bool = True) -> Any:
    """A saved zero stays one, as the backward pass may branch on it."""
    if not is_differentiable(dtype := tensor.dtype):
        return tensor
    factor, term = _nudge(limits.RESULT_NUDGES[rng.integers(len(limits.RESULT_NUDGES))], dtype)
    (scaled,) = binary_op("Mul", dtype)(tensor, factor)
    return binary_op("AddV2", dtype)(scaled, term)[0] if may_underflow else scaled


def _scattered(tensor: Any, rng: np.random.Generator) -> Any:
    """Each entry nudged on its own: under one factor, errors that cancel do so in every run."""
    if not is_differentiable(dtype := tensor.dtype):
        return tensor
    factors = np.array([to_numpy(_nudge(places, dtype)[0]) for places in limits.RESULT_NUDGES])
    chosen = rng.integers(len(factors), size=tuple(tensor.shape), dtype=np.uint8)
    return binary_op("Mul", dtype)(tensor, eager_tensor(np.asarray(factors[chosen])))[0]


def entries_computed(call: Call) -> int:
    """By one forward and backward pass, or by as much of it as runs."""
    engine = Engine(call)
    with recording() as steps, contextlib.suppress(*CANNOT_RUN):
        engine.derivatives(engine.point, [np.ones_like(y) for y in call.outputs])
    return sum(t.shape.num_elements() or 0 for op in operations(steps) for t in op.outputs)
