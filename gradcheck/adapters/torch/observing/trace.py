"""What a trace must know of PyTorch's tensors, modes and random streams."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from gradcheck.adapters.torch import private
from gradcheck.adapters.torch.binding.draws import Streams
from gradcheck.adapters.torch.binding.settings import Autocast
from gradcheck.frameworks.keras.layers import is_layer
from gradcheck.observing.nodes import Node
from gradcheck.observing.snapshots import Snapshot
from gradcheck.observing.trace import Trace

_STAND_IN = torch.empty(0)


class _Modes(NamedTuple):
    grad_is_on: bool
    autocast: Autocast


class TorchTrace(Trace):
    def is_weight(self, leaf: Any) -> bool:
        is_trained = isinstance(leaf, torch.Tensor) and leaf.requires_grad and leaf.is_leaf
        return is_trained and not private.is_wrapper(leaf)

    def is_lazy(self, weight: Any) -> bool:
        return torch.nn.parameter.is_lazy(weight)

    def is_attached(self, tensor: Any, maker: Node | None) -> bool:
        return tensor.grad_fn is not None and (maker is not None or torch.is_grad_enabled())

    def setting(self) -> _Modes:
        return _Modes(torch.is_grad_enabled(), Autocast())

    def run(self, node: Node, call: Callable[[], Any], run: dict[Any, Any], reports: bool) -> Any:
        __tracebackhide__ = True
        grad_is_on = torch.is_grad_enabled() and (node.setting.grad_is_on or reports)
        with torch.set_grad_enabled(grad_is_on), node.setting.autocast.resumed():
            return call()

    def draws(self) -> Streams:
        return Streams()

    @contextmanager
    def drawing_from(self, mark: Streams) -> Iterator[Callable[[], Streams]]:
        mark.restore()
        yield Streams

    def held(self, variable: Any) -> Any:
        return private.untracked(variable).clone()

    def assign(self, variable: Any, tensor: Any) -> None:
        private.untracked(variable).copy_(tensor)

    def state_in(self, snapshot: Snapshot) -> list[Any]:
        plain = (module for module in snapshot.modules if not is_layer(module))
        buffers = [tensor for module in plain for tensor in module.buffers(False)]
        generators = [each for each in snapshot.holders if isinstance(each, torch.Generator)]
        return [*super().state_in(snapshot), *buffers, *generators]

    def copy(self, tensor: Any) -> Any:
        if not private.has_memory(tensor):
            return tensor
        return self.framework.as_argument(tensor, watched=False)

    def stand_in(self, tensor: Any) -> Any:
        return _STAND_IN

    def memory_of(self, tensor: Any) -> Hashable:
        return private.storage_of(tensor)
