"""Records a program, and proves that the recording is all there is to it.

NumPy, Python control flow and variables that are written can all carry a value past the recorder.
A recording that missed one would share the tape's blind spot. So the program is recorded again at
a moved point, and must run the same steps on the same constants.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import tensorflow as tf

from gradcheck.autodiff import op_kinds
from gradcheck.autodiff.backends import Engine, sources_of, taped
from gradcheck.autodiff.call import Program
from gradcheck.autodiff.failures import CANNOT_RUN
from gradcheck.autodiff.nests import is_differentiable
from gradcheck.autodiff.state import copies_of
from gradcheck.autodiff.tape import AbstractGradientTape
from gradcheck.autodiff.trace import Kind, Step, recording
from gradcheck.numerics.layout import Array

_GATHERS = {"ResourceGather": "GatherV2", "ResourceGatherNd": "GatherNd"}


class Recording:
    """The steps of one run that depend on the program's leaves."""

    def __init__(
        self, program: Program, point: Sequence[Array], places: bool = False, tape: bool = False
    ) -> None:
        """With `tape`, the same run is the forward half of any number of backward passes."""
        sources = sources_of(program.leaves, Engine(program).load(point))
        self._handles: dict[int, tuple[int, Any]] = {}
        self.everything: list[Step]
        self.outputs: list[Any]
        self.overwritten: set[int] = set()  # the leaves that it assigns to
        self.origins: dict[int, tuple[int, Any]] = {}  # by id: which leaf a tensor is, and itself
        for k, (leaf, source) in enumerate(zip(program.leaves, sources, strict=True)):
            if leaf.variable is None:
                self.origins[id(source)] = k, source
            else:
                self._handles |= {id(c.handle): (k, c.value()) for c in copies_of(source)}

        def run(sources: Sequence[Any]) -> list[Any]:
            with recording(places, into_graphs=True) as self.everything:
                self.outputs = program(sources)
            return self.outputs

        self.taped = taped(run, sources, AbstractGradientTape(persistent=True)) if tape else None
        if not tape:
            run(sources)
        self.varying = {*self.origins, *self._handles}
        self.steps = self._dependent(self.everything)

    def _dependent(self, steps: list[Step]) -> list[Step]:
        kept = []
        for step in steps:
            if step.kind == Kind.OP and step.inputs and id(step.inputs[0]) in self._handles:
                step = self._on_a_variable(step)
            if step.children:
                step = replace(step, children=self._dependent(step.children))
            depends = step.children or any(id(tensor) in self.varying for tensor in step.inputs)
            if depends and step.outputs and step.name not in op_kinds.READ_NO_VALUES:
                self.varying.update(map(id, step.outputs))
                kept.append(step)
        return kept

    def _on_a_variable(self, step: Step) -> Step:
        """A read as the leaf itself, and a gather as one from a tensor."""
        position, value = self._handles[id(step.inputs[0])]
        if step.name == "ReadVariableOp":
            self.origins[id(step.outputs[0])] = position, step.outputs[0]
            self.varying.add(id(step.outputs[0]))
            return replace(step, outputs=[])
        if step.name in _GATHERS:
            self.origins[id(value)] = position, value
            self.varying.add(id(value))
            inputs, attrs = [value, step.inputs[1]], {"Tparams": value.dtype.as_datatype_enum}
            attrs["Tindices"] = inputs[1].dtype.as_datatype_enum
            if step.name == "ResourceGather":
                attrs |= {
                    "batch_dims": step.attrs["batch_dims"] or 0,
                    "Taxis": tf.int32.as_datatype_enum,
                }
                inputs.append(tf.constant(attrs["batch_dims"]))
            return replace(step, name=_GATHERS[step.name], inputs=inputs, attrs=attrs)
        if not step.outputs:  # a write: what is read from now on is no longer the leaf
            del self._handles[id(step.inputs[0])]
            self.overwritten.add(position)
        return step


@dataclass
class Proof:
    """The steps that lead to the outputs. A custom gradient or graph with no body is sealed."""

    recording: Recording
    steps: list[Step] = field(default_factory=list)
    leak: Step | None = None  # the first step that takes in a value which went past the recorder
    complete: bool = False
    same_path: bool = True  # if not, a smaller move may keep to it


class _OtherPathError(Exception):
    pass


def prove(first: Recording, moved: Recording) -> Proof:
    matcher = _Matcher(first, moved)
    try:
        steps = matcher.match(first.steps, moved.steps)
        if len(first.outputs) != len(moved.outputs):
            raise _OtherPathError
        leaks = [matcher.leak_in(*pair) for pair in zip(first.outputs, moved.outputs, strict=True)]
    except _OtherPathError:
        return Proof(first, first.steps, same_path=False)
    leak = next((step for step in leaks if step is not None), None)
    return Proof(first, leading_to(first.outputs, steps), leak, complete=leak is None)


def leading_to(targets: Sequence[Any], steps: list[Step]) -> list[Step]:
    def prune(steps: list[Step]) -> list[Step]:
        kept = []
        for step in reversed(steps):
            if inside := step.children:
                step = replace(step, children=prune(inside))
            if step.children if inside else not needed.isdisjoint(map(id, step.outputs)):
                needed.update(map(id, step.inputs))
                kept.append(step)
        return kept[::-1]

    needed = set(map(id, targets))
    return prune(steps)


class _Matcher:
    def __init__(self, first: Recording, moved: Recording) -> None:
        self._first, self._moved = first, moved
        self._twins: dict[int, Any] = {}  # of each tensor that the first run's steps made
        self._leaks: dict[int, Step] = {}  # by tensor: where the leak that it stems from came in

    def match(self, steps: list[Step], others: list[Step]) -> list[Step]:
        if [(s.name, len(s.inputs)) for s in steps] != [(s.name, len(s.inputs)) for s in others]:
            raise _OtherPathError
        return [self._match_one(*pair) for pair in zip(steps, others, strict=True)]

    def _match_one(self, step: Step, other: Step) -> Step:
        if len(step.outputs) != len(other.outputs):
            raise _OtherPathError
        if step.kind == Kind.CUSTOM_GRADIENT or step.children:
            try:
                opened = replace(step, children=self.match(step.children, other.children))
                if all(
                    id(t) in self._twins and id(t) not in self._leaks
                    for t in step.outputs
                    if is_differentiable(t.dtype)
                ):
                    return opened
            except _OtherPathError:
                pass
            step = replace(step, children=[])
        leaks = [self.leak_in(*pair, step) for pair in zip(step.inputs, other.inputs, strict=True)]
        leak = next((found for found in leaks if found is not None), None)
        opaque = any(
            t.dtype in (tf.variant, tf.resource) and id(t) in self._first.varying
            for t in (*step.inputs, *step.outputs)
        )
        if leak is None and (
            opaque
            or repr(step.attrs) != repr(other.attrs)
            or not (step.repeatable or _is_pure(step, other))
        ):
            leak = step
        for tensor, twin in zip(step.outputs, other.outputs, strict=True):
            self._twins[id(tensor)] = twin
            self._leaks.pop(id(tensor), None)
            self._leaks |= {} if leak is None else {id(tensor): leak}
        return step

    def leak_in(self, tensor: Any, twin: Any, user: Step | None = None) -> Step | None:
        """Where a value that this tensor depends on came in unrecorded, if one did."""
        origins = self._first.origins.get(id(tensor)), self._moved.origins.get(id(twin))
        if origins[0] or origins[1]:
            if not (origins[0] and origins[1]) or origins[0][0] != origins[1][0]:
                raise _OtherPathError
        elif id(tensor) in self._twins:
            if self._twins[id(tensor)] is not twin:
                raise _OtherPathError
            return self._leaks.get(id(tensor))
        elif id(twin) in self._moved.varying and twin.dtype != tf.resource:
            raise _OtherPathError
        elif not _same(tensor, twin):
            if not is_differentiable(tensor.dtype) or tensor.shape != twin.shape:
                raise _OtherPathError  # an index or a mask is constant nearby
            return user or Step(Kind.OP, "output", [])
        return None


def _same(a: Any, b: Any) -> bool:
    if a is b or a.dtype in (tf.variant, tf.resource):
        return a is b
    one, other = np.asarray(a.numpy()), np.asarray(b.numpy())
    if one.dtype.kind in "OS":
        return np.array_equal(one, other)
    return one.shape == other.shape and one.tobytes() == other.tobytes()


def _is_pure(step: Step, other: Step) -> bool:
    """Whether the step, run on the moved inputs, gives the moved outputs; and the same on its own.

    Then it reads nothing else that moved, and can be differenced as a sealed box.
    """
    if step.kind == Kind.OP and not any(is_differentiable(t.dtype) for t in step.outputs):
        return False
    try:
        runs = [(step.run(*given.inputs), given.outputs) for given in (other, step)]
    except CANNOT_RUN:
        return False
    return all(len(got) == len(wanted) and all(map(_same, got, wanted)) for got, wanted in runs)
