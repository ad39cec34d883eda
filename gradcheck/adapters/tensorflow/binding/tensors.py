"""TensorFlow's tensors, variables and containers."""

from __future__ import annotations

import functools
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gradcheck.adapters.tensorflow import private
from gradcheck.adapters.tensorflow.binding.tape import dense, unwrap
from gradcheck.frameworks.keras.private import carry_mask
from gradcheck.frameworks.loading import name_for_type
from gradcheck.frameworks.nests import attributes
from gradcheck.frameworks.tensors import Named, Parts, Tensors
from gradcheck.numerics.layout import Array


@functools.cache
def is_differentiable(dtype: Any) -> bool:
    dtype = tf.as_dtype(dtype)
    return bool(dtype.is_floating or dtype.is_complex)


@functools.cache
def _numpy_dtype(dtype: Any) -> np.dtype[Any] | None:
    dtype = tf.as_dtype(dtype)
    return None if dtype in (tf.string, tf.resource, tf.variant) else np.dtype(dtype.as_numpy_dtype)


def _tensor_array(stacked: Any) -> Any:
    return tf.TensorArray(stacked.dtype, stacked.shape[0], clear_after_read=False).unstack(stacked)


class TensorFlowTensors(Tensors):
    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, tf.Tensor | tf.SparseTensor | tf.RaggedTensor | tf.IndexedSlices)

    def is_variable(self, value: Any) -> bool:
        return isinstance(value, tf.Variable | keras.Variable)

    def unwrap(self, value: Any) -> Any:
        return unwrap(value)

    def dtype_of(self, value: Any) -> np.dtype[Any] | None:
        return _numpy_dtype(value.dtype)

    def numbers(self, value: Any) -> Array:
        if isinstance(value, tf.Tensor):
            return private.numbers_of(value)
        with tf.device("CPU"):  # on a GPU, a sum of IndexedSlices has no fixed order
            return private.numbers_of(self.values_of(value))

    def tensor(self, array: Array, like: Any = None) -> Any:
        array = np.array(array)  # TensorFlow may keep the buffer
        private.start_runtime()
        return private.eager_tensor(array) if tf.executing_eagerly() else tf.constant(array)

    def variable(self, array: Array, like: Any) -> Any:
        return tf.Variable(array)

    def values_of(self, value: Any) -> Any:
        if isinstance(value, tf.Tensor):
            return value
        if isinstance(value, tf.RaggedTensor):
            return value.flat_values
        if isinstance(value, tf.SparseTensor):
            return value.values
        return tf.convert_to_tensor(unwrap(value))

    def with_values(self, like: Any, values: Any) -> Any:
        if isinstance(like, tf.RaggedTensor):
            return like.with_flat_values(values)
        if isinstance(like, tf.SparseTensor):
            return like.with_values(values)
        if isinstance(like, tf.Tensor) and isinstance(values, tf.Tensor):
            carry_mask(like, values)
        return values

    def accessor(self, value: Any) -> str:
        if isinstance(value, tf.RaggedTensor):
            return ".flat_values"
        return ".values" if isinstance(value, tf.SparseTensor) else ""

    def structure(self, value: Any) -> Named:
        if isinstance(value, tf.RaggedTensor):
            return [(f".nested_row_splits[{k}]", s) for k, s in enumerate(value.nested_row_splits)]
        if isinstance(value, tf.SparseTensor):
            return [(".indices", value.indices), (".dense_shape", value.dense_shape)]
        return []

    def fits_an_array(self, value: Any) -> bool:
        return isinstance(value, tf.Tensor) or self.is_variable(value)

    def parts(self, nest: Any) -> Parts | None:
        if name_for_type(type(nest)) != "tensorflow":  # type: ignore[arg-type]
            return None
        if isinstance(nest, tf.TensorArray):
            return [(".stack()", nest.stack())], lambda values: _tensor_array(*values)
        if isinstance(nest, tf.experimental.ExtensionType):
            return attributes(nest, lambda frozen: object.__new__(type(frozen)))
        opened = not tf.nest.is_nested(nest)
        components = tf.nest.flatten(nest, expand_composites=True) if opened else [nest]
        if [id(part) for part in components] == [id(nest)]:
            return None
        items = [(f".components[{k}]", part) for k, part in enumerate(components)]
        return items, lambda values: tf.nest.pack_sequence_as(nest, values, expand_composites=True)

    def renewed(self, tensor: Any) -> Any:
        """A cache, such as a bijector's, goes by the object."""
        return private.identity(tensor) if tf.executing_eagerly() else tensor

    def as_argument(self, tensor: Any, watched: bool | None = None, like: Any = None) -> Any:
        return tensor if watched is None else self.renewed(tensor)

    def dense(self, gradient: Any) -> Any:
        return dense(gradient)

    def total(self, tensor: Any) -> Any:
        return tf.reduce_sum(tensor)

    def cast(self, tensor: Any, like: Any) -> Any:
        return tf.cast(tensor, like.dtype)

    def where(self, flags: Any, number: float, tensor: Any) -> Any:
        return tf.where(flags, tf.constant(number, tensor.dtype), tensor)
