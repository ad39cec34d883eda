"""Runs a custom gradient, a graph or a rule again as a whole, on other tensors."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gradcheck.adapters.tensorflow import private
from gradcheck.program.kernels import Run
from gradcheck.program.program import Op

# Takes an op's inputs, and gives the function that its cotangents go to.
Backward = Callable[..., Callable[..., Any]]


def _is_tensor(leaf: Any) -> bool:
    return isinstance(leaf, tf.Tensor) and not isinstance(leaf, tf.Variable)


def tensors_in(nest: Any) -> list[Any]:
    if _is_tensor(nest):
        return [nest]
    if isinstance(nest, list | tuple) and all(map(_is_tensor, nest)):
        return list(nest)
    return list(filter(_is_tensor, tf.nest.flatten(nest, expand_composites=True)))


def _refilled(nest: Any, change: Callable[[Any], Any]) -> Any:
    """`nest`, with `change(tensor)` in the place of each of `tensors_in(nest)`."""

    def one(leaf: Any) -> Any:
        if isinstance(leaf, tf.Variable) or not tensors_in(leaf):
            return leaf
        return tf.nest.map_structure(
            lambda part: change(part) if _is_tensor(part) else part, leaf, expand_composites=True
        )

    if isinstance(nest, list | tuple) and all(map(_is_tensor, nest)):
        return list(map(change, nest))
    return tf.nest.map_structure(one, nest)


def with_tensors(nest: Any, tensors: Sequence[Any]) -> Any:
    rest = iter(tensors)
    return _refilled(nest, lambda _: next(rest))


def renewed(gradients: Any) -> Any:
    """With tensors of their own, where a rule handed on what it was given."""
    return _refilled(gradients, private.identity)


def checksums(tensors: Sequence[Any]) -> list[int]:
    arrays = (private.numbers_of(t) for t in tensors if t.dtype.is_floating or t.dtype.is_complex)
    return [zlib.crc32(np.ravel(array).view(np.uint8).data) for array in arrays]


def rerun_custom_gradient(f: Any, args: Any, kwargs: Any) -> Run:
    placeholder = tf.zeros(())
    plain = not kwargs and all(map(_is_tensor, args))
    given = [placeholder] * len(args) if plain else (args, kwargs)  # so as to hold no activations

    def rerun(*tensors: Any) -> list[Any]:
        filled = with_tensors(given, tensors)
        own, named = (filled, {}) if plain else filled
        return tensors_in(tf.custom_gradient(f)(*own, **named))

    return rerun


def rerun_graph(function: Any, count: int) -> Run:
    return lambda *given: tensors_in(private.call_graph(function, given[:count], given[count:]))


def rerun_backward(owner: Op) -> Backward:
    def backward_of(*inputs: Any) -> Any:
        found = []

        def catch(put: Any, name: Any, outputs: Any, inputs: Any, backward: Any) -> None:
            found.append(backward)
            put(name, outputs, inputs, backward)

        assert owner.rerun is not None
        with private.around_taped_calls(catch):
            owner.rerun(*inputs)
        return found[-1]

    return backward_of


def rerun_registered_rule(rule: Any, op: Any, outputs: int) -> Backward:
    attrs = dict(zip((op.attrs or ())[::2], (op.attrs or ())[1::2], strict=True))

    def backward_of(*inputs: Any) -> Any:
        rerun = copy.copy(op)
        rerun.inputs, rerun.outputs = inputs, private.op_runner(op.type, attrs, outputs)(*inputs)
        return lambda *cotangents: rule(rerun, *cotangents)

    return backward_of


def with_cotangents_like(cotangents: Sequence[Any], backward_of: Backward, count: int) -> Run:
    """A function of an op's `count` inputs, and then of the tensors in its cotangents."""

    def rerun(*tensors: Any) -> list[Any]:
        backward = backward_of(*tensors[:count])
        return tensors_in(backward(*with_tensors(cotangents, tensors[count:])))

    return rerun
