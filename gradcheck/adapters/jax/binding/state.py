"""Keras's variables, which are the only state that a JAX function has."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from gradcheck.frameworks.engine import Function
from gradcheck.frameworks.keras import private
from gradcheck.frameworks.keras.layers import is_keras_variable, watching_variables
from gradcheck.frameworks.loading import keras_backend
from gradcheck.frameworks.state import State, Watch


class JaxState(State):
    def __init__(self) -> None:
        super().__init__()
        self.in_64_bits = False

    def add(self, holders: Iterable[Any]) -> None:
        if keras_backend() != "jax":
            return
        for variable in filter(is_keras_variable, holders):
            if id(variable) not in self.variables and private.has_value(variable):
                self._wrappers[id(variable)] = variable
                self._keep(variable)

    @contextmanager
    def watching(self) -> Iterator[Watch]:
        watch = Watch()

        def touched(variable: Any) -> None:
            if id(variable) not in self.variables:
                watch.created.append(variable)
                self.add([variable])

        with watching_variables(touched, watch.read):
            yield watch

    @contextmanager
    def calling(self, weights: Sequence[tuple[Any, Any]] | None) -> Iterator[None]:
        """In Keras's own scope for this, so that no layer is left holding a tracer."""
        if weights is None or keras_backend() != "jax":
            yield
            return
        with sys.modules["keras"].StatelessScope(weights, collect_losses=True) as scope:
            given = {id(variable): scope.get_current_value(variable) for variable, _ in weights}
            yield
        for key, variable in self.variables.items():
            if (value := scope.get_current_value(variable)) is not given.get(key):
                self.assign(variable, value)

    def _read(self, variable: Any) -> Any:
        return private.held_value(variable)

    def _write(self, variable: Any, saved: Any) -> None:
        private.set_held_value(variable, saved)

    def held(self, variable: Any) -> Any:
        return self._read(variable)

    def assign(self, variable: Any, tensor: Any) -> None:
        self._write(variable, tensor)

    def saved_tensor(self, variable: Any) -> Any:
        return self._saved[id(variable)]

    def updates(self) -> dict[str, Any]:
        """What a run has assigned, to be carried out of a transformation."""
        held = ((key, self._read(variable)) for key, variable in self.variables.items())
        return {str(key): value for key, value in held if value is not self._saved[key]}

    def take(self, updates: dict[str, Any]) -> None:
        for key, value in updates.items():
            self._write(self.variables[int(key)], value)


def state_of(function: Function) -> JaxState:
    state = function.root.state
    assert isinstance(state, JaxState)
    return state
