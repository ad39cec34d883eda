"""Tells the kinds of parallel training apart. Only data parallelism is followed."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch

from gradcheck.adapters.torch import private
from gradcheck.adapters.torch.binding.tensors import refilled

PIPELINES = "pipeline parallelism, in which ranks send activations to each other"
POINT_TO_POINT = frozenset(["send", "recv", "isend", "irecv"])
_FSDP = "FSDP, in which each rank holds a shard of the weights"
_PACKAGES = {
    "torch.distributed.fsdp": _FSDP,
    "torch.distributed.pipelining": PIPELINES,
    "deepspeed": "DeepSpeed, which keeps the gradients to itself",
    "fairscale": "FairScale, which shards the weights or their gradients",
}


def _kind_of_package(name: Any) -> str:
    return next((kind for start, kind in _PACKAGES.items() if str(name).startswith(start)), "")


def kind_of_module(module: Any) -> str:
    """In words, if the module or whatever calls it trains in a way that is not followed."""
    if not torch.distributed.is_available() or not torch.distributed.is_initialized():
        return ""
    if any(isinstance(part, torch.nn.SyncBatchNorm) and part.training for part in module.modules()):
        return "SyncBatchNorm, whose kernels exchange statistics between the ranks"
    classes = {base for part in module.modules() for base in type(part).__mro__}
    packages = [kind.__module__ for kind in classes]
    packages += [f.f_globals.get("__name__", "") for f, _ in traceback.walk_stack(sys._getframe())]
    named = next(filter(None, map(_kind_of_package, packages)), "")
    return named or kind_of_weights(list(module.parameters()))


def kind_of_weights(weights: list[Any]) -> str:
    if any(type(weight).__name__ == "FlatParameter" for weight in weights):
        return _FSDP
    if any(type(weight).__name__ == "DTensor" for weight in weights):
        return "FSDP or tensor parallelism, whose weights are DTensors"
    return ""


def outside_the_wrapper(function: Any) -> Callable[..., Any]:
    """A custom function, to be applied again. That of DistributedDataParallel only copies."""
    if function.__module__ == torch.nn.parallel.distributed.__name__:
        return lambda _, *outputs: refilled(outputs, torch.clone)
    apply: Callable[..., Any] = function.apply
    return apply


def why_gradients_may_differ(wrapper: Any) -> str:
    if wrapper is None or not (hooks := private.communication_hooks(wrapper)):
        return ""
    return f"DistributedDataParallel has the communication hook '{hooks[0]}', which is not followed"
