"""Copies of a user's tensor that a kernel cannot tell from the original."""

from __future__ import annotations

from typing import Any

import torch

from gradcheck.adapters.torch import private
from gradcheck.adapters.torch.binding.memory import Region, region_of, whole

# A slice is copied with this many entries around it, or with as many as it spans if that is more.
# A batch that is cut from a whole data set must not bring all of that along.
_NEIGHBOURS = 1 << 12


def overlaps(tensor: Any) -> bool:
    """Whether two of its entries may lie in one place, as those of an expanded tensor do."""
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * max(size - 1, 0)
    return False


def laid_out(tensor: Any, like: Any, device: torch.device | None = None) -> Any:
    """A copy with the strides of `like`: a kernel may be wrong for those alone."""
    device = device or like.device
    if like.is_contiguous() or like.shape != tensor.shape or overlaps(like):
        return tensor.to(device, copy=True, memory_format=torch.contiguous_format)
    options = {"dtype": tensor.dtype, "device": device}
    return torch.empty_strided(like.shape, like.stride(), **options).copy_(tensor)


def with_strides(tensor: Any, region: Region | None) -> Any:
    """The tensor itself if it has the strides of `region` or cannot take them, and else a copy."""
    if region is None or not private.has_memory(tensor) or tensor.shape != region.shape:
        return tensor
    axes = zip(tensor.shape, tensor.stride(), region.strides, strict=True)
    if all(size == 1 or own == wanted for size, own, wanted in axes):
        return tensor
    with private.tracing_paused():
        like = torch.empty_strided(region.shape, region.strides, device="meta")
    return laid_out(tensor, like, tensor.device)


def in_place_of(tensor: Any, like: Any) -> Any:
    """A copy with the strides, the offset, the class and the attributes of `like`."""
    fits = private.has_memory(like) and (like.shape, like.dtype) == (tensor.shape, tensor.dtype)
    if not fits or not like.storage_offset() or overlaps(like):
        return of_class(laid_out(tensor, like if fits else tensor), like)
    region = region_of(like)
    around = max(region.span, _NEIGHBOURS)
    start = max(region.offset - around, 0) // _NEIGHBOURS * _NEIGHBOURS  # which keeps the alignment
    with private.tracing_paused():
        memory = whole(plain(private.alias(like)))[start : region.end + around]
    memory = memory.clone().untyped_storage()
    place = tensor.new_empty(0).set_(memory, region.offset - start, region.shape, region.strides)
    return of_class(place.copy_(tensor), like)


def plain(tensor: Any) -> Any:
    """Without its subclass, whose methods may do anything."""
    return tensor if type(tensor) is torch.Tensor else tensor.as_subclass(torch.Tensor)


def of_class(tensor: Any, like: Any) -> Any:
    """`tensor` itself, which must be new, with the class and the attributes of `like`."""
    if not isinstance(like, torch.nn.Parameter):
        tensor.__class__ = type(like)
    vars(tensor).update(vars(like))
    return tensor


def with_hooks(tensor: Any, like: Any) -> Any:
    """`tensor`, with the hooks that the user has put on the gradient of `like`."""
    if like is not None and not isinstance(like, torch.nn.Parameter):
        for hook in (private.hooks_on(like)[0] or {}).values():
            tensor.register_hook(hook)
    return tensor
