"""Runs a loss that exchanges values with other ranks, as a contrastive loss does.

A check runs a loss hundreds of times, and each rank would choose other runs, so no exchange may be
a real one then. Every exchange that is followed is a choice among the tensors of all ranks, or
their sum. So it can be written with one gather: first a real one whose gradient is exact, and from
then on one that takes the other ranks' tensors from that run.
"""

from __future__ import annotations

import functools
import inspect
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from gradcheck.adapters.torch import private
from gradcheck.adapters.torch.binding.tensors import numbers_of, sharing
from gradcheck.calls.source_lines import calling_line, source_of
from gradcheck.errors import UsageError
from gradcheck.frameworks.discovery import is_library
from gradcheck.frameworks.patching import all_of
from gradcheck.numerics.layout import Array
from gradcheck.observing.ranks import Exchange, Ranks

T = TypeVar("T")
_SECONDS_FOR_OTHER_RANKS = 30
_NOT_ALL_WATCHED = (
    "the other ranks have not come to this update under gradcheck. If the script starts them "
    "itself, start them with `torchrun --nproc-per-node N -m gradcheck watch SCRIPT` instead"
)
_REFUSAL = (
    "the loss calls torch.distributed.{} at {}, which gradcheck does not follow: it follows data "
    "parallelism, with all_gather, all_reduce, broadcast and reduce_scatter in the forward pass"
)


class _Gather(torch.autograd.Function):
    """The tensors of all ranks, along a new first axis."""

    @staticmethod
    def forward(ctx: Any, tensor: Any, group: Any) -> Any:
        ctx.group = group
        parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size(group))]
        with private.around_collectives(None):
            dist.all_gather(parts, tensor, group)
        return torch.stack(parts)

    @staticmethod
    def backward(ctx: Any, cotangent: Any) -> Any:
        total = cotangent.clone(memory_format=torch.contiguous_format)
        with private.around_collectives(None):
            dist.all_reduce(total, group=ctx.group)
        return total[dist.get_rank(ctx.group)], None


def _have_all_arrived(group: Any) -> bool:
    """A collective would meet whatever a rank that is not watched does next, and hang or crash."""
    store, size = private.store_of(group), dist.get_world_size(group)
    everyone = -(-store.add("gradcheck", 1) // size) * size
    deadline = time.monotonic() + _SECONDS_FOR_OTHER_RANKS
    while store.add("gradcheck", 0) < everyone:
        if time.monotonic() > deadline:
            store.add("gradcheck", -1)
            return False
        time.sleep(0.01)
    return True


class _Context:
    """Stands in for that of a custom function whose forward pass runs as plain code."""

    needs_input_grad = (True,) * 64

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *_: None


class _Done:
    """What an exchange returns if it is asked not to wait."""

    def wait(self, *_: Any) -> bool:
        return True


class TorchRanks(Ranks):
    """Those of one process group."""

    def __init__(self, group: Any) -> None:
        self._group, self.size, self.rank = group, dist.get_world_size(group), dist.get_rank(group)
        self._exchanging: set[Any] = set()  # the custom functions with an exchange in them
        self._running: list[Any] = []  # the custom functions that are in their forward pass
        self._names: dict[Any, dict[tuple[str, str | None], None]] = {}  # by loss
        self._gathered: dict[Any, list[Any]] = {}

    @staticmethod
    def of(wrapper: Any) -> Ranks:
        if not dist.is_available() or not dist.is_initialized():
            return Ranks()
        group = None if wrapper is None else wrapper.process_group
        if dist.get_world_size(group) == 1:
            return Ranks()
        if _have_all_arrived(group):
            return TorchRanks(group)
        if wrapper is not None:
            raise UsageError(_NOT_ALL_WATCHED)
        return Ranks()

    def gather(self, item: T) -> list[T]:
        items = [item] * self.size
        with private.around_collectives(None):
            dist.all_gather_object(items, item, self._group)
        return items

    def mean(self, array: Array) -> Array:
        device = (
            "cpu"
            if "gloo" in dist.get_backend(self._group)
            else torch.accelerator.current_accelerator()
        )
        total = sharing(np.array(array, np.promote_types(array.dtype, np.float32))).to(device)
        with private.around_collectives(None):
            dist.all_reduce(total, group=self._group)
        return numbers_of(total / self.size)

    def exchanges_in(self, loss: Any) -> list[tuple[str, str | None]]:
        return list(self._names.get(loss, ()))

    @contextmanager
    def alone(self) -> Iterator[None]:
        refusals: list[UsageError] = []

        def refuse(func: Any, *_: Any, **__: Any) -> None:
            refusals.append(UsageError(_REFUSAL.format(func.__name__, calling_line())))
            raise refusals[-1]

        with private.around_collectives(refuse):
            yield
        if refusals:  # a check takes an exception in a backward pass for a fault of that
            raise refusals[0]

    @contextmanager
    def exchanging(self, loss: Any, way: Exchange) -> Iterator[None]:
        if way == Exchange.AS_WRITTEN:
            hooks = [
                private.around_functions(self._note_function),
                private.around_collectives(functools.partial(self._note_exchange, loss)),
            ]
        elif loss not in self._names:
            hooks = []
        else:
            earlier = iter(self._gathered[loss]) if way == Exchange.FROZEN else None
            self._gathered[loss] = self._gathered[loss] if earlier else []
            gather = functools.partial(self._gathering, self._gathered[loss], earlier)
            hooks = [
                private.around_functions(self._as_plain_code),
                private.around_collectives(functools.partial(_by_gathering, gather)),
            ]
        with all_of(hooks):
            yield

    def _note_function(self, apply: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        self._running.append(function)
        try:
            return apply(function, *args, **kwargs)
        finally:
            self._running.pop()

    def _note_exchange(self, loss: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
        self._exchanging.update(self._running)
        users = [each for each in self._running if not is_library(each.__module__)]
        name = (users[0].__name__, source_of(users[0].backward)) if users else None
        self._names.setdefault(loss, {})[name or (func.__name__, calling_line())] = None
        with private.around_collectives(None):
            return func(*args, **kwargs)

    def _as_plain_code(self, apply: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        if function not in self._exchanging:
            return apply(function, *args, **kwargs)
        takes_a_context = function.setup_context is torch.autograd.Function.setup_context
        return function.forward(*[_Context()] * takes_a_context, *args, **kwargs)

    @staticmethod
    def _gathering(kept: list[Any], earlier: Iterator[Any] | None, tensor: Any, group: Any) -> Any:
        if earlier is None:
            kept.append(private.alias(parts := _Gather.apply(tensor.contiguous(), group)))
            return parts
        others, own = next(earlier), dist.get_rank(group)
        return torch.cat([others[:own], tensor[None], others[own + 1 :]])


def _by_gathering(gather: Callable[[Any, Any], Any], func: Any, *args: Any, **kwargs: Any) -> Any:
    """Writes what a collective would, with ops that autograd follows."""
    bound = inspect.signature(func).bind(*args, **kwargs)
    bound.apply_defaults()
    given, name = bound.arguments, func.__name__
    target, group = next(iter(given.values())), given.get("group")
    if name == "all_gather":
        for place, part in zip(target, gather(given["tensor"], group), strict=True):
            place.copy_(part)
    elif name in ("all_gather_single", "all_gather_into_tensor"):
        target.copy_(gather(given["input_tensor"], group).reshape(target.shape))
    elif name == "broadcast":
        sender = given["group_src"] if given["src"] is None else given["src"]
        sender = (
            sender if group is None or given["src"] is None else dist.get_group_rank(group, sender)
        )
        target.copy_(gather(target, group)[sender])
    elif name == "all_reduce":
        target.copy_(_reduced(gather(target, group), given["op"], name))
    elif name.startswith("reduce_scatter"):
        whole = given["input"] if "input" in given else torch.stack(given["input_list"])
        total = _reduced(gather(whole, group), given["op"], name)
        target.copy_(total.reshape(-1, *target.shape)[dist.get_rank(group)])
    else:
        raise UsageError(_REFUSAL.format(name, calling_line()))
    return _Done() if given.get("async_op") else None


def _reduced(parts: Any, op: Any, name: str) -> Any:
    ways = {"SUM": torch.sum, "AVG": torch.mean, "MAX": torch.amax, "MIN": torch.amin}
    for title, reduce in ways.items():
        if op == getattr(dist.ReduceOp, title):
            return reduce(parts, 0)
    raise UsageError(_REFUSAL.format(f"{name} with {op}", calling_line()))
