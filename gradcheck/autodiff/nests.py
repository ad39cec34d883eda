"""Walks nested arguments and outputs, naming each leaf by its path."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf


def map_leaves(change: Callable[[str, Any], Any], nest: Any, path: str) -> Any:
    """A copy of `nest` with `change(path, leaf)` in place of each leaf."""
    if isinstance(nest, Mapping):
        # Sorted, since a traced function and an eager one may order a dict differently.
        items = {k: map_leaves(change, nest[k], f"{path}[{k!r}]") for k in sorted(nest, key=str)}
        mapping = copy.copy(nest) if isinstance(nest, dict) else {}
        mapping.update({key: items[key] for key in nest})
        return mapping
    if isinstance(nest, tuple) and hasattr(nest, "_fields"):
        fields = zip(nest._fields, nest, strict=True)
        return type(nest)(*(map_leaves(change, value, f"{path}.{key}") for key, value in fields))
    if isinstance(nest, list | tuple):
        values = [map_leaves(change, value, f"{path}[{k}]") for k, value in enumerate(nest)]
        return values if isinstance(nest, list) else tuple(values)
    if dataclasses.is_dataclass(nest) and not isinstance(nest, type):
        record = copy.copy(nest)
        for field in dataclasses.fields(nest):
            value = map_leaves(change, getattr(nest, field.name), f"{path}.{field.name}")
            object.__setattr__(record, field.name, value)
        return record
    return change(path, nest)


def leaves(nest: Any, path: str) -> list[tuple[str, Any]]:
    found: list[tuple[str, Any]] = []
    map_leaves(lambda name, leaf: found.append((name, leaf)), nest, path)
    return found


def is_variable(value: Any) -> bool:
    return isinstance(value, tf.Variable | keras.Variable)


def is_array(value: Any) -> bool:
    """Whether `value` holds numbers or booleans as an array or tensor, dense or not."""
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufc" or value.dtype.name == "bfloat16"
    return isinstance(value, tf.Tensor | tf.SparseTensor | tf.RaggedTensor | tf.IndexedSlices)


def is_differentiable(dtype: Any) -> bool:
    dtype = tf.as_dtype(dtype)
    return bool(dtype.is_floating or dtype.is_complex)


def to_numpy(value: Any) -> np.ndarray[Any, Any]:
    """A tensor's or variable's numbers, perhaps without a copy: treat them as read-only."""
    if is_variable(value):
        return np.asarray(value.numpy())
    # NumPy cannot take a bfloat16 scalar from a tensor directly.
    return np.asarray(
        value.numpy() if isinstance(value, tf.Tensor) and not value.shape.rank else value
    )


def values_of(value: Any) -> Any:
    """The dense tensor that holds a sparse or ragged tensor's numbers."""
    if isinstance(value, tf.Tensor):
        return value
    if isinstance(value, tf.RaggedTensor):
        return value.flat_values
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
    return like.with_values(values) if isinstance(like, tf.SparseTensor) else values


def output_tensors(outputs: Any, differentiable: bool = True) -> list[tuple[str, Any]]:
    """The numeric leaves of what a function returned, as named dense tensors."""
    found = [("output", outputs)] if isinstance(outputs, tf.Tensor) else leaves(outputs, "output")
    tensors = [
        (name, values_of(np.asarray(leaf) if isinstance(leaf, float | complex) else leaf))
        for name, leaf in found
        if is_array(leaf) or is_variable(leaf) or isinstance(leaf, float | complex)
    ]
    numeric = [(n, t) for n, t in tensors if t.dtype not in (tf.string, tf.resource, tf.variant)]
    return [(n, t) for n, t in numeric if not differentiable or is_differentiable(t.dtype)]


def detached(nest: Any) -> Any:
    """A copy whose dense arrays, tensors and variables are NumPy arrays of their own."""

    def detach(_: str, leaf: Any) -> Any:
        dense = isinstance(leaf, np.ndarray | tf.Tensor) or is_variable(leaf)
        return (
            np.array(to_numpy(leaf)) if dense and leaf.dtype not in ("string", "variant") else leaf
        )

    return map_leaves(detach, nest, "")
