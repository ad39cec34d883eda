"""PyTorch behind the protocol."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from gradcheck import clock
from gradcheck.calls.call import Call, Function
from gradcheck.calls.discovery import packages_used
from gradcheck.calls.draws import Draws
from gradcheck.calls.engine import Engine, sources_of
from gradcheck.calls.modules import module_of, with_module
from gradcheck.frameworks.keras.layers import is_layer
from gradcheck.frameworks.patching import all_of, patched
from gradcheck.frameworks.protocol import STOP, Framework, Interceptor, Keep, Pass, Watch
from gradcheck.frameworks.torch import failures, private
from gradcheck.frameworks.torch.binding import settings
from gradcheck.frameworks.torch.binding.draws import HeldDraws, Streams
from gradcheck.frameworks.torch.binding.intercepting import interceptor
from gradcheck.frameworks.torch.binding.state import HOLDERS, TorchState
from gradcheck.frameworks.torch.binding.tensors import TorchTensors, torch_dtype
from gradcheck.frameworks.torch.recording.kernels import KERNELS
from gradcheck.frameworks.torch.recording.recorder import record
from gradcheck.frameworks.torch.running import autodiff
from gradcheck.frameworks.torch.running.training import TorchTraining
from gradcheck.frameworks.torch.running.updates import around_optimizers
from gradcheck.frameworks.torch.scripts.emitter import TorchEmitter
from gradcheck.frameworks.torch.scripts.structures import project
from gradcheck.numerics.layout import Array
from gradcheck.program.program import Recording

_STOPS = (torch.Tensor.detach, torch.detach, torch.no_grad)


def _ticking(op: Any, args: Any, kwargs: Any) -> Any:
    clock.tick()
    return op(*args, **kwargs)


class Torch(TorchTensors, Framework):
    name, title, kernels = "torch", "PyTorch", KERNELS
    out_of_memory = (MemoryError, torch.OutOfMemoryError)
    samplers = private.SAMPLERS
    holders, atoms = HOLDERS, (torch.Tensor, torch.Generator, torch.dtype)
    nests_forward_mode = False
    project = staticmethod(project)

    def is_module(self, value: Any) -> bool:
        return isinstance(value, torch.nn.Module)

    def weights_of(self, module: Any) -> list[Any]:
        return [weight for weight in module.parameters() if weight.requires_grad]

    def entry_of(self, module: Any) -> Any:
        return (private.before_compiling(module) or module).forward

    def name_within(self, module: Any, outer: Any) -> str | None:
        parts = () if is_layer(outer) else outer.named_modules()
        return next((name for name, part in parts if part is module), None)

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

        @functools.wraps(self.entry_of(wide) if self.is_module(wide) else wide, updated=())
        def without_autocast(*args: Any, **kwargs: Any) -> Any:
            with patched(
                torch, "set_autocast_enabled", lambda switch, kind, _: switch(kind, False)
            ):
                return wide(*args, **kwargs)

        return without_autocast

    def made(self, factory: Any, dtype: str, seed: int) -> Any:
        with Streams().resumed():
            torch.default_generator.manual_seed(seed)
            return factory(dtype=dtype if "keras" in packages_used(factory) else torch_dtype(dtype))

    def new_state(self) -> TorchState:
        return TorchState()

    def new_draws(self, seeded_too: bool = False) -> Draws:
        return HeldDraws() if seeded_too else Draws()

    def session(self, call: Call) -> AbstractContextManager[Any]:
        return all_of([settings.for_a_check(), failures.NAMING_MEMORY])

    def watched(self, call: Call, run: Callable[[], Any]) -> tuple[Any, Watch]:
        with _state(call).watching() as watch:
            return run(), watch

    def refusing_optimizers(self, refuse: Callable[..., None]) -> AbstractContextManager[Any]:
        return around_optimizers(refuse)

    def calling(self, call: Call) -> AbstractContextManager[Any]:
        return _state(call).autocast.resumed()

    def running(self) -> AbstractContextManager[Any]:
        ticks = [private.around_uncompiled_ops(_ticking)] if clock.has_deadline() else []
        return all_of([failures.NAMING_MEMORY, *ticks])

    def source(self, array: Array, like: Any) -> Any:
        return self.tensor(array, like).requires_grad_()

    def vjp(
        self,
        function: Function,
        sources: Sequence[Any],
        cotangents: Sequence[Any],
        backend: str = "eager",
        wanted: Sequence[int] | None = None,
        inner: bool = False,
    ) -> Pass:
        return autodiff.vjp(function, sources, cotangents, wanted, inner)

    def jvp(self, function: Function, sources: Sequence[Any], tangents: Sequence[Any]) -> Pass:
        return autodiff.jvp(function, sources, tangents)

    def dense(self, gradient: Any) -> Any:
        return autodiff.dense(gradient)

    def compiled(self, engine: Engine, tensors: list[Any], vectors: list[Any]) -> Any:
        return autodiff.compiled(engine)

    def record(
        self, engine: Engine, tensors: list[Any], vectors: list[Any], keep: Keep
    ) -> Recording:
        weights = [leaf.variable is not None for leaf in engine.leaves]
        sources = list(zip(sources_of(engine.leaves, tensors), weights, strict=True))
        run = functools.partial(engine.differentiate, tensors, vectors)
        return record(run, sources, vectors, keep, _state(engine.function.root).storages())

    def lacks_kernel(self, error: BaseException) -> bool:
        return failures.lacks_kernel(error)

    def lacks_rule(self, error: BaseException) -> bool:
        return failures.lacks_rule(error)

    def interceptor(self, call: Call, items: Sequence[Any]) -> Interceptor:
        return interceptor(call, items)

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

    def training(self, step: Any, batch: Any, loss: Any) -> TorchTraining:
        __tracebackhide__ = True
        return TorchTraining(self, step, batch, loss)

    def emitter(self, state: Any, prefer_imports: bool = False, reserved: str = "") -> Any:
        return TorchEmitter(state, prefer_imports, reserved)

    def environment(self) -> dict[str, Any]:
        used = torch.cuda.is_initialized()
        return {"torch": str(torch.__version__), "device": "GPU" if used else "CPU"}


def _state(call: Call) -> TorchState:
    assert isinstance(call.state, TorchState)
    return call.state


FRAMEWORK = Torch()
