"""Saves variables, and puts them back."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gradcheck.autodiff.nests import to_numpy
from gradcheck.autodiff.tape import unwrap


def copies_of(variable: Any) -> tuple[Any, ...]:
    """Each replica's copy of a distributed variable, or the variable itself."""
    distributed = isinstance(variable, tf.distribute.DistributedValues)
    return tuple(variable.values) if distributed else (variable,)


class State:
    """TensorFlow variables with the values they had when they were added."""

    def __init__(self) -> None:
        self.variables: dict[int, Any] = {}
        self._saved: dict[int, list[tuple[Any, Any]]] = {}
        self._wrappers: dict[int, Any] = {}

    def add(self, variables: Iterable[Any]) -> None:
        for given in variables:
            if isinstance(given, keras.Variable):
                self._wrappers |= {id(v): given for v in (given.value, *copies_of(given.value))}
            variable = unwrap(given)
            if not isinstance(variable, tf.Variable) or id(variable) in self.variables:
                continue
            if all(hasattr(copy.handle, "numpy") for copy in copies_of(variable)):  # not a graph's
                self.variables[id(variable)] = variable
                self._saved[id(variable)] = [(c, c.read_value()) for c in copies_of(variable)]

    @contextmanager
    def watching_creation(self) -> Iterator[list[Any]]:
        """Adds variables as they are made, before the call that builds them updates them."""
        created: list[Any] = []

        def creator(make: Callable[..., Any], **options: Any) -> Any:
            created.append(make(**options))
            with tf.init_scope():
                self.add(created[-1:])
            return created[-1]

        with tf.variable_creator_scope(creator):
            yield created

    def restore(self, skip: Collection[int] = ()) -> None:
        for key, copies in self._saved.items():
            if key not in skip:
                for copy, value in copies:
                    copy.assign(value, read_value=False)

    def saved_value(self, variable: Any) -> np.ndarray[Any, Any]:
        return to_numpy(self._saved[id(variable)][0][1])

    def name(self, variable: Any) -> str:
        wrapper = self._wrappers.get(id(variable))
        return str(variable.name.removesuffix(":0") if wrapper is None else wrapper.path)

    def trainable(self, variable: Any) -> bool:
        """Freezing a Keras layer leaves its TensorFlow variables marked trainable."""
        return bool(self._wrappers.get(id(variable), variable).trainable)
