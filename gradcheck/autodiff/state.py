"""Saves variables, and puts them back."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gradcheck.autodiff.discovery import TABLES
from gradcheck.autodiff.layers import require_tensorflow_backend
from gradcheck.autodiff.nests import to_numpy
from gradcheck.autodiff.private import unused_keys
from gradcheck.autodiff.tape import unwrap


def copies_of(variable: Any) -> tuple[Any, ...]:
    """Each replica's copy of a distributed variable, or the variable itself."""
    distributed = isinstance(variable, tf.distribute.DistributedValues)
    return tuple(variable.values) if distributed else (variable,)


def assign(variable: Any, value: Any) -> None:
    """Without `Variable.assign`'s checks, which cost ten times the op."""
    tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)


def _contents(table: Any) -> tuple[Any, Any]:
    """A dense table exports its empty and deleted buckets too."""
    keys, values = table.export()
    if not isinstance(table, tf.lookup.experimental.DenseHashTable):
        return keys, values
    markers = unused_keys(table)
    used = ~tf.reduce_any([tf.reduce_all(keys == marker, axis=1) for marker in markers], axis=0)
    keys = tf.reshape(keys[used], [-1, *markers[0].shape])
    return keys, table.lookup(keys)


class State:
    """TensorFlow variables and mutable tables, with the values they had when they were added."""

    def __init__(self) -> None:
        self.variables: dict[int, Any] = {}
        self._saved: dict[int, list[tuple[Any, Any]]] = {}
        self._wrappers: dict[int, Any] = {}
        self._tables: dict[int, tuple[Any, Any]] = {}

    def add(self, variables: Iterable[Any]) -> None:
        for given in variables:
            if isinstance(given, TABLES) and id(given) not in self._tables:
                self._tables[id(given)] = given, _contents(given)
            if isinstance(given, keras.Variable):
                require_tensorflow_backend()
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

    def restore(self) -> None:
        for copies in self._saved.values():
            for copy, value in copies:
                assign(copy, value)
        for table, contents in self._tables.values():
            table.remove(_contents(table)[0])
            table.insert(*contents)

    def saved_tensor(self, variable: Any) -> Any:
        return self._saved[id(variable)][0][1]

    def saved_value(self, variable: Any) -> np.ndarray[Any, Any]:
        return to_numpy(self.saved_tensor(variable))

    def name(self, variable: Any) -> str:
        wrapper = self._wrappers.get(id(variable))
        return str(variable.name.removesuffix(":0") if wrapper is None else wrapper.path)

    def trainable(self, variable: Any) -> bool:
        """Freezing a Keras layer leaves its TensorFlow variables marked trainable."""
        return bool(self._wrappers.get(id(variable), variable).trainable)
