"""Runs a PyTorch call with its stops, custom functions, hooks and modules intercepted."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction

from gradcheck.adapters.intercepting import Interceptor
from gradcheck.adapters.torch import private
from gradcheck.adapters.torch.binding.op_kinds import ALIASES, READ_NO_VALUES, written_by
from gradcheck.adapters.torch.binding.tensors import refilled
from gradcheck.adapters.torch.recording.groups import Described
from gradcheck.adapters.torch.recording.hooks import TorchListener
from gradcheck.frameworks.patching import all_of, patched
from gradcheck.frameworks.protocol import CHECKPOINT, PADDING, STOP, Site
from gradcheck.frameworks.signatures import name_of
from gradcheck.frameworks.tensors import Named

_CHECKPOINT = Site((CHECKPOINT,))


def _without_checkpoint(_: Any, __: Any, block: Any, ___: bool, *args: Any) -> Any:
    return block(*args)


def _no_hook(*_: Any) -> None:
    return None


class TorchInterceptor(Interceptor, TorchListener):
    """A stop is a `detach`, a read of `.data`, or a tensor that enters an op under `no_grad`."""

    _is_busy = False  # while one op is handled, the ops that this runs are not intercepted

    def run(self, sources: Sequence[Any]) -> Named:
        names = [name for name in map(private.name_of_op, self.items) if name is not None]
        names += [item for item in self.items if isinstance(item, str)]
        listed = [op for name in set(names) - ALIASES for op in private.ops_named(name)]
        reentrant = self._listed_checkpoint if CHECKPOINT in names else _without_checkpoint
        hooks = [
            patched(torch.Tensor, "detach", self._detach),
            patched(torch, "detach", self._detach),
            patched(torch.Tensor, "data", self._data),
            patched(torch.autograd, "grad", self._gradient),
            # A backward pass that ran a block again would run the ops that are cut out, too.
            private.keeping_activations(lambda: CHECKPOINT in names and self._is_kept(_CHECKPOINT)),
            patched(CheckpointFunction, "apply", reentrant),
            private.replacing_module_hooks(self._unless_cut),
            *(private.above_autograd(op, functools.partial(self._op, op)) for op in listed),
        ]
        if PADDING in names:
            hooks.append(private.above_autograd(torch.ops.aten.embedding.default, self._embedding))
        for source in sources:
            private.replace_hooks_on(source, self._unless_cut)
        with all_of(hooks), self.hooks(with_modules=True):
            return self.call.run(sources)[0]

    def offer(self, site: Site, arguments: Any, proceed: Callable[[], Any]) -> Any:
        hidden = self.in_custom_function or private.in_backward() or private.in_func_transform()
        if hidden or self._is_busy:
            return proceed()

        def resumed() -> Any:
            with self.setting("_is_busy", False):
                return proceed()

        with self.setting("_is_busy", True):
            return super().offer(site, arguments, resumed)

    def on_custom_function(
        self, function: Any, found: Described, args: Any, kwargs: Any, proceed: Callable[..., Any]
    ) -> Any:
        site = Site((found.name,), found.subject, found.source or found.subject)
        if not torch.is_grad_enabled():
            args, kwargs = refilled((args, kwargs), self._stopped)
        return self.offer(site, (args, kwargs), lambda: proceed(*args, **kwargs))

    def on_hook(self, register: Any, tensor: Any, hook: Any) -> Any:
        return register(tensor, self._unless_cut(hook))

    def _unless_cut(self, hook: Any) -> Any:
        """A hook that is cut out does nothing, so the gradient is the slope again."""
        own = inspect.unwrap(hook)
        site = Site((name_of(own),), own, getattr(own, "__code__", None))
        return hook if self._is_kept(site) else _no_hook

    def _is_kept(self, site: Site) -> bool:
        """Offers what acts on the backward pass alone."""
        kept = list[Site]()
        self.offer(site, (), lambda: kept.append(site))
        return bool(kept)

    def _listed_checkpoint(self, apply: Any, *args: Any) -> Any:
        return self.offer(_CHECKPOINT, args[3:], lambda: apply(*args))

    def around_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        signature = private.signature_of(op)
        if torch.is_grad_enabled() or signature.is_view or signature.name in READ_NO_VALUES:
            return op(*args, **kwargs)
        written = set(map(id, written_by(op, args, kwargs)))
        args, kwargs = refilled(
            (args, kwargs), lambda t: t if id(t) in written else self._stopped(t)
        )
        return op(*args, **kwargs)

    def _stopped(self, tensor: Any) -> Any:
        """A tensor as it enters an op or a custom function under `no_grad`."""
        if not tensor.requires_grad or not private.has_memory(tensor):
            return tensor
        return self.offer_stop("no_grad", lambda: private.alias(tensor))

    def _alone(self, run: Any, *args: Any, **kwargs: Any) -> Any:
        """One op is routed here again for each listener, and in forward mode for its tangent."""
        with self.setting("_is_busy", True):
            return run(*args, **kwargs)

    def _op(self, op: Any, run: Any, *args: Any, **kwargs: Any) -> Any:
        site = Site((private.signature_of(op).name,))
        if self._is_busy or not torch.is_grad_enabled():
            return self._alone(run, *args, **kwargs)
        if torch.Tag.inplace not in op.tags:
            return self.offer(site, (args, kwargs), lambda: self._alone(run, *args, **kwargs))

        def on_a_copy() -> Any:
            return run(args[0].clone(), *args[1:], **kwargs)

        result = self.offer(site, (args, kwargs), lambda: self._alone(on_a_copy))
        return self._alone(args[0].copy_, result)

    def _embedding(self, run: Any, table: Any, indices: Any, padding: int = -1, *rest: Any) -> Any:
        """The padding row gets no gradient, so it is looked up as if behind a stop."""
        if padding < 0 or self._is_busy:
            return run(table, indices, padding, *rest)
        rows = self._alone(run, table, indices, padding, *rest)
        held = self.offer(Site((PADDING, STOP)), (), lambda: rows)
        return torch.where((indices == padding)[..., None], held, rows)

    def _detach(self, detach: Any, tensor: Any) -> Any:
        if not tensor.requires_grad or not private.has_memory(tensor):
            return detach(tensor)
        return self.offer_stop("detach", lambda: detach(tensor))

    def _gradient(self, grad: Any, *args: Any, **kwargs: Any) -> Any:
        """Without `create_graph`, a gradient that the function takes is cut from its inputs."""
        if inspect.signature(grad).bind(*args, **kwargs).arguments.get("create_graph"):
            return grad(*args, **kwargs)
        return self.offer_stop("grad", lambda: grad(*args, **kwargs))

    def _data(self, read: Any, tensor: Any) -> Any:
        """Code writes to a weight through its `.data`, so that is no stop."""
        return read(tensor) if tensor.is_leaf else self._detach(read, tensor)
