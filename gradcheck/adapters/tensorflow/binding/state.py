"""Saves variables, and puts them back."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import keras
import tensorflow as tf

from gradcheck.adapters.tensorflow import private
from gradcheck.adapters.tensorflow.binding.tape import unwrap
from gradcheck.adapters.tensorflow.binding.users_code import functions_opened
from gradcheck.adapters.tensorflow.failures import failure_of
from gradcheck.frameworks.loading import keras_backend
from gradcheck.frameworks.moved import MovedError, if_possible
from gradcheck.frameworks.protocol import Failure
from gradcheck.frameworks.state import State, Watch

TABLES = (tf.lookup.experimental.MutableHashTable, tf.lookup.experimental.DenseHashTable)
_SHARE_THEIR_INPUT = frozenset({"ReadVariableOp", "Identity", "Reshape", "StopGradient"})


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
    markers = private.unused_keys(table)
    used = ~tf.reduce_any([tf.reduce_all(keys == marker, axis=1) for marker in markers], axis=0)
    keys = tf.reshape(keys[used], [-1, *markers[0].shape])
    return keys, table.lookup(keys)


class TensorFlowState(State):
    """Variables, mutable tables, and the seeds of eager ops."""

    def __init__(self) -> None:
        super().__init__()
        self._wholes: dict[int, Any] = {}
        self._tables: dict[int, tuple[Any, Any]] = {}
        self._seeds: tuple[Any, Any] | None = None

    def add(self, holders: Iterable[Any]) -> None:
        for given in holders:
            if isinstance(given, TABLES) and id(given) not in self._tables:
                self._tables[id(given)] = given, _contents(given)
            if isinstance(given, keras.Variable) and keras_backend() == "tensorflow":
                self._wrappers |= {id(v): given for v in (given.value, *copies_of(given.value))}
            variable = self.whole(unwrap(given))
            if not isinstance(variable, tf.Variable) or id(variable) in self.variables:
                continue
            if all(hasattr(copy.handle, "numpy") for copy in copies_of(variable)):  # not a graph's
                self._keep(variable)
                self._wholes |= {id(copy): variable for copy in copies_of(variable)}

    def whole(self, variable: Any) -> Any:
        """The distributed variable that this is one replica's copy of, or else itself."""
        return self._wholes.get(id(variable), variable)

    def watched(self, run: Callable[[], Any]) -> tuple[Any, Watch]:
        __tracebackhide__ = True
        try:
            return super().watched(run)
        except LookupError as error:  # under a tape, a tf.function builds its gradient at once
            if Failure.NO_RULE not in failure_of(error):
                raise
        with functions_opened():
            return super().watched(run)

    @contextmanager
    def watching(self) -> Iterator[Watch]:
        watch = Watch()

        def count(name: str, inputs: Any, attrs: Any, outputs: list[Any]) -> None:
            if name not in _SHARE_THEIR_INPUT:
                for tensor in outputs:
                    watch.count(math.prod(private.shape_of(tensor)))

        counting = if_possible(lambda: private.listening_to_ops(count))
        with self.watching_creation() as watch.created, tf.GradientTape() as tape, counting:
            yield watch
        self.add(tape.watched_variables())
        watch.read = list(map(self.whole, tape.watched_variables()))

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

    def hold_streams(self) -> None:
        super().hold_streams()
        with suppress(MovedError, AttributeError):  # then a function that draws is inconclusive
            self.add(private.global_generator())
            self._seeds = private.op_seeds()

    def _read(self, variable: Any) -> Any:
        return [(copy, copy.read_value()) for copy in copies_of(variable)]

    def _write(self, variable: Any, saved: Any) -> None:
        for copy, value in saved:
            assign(copy, value)

    def held(self, variable: Any) -> Any:
        return copies_of(variable)[0].value()

    def assign(self, variable: Any, tensor: Any) -> None:
        for copy in copies_of(variable):
            assign(copy, tensor)

    def restore(self, but: Iterable[Any] = ()) -> None:
        super().restore(but)
        if self._seeds:
            private.set_op_seeds(*self._seeds)
        for table, contents in self._tables.values():
            table.remove(_contents(table)[0])
            table.insert(*contents)

    def saved_tensor(self, variable: Any) -> Any:
        return self._saved[id(variable)][0][1]

    def name(self, variable: Any) -> str:
        wrapped = id(variable) in self._wrappers
        return super().name(variable) if wrapped else str(variable.name.removesuffix(":0"))
