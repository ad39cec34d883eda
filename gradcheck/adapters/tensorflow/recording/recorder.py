"""Records a TensorFlow run as a program, with its custom gradients, graphs and rules as groups."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import tensorflow as tf

from gradcheck.adapters.recording import Owner, Pairs
from gradcheck.adapters.tensorflow import private
from gradcheck.adapters.tensorflow.binding import op_kinds, users_code
from gradcheck.adapters.tensorflow.binding.tape import dense
from gradcheck.adapters.tensorflow.recording import groups
from gradcheck.adapters.tensorflow.recording.graphs import has_a_solver, interruptible
from gradcheck.adapters.tensorflow.recording.groups import tensors_in
from gradcheck.adapters.tensorflow.recording.ops import OpRecorder
from gradcheck.calls.source_lines import calling_line, source_of
from gradcheck.frameworks.discovery import is_library
from gradcheck.frameworks.engine import Engine, Keep, LongLoopError
from gradcheck.frameworks.keras.layers import layer_classes
from gradcheck.frameworks.patching import all_of, patched
from gradcheck.program.program import Kind, Op, Recording, Trait

_MOST_ITERATIONS = 2000  # of a loop in a graph; unrolled, so many take a check some twenty seconds


def record(engine: Engine, tensors: list[Any], vectors: list[Any], keep: Keep) -> Recording:
    run, recorder = engine.runner(tensors, vectors), _Recorder(keep)
    for position, source in enumerate(engine.sources(tensors)):
        recorder.add_leaf(position, source)
    numbered = recorder.kept(vectors)
    recorder.values.varying.update(numbered)
    with recorder.listening(Keep.OPENED in keep):
        outputs, derivatives = run(tensors, vectors)
    # A graph is recorded by running its ops one by one, which is not how it really runs.
    saw_graphs = recorder.saw_graphs
    return recorder.recording(numbered, outputs, derivatives, saw_graphs, saw_graphs)


class _Recorder(OpRecorder):
    """The half of the recorder that deals with groups."""

    def __init__(self, keep: Keep) -> None:
        super().__init__(keep)
        self.saw_graphs = False
        self._group: Op | None = None  # the innermost one that is running
        if Keep.SHORT in keep:
            self.graphs.on_iteration = self._refuse_a_long_loop

    def _refuse_a_long_loop(self, iterations: int) -> None:
        if iterations > _MOST_ITERATIONS:
            raise LongLoopError(len(self.values.described))

    def listening(self, opens_functions: bool) -> AbstractContextManager[None]:
        hooks = [
            private.listening_to_ops(self.on_op),
            self.hooks(layer_classes() if self.with_sources else ()),
            private.around_concrete_functions(self._graph),
            private.around_graph_runs(self._graph_run),
            private.around_taped_calls(self._taped_call),
            private.around_rules(self._registered_rule),
            patched(tf.GradientTape, "gradient", self._backward_pass),
        ]
        if opens_functions:
            hooks.append(users_code.functions_opened())
        return all_of(hooks)

    def kept(self, nest: Any) -> tuple[int, ...]:
        return self.values.kept(tensors_in(nest))

    def fingerprint(self, nest: Any) -> object:
        return groups.checksums(tensors_in(nest))

    def paired(self, values: Sequence[int | None], cotangents: Any) -> Pairs:
        """Only the ledger needs a sparse cotangent made dense. Otherwise its values will do."""
        if not values:
            return ()
        pairs = zip(values, cotangents, strict=False)
        found = ((k, dense(c) if self.with_sources else tensors_in(c)[:1]) for k, c in pairs)
        return tuple(
            (k, self.values.of(t)) for k, c in found if k is not None for t in tensors_in(c)
        )

    def run_group(
        self, op: Op, given: Any, proceed: Callable[[], Any]
    ) -> tuple[Any, Iterable[int]]:
        with self.setting("_group", op):
            return super().run_group(op, given, proceed)

    def on_custom_gradient(self, f: Any, args: Any, kwargs: Any, proceed: Callable[[], Any]) -> Any:
        source = source_of(f)
        if self.with_sources and is_library(getattr(f, "__module__", None)):
            source = calling_line() or source
        name, inputs = getattr(f, "__name__", type(f).__name__), self.kept((args, kwargs))
        rerun = interruptible(groups.rerun_custom_gradient(f, args, kwargs))
        op = Op(name, inputs, (), Kind.CUSTOM_GRADIENT, rerun=rerun, source=source)
        return self.record_group(op, (args, kwargs), proceed)[0]

    def _backward_pass(self, gradient: Any, *args: Any, **kwargs: Any) -> Any:
        with self.setting("traits", self.traits | Trait.BACKWARD.value):
            return gradient(*args, **kwargs)

    def _graph(self, run: Any, function: Any, inputs: Any, captured_inputs: Any) -> Any:
        """A call of a concrete function is a group, so that `blame` can name it."""
        if self.paused or not self.with_sources or not tf.executing_eagerly():
            return run(function, inputs, captured_inputs)
        tensors = [t.handle if isinstance(t, tf.Variable) else t for t in inputs]
        numbered = self.values.kept([*tensors, *captured_inputs])
        rerun = groups.rerun_graph(function, len(tensors))
        name = re.sub(r"_\d+$", "", function.graph.name)  # each trace gets another number
        op = Op(name, numbered, (), Kind.GRAPH, rerun=rerun, source=calling_line())
        return self.record_group(op, tensors, lambda: run(function, inputs, captured_inputs))[0]

    def _graph_run(self, run: Any, function: Any, *inputs: Any) -> Any:
        """Runs a graph's ops eagerly, one by one, so that each of them is reported."""
        if self.paused or not tf.executing_eagerly():
            return run(function, *inputs)
        self.saw_graphs = True
        if not self.graphs.can_run(function):
            return run(function, *inputs)
        self.has_compiled_parts = self.has_compiled_parts or has_a_solver(function)
        return self.graphs.in_place_of(function, inputs)

    def _taped_call(self, put: Any, name: Any, outputs: Any, inputs: Any, backward: Any) -> Any:
        """When a group puts its backward function on the tape, that is wrapped to be recorded."""
        group = self._group if tf.executing_eagerly() else None
        if group is not None and group.kind == Kind.GRAPH and name != "ReadVariableOp":
            rerun = None
        elif group is not None and group.kind == Kind.CUSTOM_GRADIENT and name == group.name:
            rerun = groups.rerun_backward(group)
        else:
            return put(name, outputs, inputs, backward)
        made, read = (tuple(map(self.value_held_by, tensors)) for tensors in (outputs, inputs))
        owner = Owner(replace(group, outputs=made, layers=self.layers), made, read)
        return put(name, outputs, inputs, functools.partial(self._rule, owner, rerun, backward))

    def _registered_rule(self, rule: Any, op_type: str) -> Any:
        """A rule that the user registered for an op is a group too, as it may leave TensorFlow."""
        if is_library(private.rule_module(op_type)) and op_type not in op_kinds.IN_PYTHON:
            return rule

        def recorded(op: Any, *cotangents: Any) -> Any:
            inputs = tensors_in(op.inputs) if tf.executing_eagerly() else []
            if not inputs or len(inputs) < len(op.inputs):
                return rule(op, *cotangents)
            owner = Owner(Op(op_type, self.kept(inputs), ()))
            rerun = groups.rerun_registered_rule(rule, op, len(cotangents))
            return self._rule(owner, rerun, functools.partial(rule, op), *cotangents)

        return recorded

    def _rule(self, owner: Owner, rerun: Any, backward: Any, *cotangents: Any) -> Any:
        if not tf.executing_eagerly():
            return backward(*cotangents)
        if rerun is not None:
            count = len(owner.op.inputs)
            rerun = interruptible(groups.with_cotangents_like(cotangents, rerun, count))
        found, _ = self.record_rule(
            owner, cotangents, lambda: groups.renewed(backward(*cotangents)), rerun
        )
        return found
