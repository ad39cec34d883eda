"""Runs a program's ops with PyTorch's kernels, in their own types or in wider ones."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gradcheck.adapters.torch import failures, private
from gradcheck.adapters.torch.binding import op_kinds
from gradcheck.adapters.torch.binding.copies import with_strides
from gradcheck.adapters.torch.binding.memory import own_view, region_of
from gradcheck.adapters.torch.binding.tensors import (
    is_inexact,
    numbers_of,
    refilled,
    sharing,
    tensors_in,
    torch_dtype,
)
from gradcheck.adapters.torch.recording.stacking import run_stacked
from gradcheck.numerics.thresholds import LARGEST_KEPT
from gradcheck.program.kernels import Run, Width
from gradcheck.program.program import Op


class _Input:
    def __repr__(self) -> str:
        return "INPUT"


INPUT = _Input()  # in an op's arguments, the place of its next input


@dataclass(frozen=True)
class Out(_Input):
    """The place of a tensor that an op only fills."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def like(tensor: Any, shaped: bool = False) -> Out:
        return Out(tuple(tensor.shape) if shaped else (0,), tensor.dtype, tensor.device)


class Layouts:
    """The strides that an op's inputs really had.

    A kernel may go by them, and its backward pass by the same test: a determinant factors the
    transpose of a contiguous matrix. The twin's own copies and moves are contiguous.
    """

    def __init__(self, tensors: Sequence[Any]) -> None:
        self._regions = [region_of(t) if private.has_memory(t) else None for t in tensors]

    def __repr__(self) -> str:
        return "Layouts"  # they follow from the shapes, so a proof need not see them

    def restored(self, tensors: Sequence[Any]) -> list[Any]:
        return list(map(with_strides, tensors, self._regions))


def _widened(width: Width, dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return torch.complex128 if width == Width.DOUBLE else dtype
    wide = torch.float64 if width == Width.DOUBLE else torch.float32
    return wide if dtype.is_floating_point and dtype.itemsize < width.value else dtype


def _runner(attrs: dict[str, Any], width: Width) -> Run:
    op, widened = attrs["op"], functools.partial(_widened, width)
    template = refilled((attrs["args"], attrs["kwargs"]), widened, torch.dtype)
    devices, streams = attrs.get("devices"), attrs.get("streams")
    types = list(map(widened, attrs.get("types", ())))
    layouts = attrs.get("layouts")
    is_op = isinstance(op, private.OP_TYPES)
    may_write = is_op and (private.signature_of(op).written or "batch_norm" in op.name())

    def run(inputs: Sequence[Any]) -> list[Any]:
        rest = iter(inputs)

        def fill(place: _Input) -> Any:
            if isinstance(place, Out):
                return torch.empty(place.shape, dtype=widened(place.dtype), device=place.device)
            tensor = next(rest)
            return tensor if tensor.layout == torch.strided else tensor.to(widened(tensor.dtype))

        args, kwargs = refilled(template, fill, _Input)
        if not may_write:
            return tensors_in(op(*args, **kwargs))
        # One tensor may stand in several places, of which the op writes to one.
        args, kwargs = refilled((args, kwargs), own_view)
        copies = {id(t): t.clone() for t in op_kinds.written_by(op, args, kwargs)}
        args, kwargs = refilled((args, kwargs), lambda t: copies.get(id(t), t))
        written, returned = list(copies.values()), tensors_in(op(*args, **kwargs))
        return [*written, *(t for t in returned if not any(t is w for w in written))]

    def guarded(*inputs: Any) -> list[Any]:
        if devices:
            inputs = tuple(t.to(device) for t, device in zip(inputs, devices, strict=True))
        with failures.NAMING_MEMORY, streams.resumed() if streams else nullcontext():
            found = run(layouts.restored(inputs) if layouts else inputs)
        # With no float to go by, an op computes in the default type.
        return [t.to(dtype) for t, dtype in zip(found, types, strict=True)] if types else found

    return guarded


def _is_large_on_the_host(tensor: Any) -> bool:
    """NumPy asks for huge pages, and so gets fresh memory for it several times faster."""
    is_plain = tensor.layout == torch.strided and not tensor.requires_grad
    return bool(
        is_plain and tensor.numel() > LARGEST_KEPT and tensor.is_cpu and tensor.is_contiguous()
    )


class Kernels:
    outside_domain = staticmethod(failures.outside_domain)
    cannot_run = staticmethod(failures.cannot_run)
    tensor = staticmethod(sharing)
    numbers = staticmethod(numbers_of)
    run_stacked = staticmethod(run_stacked)

    def cast(self, tensor: Any, dtype: np.dtype[Any] | None) -> Any:
        if dtype is None or tensor.dtype == torch_dtype(dtype):
            return tensor
        with failures.NAMING_MEMORY:
            if _is_large_on_the_host(tensor):
                return sharing(np.empty(tensor.shape, dtype)).copy_(tensor)
            return tensor.to(torch_dtype(dtype))

    def add(self, one: Any, other: Any) -> Any:
        return one + other.to(one.device)

    def prepare(self, op: Op, width: Width) -> Run:
        if (rerun := op.rerun) is None:
            return _runner(op.attrs, width)

        def guarded(*inputs: Any) -> list[Any]:
            with failures.NAMING_MEMORY:
                found = rerun(*inputs)
            tracked = any(tensor.requires_grad for tensor in inputs)
            return found if tracked else list(map(private.alias, found))

        return guarded

    def vjp(self, run: Run, sources: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        own = [private.alias(t).requires_grad_(is_inexact(t.dtype)) for t in sources]
        with torch.enable_grad(), failures.NAMING_MEMORY:
            pairs = zip(run(*own), cotangents, strict=True)
            live = [(y, u.to(y.device)) for y, u in pairs if u is not None and y.requires_grad]
            if live:
                wanted = [source for source in own if source.requires_grad]
                torch.autograd.backward(*zip(*live, strict=True), inputs=wanted)
        return [source.grad for source in own]


KERNELS = Kernels()
