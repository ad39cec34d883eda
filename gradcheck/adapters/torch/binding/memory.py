"""Where a tensor's entries lie, since a write through one view changes all the others."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch


class Region(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    is_lazy: bool  # it is read conjugated or negated

    @property
    def end(self) -> int:
        """The entry after its last."""
        if 0 in self.shape:
            return self.offset
        return (
            self.offset
            + 1
            + sum((n - 1) * s for n, s in zip(self.shape, self.strides, strict=True))
        )

    @property
    def span(self) -> int:
        """How many entries of memory it stretches over."""
        return self.end - self.offset

    def meets(self, other: Region) -> bool:
        """Whether their spans of memory overlap."""
        own, others = self.dtype.itemsize, other.dtype.itemsize
        return self.offset * own < other.end * others and other.offset * others < self.end * own

    def contains(self, other: Region) -> bool:
        """Whether the other lies within its span, and both read the memory in one way."""
        alike = self.dtype == other.dtype and not (self.is_lazy or other.is_lazy)
        return alike and self.offset <= other.offset and other.end <= self.end

    def of(self, flat: Any, start: int = 0) -> Any:
        return flat.as_strided(self.shape, self.strides, self.offset - start)


def region_of(tensor: Any) -> Region:
    lazy = tensor.is_conj() or tensor.is_neg()
    return Region(tensor.storage_offset(), tuple(tensor.shape), tensor.stride(), tensor.dtype, lazy)


def own_view(tensor: Any) -> Any:
    """Another object on the same entries."""
    return tensor.view_as(tensor) if tensor.layout == torch.strided else tensor


def whole(tensor: Any, dtype: torch.dtype | None = None) -> Any:
    """All of a tensor's memory, as a vector."""
    return tensor.new_empty(0, dtype=dtype or tensor.dtype).set_(tensor.untyped_storage())


def free_on(devices: Iterable[torch.device]) -> int | None:
    """Bytes, with those that PyTorch has reserved and does not use. None if all are the CPU."""
    memory = torch.accelerator

    def free(device: torch.device) -> int:
        unused = memory.memory_reserved(device) - memory.memory_allocated(device)
        return int(memory.get_memory_info(device)[0] + unused)

    try:
        return sum(free(device) for device in devices if device.type != "cpu") or None
    except RuntimeError:  # not every accelerator can tell
        return None


@dataclass(frozen=True)
class Gathering:
    """What `target` holds, once each of some pieces has been written to its region in turn."""

    target: Region
    regions: tuple[Region, ...]

    def __call__(self, *pieces: Any) -> Any:
        target, every = self.target, (self.target, *self.regions)
        if target.is_lazy:
            found = Gathering(target._replace(is_lazy=False), self.regions)(*pieces)
            return found.conj() if target.dtype.is_complex else -found
        if len({region.dtype.is_complex for region in every}) > 1:  # as after `z.real *= 2`
            parts = [torch.view_as_real(p.resolve_conj()) if p.is_complex() else p for p in pieces]
            found = Gathering(_as_real(target), tuple(map(_as_real, self.regions)))(*parts)
            return torch.view_as_complex(found.contiguous()) if target.dtype.is_complex else found
        start = min(region.offset for region in every)
        flat = pieces[0].new_zeros(max(region.end for region in every) - start)
        for region, piece in zip(self.regions, pieces, strict=True):
            region.of(flat, start).copy_(piece)
        return target.of(flat, start).clone()


def _as_real(region: Region) -> Region:
    if not region.dtype.is_complex:
        return region
    strides = (*(2 * stride for stride in region.strides), 1)
    return Region(2 * region.offset, (*region.shape, 2), strides, region.dtype.to_real(), False)
