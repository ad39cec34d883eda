"""The hooks into PyTorch that serve both recording and `intended`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction

from gradcheck.adapters.listening import Listener
from gradcheck.adapters.torch import private
from gradcheck.adapters.torch.recording.groups import Described, described
from gradcheck.frameworks.keras.layers import around_layers, is_layer
from gradcheck.frameworks.patching import all_of, patched


class TorchListener(Listener, ABC):
    """Is called around each op, custom function and tensor hook, and if asked each module.

    Inside a `torch.func` transform it is called for ops alone, as the tensors there are wrappers.
    """

    # Autograd is off inside a custom function, so nothing there counts as a stop.
    in_custom_function = False
    _is_registering = False  # under a default device, `register_hook` calls itself once more

    def hooks(self, with_modules: bool) -> AbstractContextManager[None]:
        hooks = [
            private.around_functions(self._around_function),
            patched(torch.Tensor, "register_hook", self._around_hook),
        ]
        if with_modules:
            hooks.append(patched(torch.nn.Module, "__call__", self._around_torch_module))
            hooks.append(around_layers(self.around_module))
        return all_of([*hooks, private.around_ops(self.around_op)])

    @abstractmethod
    def around_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        """It must run the op, and return its result."""

    @abstractmethod
    def on_custom_function(
        self, function: Any, found: Described, args: Any, kwargs: Any, proceed: Callable[..., Any]
    ) -> Any:
        """`function` is a subclass of `torch.autograd.Function`, and `proceed` applies it."""

    def after_checkpoint(self, result: Any) -> Any:
        """Takes what a reentrant checkpoint gives, and must return it."""
        return result

    @abstractmethod
    def on_hook(self, register: Any, tensor: Any, hook: Any) -> Any:
        """It must return the handle of a hook on `tensor`."""

    def _around_function(self, apply: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        def proceed(*args: Any, **kwargs: Any) -> Any:
            with self.setting("in_custom_function", True):
                return apply(function, *args, **kwargs)

        if function is CheckpointFunction:
            return self.after_checkpoint(proceed(*args, **kwargs))
        if (found := described(function, args)) is None or private.in_func_transform():
            return proceed(*args, **kwargs)
        return self.on_custom_function(function, found, args, kwargs, proceed)

    def _around_hook(self, register: Any, tensor: Any, hook: Any) -> Any:
        if private.in_func_transform() or self._is_registering:
            return register(tensor, hook)
        with self.setting("_is_registering", True):
            return self.on_hook(register, tensor, hook)

    def _around_torch_module(self, call: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        """Keras's layers are modules too, and have been routed by their own `__call__` already."""
        if is_layer(module):
            return call(module, *args, **kwargs)
        return self.around_module(call, module, *args, **kwargs)
