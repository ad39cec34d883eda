"""What a JAX function can change: the variables of Keras and flax, and mutable arrays.

A run is handed its weights as arguments, so that JAX can differentiate by them. `calling` puts each
one where the user's code will read it.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import jax
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata

from gradcheck.adapters.jax import failures, private
from gradcheck.adapters.jax.binding import modules
from gradcheck.adapters.jax.binding.modules import is_nnx_parameter, is_nnx_variable
from gradcheck.adapters.jax.binding.tensors import is_concrete
from gradcheck.frameworks.engine import Function
from gradcheck.frameworks.keras import private as keras_private
from gradcheck.frameworks.keras.layers import is_keras_variable, watching_variables
from gradcheck.frameworks.loading import keras_backend
from gradcheck.frameworks.modules import names_of_variables
from gradcheck.frameworks.patching import all_of
from gradcheck.frameworks.state import State, Watch, Weights

MODULES = modules.JaxModules()
_numbers = itertools.count()


def _unseen_by_caches() -> AbstractContextManager[Any]:
    """JAX keys its caches of traces by this metadata, so in here it traces everything anew."""
    context: AbstractContextManager[Any] = set_xla_metadata(gradcheck=next(_numbers))
    return context


class JaxState(State):
    """A variable is one of Keras, one of nnx, or an array inside an equinox or linen module."""

    def __init__(self) -> None:
        super().__init__()
        self.in_64_bits = self.leaves_memory_unwritten = False
        self.arguments: set[int] = set()  # the ids of the arrays that are passed in
        # A function that JAX has traced, such as a jitted one, keeps the weights that it captured.
        self._traces_keep_weights = False
        self._modules: dict[int, Any] = {}
        self._references: dict[int, tuple[Any, Any]] = {}
        self._names: dict[int, str] = {}

    def add(self, holders: Iterable[Any]) -> None:
        for holder in holders:
            if id(holder) in self.variables or id(holder) in self._modules:
                continue
            if is_keras_variable(holder):
                if keras_backend() == "jax" and keras_private.has_value(holder):
                    self._wrappers[id(holder)] = holder
                    self._keep(holder)
            elif is_nnx_variable(holder):
                if is_concrete(holder.get_raw_value()):
                    self._keep(holder)
            elif isinstance(holder, MODULES.classes):
                self._add_module(holder)
            elif isinstance(holder, jax.Ref):
                self._references.setdefault(id(holder), (holder, holder[...]))

    def _add_module(self, module: Any) -> None:
        self._modules[id(module)], self._names = module, {}
        if modules.is_nnx_module(module):
            self.objects.add_owned([module])
            return
        for array in MODULES.weights_of(module):
            if id(array) not in self.arguments and is_concrete(array):
                self._keep(array)

    def _is_built(self, item: Any) -> bool:
        """`sow` adds a variable to an nnx module in every run, and builds nothing."""
        return is_nnx_parameter(item) if is_nnx_variable(item) else super()._is_built(item)

    def _is_stray(self, item: Any) -> bool:
        return isinstance(item, jax.core.Tracer)

    @contextmanager
    def watching(self) -> Iterator[Watch]:
        watch = Watch()

        def touched(variable: Any) -> None:
            if id(variable) not in self.variables:
                watch.created.append(variable)
                self.add([variable])

        with watching_variables(touched, watch.read):
            yield watch
        # An nnx module may make its parameters in its first run.
        owned = (w for module in list(self._modules.values()) for w in MODULES.weights_of(module))
        for weight in filter(is_nnx_variable, owned):
            if is_concrete(weight.get_raw_value()):
                touched(weight)

    def weights_read(self, watch: Watch, run: Callable[[Weights], list[Any]]) -> list[Any]:
        """An array does not tell that it is read, so the function is traced to see which are."""
        weights = [v for v in self._in_module_order() if self.trainable(v)]
        weights = [w for w in weights if jax.dtypes.issubdtype(self._read(w).dtype, np.inexact)]
        if not weights:
            return watch.read

        def trace() -> Any:
            try:
                return jax.make_jaxpr(lambda *own: run(list(zip(weights, own, strict=True))))(
                    *map(self._read, weights)
                )
            finally:
                self.restore()

        try:
            with _unseen_by_caches():
                read = private.inputs_read(trace())
                self._traces_keep_weights = _holds_an_earlier_trace(trace)
        except failures.cannot_run():  # it needs concrete values, so any weight may be read
            return [*watch.read, *weights]
        return [*watch.read, *itertools.compress(weights, read)]

    def _in_module_order(self) -> list[Any]:
        keys = dict.fromkeys([*self._all_names(), *self.variables])
        return [self.variables[k] for k in keys if k in self.variables and k not in self._wrappers]

    @contextmanager
    def calling(self, weights: Weights | None) -> Iterator[None]:
        own = [pair for pair in weights or () if id(pair[0]) in self._wrappers]
        with (
            _unseen_by_caches() if self._traces_keep_weights else nullcontext(),
            self._in_keras_scope(own) if weights is not None else nullcontext(),
            self._in_modules({id(variable): source for variable, source in weights or ()}),
        ):
            yield

    @contextmanager
    def _in_keras_scope(self, weights: Weights) -> Iterator[None]:
        """In Keras's own scope for this, so that no layer is left holding a tracer."""
        if keras_backend() != "jax":
            yield
            return
        with sys.modules["keras"].StatelessScope(weights, collect_losses=True) as scope:
            given = {id(variable): scope.get_current_value(variable) for variable, _ in weights}
            yield
        for key, variable in self._wrappers.items():
            if (value := scope.get_current_value(variable)) is not given.get(key):
                self.assign(variable, value)

    @contextmanager
    def _in_modules(self, sources: dict[int, Any]) -> Iterator[None]:
        def stand_in(variable: Any) -> Any:
            if id(variable) in self.variables and id(variable) not in sources:
                sources[id(variable)] = self._read(variable)
            return sources.get(id(variable), variable)

        mutable = list(filter(is_nnx_variable, self.variables.values()))
        before = list(map(self._read, mutable))
        with ExitStack() as stack:
            if mutable:
                stack.enter_context(private.nnx_at_any_trace_level())
            for module in self._modules.values():
                if not modules.is_nnx_module(module):
                    stack.enter_context(modules.holding(module, stand_in))
            for variable in mutable:
                self._write(variable, stand_in(variable))
            yield
        for variable, value in zip(mutable, before, strict=True):
            if self._read(variable) is sources[id(variable)]:
                self._write(variable, value)

    def filling(self, filler: float) -> AbstractContextManager[Any]:
        """It takes a compilation of its own, so it is done only where a recording shows a need."""
        if not self.leaves_memory_unwritten:
            return nullcontext()
        return all_of([_unseen_by_caches(), private.filling_empty(filler)])

    def _read(self, variable: Any) -> Any:
        if is_nnx_variable(variable):
            return variable.get_raw_value()
        return keras_private.held_value(variable) if is_keras_variable(variable) else variable

    def _write(self, variable: Any, saved: Any) -> None:
        if is_nnx_variable(variable):
            private.set_nnx_value(variable, saved)
        elif is_keras_variable(variable):
            keras_private.set_held_value(variable, saved)

    def restore(self, but: Iterable[Any] = ()) -> None:
        super().restore(but)
        for reference, value in self._references.values():
            reference[...] = value

    def held(self, variable: Any) -> Any:
        return self._read(variable)

    def assign(self, variable: Any, tensor: Any) -> None:
        self._write(variable, tensor)

    def saved_tensor(self, variable: Any) -> Any:
        return self._saved[id(variable)]

    def name(self, variable: Any) -> str:
        if id(variable) in self._wrappers:
            return super().name(variable)
        return self._all_names().get(id(variable), type(variable).__name__.lower())

    def _all_names(self) -> dict[int, str]:
        named = ((module, modules.named_variables(module)) for module in self._modules.values())
        self._names = self._names or names_of_variables(named)
        return self._names

    def trainable(self, variable: Any) -> bool:
        if id(variable) in self._wrappers:
            return super().trainable(variable)
        return is_nnx_parameter(variable) or not is_nnx_variable(variable)

    def updates(self) -> dict[str, Any]:
        """What a run has assigned, to be carried out of a transformation."""
        held = ((key, self._read(variable)) for key, variable in self.variables.items())
        return {str(key): value for key, value in held if value is not self._saved[key]}

    def take(self, updates: dict[str, Any]) -> None:
        for key, value in updates.items():
            self._write(self.variables[int(key)], value)


def _holds_an_earlier_trace(trace: Callable[[], Any]) -> bool:
    """Whether a second trace meets the tracers of the first, which only a cache can have kept."""
    try:
        return any(isinstance(constant, jax.core.Tracer) for constant in trace().consts)
    except jax.errors.UnexpectedTracerError:
        return True


def state_of(function: Function) -> JaxState:
    state = function.root.state
    assert isinstance(state, JaxState)
    return state
