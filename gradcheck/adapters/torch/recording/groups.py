"""Names a custom function or a hook, and runs it or its backward pass again on other tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from gradcheck.adapters.torch import private
from gradcheck.adapters.torch.binding.copies import with_strides
from gradcheck.adapters.torch.binding.memory import Region, region_of
from gradcheck.adapters.torch.binding.settings import Autocast
from gradcheck.adapters.torch.binding.tensors import is_inexact, refilled, tensors_in
from gradcheck.calls.source_lines import source_of
from gradcheck.frameworks.signatures import name_of
from gradcheck.program.kernels import Run


class Described(NamedTuple):
    name: str
    subject: Any  # what `intended` lists for it
    source: str | None


@dataclass(frozen=True)
class Slot:
    """Stands for a tensor, so that no activation is held."""

    device: torch.device
    region: Region | None
    requires_grad: bool


def described(function: Any, args: Sequence[Any]) -> Described | None:
    """None for those of PyTorch that only hand on the gradients of what they run."""
    if function.__module__.startswith("torch.nn.modules"):
        return None
    if (op := private.custom_op_behind(function)) is not None:
        return Described(op[0], op[1] or function, op[1] and source_of(op[1]))
    if function.__module__.startswith("keras"):  # one class runs every `custom_gradient`
        return Described(name_of(args[0]), args[0], source_of(args[0]))
    return Described(function.__name__, function, source_of(function.backward))


def _slots(nest: Any) -> Any:
    def slot(tensor: Any) -> Slot:
        region = region_of(tensor) if private.has_memory(tensor) else None
        return Slot(tensor.device, region, tensor.requires_grad)

    return refilled(nest, slot)


def _filled(slots: Any, tensors: Sequence[Any], tracked: bool = False) -> Any:
    """With copies, laid out as the first ones were: a function may write to its arguments."""
    rest = iter(tensors)

    def fill(slot: Slot) -> Any:
        tensor = next(rest).to(slot.device)
        if tracked and slot.requires_grad and is_inexact(tensor.dtype):
            tensor = private.alias(tensor).requires_grad_()
        return with_strides(tensor.clone(), slot.region)

    return refilled(slots, fill, Slot)


class Rerun:
    """A custom function, with its arguments as slots."""

    def __init__(self, apply: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._apply, self._slots, self._autocast = apply, _slots((args, kwargs)), Autocast()

    def __call__(self, *tensors: Any, tracked: bool = False) -> list[Any]:
        args, kwargs = _filled(self._slots, tensors, tracked)
        with self._autocast.resumed():
            return tensors_in(self._apply(*args, **kwargs))

    def backward(self, count: int, cotangents: Any) -> Run:
        """A function of its `count` inputs, and then of the tensors among `cotangents`."""
        slots = _slots(cotangents)

        def rerun(*tensors: Any) -> list[Any]:
            with torch.enable_grad():
                outputs = self(*tensors[:count], tracked=True)
            with torch.no_grad():
                found = private.run_backward(context_of(outputs), _filled(slots, tensors[count:]))
            return list(map(private.alias, tensors_in(found)))

        return rerun


def context_of(outputs: Sequence[Any]) -> Any:
    contexts = (tensor.grad_fn for tensor in outputs)
    return next((c for c in contexts if isinstance(c, torch.autograd.function.FunctionCtx)), None)


def hooked(hook: Callable[[Any], Any], like: Any) -> Run:
    """An identity with this hook. A twin's tensors may lie on the host, and the hook's do not."""
    slots = _slots([like])

    def rerun(tensor: Any) -> list[Any]:
        if (result := _filled(slots, [tensor])[0]).requires_grad:
            result.register_hook(hook)
        return [result]

    return rerun


def hook_alone(hook: Callable[[Any], Any], like: Any) -> Run:
    """Its rule: a function of the tensor, and of a gradient like this one."""
    slots = _slots([like])
    return lambda _, gradient: [hook(*_filled(slots, [gradient]))]
