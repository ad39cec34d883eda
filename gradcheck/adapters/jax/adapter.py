"""JAX behind the protocol."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.extend

from gradcheck.adapters.jax import failures, private
from gradcheck.adapters.jax.binding.modules import nnx_variable_classes
from gradcheck.adapters.jax.binding.state import MODULES, JaxState
from gradcheck.adapters.jax.binding.tensors import (
    JaxTensors,
    full_float32,
    in_64_bits,
    is_wide,
    lies_in,
)
from gradcheck.adapters.jax.recording import loops, runs
from gradcheck.adapters.jax.recording.hidden_rules import hidden_rules
from gradcheck.adapters.jax.recording.intercepting import JaxInterceptor
from gradcheck.adapters.jax.recording.kernels import KERNELS
from gradcheck.adapters.jax.running import autodiff
from gradcheck.adapters.jax.running.contexts import CONTEXTS
from gradcheck.adapters.jax.scripts import structures
from gradcheck.adapters.jax.scripts.emitter import JaxEmitter
from gradcheck.errors import UsageError
from gradcheck.frameworks.engine import BoundCall
from gradcheck.frameworks.patching import all_of
from gradcheck.frameworks.protocol import STOP, Framework
from gradcheck.numerics.layout import Array


class Jax(JaxTensors, Framework):
    """JAX's facts and parts."""

    name, title = "jax", "JAX"
    samplers = ("random_gamma",)
    atoms, passes_weights = (
        (jax.Array, jax.Ref, jax.extend.core.Primitive, jax.extend.core.Jaxpr),
        True,
    )

    has_identity = False

    kernels, modules = KERNELS, MODULES
    contexts = CONTEXTS
    state_class = JaxState
    emitter_class, interceptor_class = JaxEmitter, JaxInterceptor
    vjp = staticmethod(autodiff.vjp)
    jvp = staticmethod(autodiff.jvp)
    compiled = staticmethod(autodiff.compiled)
    for_probes = staticmethod(loops.for_probes)
    record = staticmethod(runs.record)
    hidden_rules = staticmethod(hidden_rules)
    failure_of = staticmethod(failures.failure_of)
    project = staticmethod(structures.project)

    @property
    def holders(self) -> tuple[type, ...]:
        return jax.Array, jax.Ref, *MODULES.classes, *nnx_variable_classes()

    def made(self, factory: Any, dtype: str, seed: int) -> Any:
        with in_64_bits(is_wide(dtype)):
            return factory(dtype=dtype)

    def require_eager(self) -> None:
        if not private.is_outside_traces():
            raise UsageError(
                "gradcheck must be called outside jit, grad and vmap: choose a compiled "
                "gradient with backend='jit'"
            )

    def session(self, call: BoundCall) -> AbstractContextManager[Any]:
        state = call.state
        assert isinstance(state, JaxState)
        state.arguments = {id(leaf.like) for leaf in call.candidates}
        wide = any(is_wide(leaf.value.dtype) for leaf in call.candidates)
        state.in_64_bits |= wide or jax.enable_x64.value
        hooks = [in_64_bits(state.in_64_bits), private.without_donation(), failures.NAMING_MEMORY]
        return all_of([*hooks, full_float32()])

    def of_this_run(self) -> Callable[[Any], bool]:
        level = jax.extend.core.get_opaque_trace_state()
        return lambda t: self.is_tensor(t) and jax.extend.core.get_opaque_trace_state() == level

    def running(self) -> AbstractContextManager[Any]:
        return failures.NAMING_MEMORY

    def source(self, array: Array, like: Any) -> Any:
        """An array cannot change, so at the user's point their own will do, and needs no copy."""
        held = None if like is None else self._held(like)
        return held if lies_in(array, held) else self.tensor(array, like)

    def identity_of(self, item: Any) -> Any:
        library = str(getattr(item, "__module__", "")).startswith(("jax", "keras"))
        if library and getattr(item, "__name__", "") == STOP:
            return STOP
        signature = private.signature_of_custom(item)
        return item if signature is None else " at ".join(signature)

    def environment(self) -> dict[str, Any]:
        return {"jax": jax.__version__, "device": jax.default_backend().upper()}


FRAMEWORK = Jax()
