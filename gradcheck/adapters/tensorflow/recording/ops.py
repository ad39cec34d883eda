"""Turns each op that TensorFlow reports into an op of a program.

A variable is read through its handle, and a twin cannot move that. So a read of a weight is
recorded as the leaf itself, and a gather from one as a plain gather.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from gradcheck.adapters.recording import GroupRecorder
from gradcheck.adapters.tensorflow import private
from gradcheck.adapters.tensorflow.binding import op_kinds, users_code
from gradcheck.adapters.tensorflow.binding.state import copies_of
from gradcheck.adapters.tensorflow.recording.graphs import GraphRunner
from gradcheck.adapters.tensorflow.recording.groups import tensors_in
from gradcheck.adapters.tensorflow.recording.hooks import TensorFlowListener
from gradcheck.adapters.tensorflow.recording.values import Values
from gradcheck.calls.source_lines import calling_line, source_of
from gradcheck.frameworks.discovery import is_library
from gradcheck.frameworks.engine import Keep
from gradcheck.program.program import Kind, Op, Trait

_GATHERS = {"ResourceGather": "GatherV2", "ResourceGatherNd": "GatherNd"}


class OpRecorder(GroupRecorder, TensorFlowListener):
    """The half of the recorder that deals with single ops, variables and random draws."""

    def __init__(self, keep: Keep) -> None:
        self.values = Values(Keep.VALUES in keep)
        super().__init__(self.values, Keep.SOURCES in keep)
        self.graphs = GraphRunner(self._compiled_op)
        self.traits = 0  # that each op gets for the time being
        self.paused = False
        # By a variable's handle: its leaf's position, and the value that it holds, if known.
        self._handles: dict[int, tuple[int, int | None]] = {}
        self._numbers: list[float] = []  # the Python floats that the running op was handed

    def phase(self) -> int:
        return self.traits

    def add_leaf(self, position: int, source: Any) -> None:
        if not isinstance(source, tf.Variable):
            self.values.leaf(source, position)
            return
        number = self.values.leaf(copies_of(source)[0].value(), position)
        self._handles |= {private.serial(c.handle): (position, number) for c in copies_of(source)}

    def value_held_by(self, tensor: Any) -> int:
        """For a variable's handle, the leaf that it holds. For any other tensor, its own value."""
        number = self._handles.get(private.serial(tensor), (0, None))[1]
        return self.values.of(tensor) if number is None else number

    def around_op(self, run: Any, context: Any, op_type: str, name: Any, *arguments: Any) -> Any:
        # TensorFlow would read a variable among the arguments, and convert a number, unreported.
        given = list(map(read_if_variable, arguments))
        self._numbers = [argument for argument in given if isinstance(argument, float)]
        proceed = functools.partial(run, context, op_type, name, *given)
        if op_type not in op_kinds.GLOBAL_DRAWS | op_kinds.SEEDED_DRAWS:
            return proceed()
        # A draw becomes a constant. A shuffle is recorded too, as what it shuffles may vary.
        with self.setting("paused", op_type != "RandomShuffle"):
            result = proceed()
        self._note_draw(tensors_in(result))
        return result

    def on_op(
        self, name: str, inputs: list[Any], attrs: dict[str, Any], outputs: list[Any]
    ) -> None:
        """TensorFlow reports each op here, after it has run."""
        if self.paused or (name in op_kinds.READ_NO_VALUES and outputs[0].dtype != tf.variant):
            return
        values, traits = self.values, op_kinds.traits(name) | self.traits
        opaque = bool(traits & Trait.OPAQUE.value)
        if opaque and inputs and private.serial(inputs[0]) in self._handles:
            self._on_a_weight(name, inputs, attrs, outputs)
            return
        numbered = tuple(map(self._input, inputs))
        varies = not values.varying.isdisjoint(numbered)
        if not varies and op_kinds.is_random(name):
            self._note_draw(outputs)
        elif not varies and opaque:
            values.data.update(map(values.of, outputs))
        elif not varies and name == "Fill" and _is_zero_or_one(inputs[1]):
            return  # a backward pass takes these from a cache, so they show in some runs only
        elif outputs:
            if not varies:
                traits &= ~Trait.ESCAPES.value
            elif self._has_custom_rule(name):
                traits |= Trait.CUSTOM_RULE.value
            self._add(name, numbered, attrs, outputs, traits)
            if opaque:
                values.kept([*inputs, *outputs])

    def _compiled_op(self, op: Any, attrs: Any, inputs: list[Any], run: Any) -> list[Any]:
        with self.setting("paused", True):
            outputs: list[Any] = run(*inputs)
        with self.setting("traits", self.traits | Trait.COMPILED.value):
            self.on_op(op.type, inputs, attrs, outputs)
        return outputs

    def _input(self, tensor: Any) -> int:
        """A new scalar may be one of the op's Python floats, which has more digits."""
        values = self.values
        if (number := values.find(tensor)) is None:
            described = values.described[number := values.of(tensor)]
            if described.eps and not described.shape and number not in values.written:
                for written in self._numbers:
                    values.write(number, written)
        return number

    def _add(
        self, name: str, inputs: tuple[int, ...], attrs: Any, outputs: list[Any], traits: int
    ) -> None:
        values, ops = self.values, self.open[-1]
        known = [values.find(tensor) for tensor in outputs]
        made = tuple(values.new(t) if k is None else k for t, k in zip(outputs, known, strict=True))
        if not values.varying.isdisjoint(inputs):
            values.varying.update(made)
        # Forward mode runs an op's rule before the op is reported. The op must come before that.
        position = len(ops)
        if (first := min((k for k in known if k is not None), default=None)) is not None:
            while position and max((*ops[position - 1].outputs, -1)) > first:
                position -= 1
        op = Op(name, inputs, made, Kind.OP, attrs, traits, layers=self.layers)
        if self.with_sources:
            op = replace(op, source=calling_line(), rule_source=_users_rule(name))
        ops.insert(position, op)

    def _has_custom_rule(self, name: str) -> bool:
        if (op := self.graphs.op) is not None and "_gradient_op_type" in op.node_def.attr:
            return True
        if name in op_kinds.STOP_GRADIENTS:
            return "moments" not in op.name if op is not None else users_code.user_stops_gradient()
        return not is_library(private.rule_module(name))

    def _note_draw(self, tensors: list[Any]) -> None:
        self.values.data.update(map(self.values.of, tensors))
        backward = bool(self.traits & Trait.BACKWARD.value)
        drawn = (t for t in tensors if t.dtype.is_floating or not backward)
        self.drawn[backward].update(hash(private.numbers_of(t).tobytes()) for t in drawn)

    def _on_a_weight(self, name: str, inputs: list[Any], attrs: Any, outputs: list[Any]) -> None:
        """A read is the leaf itself. After a write, the leaf is what the variable then holds."""
        position, number = self._handles[handle := private.serial(inputs[0])]
        if not outputs:
            value = self.values.find(inputs[1]) if name == "AssignVariableOp" else None
            put_back = value is not None and self.values.leaves.get(value) == position
            self._handles[handle] = position, value if put_back else None
        if name != "ReadVariableOp" and name not in _GATHERS:
            return
        if number is None:
            with self.setting("paused", True), private.tapes_paused():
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
        self._add(_GATHERS[name], tuple(given), options, outputs, Trait.EXACT.value | self.traits)


def _users_rule(op_type: str) -> str | None:
    """Where the op's gradient is defined, if it is the user who registered it."""
    rule = private.registered_rule(op_type)
    return None if rule is None or is_library(rule.__module__) else source_of(rule)


def read_if_variable(argument: Any) -> Any:
    if isinstance(argument, list | tuple) and any(isinstance(v, tf.Variable) for v in argument):
        return list(map(read_if_variable, argument))
    return tf.convert_to_tensor(argument) if isinstance(argument, tf.Variable) else argument


def _is_zero_or_one(number: Any) -> bool:
    return bool(number.dtype.is_floating and private.numbers_of(number) in (0, 1))
