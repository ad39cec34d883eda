"""PyTorch behind the protocol."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from gradcheck import clock
from gradcheck.adapters.recording import nested_rules
from gradcheck.adapters.torch import failures, private
from gradcheck.adapters.torch.binding import settings
from gradcheck.adapters.torch.binding.copies import with_hooks
from gradcheck.adapters.torch.binding.draws import Streams
from gradcheck.adapters.torch.binding.modules import TorchModules
from gradcheck.adapters.torch.binding.state import HOLDERS, TorchState
from gradcheck.adapters.torch.binding.tensors import TorchTensors, torch_dtype
from gradcheck.adapters.torch.observing.optimizers import around_optimizers
from gradcheck.adapters.torch.recording import recorder
from gradcheck.adapters.torch.recording.intercepting import TorchInterceptor
from gradcheck.adapters.torch.recording.kernels import KERNELS
from gradcheck.adapters.torch.running import autodiff
from gradcheck.adapters.torch.running.contexts import CONTEXTS
from gradcheck.adapters.torch.scripts import structures
from gradcheck.adapters.torch.scripts.emitter import TorchEmitter
from gradcheck.frameworks.discovery import packages_used
from gradcheck.frameworks.engine import BoundCall
from gradcheck.frameworks.patching import all_of
from gradcheck.frameworks.protocol import STOP, Framework
from gradcheck.numerics.layout import Array

_STOPS = (torch.Tensor.detach, torch.detach, torch.no_grad)


def _ticking(op: Any, args: Any, kwargs: Any) -> Any:
    clock.tick()
    return op(*args, **kwargs)


class Torch(TorchTensors, Framework):
    """PyTorch's facts and parts."""

    name, title = "torch", "PyTorch"
    out_of_memory = (MemoryError, torch.OutOfMemoryError)
    samplers = private.SAMPLERS
    random_state_advice = "leave `preserve_rng_state` on, and draw from the global generator"
    nests_forward_mode, marks_inputs = False, True

    kernels, modules = KERNELS, TorchModules(torch.nn.Module)
    contexts = CONTEXTS
    state_class = TorchState
    emitter_class, interceptor_class = TorchEmitter, TorchInterceptor
    vjp = staticmethod(autodiff.vjp)
    jvp = staticmethod(autodiff.jvp)
    compiled = staticmethod(autodiff.compiled)
    record = staticmethod(recorder.record)
    hidden_rules = staticmethod(functools.partial(nested_rules, recorder.record))
    failure_of = staticmethod(failures.failure_of)
    project = staticmethod(structures.project)

    @property
    def holders(self) -> tuple[type, ...]:
        return HOLDERS

    @property
    def atoms(self) -> tuple[type, ...]:  # type: ignore[override]
        return torch.Generator, torch.dtype, *private.compiler_types()

    def made(self, factory: Any, dtype: str, seed: int) -> Any:
        with Streams().resumed():
            torch.default_generator.manual_seed(seed)
            return factory(dtype=dtype if "keras" in packages_used(factory) else torch_dtype(dtype))

    def session(self, call: BoundCall) -> AbstractContextManager[Any]:
        return all_of([settings.for_a_check(), failures.NAMING_MEMORY])

    def refusing_optimizers(self, refuse: Callable[..., None]) -> AbstractContextManager[Any]:
        return around_optimizers(refuse)

    def running(self) -> AbstractContextManager[Any]:
        ticks = [private.around_uncompiled_ops(_ticking)] if clock.has_deadline() else []
        return all_of([failures.NAMING_MEMORY, *ticks])

    def source(self, array: Array, like: Any) -> Any:
        return with_hooks(self.tensor(array, like).requires_grad_(), like)

    def identity_of(self, item: Any) -> Any:
        from_keras = str(getattr(item, "__module__", "")).startswith("keras")
        if (
            any(item is stop for stop in _STOPS)
            or from_keras
            and getattr(item, "__name__", "") == STOP
        ):
            return STOP
        owner = getattr(item, "__self__", None)
        if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
            return owner
        return private.name_of_op(item) or getattr(item, "forward_fn", item)

    def environment(self) -> dict[str, Any]:
        used = torch.cuda.is_initialized()
        return {"torch": str(torch.__version__), "device": "GPU" if used else "CPU"}


FRAMEWORK = Torch()
