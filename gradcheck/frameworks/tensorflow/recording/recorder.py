"""Records the ops, custom gradients, graphs and rules that a run goes through, as a Program."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from gradcheck import clock
from gradcheck.calls.discovery import is_library
from gradcheck.calls.source_lines import calling_line, source_of
from gradcheck.frameworks.keras.layers import layer_classes
from gradcheck.frameworks.patching import all_of, patched
from gradcheck.frameworks.protocol import Keep
from gradcheck.frameworks.tensorflow import private
from gradcheck.frameworks.tensorflow.binding.state import copies_of
from gradcheck.frameworks.tensorflow.recording import groups, op_kinds, users_code
from gradcheck.frameworks.tensorflow.recording.graphs import GraphRunner
from gradcheck.frameworks.tensorflow.recording.groups import tensors_in
from gradcheck.frameworks.tensorflow.recording.values import Values
from gradcheck.frameworks.tensorflow.running.tape import dense
from gradcheck.program.program import Kind, Op, Recording, Trait

_GATHERS = {"ResourceGather": "GatherV2", "ResourceGatherNd": "GatherNd"}
_WRITES = {
    "AssignVariableOp": None,
    "AssignAddVariableOp": tf.add,
    "AssignSubVariableOp": tf.subtract,
}
_OPAQUE, _CUSTOM_RULE, _BACKWARD = Trait.OPAQUE.value, Trait.CUSTOM_RULE.value, Trait.BACKWARD.value


def record(
    run: Callable[[], tuple[Sequence[Any], Sequence[Any]]],
    sources: Sequence[Any],
    vectors: Sequence[Any],
    keep: Keep,
) -> Recording:
    """`run` gives the outputs and the derivatives. `sources` has each leaf's tensor or variable."""
    recorder = _Recorder(keep)
    values = recorder.values
    for position, source in enumerate(sources):
        recorder.add_leaf(position, source)
    numbered = values.kept(vectors)
    values.varying.update(numbered)
    with recorder.listening():
        outputs, derivatives = run()
    results = values.kept(outputs), [t if t is None else values.kept([t])[0] for t in derivatives]
    program = values.program(recorder.open[0], numbered, *results)
    found = recorder.saw_graphs, recorder.saw_graphs, recorder.overwriter, recorder.drawn
    return Recording(program, values.tensors, *found)


class _Recorder:
    def __init__(self, keep: Keep) -> None:
        self.values, self.with_sources = Values(Keep.VALUES in keep), Keep.SOURCES in keep
        self._opens_functions = Keep.OPENED in keep
        self.open: list[list[Op]] = [[]]
        self.saw_graphs, self.drawn = False, (set[int](), set[int]())
        self.overwriter: Op | None = None
        # By a variable's handle: its leaf's position, and the value that it holds, if known.
        self._handles: dict[int, tuple[int, int | None]] = {}
        self._sums: dict[int, int] = {}  # the same value, of a variable that gathers gradients
        self._has_gradients = False
        self._graphs = GraphRunner(self._compiled_op)
        self._groups: list[Op | None] = []  # that are running, and have yet to meet the tape
        self._layers: tuple[Any, ...] = ()
        self._traits = 0  # that each step gets
        self._numbers: list[float] = []  # Python's, that the running op was handed
        self._paused = False

    def add_leaf(self, position: int, source: Any) -> None:
        if not isinstance(source, tf.Variable):
            self.values.leaf(source, position)
            return
        number = self.values.leaf(copies_of(source)[0].value(), position)
        self._handles |= {private.serial(c.handle): (position, number) for c in copies_of(source)}

    def listening(self) -> AbstractContextManager[None]:
        hooks = [
            private.listening_to_ops(self._op),
            private.around_ops(self._around_op),
            private.around_custom_gradients(self._custom_gradient),
            private.around_concrete_functions(self._graph),
            private.around_graph_runs(self._graph_run),
            private.around_taped_calls(self._taped_call),
            private.around_rules(self._registered_rule),
            patched(tf.GradientTape, "gradient", self._backward),
        ]
        if self.with_sources:
            hooks += [patched(kind, "__call__", self._layer) for kind in layer_classes()]
        if self._opens_functions:
            hooks.append(users_code.functions_opened())
        return all_of(hooks)

    @contextmanager
    def _setting(self, name: str, value: Any) -> Iterator[None]:
        before = getattr(self, name)
        setattr(self, name, value)
        try:
            yield
        finally:
            setattr(self, name, before)

    def _layer(self, call: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
        with self._setting("_layers", (*self._layers, layer)):
            return call(layer, *args, **kwargs)

    def _backward(self, gradient: Any, *args: Any, **kwargs: Any) -> Any:
        with self._setting("_traits", self._traits | _BACKWARD):
            found = gradient(*args, **kwargs)
        self._has_gradients = True
        return found

    def _around_op(self, run: Any, context: Any, op_type: str, name: Any, *arguments: Any) -> Any:
        # An op that is handed a variable would read it, or a number convert it, without a report.
        given = list(map(_read, arguments))
        self._numbers = [argument for argument in given if isinstance(argument, float)]
        if op_type in _WRITES and self._has_gradients and self._is_a_sum(*given[:2]):
            write = functools.partial(run, context, op_type, name, *given)
            return self._sum_up(op_type, given[0], given[1], write)
        if op_type not in op_kinds.GLOBAL_DRAWS | op_kinds.SEEDED_DRAWS:
            return run(context, op_type, name, *given)
        with self._setting("_paused", op_type != "RandomShuffle"):  # it may be handed other numbers
            result = run(context, op_type, name, *given)
        self._note_draw(tensors_in(result))
        return result

    def _is_a_sum(self, handle: Any, value: Any) -> bool:
        if not tf.is_tensor(value) or private.serial(handle) in self._handles:
            return False
        return self.values.find(value) in self.values.varying

    def _sum_up(self, op_type: str, handle: Any, value: Any, write: Callable[[], Any]) -> Any:
        """Follows a gradient through the variable in which a training step gathers it."""
        if (combine := _WRITES[op_type]) is not None:
            with private.tapes_paused():
                value = combine(
                    tf.raw_ops.ReadVariableOp(resource=handle, dtype=value.dtype), value
                )
        result = write()
        self._sums[private.serial(handle)] = self.values.of(value)
        return result

    def _note_draw(self, tensors: list[Any]) -> None:
        self.values.data.update(map(self.values.of, tensors))
        backward = bool(self._traits & _BACKWARD)
        drawn = (t for t in tensors if t.dtype.is_floating or not backward)
        self.drawn[backward].update(hash(private.numbers_of(t).tobytes()) for t in drawn)

    def _op(self, name: str, inputs: list[Any], attrs: dict[str, Any], outputs: list[Any]) -> None:
        if self._paused or name in op_kinds.READ_NO_VALUES and outputs[0].dtype != tf.variant:
            return
        values, traits = self.values, op_kinds.traits(name) | self._traits
        if traits & _OPAQUE and inputs and private.serial(inputs[0]) in self._handles:
            self._on_a_variable(name, inputs, attrs, outputs)
            return
        if traits & _OPAQUE and inputs and (handle := private.serial(inputs[0])) in self._sums:
            if name == "ReadVariableOp":
                values.alias(outputs[0], self._sums[handle])
                return
            del self._sums[handle]
        numbered = tuple(map(self._input, inputs))
        varies = not values.varying.isdisjoint(numbered)
        if not varies and op_kinds.is_random(name):
            self._note_draw(outputs)
        elif not varies and traits & _OPAQUE:
            values.data.update(map(values.of, outputs))
        elif not varies and name == "Fill" and _is_plain(inputs[1]):
            return  # a backward pass takes its zeros and ones from a cache, if they are there
        elif outputs:
            traits |= _CUSTOM_RULE * (varies and self._has_custom_rule(name))
            self._add(
                name, numbered, attrs, outputs, traits if varies else traits & ~Trait.ESCAPES.value
            )
            if traits & _OPAQUE:
                values.kept([*inputs, *outputs])

    def _input(self, tensor: Any) -> int:
        if (number := self.values.find(tensor)) is None:
            number = self.values.of(tensor)
            if self.values.described[number].eps and not self.values.described[number].shape:
                for written in self._numbers * (number not in self.values.written):
                    self.values.write(number, written)
        return number

    def _add(
        self, name: str, inputs: tuple[int, ...], attrs: Any, outputs: list[Any], traits: int
    ) -> None:
        values, ops = self.values, self.open[-1]
        # Forward mode runs an op's rule before the op is reported.
        known = [values.find(tensor) for tensor in outputs]
        made = tuple(values.new(t) if k is None else k for t, k in zip(outputs, known, strict=True))
        source = calling_line() if self.with_sources else None
        op = Op(name, inputs, made, Kind.OP, attrs, traits, source=source, layers=self._layers)
        if not values.varying.isdisjoint(inputs):
            values.varying.update(made)
        place, early = len(ops), {k for k in known if k is not None}
        if early:
            first = min(early)
            while place and max((*ops[place - 1].outputs, -1)) > first:
                place -= 1
        ops.insert(place, op)

    def _has_custom_rule(self, name: str) -> bool:
        if (op := self._graphs.op) is not None and "_gradient_op_type" in op.node_def.attr:
            return True
        if name in op_kinds.STOP_GRADIENTS:
            return "moments" not in op.name if op is not None else users_code.user_stops_gradient()
        return not is_library(private.rule_module(name))

    def _on_a_variable(self, name: str, inputs: list[Any], attrs: Any, outputs: list[Any]) -> None:
        """A read is the leaf itself. After a write, the leaf is what the variable then holds."""
        position, number = self._handles[handle := private.serial(inputs[0])]
        if not outputs:
            value = self.values.find(inputs[1]) if name == "AssignVariableOp" else None
            put_back = value is not None and self.values.leaves.get(value) == position
            self._handles[handle] = position, value if put_back else None
        if name != "ReadVariableOp" and name not in _GATHERS:
            return
        if number is None:
            with self._setting("_paused", True), private.tapes_paused():
                held = tf.raw_ops.ReadVariableOp(resource=inputs[0], dtype=outputs[0].dtype)
            self._handles[handle] = position, (number := self.values.leaf(held, position))
        if name == "ReadVariableOp":
            self.values.alias(outputs[0], number)
            return
        given = [number, self.values.of(inputs[1])]
        types = {"Tparams": outputs[0].dtype, "Tindices": inputs[1].dtype}
        options = {}
        if name == "ResourceGather":
            options["batch_dims"], types["Taxis"] = attrs["batch_dims"] or 0, tf.int32
            given.append(self.values.of(private.eager_tensor(np.int32(options["batch_dims"]))))
        options |= {key: dtype.as_datatype_enum for key, dtype in types.items()}
        self._add(_GATHERS[name], tuple(given), options, outputs, Trait.EXACT.value | self._traits)

    def _graph_run(self, run: Any, function: Any, *inputs: Any) -> Any:
        if self._paused or not tf.executing_eagerly():
            return run(function, *inputs)
        self.saw_graphs = True
        if not self._graphs.can_run(function):
            return run(function, *inputs)
        with private.tapes_paused():
            found = self._graphs.call(function, list(map(tf.convert_to_tensor, inputs)))
            # A tape tells the outputs from the inputs, and from each other, by their identity.
            return [t if t.dtype == tf.resource else private.identity(t) for t in found]

    def _compiled_op(self, op: Any, attrs: Any, inputs: list[Any], run: Any) -> list[Any]:
        with self._setting("_paused", True):
            outputs: list[Any] = run(*inputs)
        with self._setting("_traits", self._traits | Trait.COMPILED.value):
            self._op(op.type, inputs, attrs, outputs)
        return outputs

    def _custom_gradient(self, run: Any, f: Any, args: Any, kwargs: Any) -> Any:
        source = source_of(f)
        if self.with_sources and is_library(getattr(f, "__module__", None)):
            source = calling_line() or source
        name, inputs = getattr(f, "__name__", type(f).__name__), tensors_in((args, kwargs))
        rerun = groups.rerun_custom_gradient(f, args, kwargs)
        op = Op(name, self.values.kept(inputs), (), Kind.CUSTOM_GRADIENT, rerun=rerun)
        return self._enclose(replace(op, source=source), lambda: run(f, args, kwargs))[0]

    def _graph(self, run: Any, function: Any, inputs: Any, captured_inputs: Any) -> Any:
        if self._paused or not self.with_sources or not tf.executing_eagerly():
            return run(function, inputs, captured_inputs)
        tensors = [t.handle if isinstance(t, tf.Variable) else t for t in inputs]
        numbered = self.values.kept([*tensors, *captured_inputs])
        rerun = groups.rerun_graph(function, len(tensors))
        name = re.sub(r"_\d+$", "", function.graph.name)  # which each trace numbers anew
        op = Op(name, numbered, (), Kind.GRAPH, rerun=rerun)
        op = replace(op, source=calling_line())
        return self._enclose(op, lambda: run(function, inputs, captured_inputs))[0]

    def _enclose(self, op: Op, proceed: Callable[[], Any]) -> tuple[Any, Op]:
        clock.tick()
        self.open.append(body := list[Op]())
        self._groups.append(op)
        try:
            result = proceed()
        finally:
            self.open.pop()
            self._groups.pop()
        outputs = self.values.kept(tensors_in(result))
        traits = self._traits | _CUSTOM_RULE * (op.kind == Kind.CUSTOM_GRADIENT)
        op = replace(op, outputs=outputs, body=tuple(body), traits=traits)
        self.open[-1].append(op := replace(op, layers=op.layers or self._layers))
        return result, op

    def _taped_call(self, put: Any, name: Any, outputs: Any, inputs: Any, backward: Any) -> Any:
        """A group puts its backward pass on the tape."""
        owner = self._groups[-1] if self._groups and tf.executing_eagerly() else None
        if owner is not None and owner.kind == Kind.GRAPH and name != "ReadVariableOp":
            rerun = None
        elif owner is not None and owner.kind == Kind.CUSTOM_GRADIENT and name == owner.name:
            rerun = groups.rerun_backward(owner)
        else:
            return put(name, outputs, inputs, backward)
        ends = [list(map(self._held, tensors)) for tensors in (outputs, inputs)]
        owner = replace(owner, layers=self._layers)
        return put(
            name, outputs, inputs, functools.partial(self._rule, owner, ends, rerun, backward)
        )

    def _held(self, tensor: Any) -> int:
        """For a variable's handle, the leaf that it holds."""
        number = self._handles.get(private.serial(tensor), (0, None))[1]
        return self.values.of(tensor) if number is None else number

    def _registered_rule(self, rule: Any, op_type: str) -> Any:
        if is_library(private.rule_module(op_type)) and op_type not in op_kinds.IN_PYTHON:
            return rule

        def recorded(op: Any, *cotangents: Any) -> Any:
            inputs = tensors_in(op.inputs) if tf.executing_eagerly() else []
            if not inputs or len(inputs) < len(op.inputs):
                return rule(op, *cotangents)
            owner = Op(op_type, self.values.kept(inputs), ())
            rerun = groups.rerun_registered_rule(rule, op, len(cotangents))
            return self._rule(owner, None, rerun, functools.partial(rule, op), *cotangents)

        return recorded

    def _rule(self, owner: Op, ends: Any, rerun: Any, backward: Any, *cotangents: Any) -> Any:
        if not tf.executing_eagerly():
            return backward(*cotangents)
        handed = tensors_in(cotangents)
        inputs = (*owner.inputs, *self.values.kept(handed))
        rerun = rerun and groups.with_cotangents_like(cotangents, rerun, len(owner.inputs))
        op = Op(owner.name, inputs, (), Kind.RULE, rerun=rerun, source=owner.source)
        op = replace(op, layers=owner.layers, rule_of=ends and ends[0][0])
        output_cotangents = self._dense(ends and ends[0], cotangents)
        before = groups.checksums(handed)
        with self._setting("_layers", owner.layers):
            found, op = self._enclose(op, lambda: groups.renewed(backward(*cotangents)))
        if before != groups.checksums(handed):
            self.overwriter = op
        place = len(self.open[-1]) - 1
        input_cotangents = self._dense(ends and ends[1], found)
        self.open[-1][place] = replace(
            op, output_cotangents=output_cotangents, input_cotangents=input_cotangents
        )
        return found

    def _dense(self, values: Sequence[int] | None, gradients: Any) -> tuple[tuple[int, int], ...]:
        """Each of `values` that has a gradient, with that gradient."""
        pairs = zip(values or (), gradients if values else (), strict=False)
        found = ((k, dense(g) if self.with_sources else tensors_in(g)[:1]) for k, g in pairs)
        return tuple((k, self.values.of(t)) for k, g in found for t in tensors_in(g))


def _read(argument: Any) -> Any:
    if isinstance(argument, list | tuple) and any(isinstance(v, tf.Variable) for v in argument):
        return list(map(_read, argument))
    return tf.convert_to_tensor(argument) if isinstance(argument, tf.Variable) else argument


def _is_plain(number: Any) -> bool:
    return bool(number.dtype.is_floating and private.numbers_of(number) in (0, 1))
