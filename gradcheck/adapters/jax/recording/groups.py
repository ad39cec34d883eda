"""Runs a custom function or its rule again on other tensors, with no tracing or compiling anew."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradcheck.adapters.jax import failures
from gradcheck.adapters.jax.recording.evaluating import as_tensor, evaluate
from gradcheck.adapters.jax.recording.loops import Bounded
from gradcheck.adapters.jax.recording.outline import outline_of
from gradcheck.adapters.jax.recording.tracing import traced
from gradcheck.program.kernels import Width

# The jaxprs that hold at any point, for all of an engine's runs.
Traces = dict[tuple[Any, ...], Any]


class Rerun:
    """A function as the kernel of an opaque group."""

    def __init__(
        self,
        function: Callable[..., list[Any]],
        traces: Traces,
        key: tuple[Any, ...],
        recorded: Callable[[], list[Any]],
    ) -> None:
        """`recorded` gives the inputs that it had in the recording."""
        self._function, self._traces, self._key, self._recorded = function, traces, key, recorded
        self._x64 = jax.enable_x64.value

    def path_taken(self) -> Any:
        """Its jaxpr at the recorded inputs. None if it cannot be traced."""
        if self._key in self._traces:
            return self._traces[self._key]
        try:
            jaxpr, everywhere = traced(self._function, self._recorded())
        except failures.NEEDS_VALUES:
            return None
        if everywhere:
            self._traces[self._key] = jaxpr
        return jaxpr

    def __call__(self, *tensors: Any) -> list[Any]:
        with jax.enable_x64(self._x64), failures.NAMING_MEMORY:
            is_differentiated = any(isinstance(tensor, jax.core.Tracer) for tensor in tensors)
            run = self._eagerly if is_differentiated else self._from_its_trace
            return list(map(as_tensor, run(*tensors)))

    def _eagerly(self, *tensors: Any) -> list[Any]:
        return self._function(*(jnp.asarray(t) if type(t) is np.ndarray else t for t in tensors))

    @functools.cached_property
    def _from_its_trace(self) -> Callable[..., list[Any]]:
        if self.path_taken() is None or (jaxpr := self._traces.get(self._key)) is None:
            return self._eagerly
        if not any(outline_of(eqn).iterates for eqn in jaxpr.eqns):
            return lambda *tensors: evaluate(jaxpr, tensors)
        bounded = functools.partial(Bounded(jaxpr), Width.OWN)
        bounded(*self._recorded())  # which shows how many iterations are usual
        return bounded
