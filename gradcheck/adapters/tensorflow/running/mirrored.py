"""Runs a call on shards of its batch: one by one, or as replicas of a MirroredStrategy."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gradcheck.adapters.tensorflow.binding.state import TensorFlowState, copies_of
from gradcheck.adapters.tensorflow.binding.tape import dense, unwrap
from gradcheck.adapters.tensorflow.failures import cannot_run
from gradcheck.adapters.tensorflow.running.devices import replica_devices, use_logical_cpus
from gradcheck.calls.call import Call
from gradcheck.calls.engine import Engine
from gradcheck.calls.runs import or_zeros, state_variables
from gradcheck.errors import UsageError, require_count
from gradcheck.fatal import passing_over
from gradcheck.frameworks import nests
from gradcheck.frameworks.keras.layers import added_losses
from gradcheck.frameworks.keras.private import copy_layer, keras_mask, set_keras_mask
from gradcheck.frameworks.modules import layer_of, with_module
from gradcheck.frameworks.nests import to_numpy
from gradcheck.numerics.layout import Array

__all__ = ["Batch", "Mirror", "Share", "use_logical_cpus"]


@dataclass
class Share:
    """What one shard gives."""

    outputs: list[Array]
    gradients: list[Array]
    state: list[Array]


class Batch:
    """Which arguments hold the examples, and how they are dealt out."""

    def __init__(self, call: Call, batched: Any, shards: Any, replicas: int) -> None:
        self.call = call
        args, kwargs = call.arguments({})
        named = {**dict(zip(call.names, args, strict=True)), **kwargs}
        lengths = {
            path: (name, leaf.shape[0])
            for name, value in named.items()
            for path, leaf in nests.leaves(value, name)
            if isinstance(leaf, tf.Tensor | tf.RaggedTensor) and leaf.shape.rank
        }
        if batched is not None:
            listed = batched if isinstance(batched, list | tuple) else [batched]
            names = [dict(enumerate(call.names)).get(item, item) for item in listed]
            if unknown := set(names) - {name for name, _ in lengths.values()}:
                raise UsageError(f"batched names {unknown}: list arguments that hold arrays")
            lengths = {path: item for path, item in lengths.items() if item[0] in names}
        if not lengths:
            raise UsageError("args holds no batch: pass an array whose first axis is the examples")
        self.size = next(iter(lengths.values()))[1]
        self.paths = {path for path, (_, length) in lengths.items() if length == self.size}
        if batched is not None and len(self.paths) < len(lengths):
            raise UsageError("batched names arrays of different lengths: give them the same")
        if shards is None:
            shards = [len(part) for part in np.array_split(range(self.size), replicas)]
        for count in shards:
            require_count("shards", count, 0)
        if len(shards) != replicas or sum(shards) != self.size:
            raise UsageError(
                f"shards={shards!r} does not fit: give {replicas} sizes that add up to {self.size}"
            )
        ends = [0, *itertools.accumulate(shards)]
        self.spans = [slice(start, stop) for start, stop in itertools.pairwise(ends)]
        self.whole = slice(0, self.size)

    def run_shard(
        self,
        fn: Any,
        stand_ins: dict[int, Any],
        tensors: list[Any],
        cotangents: list[Any],
        span: slice,
    ) -> tuple[list[Any], list[Any]]:
        """Outputs and gradients on one shard. `stand_ins` replaces variables, by their id."""
        call = self.call
        given = dict(zip([a for a in call.leaves if a.variable is None], tensors, strict=True))
        args, kwargs = call.arguments(given)
        watched: dict[str, Any] = {}

        def deal(path: str, leaf: Any) -> Any:
            if path in self.paths:
                mask, leaf = keras_mask(leaf), leaf[span]
                set_keras_mask(leaf, None if mask is None else mask[span])
            if nests.is_array(leaf):
                watched[path] = nests.values_of(leaf, self.call.framework)
            return leaf

        args = [nests.map_leaves(deal, a, name) for name, a in zip(call.names, args, strict=True)]
        kwargs = {name: nests.map_leaves(deal, value, name) for name, value in kwargs.items()}
        sources = [
            watched[a.name] if a.variable is None else stand_ins.get(id(a.variable), a.variable)
            for a in call.leaves
        ]
        with tf.GradientTape() as tape, added_losses(self.call.framework.of_this_run()) as losses:
            tape.watch(sources)
            outputs = [y for _, y in nests.output_tensors(fn(*args, **kwargs), self.call.framework)]
            if call.with_losses:
                outputs += losses
            outputs = [tf.identity(y) for y in outputs]
        # A strategy takes one tensor object on all replicas for a value that needs no reducing.
        vectors = [
            tf.identity(u) if u.shape == y.shape or not u.shape.rank else u[span]
            for u, y in zip(cotangents, outputs, strict=True)
        ]
        for name, y, u in zip(call.output_names, outputs, vectors, strict=True):
            if not y.shape.is_compatible_with(u.shape):
                raise ValueError(
                    f"'{name}' has shape {y.shape} on a shard of {span.stop - span.start}: "
                    "expected a row for each example, or the same shape on every shard"
                )
        gradients = tape.gradient(outputs, sources, vectors, unconnected_gradients="zero")
        return outputs, [dense(gradient) for gradient in gradients]

    def alone(self, point: Sequence[Array], cotangents: Sequence[Array], span: slice) -> Share:
        """One shard on one device, from restored state."""
        tensors, vectors = Engine(self.call).load(point), [tf.constant(u) for u in cotangents]
        outputs, gradients = self.run_shard(self.call.fn, {}, tensors, vectors, span)
        state = [to_numpy(copies_of(v)[0]) for v in self.state_variables]
        return Share([*map(to_numpy, outputs)], [*map(to_numpy, gradients)], state)

    @functools.cached_property
    def state_variables(self) -> list[Any]:
        variables = state_variables(self.call).values()
        parts = {
            id(c) for v in self.call.state.variables.values() for c in copies_of(v) if c is not v
        }
        leaves = {id(leaf.variable) for leaf in self.call.leaves}
        return [v for v in variables if id(v) not in parts and id(copies_of(v)[0]) not in leaves]


@functools.cache
def _strategy(devices: tuple[str, ...]) -> Any:
    return tf.distribute.MirroredStrategy(list(devices), tf.distribute.ReductionToOneDevice())


class Mirror:
    """The call under a strategy: the user's own, if its variables were made under one."""

    def __init__(self, batch: Batch, strategy: Any, compiled: bool) -> None:
        self.batch, self.strategy, self.fn = batch, strategy, batch.call.fn
        variables = batch.call.state.variables.values()
        self.stand_ins = {id(c): v for v in variables for c in copies_of(v) if c is not v}
        self._own_state = TensorFlowState()
        if not self.stand_ins and isinstance(layer := layer_of(self.fn), keras.Layer):
            self._mirror(layer)
        self._run = (
            tf.function(self._on_replicas, autograph=False) if compiled else self._on_replicas
        )

    def _mirror(self, layer: Any) -> None:
        """Stands a mirrored copy in for the layer, unless a closure ties it to the original."""
        call = self.batch.call
        call.state.restore()
        with self.strategy.scope():
            clone = copy_layer(layer)
        self._own_state.add(clone.variables)
        pairs = zip(layer.variables, clone.variables, strict=True)
        stand_ins = {id(unwrap(old)): unwrap(new) for old, new in pairs}
        (args, kwargs), fn = call.arguments({}), with_module(self.fn, clone)
        with tf.GradientTape() as tape, passing_over(cannot_run):
            fn(*args, **kwargs)
        if not any(id(variable) in stand_ins for variable in tape.watched_variables()):
            self.fn, self.stand_ins = fn, stand_ins

    @staticmethod
    def strategy_for(call: Call, replicas: int) -> Any:
        """None if there are too few devices."""
        for variable in call.state.variables.values():
            if isinstance(variable, tf.distribute.DistributedValues):
                if len(copies_of(variable)) != replicas:
                    raise UsageError(
                        f"replicas={replicas}, but the variables of fn were made under a strategy "
                        f"with {len(copies_of(variable))}: make the two equal"
                    )
                return variable.distribute_strategy
        devices = replica_devices(replicas)
        return devices and _strategy(tuple(devices))

    def has_copies(self, variable: Any) -> bool:
        """Whether each replica updates a copy of its own."""
        mirrored = self.stand_ins.get(id(variable), variable)
        return isinstance(mirrored, tf.distribute.DistributedValues)

    def _on_replicas(self, tensors: list[Any], cotangents: list[Any]) -> tuple[Any, list[Any]]:
        strategy, batch = self.strategy, self.batch

        @tf.autograph.experimental.do_not_convert
        def run_shard(replica: int) -> Any:
            return batch.run_shard(
                self.fn, self.stand_ins, tensors, cotangents, batch.spans[replica]
            )

        numbers = strategy.experimental_distribute_values_from_function(
            lambda context: context.replica_id_in_sync_group
        )
        found = strategy.run(run_shard, (numbers,))
        combined = [
            None if leaf.name in batch.paths else strategy.reduce("SUM", gradient, axis=None)
            for leaf, gradient in zip(batch.call.leaves, found[1], strict=True)
        ]
        return strategy.experimental_local_results(found), combined

    def run(self, cotangents: Sequence[Array]) -> tuple[list[Share], list[Array]]:
        """Each replica's share, and the gradients combined over the replicas."""
        engine = Engine(self.batch.call)
        self._own_state.restore()
        tensors = engine.load(engine.point)
        local, combined = self._run(tensors, [tf.constant(u) for u in cotangents])
        state = [copies_of(self.stand_ins.get(id(v), v)) for v in self.batch.state_variables]
        shares = [
            Share(
                [*map(to_numpy, outputs)],
                [*map(to_numpy, gradients)],
                [to_numpy(copies[replica % len(copies)]) for copies in state],
            )
            for replica, (outputs, gradients) in enumerate(local)
        ]
        summed = or_zeros(combined, engine.point)
        return shares, [
            np.concatenate([share.gradients[k] for share in shares]) if total is None else summed[k]
            for k, total in enumerate(combined)
        ]
