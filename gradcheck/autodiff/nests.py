"""Walks nested arguments and outputs, naming each leaf by its path."""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gradcheck.autodiff.discovery import is_library
from gradcheck.autodiff.private import keras_mask, numbers_of, set_keras_mask
from gradcheck.errors import UsageError

DEEPEST = 100
_PLAIN = (np.ndarray, np.generic, tf.Tensor, tf.Variable, str, int, float, complex, type(None))
_Parts = tuple[list[tuple[str, Any]], Callable[[list[Any]], Any]]


def map_leaves(
    change: Callable[[str, Any], Any], nest: Any, path: str, _above: tuple[int, ...] = ()
) -> Any:
    """A copy of `nest` with `change(path, leaf)` in place of each leaf."""
    parts = None if isinstance(nest, _PLAIN) else _parts(nest)
    if parts is None or (not _is_container(nest) and not _holds_floats(nest)):
        return change(path, nest)
    if id(nest) in _above and not _is_container(nest):  # an object's way back to its owner
        return nest
    if id(nest) in _above or len(_above) >= DEEPEST:
        why = "holds itself" if id(nest) in _above else f"is nested more than {DEEPEST} deep"
        raise UsageError(f"{path[:60]} {why}: pass the tensors in a plainer structure")
    items, rebuild = parts
    return rebuild([map_leaves(change, v, path + step, (*_above, id(nest))) for step, v in items])


def _is_container(nest: Any) -> bool:
    return isinstance(nest, Mapping | list | tuple) or dataclasses.is_dataclass(nest)


def _parts(nest: Any) -> _Parts | None:
    """The items of `nest`, each with its step in a path, and how to build one like it."""
    if isinstance(nest, Mapping):
        keys = sorted(nest, key=str)  # a traced function and an eager one may order them apart

        def mapping(values: list[Any]) -> Any:
            built = copy.copy(nest) if isinstance(nest, dict) else dict.fromkeys(nest)
            built.update(zip(keys, values, strict=True))
            return built

        return [(f"[{key!r}]", nest[key]) for key in keys], mapping
    if isinstance(nest, tuple) and hasattr(nest, "_fields"):
        return [(f".{k}", v) for k, v in zip(nest._fields, nest, strict=True)], type(nest)._make  # type: ignore[attr-defined]
    for kind in (list, tuple, collections.deque):
        if isinstance(nest, kind):
            return [(f"[{k}]", item) for k, item in enumerate(nest)], kind
    if is_array(nest) or is_variable(nest) or isinstance(nest, type):
        return None
    if isinstance(nest, tf.TensorArray):
        items = [(".stack()", nest.stack())]
        return items, lambda values: _tensor_array(*values)
    if not isinstance(nest, tf.experimental.ExtensionType) and not isinstance(
        nest, types.SimpleNamespace
    ):
        components = (
            tf.nest.flatten(nest, expand_composites=True) if not tf.nest.is_nested(nest) else [nest]
        )
        if [id(part) for part in components] != [id(nest)]:  # such as a linear operator
            items = [(f".components[{k}]", part) for k, part in enumerate(components)]
            return items, lambda v: tf.nest.pack_sequence_as(nest, v, expand_composites=True)
        if not dataclasses.is_dataclass(nest) and (
            callable(nest) or is_library(type(nest).__module__)
        ):
            return None  # a layer's tensors are its weights
    return _attributes(nest)


def _tensor_array(stacked: Any) -> Any:
    return tf.TensorArray(stacked.dtype, stacked.shape[0], clear_after_read=False).unstack(stacked)


def _attributes(record: Any) -> _Parts:
    slots = [
        n for kind in type(record).__mro__ for n in tf.nest.flatten(vars(kind).get("__slots__", ()))
    ]
    names = [
        n for n in (*getattr(record, "__dict__", ()), *slots) if not n.startswith(("__", "_tf_"))
    ]
    names = [name for name in names if hasattr(record, name)]

    def rebuild(values: list[Any]) -> Any:
        frozen = isinstance(record, tf.experimental.ExtensionType)
        built = object.__new__(type(record)) if frozen else copy.copy(record)
        for name, value in zip(names, values, strict=True):
            object.__setattr__(built, name, value)
        return built

    return [(f".{name}", getattr(record, name)) for name in names], rebuild


def _holds_floats(record: Any) -> bool:
    """Any other object is passed on as it is, not copied."""
    pending, seen = [record], {}
    while pending:
        item = pending.pop()
        if (is_array(item) or is_variable(item)) and is_differentiable(item.dtype):
            return True
        if id(item) not in seen and not isinstance(item, _PLAIN) and (parts := _parts(item)):
            seen[id(item)] = item
            pending += [value for _, value in parts[0]]
    return False


def leaves(nest: Any, path: str) -> list[tuple[str, Any]]:
    found: list[tuple[str, Any]] = []

    def note(name: str, leaf: Any) -> Any:
        found.append((name, leaf))
        return leaf

    map_leaves(note, nest, path)
    return found


def is_variable(value: Any) -> bool:
    return isinstance(value, tf.Variable | keras.Variable)


def is_array(value: Any) -> bool:
    """Whether `value` holds numbers or booleans as an array or tensor, dense or not."""
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufc" or value.dtype.name == "bfloat16"
    return isinstance(value, tf.Tensor | tf.SparseTensor | tf.RaggedTensor | tf.IndexedSlices)


@functools.cache
def is_differentiable(dtype: Any) -> bool:
    if isinstance(dtype, np.dtype):
        return dtype.kind in "fc" or dtype.name == "bfloat16"
    dtype = tf.as_dtype(dtype)
    return bool(dtype.is_floating or dtype.is_complex)


def to_numpy(value: Any) -> np.ndarray[Any, Any]:
    """A tensor's or variable's numbers, perhaps without a copy: treat them as read-only."""
    if isinstance(value, tf.Tensor):
        return numbers_of(value)
    return np.asarray(value.numpy() if is_variable(value) else value)


def values_of(value: Any) -> Any:
    """The dense tensor that holds a sparse or ragged tensor's numbers."""
    if isinstance(value, tf.Tensor):
        return value
    if isinstance(value, tf.RaggedTensor):
        return value.flat_values
    if isinstance(value, np.ndarray | np.generic) and value.dtype.char in "gG":
        raise UsageError(f"TensorFlow has no {value.dtype.name} (longdouble): use float64")
    if isinstance(value, np.ndarray):
        value = np.array(value, value.dtype.newbyteorder("="))  # TensorFlow may keep the buffer
    return value.values if isinstance(value, tf.SparseTensor) else tf.convert_to_tensor(value)


def accessor(value: Any) -> str:
    """`values_of`, as the attribute to write in source code."""
    if isinstance(value, tf.RaggedTensor):
        return ".flat_values"
    return ".values" if isinstance(value, tf.SparseTensor) else ""


def with_values(like: Any, values: Any) -> Any:
    if isinstance(like, tf.RaggedTensor):
        return like.with_flat_values(values)
    if isinstance(like, tf.SparseTensor):
        return like.with_values(values)
    if isinstance(like, tf.Tensor) and isinstance(values, tf.Tensor):
        set_keras_mask(values, keras_mask(like))
    return values


def structure(value: Any) -> list[tuple[str, Any]]:
    """The integer tensors that say where a sparse or ragged tensor's numbers lie."""
    if isinstance(value, tf.RaggedTensor):
        return [(f".nested_row_splits[{k}]", s) for k, s in enumerate(value.nested_row_splits)]
    if isinstance(value, tf.SparseTensor):
        return [(".indices", value.indices), (".dense_shape", value.dense_shape)]
    return []


def output_tensors(outputs: Any, differentiable: bool = True) -> list[tuple[str, Any]]:
    """The numeric leaves of what a function returned, as named dense tensors."""
    found = [("output", outputs)] if isinstance(outputs, tf.Tensor) else leaves(outputs, "output")
    for name, leaf in found:
        if isinstance(leaf, Iterator):
            raise UsageError(f"{name} is an iterator, whose tensors stay hidden: return a list")
    tensors = [
        (name, values_of(np.asarray(leaf) if isinstance(leaf, float | complex) else leaf))
        for name, leaf in found
        if is_array(leaf) or is_variable(leaf) or isinstance(leaf, float | complex)
    ]
    tensors += [(name + step, part) for name, leaf in found for step, part in structure(leaf)]
    numeric = [(n, t) for n, t in tensors if t.dtype not in (tf.string, tf.resource, tf.variant)]
    return [(n, t) for n, t in numeric if not differentiable or is_differentiable(t.dtype)]


def detached(nest: Any) -> Any:
    """A copy whose dense arrays, tensors and variables are NumPy arrays of their own."""

    def detach(_: str, leaf: Any) -> Any:
        dense = isinstance(leaf, np.ndarray | tf.Tensor) or is_variable(leaf)
        dense = dense and keras_mask(leaf) is None  # an array cannot carry one
        return (
            np.array(to_numpy(leaf)) if dense and leaf.dtype not in ("string", "variant") else leaf
        )

    return map_leaves(detach, nest, "")
