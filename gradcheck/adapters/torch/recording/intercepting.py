"""Runs a PyTorch call with its stops, custom functions, hooks and modules intercepted."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction

from gradcheck.adapters.intercepting import Interceptor
from gradcheck.adapters.torch import private
from gradcheck.adapters.torch.binding.op_kinds import READ_NO_VALUES, written_by
from gradcheck.adapters.torch.binding.tensors import refilled
from gradcheck.adapters.torch.recording.groups import Described
from gradcheck.adapters.torch.recording.hooks import TorchListener
from gradcheck.frameworks.patching import all_of, patched
from gradcheck.frameworks.protocol import PADDING, STOP, Site
from gradcheck.frameworks.signatures import name_of
from gradcheck.frameworks.tensors import Named


def _without_checkpoint(_: Any, __: Any, block: Any, ___: bool, *args: Any) -> Any:
    return block(*args)


class TorchInterceptor(Interceptor, TorchListener):
    """A stop is a `detach`, a read of `.data`, or a tensor that enters an op under `no_grad`."""

    _in_embedding = False

    def run(self, sources: Sequence[Any]) -> Named:
        listed: dict[str, tuple[str, ...]] = {}  # ops, by the function of `torch` that runs them
        for item in self.items:
            if isinstance(item, str) and (function := private.SURROGATE_OPS.get(item)):
                listed[function] = (*listed.get(function, ()), item)
        hooks = [
            patched(torch.Tensor, "detach", self._detach),
            patched(torch, "detach", self._detach),
            patched(torch.Tensor, "data", self._data),
            # A backward pass that ran a block again would run the ops that are cut out, too.
            private.keeping_activations(),
            patched(CheckpointFunction, "apply", _without_checkpoint),
            *(patched(torch, f, functools.partial(self._op, names)) for f, names in listed.items()),
        ]
        if any(isinstance(item, str) and item == PADDING for item in self.items):
            hooks.append(private.above_autograd(torch.ops.aten.embedding.default, self._embedding))
        with all_of(hooks), self.hooks(with_modules=True):
            return self.call.run(sources)[0]

    def offer(self, site: Site, arguments: Any, proceed: Callable[[], Any]) -> Any:
        if self.in_custom_function or private.in_backward() or private.in_func_transform():
            return proceed()
        return super().offer(site, arguments, proceed)

    def on_custom_function(
        self, function: Any, found: Described, args: Any, kwargs: Any, proceed: Callable[[], Any]
    ) -> Any:
        site = Site((found.name,), found.subject, found.source or found.subject)
        return self.offer(site, (args, kwargs), proceed)

    def on_hook(self, register: Any, tensor: Any, hook: Any) -> Any:
        """A hook that is cut out is not registered, so the gradient is the slope again."""
        handles = []

        def proceed() -> None:
            handles.append(register(tensor, hook))

        self.offer(Site((name_of(hook),), hook, getattr(hook, "__code__", None)), (), proceed)
        return handles[0] if handles else register(tensor, lambda gradient: None)

    def around_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        signature = private.signature_of(op)
        if torch.is_grad_enabled() or signature.is_view or signature.name in READ_NO_VALUES:
            return op(*args, **kwargs)
        written = set(map(id, written_by(op, args, kwargs)))

        def stopped(tensor: Any) -> Any:
            if not tensor.requires_grad or id(tensor) in written or not private.has_memory(tensor):
                return tensor
            return self.offer_stop("no_grad", lambda: private.alias(tensor))

        return op(*refilled(args, stopped), **refilled(kwargs, stopped))

    def _op(self, names: tuple[str, ...], run: Any, *args: Any, **kwargs: Any) -> Any:
        return self.offer(Site(names), (args, kwargs), lambda: run(*args, **kwargs))

    def _embedding(self, run: Any, table: Any, indices: Any, padding: int = -1, *rest: Any) -> Any:
        """The padding row gets no gradient, so it is looked up as if behind a stop."""
        # One lookup calls this again for each listener, and in forward mode for the tangent.
        if padding < 0 or self._in_embedding:
            return run(table, indices, padding, *rest)
        with self.setting("_in_embedding", True):
            rows = run(table, indices, padding, *rest)
        held = self.offer(Site((PADDING, STOP)), (), lambda: rows)
        return torch.where((indices == padding)[..., None], held, rows)

    def _detach(self, detach: Any, tensor: Any) -> Any:
        if not tensor.requires_grad or not private.has_memory(tensor):
            return detach(tensor)
        return self.offer_stop("detach", lambda: detach(tensor))

    def _data(self, read: Any, tensor: Any) -> Any:
        """Code writes to a weight through its `.data`, so that is no stop."""
        return read(tensor) if tensor.is_leaf else self._detach(read, tensor)
