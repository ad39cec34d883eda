"""Sorts the functions of PyTorch that a loop calls itself, for its trace."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from gradcheck.adapters.torch import private
from gradcheck.adapters.torch.binding.memory import region_of
from gradcheck.observing.nodes import Role

BACKWARD = (torch.Tensor.backward, torch.autograd.backward)
LEAVING = frozenset(["item", "tolist", "numpy", "__array__", "__float__", "data_ptr", "__dlpack__"])
# The attributes that are tensors.
_VIEWS = frozenset(["data", "T", "mT", "H", "mH", "real", "imag"])
_IN_PLACE = frozenset(
    f"__{name}__" for name in ("setitem", "iadd", "isub", "imul", "itruediv", "idiv", "ipow")
)
# They write to their first argument, though their names do not say so.
_FILLING = frozenset([
    "all_reduce", "all_gather", "all_gather_into_tensor", "all_gather_single", "broadcast",
    "reduce", "reduce_scatter", "reduce_scatter_tensor", "reduce_scatter_single",
])  # fmt: skip


def name_of_call(func: Any) -> str:
    """For the read of an attribute, that attribute's name, and for a write the same with "="."""
    name = str(getattr(func, "__name__", ""))
    if name not in ("__get__", "__set__"):
        return name
    attribute = getattr(func.__self__, "__name__", "")
    return attribute if name == "__get__" else f"{attribute}="


def is_about_no_values(func: Any, name: str) -> bool:
    """Whether it only reads or sets an attribute, such as a shape or `.grad`."""
    return getattr(func, "__name__", "") in ("__get__", "__set__") and name not in _VIEWS


def role_of(func: Any, name: str, kwargs: dict[str, Any]) -> Role:
    if name in ("detach", "data"):
        return Role.CUTS
    if name == "register_hook":
        return Role.HOOKS
    fills = name in _FILLING and func.__module__.startswith("torch.distributed")
    in_place = name.endswith("_") and not name.endswith("__") or name in _IN_PLACE
    if fills or in_place or kwargs.get("inplace") or kwargs.get("out") is not None:
        return Role.WRITES
    return Role.COMPUTES


def by_its_name(func: Any, name: str) -> Callable[..., Any]:
    """The function as it is found at each call, since a check patches some, such as `detach`."""
    if name in _VIEWS and func.__name__ == "__get__":
        return lambda tensor: getattr(tensor, name)
    owners = torch.Tensor, torch, sys.modules.get(getattr(func, "__module__", None) or "")
    for owner in owners:
        if getattr(owner, name, None) is func:
            return functools.partial(_call_by_name, owner, name)
    found: Callable[..., Any] = func
    return found


def _call_by_name(owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(owner, name)(*args, **kwargs)


def on_its_base(write: Callable[..., Any], arguments: Any) -> tuple[Callable[..., Any], Any]:
    """A write to a view of a constant, as in `rows[0].copy_(y)`, as a write to that constant."""
    (view, *rest), kwargs = arguments
    if not isinstance(view, torch.Tensor) or (base := private.base_of(view)) is None:
        return write, arguments
    region, start = region_of(view), base.storage_offset()

    def through_the_view(base: Any, *args: Any, **kwargs: Any) -> Any:
        return write(region.of(base, start - base.storage_offset()), *args, **kwargs)

    return through_the_view, ([base, *rest], kwargs)


def roots_of(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[list[Any], list[Any]]:
    """The tensors that a backward pass starts from, each with its cotangent or None."""
    name = {torch.Tensor.backward: "gradient", torch.autograd.grad: "grad_outputs"}
    given = kwargs.get(name.get(func, "grad_tensors"))
    targets = [args[0]] if isinstance(args[0], torch.Tensor) else list(args[0])
    if given is None:
        return targets, [None] * len(targets)
    return targets, [given] if isinstance(given, torch.Tensor) else list(given)
