"""PyTorch's modules: their weights, their names, and copies of them in another type."""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from typing import Any

import torch

from gradcheck.adapters.torch import private
from gradcheck.adapters.torch.binding.tensors import torch_dtype
from gradcheck.frameworks.keras.layers import is_layer
from gradcheck.frameworks.modules import Modules, module_of, title_of, with_module
from gradcheck.frameworks.patching import patched


class TorchModules(Modules):
    """`torch.nn.Module`, apart from Keras's layers, which are modules too on this back end."""

    def weights_of(self, module: Any) -> list[Any]:
        return [weight for weight in module.parameters() if weight.requires_grad]

    def entry_of(self, module: Any) -> Any:
        return (private.before_compiling(module) or module).forward

    def path_of(self, running: Sequence[Any]) -> str:
        """A module has no name of its own, so it goes by that in the outermost that holds it."""
        for k, outer in enumerate(running[:-1]):
            parts = () if is_layer(outer) else outer.named_modules()
            if name := next((name for name, part in parts if part is running[-1]), None):
                return "/".join([*map(title_of, running[:k]), name])
        return super().path_of(running)

    def in_type(self, fn: Any, dtype: str) -> Any:
        if (module := module_of(fn)) is None or is_layer(module):
            return fn
        wanted = torch_dtype(dtype).to_real()
        tensors = (*module.parameters(), *module.buffers())
        if all(t.dtype == wanted for t in tensors if t.is_floating_point()):
            return fn
        return with_module(fn, copy.deepcopy(module).to(wanted))

    def in_float32(self, fn: Any) -> Any:
        wide = self.in_type(fn, "float32")

        @functools.wraps(
            self.entry_of(wide) if isinstance(wide, self.classes) else wide, updated=()
        )
        def without_autocast(*args: Any, **kwargs: Any) -> Any:
            with patched(
                torch, "set_autocast_enabled", lambda switch, kind, _: switch(kind, False)
            ):
                return wide(*args, **kwargs)

        return without_autocast
