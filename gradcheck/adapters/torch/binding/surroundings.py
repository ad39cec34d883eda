"""Saves the state of PyTorch that lies around the values of variables, and puts it back."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from gradcheck.adapters.torch import private
from gradcheck.adapters.torch.binding.draws import Streams
from gradcheck.adapters.torch.binding.memory import region_of, whole
from gradcheck.frameworks.objects import Contents

TRAINERS = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)


def _nested(container: Any) -> Iterator[Any]:
    if isinstance(container, list | dict):
        yield container
        for item in container.values() if isinstance(container, dict) else container:
            yield from _nested(item)


class _Settings:
    """Of one tensor: the memory that it looks at, its gradient, its hooks and its attributes."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor
        self._memory = private.untracked(tensor) if private.has_memory(tensor) else None
        self._requires_grad, self._attributes = tensor.requires_grad, Contents(vars(tensor))
        self._hooks = [dict(hooks or {}) for hooks in private.hooks_on(tensor)]
        self._gradient = tensor.grad if tensor.is_leaf else None
        self._gradient_values = None
        # Ops bypass Python here, and a kernel would crash on a wrapper, which has no memory.
        if self._gradient is not None and not private.is_wrapper(self._gradient):
            self._gradient_values = self._gradient.clone()

    def restore(self) -> None:
        tensor, memory = self._tensor, self._memory
        if memory is not None and not tensor.is_set_to(memory):  # as after `tensor.data = ...`
            tensor.data = memory
        self._attributes.restore()
        for hooks, saved in zip(private.hooks_on(tensor), self._hooks, strict=True):
            if hooks is not None and hooks != saved:
                hooks.clear()
                hooks.update(saved)
        if not tensor.is_leaf:
            return
        if tensor.requires_grad != self._requires_grad:
            tensor.requires_grad_(self._requires_grad)
        if self._gradient is not None and self._gradient_values is not None:
            with torch.no_grad():
                self._gradient.copy_(self._gradient_values)
        if tensor.grad is not self._gradient:
            tensor.grad = self._gradient


class _Bytes:
    """The memory that one tensor spans. A kernel may write there with no op to show it."""

    def __init__(self, tensor: Any) -> None:
        region, size = region_of(tensor), tensor.element_size()
        start, end = region.offset * size, region.end * size
        self._memory = whole(private.untracked(tensor), torch.uint8)[start:end]
        if not start % 8 and not len(self._memory) % 8:  # words compare several times faster
            self._memory = self._memory.view(torch.int64)
        self._saved = self._memory.clone()

    def restore(self) -> None:
        """Memory that has not changed may be read-only."""
        if not torch.equal(self._memory, self._saved):
            self._memory.copy_(self._saved)


class Surroundings:
    """Random streams, optimizers, the settings of tensors, and tensors that are no variables."""

    def __init__(self) -> None:
        self.streams = Streams()
        self._generators: list[Streams] = []
        self._registries: list[Contents] = []  # the tensors of modules, and all of trainers
        self._settings: list[_Settings] = []
        self._memory: list[_Bytes] = []

    def add(self, holder: Any) -> None:
        if isinstance(holder, torch.Generator):
            self._generators.append(Streams([holder]))
        elif isinstance(holder, torch.Tensor):
            self._settings.append(_Settings(holder))
        elif isinstance(holder, TRAINERS):
            self._registries += map(Contents, _nested(vars(holder)))
        else:
            self._registries += map(Contents, private.registries_of(holder))

    def forget(self, module: Any) -> None:
        """A run has built it, and is not to be undone."""
        own = set(map(id, private.registries_of(module)))
        self._registries = [each for each in self._registries if id(each.container) not in own]

    def add_memory(self, tensor: Any) -> None:
        self._memory.append(_Bytes(tensor))

    def restore(self, with_streams: bool) -> None:
        for contents in self._registries:
            contents.restore()
        for streams in self._generators:
            streams.restore()
        if with_streams:
            self.streams.restore()
        for memory in reversed(self._memory):  # where two overlap, the earlier one is right
            memory.restore()
        for settings in self._settings:
            settings.restore()
