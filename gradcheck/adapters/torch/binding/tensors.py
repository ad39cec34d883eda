"""PyTorch's tensors and parameters."""

from __future__ import annotations

import copy
import functools
import warnings
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import torch

from gradcheck.adapters.torch import private
from gradcheck.adapters.torch.binding.copies import (
    in_place_of,
    laid_out,
    plain,
)
from gradcheck.frameworks.keras.layers import is_keras_variable
from gradcheck.frameworks.keras.private import carry_mask, held_value
from gradcheck.frameworks.nests import attributes
from gradcheck.frameworks.tensors import Named, Parts, Tensors
from gradcheck.numerics.layout import Array
from gradcheck.settings import name_of_dtype

_BITS = {1: "uint8", 2: "int16", 4: "int32"}  # as which the types that NumPy lacks cross over


@functools.cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any] | None:
    name = name_of_dtype(dtype)
    kind = getattr(np, "bool_" if name == "bool" else name, None) or getattr(ml_dtypes, name, None)
    return kind and np.dtype(kind)


@functools.cache
def torch_dtype(dtype: np.dtype[Any] | str) -> torch.dtype:
    found: torch.dtype = getattr(torch, str(dtype))
    return found


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def numbers_of(tensor: Any) -> Array:
    """Without a copy, where that can be."""
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if private.is_symbolic_zero(tensor):
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype)
    dtype = numpy_dtype(tensor.dtype)
    if dtype is None or dtype.isbuiltin != 2:
        return tensor.numpy(force=True)
    bits = private.alias(tensor).resolve_neg().view(torch_dtype(_BITS[dtype.itemsize]))
    return bits.numpy(force=True).view(dtype)


def sharing(array: Array) -> Any:
    """A tensor on the same memory, where that can be."""
    array = np.asarray(array)
    if not array.flags.writeable or min(array.strides, default=0) < 0:
        array = array.copy()
    elif not array.flags.forc:  # some kernels take it on trust that the entries have no gaps
        array = array.copy("K")
    if array.dtype.isbuiltin != 2:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(_BITS[array.itemsize])).view(torch_dtype(array.dtype))


def tensors_in(nest: Any) -> list[Any]:
    if isinstance(nest, torch.Tensor):
        return [nest]
    if type(nest) not in (list, tuple, dict):
        return []
    return [t for item in (nest.values() if type(nest) is dict else nest) for t in tensors_in(item)]


def refilled(nest: Any, change: Callable[[Any], Any], kind: type = torch.Tensor) -> Any:
    """`nest`, with `change(item)` in the place of each item of that kind."""
    if type(nest) is dict:
        return {key: refilled(item, change, kind) for key, item in nest.items()}
    if type(nest) in (list, tuple):
        return type(nest)([refilled(item, change, kind) for item in nest])
    return change(nest) if isinstance(nest, kind) else nest


def dense(gradient: Any) -> Any:
    return gradient if gradient is None or gradient.layout == torch.strided else gradient.to_dense()


def unwrap(value: Any) -> Any:
    return held_value(value) if is_keras_variable(value) else value


def _indices(sparse: Any) -> Named:
    if sparse.is_sparse:
        return [(".coalesce().indices()", sparse.coalesce().indices())]
    rows = sparse.layout in (torch.sparse_csr, torch.sparse_bsr)
    names = ("crow_indices", "col_indices") if rows else ("ccol_indices", "row_indices")
    return [(f".{name}()", getattr(sparse, name)()) for name in names]


class TorchTensors(Tensors):
    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and not isinstance(value, torch.nn.Parameter)

    def is_variable(self, value: Any) -> bool:
        return isinstance(value, torch.nn.Parameter) or is_keras_variable(value)

    def unwrap(self, value: Any) -> Any:
        return unwrap(value)

    def dtype_of(self, value: Any) -> np.dtype[Any] | None:
        return None if (tensor := unwrap(value)) is None else numpy_dtype(tensor.dtype)

    def numbers(self, value: Any) -> Array:
        """A copy, as any tensor may be written over."""
        with private.tracing_paused():
            return np.array(numbers_of(self._dense(plain(unwrap(value)))))

    def tensor(self, array: Array, like: Any = None) -> Any:
        with private.tracing_paused():
            tensor = sharing(np.array(array))
            if like is None:
                return tensor.to(torch.get_default_device())
            return tensor if like.is_cpu and like.is_contiguous() else laid_out(tensor, like)

    def variable(self, array: Array, like: Any) -> Any:
        return torch.nn.Parameter(self.tensor(array, like))

    def _dense(self, tensor: Any) -> Any:
        if tensor.layout == torch.strided:
            return tensor
        return (tensor.coalesce() if tensor.is_sparse else tensor).values()

    def values_of(self, value: Any) -> Any:
        return unwrap(value).clone() if self.is_variable(value) else self._dense(value)

    def with_values(self, like: Any, values: Any) -> Any:
        if not self.is_tensor(like) or not isinstance(values, torch.Tensor):
            return values
        if like.layout == torch.strided:
            return carry_mask(like, values)
        parts = *(indices for _, indices in _indices(like)), values, like.shape
        with warnings.catch_warnings(action="ignore"):  # that these layouts are in beta
            if like.is_sparse:
                return torch.sparse_coo_tensor(*parts, is_coalesced=True)
            return torch.sparse_compressed_tensor(*parts, layout=like.layout)

    def accessor(self, value: Any) -> str:
        if not self.is_tensor(value) or value.layout == torch.strided:
            return ""
        return ".coalesce().values()" if value.is_sparse else ".values()"

    def structure(self, value: Any) -> Named:
        return [] if self.fits_an_array(value) or not self.is_tensor(value) else _indices(value)

    def fits_an_array(self, value: Any) -> bool:
        return getattr(value, "layout", torch.strided) == torch.strided

    def unusable_kind(self, value: Any) -> str:
        tensor = unwrap(value)
        if torch.nn.parameter.is_lazy(tensor) or private.is_symbolic_zero(tensor):
            return ""
        if tensor.is_nested:
            return f"a nested tensor with the layout {tensor.layout}"
        if private.is_wrapper(tensor):
            return f"a {type(tensor).__name__}, a subclass that wraps other tensors"
        if tensor.is_meta or tensor.is_mkldnn:
            return "a tensor on the meta device" if tensor.is_meta else "an MKL-DNN tensor"
        if self.is_variable(value) and tensor.layout != torch.strided:
            return f"a sparse parameter with the layout {tensor.layout}"
        return ""

    def needs_gradient(self, value: Any) -> bool:
        return bool(getattr(unwrap(value), "requires_grad", False))

    def parts(self, nest: Any) -> Parts | None:
        is_distribution = isinstance(nest, torch.distributions.Distribution)
        return attributes(nest, copy.copy) if is_distribution else None

    def renewed(self, tensor: Any) -> Any:
        with torch.enable_grad():  # or else the copy would be one more stop
            return tensor.clone()

    def as_argument(self, tensor: Any, watched: bool | None = None, like: Any = None) -> Any:
        """Always a copy, as autograd refuses an in-place op on a leaf."""
        like = tensor if like is None else like
        if watched is not None:
            with private.tracing_paused():  # the user's tensor is not to count as read
                tensor = plain(private.alias(tensor))
            tensor = tensor.clone() if tensor.is_inference() else private.alias(tensor)
            tensor.requires_grad_(watched)
        return in_place_of(plain(tensor), like)

    def dense(self, gradient: Any) -> Any:
        return dense(gradient)

    def total(self, tensor: Any) -> Any:
        return tensor.sum()

    def cast(self, tensor: Any, like: Any) -> Any:
        return tensor.to(like.device, like.dtype)

    def where(self, flags: Any, number: float, tensor: Any) -> Any:
        return torch.where(torch.as_tensor(flags, device=tensor.device), number, tensor)
