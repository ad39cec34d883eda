"""JAX's arrays and pytrees, and Keras's variables on it."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradcheck.adapters.jax.binding.modules import is_nnx_parameter, is_nnx_variable
from gradcheck.frameworks.keras.layers import is_keras_variable
from gradcheck.frameworks.keras.private import carry_mask, held_value
from gradcheck.frameworks.tensors import Parts, Tensors
from gradcheck.numerics.layout import Array

_WIDE = ("float64", "complex128")


def is_wide(dtype: Any) -> bool:
    return str(dtype) in _WIDE


def full_float32() -> Any:
    """A GPU's matmul would keep ten bits of each factor."""
    on_a_cpu = jax.default_backend() == "cpu"
    return nullcontext() if on_a_cpu else jax.default_matmul_precision("highest")


def in_64_bits(wanted: bool) -> AbstractContextManager[Any]:
    """For this thread alone."""
    return jax.enable_x64(True) if wanted else nullcontext()


def is_key(value: Any) -> bool:
    return bool(jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key))


def is_inexact(value: Any) -> bool:
    return bool(jax.dtypes.issubdtype(value.dtype, np.inexact))


def numbers_of(value: Any) -> Array:
    if type(value) is np.ndarray:
        return value
    return np.asarray(jax.random.key_data(value) if is_key(value) else value)


def is_concrete(value: Any) -> bool:
    """Whether it is an array that still holds its numbers."""
    is_array = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    return is_array and not value.is_deleted()


def sharded_as(value: Any, kind: Any) -> Any:
    """On a mesh with explicit axes the sharding is a part of a type, which a value must fit."""
    sharding = getattr(kind, "sharding", None)
    return jax.reshard(value, sharding) if sharding and sharding.mesh.explicit_axes else value


def _is_on_one_cpu(value: Any) -> bool:
    return is_concrete(value) and [device.platform for device in value.devices()] == ["cpu"]


def lies_in(array: Array, value: Any) -> bool:
    """Whether a NumPy array is a view of all of a JAX array."""
    return (
        _is_on_one_cpu(value) and numbers_of(value).__array_interface__ == array.__array_interface__
    )


class JaxTensors(Tensors):
    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, jax.Array)

    def is_variable(self, value: Any) -> bool:
        return is_keras_variable(value) or is_nnx_variable(value)

    def dtype_of(self, value: Any) -> np.dtype[Any] | None:
        if is_nnx_variable(value) and not isinstance(value := self.values_of(value), jax.Array):
            return None
        return None if is_key(value) or value.dtype == jax.dtypes.float0 else np.dtype(value.dtype)

    def numbers(self, value: Any) -> Array:
        return numbers_of(self.values_of(value))

    def tensor(self, array: Array, like: Any = None) -> Any:
        like = None if like is None else self._held(like)
        with in_64_bits(is_wide(array.dtype)):
            if not is_concrete(like) or like.shape != array.shape:
                return jax.device_put(np.array(array))
            placed = jax.device_put(np.array(array), like.sharding if like.committed else None)
            # A weak type gives way in a promotion. Only an update of `like` itself keeps that.
            is_weak = like.weak_type and like.dtype == array.dtype
            return like.at[...].set(placed) if is_weak else placed

    def variable(self, array: Array, like: Any) -> Any:
        if is_nnx_variable(like):
            return like.replace(self.tensor(array, like))
        return type(like)(array, dtype=array.dtype.name)

    def _held(self, value: Any) -> Any:
        return held_value(value) if is_keras_variable(value) else self.values_of(value)

    def values_of(self, value: Any) -> Any:
        if is_nnx_variable(value):
            return value.get_raw_value()
        return value.value if is_keras_variable(value) else value

    def unusable_kind(self, value: Any) -> str:
        if not self.is_tensor(value) or isinstance(value, jax.core.Tracer):
            return ""
        if value.is_deleted():
            return "an array that was deleted or donated"
        return "" if value.is_fully_addressable else "an array that lies on several hosts"

    def needs_gradient(self, value: Any) -> bool:
        return is_nnx_parameter(value) if is_nnx_variable(value) else super().needs_gradient(value)

    def with_values(self, like: Any, values: Any) -> Any:
        return carry_mask(like, values) if self.is_tensor(values) else values

    def parts(self, nest: Any) -> Parts | None:
        if jax.tree_util.all_leaves([nest]) or nest is None:
            return None
        items, structure = jax.tree_util.tree_flatten_with_path(nest, lambda part: part is not nest)
        return [(jax.tree_util.keystr(path), part) for path, part in items], structure.unflatten

    def total(self, tensor: Any) -> Any:
        return jnp.sum(tensor)

    def cast(self, tensor: Any, like: Any) -> Any:
        return tensor.astype(like.dtype)

    def where(self, flags: Any, number: float, tensor: Any) -> Any:
        return jnp.where(flags, number, tensor)
