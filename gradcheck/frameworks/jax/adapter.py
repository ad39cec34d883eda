"""JAX behind the protocol."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.extend

from gradcheck.calls.call import Call, Function
from gradcheck.calls.draws import Draws
from gradcheck.calls.engine import Engine
from gradcheck.errors import UsageError
from gradcheck.frameworks.jax import failures, private
from gradcheck.frameworks.jax.binding.intercepting import Interceptor
from gradcheck.frameworks.jax.binding.state import JaxState, reading
from gradcheck.frameworks.jax.binding.tensors import JaxTensors, in_64_bits, is_wide
from gradcheck.frameworks.jax.recording.kernels import KERNELS
from gradcheck.frameworks.jax.recording.runs import record
from gradcheck.frameworks.jax.running import autodiff
from gradcheck.frameworks.jax.running.training import JaxTraining
from gradcheck.frameworks.jax.scripts.emitter import JaxEmitter
from gradcheck.frameworks.jax.scripts.structures import project
from gradcheck.frameworks.patching import all_of
from gradcheck.frameworks.protocol import STOP, Framework, Keep, Pass, Watch
from gradcheck.program.program import Recording


class Jax(JaxTensors, Framework):
    name, title, kernels = "jax", "JAX", KERNELS
    samplers = ("random_gamma",)
    atoms, passes_weights = (jax.Array, jax.extend.core.Primitive, jax.extend.core.Jaxpr), True
    project = staticmethod(project)

    def made(self, factory: Any, dtype: str, seed: int) -> Any:
        with in_64_bits(is_wide(dtype)):
            return factory(dtype=dtype)

    def new_state(self) -> JaxState:
        return JaxState()

    def new_draws(self, seeded_too: bool = False) -> Draws:
        return Draws()

    def require_eager(self) -> None:
        here = jax.extend.core.get_opaque_trace_state()
        with jax.core.eval_context():
            if here != jax.extend.core.get_opaque_trace_state():
                raise UsageError(
                    "gradcheck must be called outside jit, grad and vmap: choose a compiled "
                    "gradient with backend='jit'"
                )

    def session(self, call: Call) -> AbstractContextManager[Any]:
        state = _state(call)
        wide = any(is_wide(leaf.value.dtype) for leaf in call.candidates)
        state.in_64_bits |= wide or jax.enable_x64.value
        # A GPU's matmul would keep ten bits of each factor.
        exact = [] if jax.default_backend() == "cpu" else [jax.default_matmul_precision("highest")]
        return all_of([in_64_bits(state.in_64_bits), failures.NAMING_MEMORY, *exact])

    def watched(self, call: Call, run: Callable[[], Any]) -> tuple[Any, Watch]:
        with _state(call).watching() as watch:
            return run(), watch

    def reading(
        self, state: Any, weights: Sequence[tuple[Any, Any]]
    ) -> AbstractContextManager[Any]:
        return reading(state, weights)

    def of_this_run(self) -> Callable[[Any], bool]:
        level = jax.extend.core.get_opaque_trace_state()
        return lambda t: self.is_tensor(t) and jax.extend.core.get_opaque_trace_state() == level

    def running(self) -> AbstractContextManager[Any]:
        return failures.NAMING_MEMORY

    def vjp(
        self,
        function: Function,
        sources: Sequence[Any],
        cotangents: Sequence[Any],
        backend: str = "eager",
        wanted: Sequence[int] | None = None,
        inner: bool = False,
    ) -> Pass:
        return autodiff.vjp(function, sources, cotangents, wanted)

    def jvp(self, function: Function, sources: Sequence[Any], tangents: Sequence[Any]) -> Pass:
        return autodiff.jvp(function, sources, tangents)

    def compiled(self, engine: Engine, tensors: list[Any], vectors: list[Any]) -> Any:
        return autodiff.compiled(engine)

    def record(
        self, engine: Engine, tensors: list[Any], vectors: list[Any], keep: Keep
    ) -> Recording:
        return record(engine, tensors, vectors, keep)

    def lacks_kernel(self, error: BaseException) -> bool:
        return failures.lacks_kernel(error)

    def lacks_rule(self, error: BaseException) -> bool:
        return failures.lacks_rule(error)

    def interceptor(self, call: Call, items: Sequence[Any]) -> Interceptor:
        return Interceptor(call, items)

    def identity_of(self, item: Any) -> Any:
        library = str(getattr(item, "__module__", "")).startswith(("jax", "keras"))
        if library and getattr(item, "__name__", "") == STOP:
            return STOP
        signature = private.signature_of_custom(item)
        return item if signature is None else " at ".join(signature)

    def training(self, step: Any, batch: Any, loss: Any) -> JaxTraining:
        __tracebackhide__ = True
        return JaxTraining(self, step, batch, loss)

    def emitter(self, state: Any, prefer_imports: bool = False, reserved: str = "") -> Any:
        return JaxEmitter(state, prefer_imports, reserved)

    def environment(self) -> dict[str, Any]:
        return {"jax": jax.__version__, "device": jax.default_backend().upper()}


def _state(call: Call) -> JaxState:
    assert isinstance(call.state, JaxState)
    return call.state


FRAMEWORK = Jax()
