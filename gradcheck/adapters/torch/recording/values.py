"""Numbers the values of a run, through views and writes in place.

Its own ops must not be recorded, so it is used only inside a hook or with tracing paused.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np
import torch

from gradcheck.adapters.torch import private
from gradcheck.adapters.torch.binding.memory import Region, region_of, whole
from gradcheck.adapters.torch.binding.state import TorchState
from gradcheck.adapters.torch.binding.tensors import is_inexact, numbers_of, numpy_dtype
from gradcheck.numerics.layout import widen
from gradcheck.program.numbering import Numbering
from gradcheck.program.program import Value

Piece = tuple[Region, int]  # a value that was written there


@functools.cache
def _described(dtype: torch.dtype) -> tuple[np.dtype[Any] | None, float]:
    own = numpy_dtype(dtype)
    return own, float(ml_dtypes.finfo(own).eps) if own and is_inexact(dtype) else 0.0


@dataclass(eq=False)
class Buffer:
    """What is known of one block of memory."""

    storage: weakref.ref[Any]
    is_outside: bool  # it outlives the run
    current: dict[Region, int] = field(default_factory=dict)
    pieces: list[Piece] = field(default_factory=list)
    sharing: list[Piece] = field(default_factory=list)  # the kept tensors that lie in it
    writes: int = 0
    weights: dict[Region, int] = field(default_factory=dict)  # their positions among the leaves
    witness: Any = None  # a copy, while code that no op shows may write to it


class Values(Numbering):
    """Knows which value each tensor holds, from the region of memory that it looks at."""

    def __init__(
        self,
        keep_all: bool,
        state: TorchState,
        gather: Callable[[Any, Region, list[Piece]], int],
    ) -> None:
        """`gather` makes a value of what was written."""
        super().__init__()
        self._keep_all, self._state, self._gather = keep_all, state, gather
        self._variables = state.storages()
        self._buffers: dict[int, Buffer] = {}
        self._named: dict[int, tuple[weakref.ref[Any], Any, int]] = {}  # by a tensor's id

    def buffer(self, tensor: Any, made: bool = False) -> Buffer | None:
        if not private.has_memory(tensor):
            return None
        buffer = self._buffers.get(id(storage := tensor.untyped_storage()))
        if buffer is None or buffer.storage() is not storage:
            buffer = self._buffers[id(storage)] = Buffer(weakref.ref(storage), not made)
        return buffer

    @staticmethod
    def _stamp(buffer: Buffer | None, region: Region | None) -> Any:
        return buffer and (buffer, buffer.writes, region)

    def name(self, tensor: Any, number: int) -> None:
        """This very tensor holds that value, whatever its other views go by."""
        buffer = self.buffer(tensor)
        stamp = self._stamp(buffer, region_of(tensor) if buffer else None)
        self._named[id(tensor)] = weakref.ref(tensor), stamp, number

    def rename(self, tensor: Any, number: int) -> None:
        """The same, and so do the views that autograd has saved of it, if it held a constant."""
        if (buffer := self.buffer(tensor)) and self.find(tensor) not in self.varying:
            region = region_of(tensor)
            buffer.current[region] = number
            buffer.pieces.append((region, number))
        self.name(tensor, number)

    def find(self, tensor: Any) -> int | None:
        buffer = self.buffer(tensor)
        if buffer and buffer.witness is not None:
            self._notice_unseen_writes(tensor, buffer)
        region, named = region_of(tensor) if buffer else None, self._named.get(id(tensor))
        if named and named[0]() is tensor and named[1] == self._stamp(buffer, region):
            return named[2]
        return buffer.current.get(region) if buffer and region else None

    def is_unsaved(self, tensor: Any) -> bool:
        """Whether it outlives the run, and is no variable."""
        buffer = self.buffer(tensor)
        return (
            bool(buffer and buffer.is_outside) and tensor.untyped_storage() not in self._variables
        )

    def is_overwritten(self, tensor: Any) -> bool:
        """Whether it would have to be gathered from pieces."""
        buffer = self.buffer(tensor)
        return bool(buffer and buffer.writes and not buffer.weights) and self.find(tensor) is None

    def of(self, tensor: Any) -> int:
        """A tensor that no op has made is a constant."""
        if (number := self.find(tensor)) is not None:
            return number
        if (buffer := self.buffer(tensor)) is None:
            return self.new(tensor, keep=True)
        region = region_of(tensor)
        for place, position in buffer.weights.items():
            if place not in buffer.current:  # after a write, the leaf is what it then holds
                self.leaf(place.of(whole(tensor, place.dtype)), position, is_weight=True)
        if region in buffer.current:
            return buffer.current[region]
        pieces = [piece for piece in buffer.pieces if piece[0].meets(region)]
        if any(number in self.varying for _, number in pieces):
            return self._gather(tensor, region, pieces)
        number = self.new(tensor, keep=True)
        if tensor.untyped_storage() in self._variables:
            self.data.add(number)
        return number

    def new(self, tensor: Any, keep: bool = False, made: bool = False) -> int:
        """`made` says that its entries were just computed, so that it is no mere view."""
        number, buffer = len(self.described), self.buffer(tensor, made)
        holds_numbers = buffer is not None or private.is_symbolic_zero(tensor)
        shape = () if tensor.is_nested else tuple(tensor.shape)
        self.described.append(
            Value(shape, *(_described(tensor.dtype) if holds_numbers else (None, 0.0)))
        )
        region = region_of(tensor) if buffer else None
        self._named[id(tensor)] = weakref.ref(tensor), self._stamp(buffer, region), number
        if buffer and region:
            buffer.current.setdefault(region, number)
            if made:
                buffer.pieces = [p for p in buffer.pieces if p[0] != region] + [(region, number)]
        if keep or self._keep_all:
            self.keep(tensor, number)
        return number

    def keep(self, tensor: Any, number: int) -> None:
        if number in self.tensors:
            return
        if private.is_symbolic_zero(tensor):
            self.tensors[number] = torch.zeros(
                tensor.shape, dtype=tensor.dtype, device=tensor.device
            )
        elif (buffer := self.buffer(tensor)) is None or buffer.witness is not None:
            self.tensors[number] = private.alias(tensor).clone()
        else:
            self.tensors[number] = private.untracked(tensor)
            buffer.sharing.append((region_of(tensor), number))

    def kept(self, tensors: Iterable[Any]) -> tuple[int, ...]:
        numbered = [(tensor, self.of(tensor)) for tensor in tensors]
        for pair in numbered:
            self.keep(*pair)
        return tuple(number for _, number in numbered)

    def leaf(self, tensor: Any, position: int, is_weight: bool = False) -> int:
        buffer = self.buffer(tensor)
        number = self.new(tensor, made=True)
        self.leaves[number] = position
        self.varying.add(number)
        if buffer and is_weight:
            buffer.weights[region_of(tensor)] = position
        return number

    def write(self, number: int, written: Any) -> None:
        """Notes the numbers that a constant was made from."""
        if self.described[number].eps and number in self.tensors:
            held = widen(numbers_of(self.tensors[number]))
            self.written[number] = np.full(held.shape, written, held.dtype)

    def before_write(self, tensor: Any) -> None:
        """Forgets the views that will change, and copies the kept tensors among them."""
        if (buffer := self.buffer(tensor)) is None:
            return
        self._state.save_frozen(tensor)
        region, size = region_of(tensor), tensor.untyped_storage().nbytes()
        is_part = tensor.numel() * tensor.element_size() < size
        if is_part and not buffer.pieces and not buffer.weights:  # the rest stays as it is
            rest = whole(tensor)
            buffer.pieces.append((region_of(rest), self.of(rest)))
        self._separate(buffer, lambda other: other.meets(region))
        buffer.current = {r: k for r, k in buffer.current.items() if not r.meets(region)}
        buffer.pieces = buffer.pieces if is_part else []
        buffer.writes += 1

    def after_write(self, tensor: Any) -> None:
        if (buffer := self.buffer(tensor)) and buffer.witness is not None:
            buffer.witness = whole(tensor, torch.uint8).clone()

    def forget_if_weight(self, tensor: Any) -> None:
        """A gradient is with respect to what a weight holds when it is read."""
        if (buffer := self.buffer(tensor)) and buffer.weights:
            buffer.current, buffer.pieces = {}, []
            buffer.writes += 1

    def _separate(self, buffer: Buffer, chosen: Callable[[Region], bool] = lambda _: True) -> None:
        """Gives kept tensors memory of their own: one copy for all, if that is smaller."""
        moving = [(region, k) for region, k in buffer.sharing if chosen(region)]
        buffer.sharing = [piece for piece in buffer.sharing if not chosen(piece[0])]
        if moving and buffer.is_outside:
            moving = self._onto_saved_values(buffer, moving)
        tensors = [self.tensors[k] for _, k in moving]
        apart = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
        together = tensors and apart > tensors[0].untyped_storage().nbytes()
        copy = whole(tensors[0], torch.uint8).clone() if together else None
        for (region, k), tensor in zip(moving, tensors, strict=True):
            plain = copy is not None and not region.is_lazy
            self.tensors[k] = region.of(whole(copy, region.dtype)) if plain else tensor.clone()

    def _onto_saved_values(self, buffer: Buffer, moving: list[Piece]) -> list[Piece]:
        """A view of a variable needs no copy, as the state has one. Returns the other pieces."""
        views = self._state.lasting_views(buffer.storage(), [region for region, _ in moving])
        pairs = list(zip(moving, views, strict=True))
        self.tensors.update((k, view) for (_, k), view in pairs if view is not None)
        return [piece for piece, view in pairs if view is None]

    def expose(self, tensor: Any) -> Buffer | None:
        """From now on, NumPy or a kernel may write to it unseen. None if that was so already."""
        if (buffer := self.buffer(tensor)) is None or buffer.witness is not None:
            return None
        self._state.save_frozen(tensor)
        self._separate(buffer)
        buffer.witness = whole(tensor, torch.uint8).clone()
        return buffer

    def _notice_unseen_writes(self, tensor: Any, buffer: Buffer) -> None:
        if not torch.equal(now := whole(tensor, torch.uint8), buffer.witness):
            buffer.current, buffer.pieces, buffer.witness = {}, [], now.clone()
            buffer.writes += 1

    def finish(self) -> None:
        """State is put back, and the user's tensors go on living."""
        for buffer in self._buffers.values():
            if buffer.is_outside:
                self._separate(buffer)
