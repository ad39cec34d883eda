"""Stands between a call and its stops, custom functions, hooks and modules."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from gradcheck.calls import modules
from gradcheck.calls.call import Call
from gradcheck.calls.signatures import name_of
from gradcheck.calls.source_lines import calling_line
from gradcheck.frameworks.patching import all_of, patched
from gradcheck.frameworks.protocol import STOP, Around, Interceptor, Named, Site
from gradcheck.frameworks.torch import private
from gradcheck.frameworks.torch.binding.tensors import refilled
from gradcheck.frameworks.torch.recording import groups
from gradcheck.frameworks.torch.recording.op_kinds import READ_NO_VALUES, written_by


def interceptor(call: Call, items: Sequence[Any]) -> Interceptor:
    ops: dict[str, tuple[str, ...]] = {}  # those that are listed, by the function that runs them
    for item in items:
        if isinstance(item, str) and (function := private.SURROGATE_OPS.get(item)):
            ops[function] = (*ops.get(function, ()), item)

    def run(sources: Sequence[Any], around: Around) -> Named:
        with _Intercepting(around).hooks(ops):
            return call.run(sources)[0]

    return run


class _Intercepting:
    def __init__(self, around: Around) -> None:
        self._outer = around
        self._path: list[Any] = []
        self._depth = 0  # of custom functions, whose bodies run without autograd

    def hooks(self, ops: dict[str, tuple[str, ...]]) -> AbstractContextManager[Any]:
        hooks = [
            private.around_functions(self._function),
            groups.around_modules(self._module),
            patched(torch.Tensor, "detach", self._detach),
            patched(torch, "detach", self._detach),
            patched(torch.Tensor, "data", self._data),
            patched(torch.Tensor, "register_hook", self._hook),
            *(patched(torch, f, functools.partial(self._op, names)) for f, names in ops.items()),
            private.around_ops(self._without_autograd),
        ]
        return all_of(hooks)

    def _around(self, site: Site, arguments: Any, proceed: Any) -> Any:
        hidden = self._depth or private.in_backward() or private.in_func_transform()
        return proceed() if hidden else self._outer(site, arguments, proceed)

    def _function(self, apply: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        def proceed() -> Any:
            self._depth += 1
            try:
                return apply(function, *args, **kwargs)
            finally:
                self._depth -= 1

        if (found := groups.described(function, args)) is None:
            return proceed()
        site = Site((found.name,), found.subject, found.source or found.subject)
        return self._around(site, (args, kwargs), proceed)

    def _module(self, call: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        self._path.append(module)
        try:
            site = Site((modules.title_of(module), modules.path_of(self._path)), module)
            return self._around(site, (args, kwargs), lambda: call(module, *args, **kwargs))
        finally:
            self._path.pop()

    def _op(self, names: tuple[str, ...], run: Any, *args: Any, **kwargs: Any) -> Any:
        return self._around(Site(names), (args, kwargs), lambda: run(*args, **kwargs))

    def _stop(self, name: str, proceed: Any) -> Any:
        return self._around(Site((STOP, name), code=calling_line() or STOP), (), proceed)

    def _detach(self, detach: Any, tensor: Any) -> Any:
        if not tensor.requires_grad or not private.has_memory(tensor):
            return detach(tensor)
        return self._stop("detach", lambda: detach(tensor))

    def _data(self, read: Any, tensor: Any) -> Any:
        """That of a weight is how code writes to it."""
        return read(tensor) if tensor.is_leaf else self._detach(read, tensor)

    def _hook(self, register: Any, tensor: Any, hook: Any) -> Any:
        """A chosen hook goes unregistered, which leaves the gradient that the slope gives."""
        handles = []

        def proceed() -> None:
            handles.append(register(tensor, hook))

        self._around(Site((name_of(hook),), hook, getattr(hook, "__code__", None)), (), proceed)
        return handles[0] if handles else register(tensor, lambda gradient: None)

    def _without_autograd(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Under `no_grad`, each tensor that needs a gradient comes in through a stop."""
        signature = private.signature_of(op)
        if torch.is_grad_enabled() or signature.is_view or signature.name in READ_NO_VALUES:
            return op(*args, **kwargs)
        written = set(map(id, written_by(op, args, kwargs)))

        def stopped(tensor: Any) -> Any:
            if not tensor.requires_grad or id(tensor) in written or not private.has_memory(tensor):
                return tensor
            return self._stop("no_grad", lambda: private.alias(tensor))

        return op(*refilled(args, stopped), **refilled(kwargs, stopped))
