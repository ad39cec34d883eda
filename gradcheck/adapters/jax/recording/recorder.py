"""Turns a jaxpr into a Program, and adds its backward pass an equation at a time.

A jaxpr of the whole gradient would not show where a custom rule begins and ends.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from gradcheck.adapters.jax import failures, private
from gradcheck.adapters.jax.binding import op_kinds
from gradcheck.adapters.jax.binding.tensors import numbers_of
from gradcheck.adapters.jax.recording import rules
from gradcheck.adapters.jax.recording.deferred import DeferredTensors
from gradcheck.adapters.jax.recording.dependence import dependent_outputs
from gradcheck.adapters.jax.recording.evaluating import (
    Equation,
    as_tensor,
    compiles_at_each_call,
    constant_of,
)
from gradcheck.adapters.jax.recording.groups import Rerun, Traces
from gradcheck.adapters.jax.recording.outline import outline_of
from gradcheck.adapters.jax.recording.tracing import Layers
from gradcheck.adapters.jax.recording.walking import (
    CONTROL_FLOW,
    Walker,
    is_an_explicit_stop,
    is_the_users,
    live_equations,
)
from gradcheck.adapters.jax.recording.widening import is_a_copy, widened
from gradcheck.adapters.recording import GroupRecorder, Owner, Pairs
from gradcheck.calls.source_lines import is_installed
from gradcheck.frameworks.engine import Keep
from gradcheck.numerics.layout import widen
from gradcheck.numerics.thresholds import is_half
from gradcheck.program.kernels import Width
from gradcheck.program.numbering import Numbering
from gradcheck.program.program import Kind, Op, Trait, Value

_STOP = (Trait.STOPS | Trait.CUSTOM_RULE).value


class _Taped(NamedTuple):
    """An op that the backward pass must go through, and which inputs need a cotangent."""

    path: tuple[tuple[Any, bool], ...]
    op: Op
    moving: tuple[bool, ...]


def _copy(tensor: Any) -> list[Any]:
    return [jnp.copy(tensor)]


def _sum(one: Any, other: Any) -> list[Any]:
    return [jax.lax.add(one, other)]


@functools.cache
def _type_and_eps(dtype: Any) -> tuple[Any, float]:
    if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        return None, 0.0
    if jax.dtypes.issubdtype(dtype, np.inexact):
        return dtype, float(jax.dtypes.finfo(dtype).eps)
    return dtype, 0.0


class Recorder(GroupRecorder, Walker[int], Numbering):
    """Walks a jaxpr with the numbers of values in the place of tensors, and runs each equation."""

    def __init__(self, keep: Keep, layers: Layers, traces: Traces, exact_literals: bool) -> None:
        """Without `exact_literals`, a 16-bit literal may stand for a number with more digits, as in
        a rule."""
        Walker.__init__(self)
        Numbering.__init__(self)
        GroupRecorder.__init__(self, self, with_sources=Keep.SOURCES in keep)
        self.tensors: DeferredTensors = DeferredTensors()
        self.active: set[int] = set()  # the values that a gradient can flow back from
        self.compiles_loops, self._defers = Keep.UNROLLED not in keep, Keep.VALUES not in keep
        self._derivative_values: set[int] = set()
        self._types: list[jax.ShapeDtypeStruct] = []
        self._tape: list[_Taped] = []
        self._forward_ops: dict[tuple[Any, ...], list[int]] = {}  # outputs, by name and inputs
        self._originals: dict[int, int] = {}  # for a value, the first that was computed alike
        self._layers, self._traces, self._exact_literals = layers, traces, exact_literals
        self._in_backward, self._wide_literals = False, dict[float, Any]()

    def value(self, tensor: Any, varies: bool = False) -> int:
        tensor = as_tensor(tensor)
        self.tensors[number := self._described(tensor, varies)] = tensor
        return number

    def _described(self, like: Any, varies: bool) -> int:
        """A new value with the shape and type of a tensor or an abstract one."""
        number, shape = len(self.described), tuple(like.shape)
        self.described.append(Value(shape, *_type_and_eps(like.dtype)))
        self._types.append(jax.ShapeDtypeStruct(shape, like.dtype))
        if varies:
            self.varying.add(number)
        return number

    def vector(self, tensor: Any) -> int:
        self._derivative_values.add(number := self.value(tensor, varies=True))
        return number

    def constant(self, value: Any, aval: Any, is_literal: bool) -> int:
        number = self.value(constant_of(value, aval))
        is_narrow = is_literal and is_half(self.described[number].eps)
        if is_narrow and (exact := self._wide_literals.get(float(value))) is not None:
            self.written[number] = widen(np.asarray(exact, widened(aval.dtype, Width.DOUBLE)))
        elif not is_literal and aval.shape or self._exact_literals and len(self.open) == 1:
            self.data.add(number)
        return number

    def decide(self, value: int) -> int:
        return int(self.tensors[value])

    def type_of(self, value: int) -> jax.ShapeDtypeStruct:
        return self._types[value]

    def copied(self, values: Sequence[int]) -> tuple[int, ...]:
        return tuple(self.inline(_copy, k)[0] if self.described[k].eps else k for k in values)

    def _placed(self, op: Op) -> Op:
        if not self.with_sources:
            return op
        return replace(op, source=op.source or self.line, layers=self._layers.within(self.scopes))

    def _phase_of_an_op(self) -> int:
        if not self._in_backward:
            traced_backward = not self.active and "transpose(" in self.scopes
            return Trait.BACKWARD.value if traced_backward else 0
        return Trait.BACKWARD.value

    def _repeats_the_forward_pass(self, name: str, inputs: list[int], outputs: list[int]) -> bool:
        """Each rule is traced with its forward op. That part is no work of the backward pass."""
        key = name, *(self._originals.get(k, k) if k in self.varying else None for k in inputs)
        if not self._in_backward:
            self._forward_ops.setdefault(key, outputs)
        originals = self._forward_ops.get(key, ())
        self._originals.update(zip(outputs, originals, strict=False))
        return self._in_backward and bool(originals)

    def apply(self, eqn: Any, inputs: list[int]) -> list[int]:
        name, varies = eqn.primitive.name, not self.varying.isdisjoint(inputs)
        _require_arrays(eqn)
        equation, traits, work = Equation(eqn), op_kinds.traits(name), 0
        outputs = self._results(equation, inputs, varies)
        self.has_compiled_parts |= compiles_at_each_call(eqn) and not self._is_jitted()
        closed = traits & (Trait.ESCAPES | Trait.OPAQUE).value or name.startswith("random_")
        if not varies and (closed or not any(self.described[k].eps for k in outputs)):
            self.data.update(outputs)
            if name == "random_bits":
                self.drawn[self._in_backward].add(
                    hash(numbers_of(self.tensors[outputs[0]]).tobytes())
                )
            return outputs
        if name == "reduce_precision" and is_a_copy(eqn):
            traits = op_kinds.traits("copy")
        if name in CONTROL_FLOW:
            outline = outline_of(eqn)
            traits, work = outline.traits | (Trait.LOOPS | Trait.JUMPS).value, outline.work
        if self._repeats_the_forward_pass(name, inputs, outputs):
            traits |= Trait.REPLAYS.value
        else:
            traits |= self._phase_of_an_op()
        if is_an_explicit_stop(eqn):
            traits |= _STOP
        ends, attrs = (tuple(inputs), tuple(outputs)), {"equation": equation}
        op = self._placed(Op(name, *ends, Kind.OP, attrs, traits, work=work))
        self.open[-1].append(op)
        if not self._derivative_values.isdisjoint(inputs):
            self._derivative_values.update(outputs)
        if name != "stop_gradient":
            self._put_on_tape(op)
        return outputs

    def _results(self, equation: Equation, inputs: list[int], varies: bool) -> list[int]:
        if not (self._defers and varies):
            found = equation.runner(Width.OWN)(*(self.tensors[k] for k in inputs))
            return [self.value(tensor, varies) for tensor in found]
        outputs = [self._described(var.aval, varies) for var in equation.eqn.outvars]
        self.tensors.defer(lambda *given: equation.runner(Width.OWN)(*given), inputs, outputs)
        return outputs

    def _is_jitted(self) -> bool:
        return any(eqn.primitive.name == "jit" for eqn, _ in self.path)

    def control_flow(self, eqn: Any, inputs: list[int]) -> list[int]:
        iterates, is_backward = outline_of(eqn).iterates, bool(self._phase_of_an_op())
        if self._in_backward:  # a loop that no cotangent enters only repeats the forward pass
            is_backward = not self._derivative_values.isdisjoint(inputs)
        self.has_compiled_parts |= iterates or not self._is_jitted()
        self.backward_iterates |= iterates and is_backward
        return super().control_flow(eqn, inputs)

    def long_loop(self, eqn: Any, inputs: list[int]) -> list[int]:
        """The ends of a scan show its ops and rules, which are then validated and can be blamed."""
        is_plain = eqn.primitive.name == "scan" and not outline_of(eqn).iterates
        if is_plain and eqn.params["length"] > 2 and not self._in_backward:
            return self.scan_with_open_ends(eqn, inputs)
        return self.whole_loop(eqn, inputs)

    def whole_loop(self, eqn: Any, inputs: list[int]) -> list[int]:
        """One that also carries tangents is recorded twice: first with zeros, for the values."""
        tangents = [k in self._derivative_values for k in inputs]
        if self._in_backward or not any(tangents):
            return self.apply(eqn, inputs)
        types = map(self.type_of, inputs)
        plain = [
            self.value(np.zeros(like.shape, like.dtype)) if is_tangent else k
            for k, like, is_tangent in zip(inputs, types, tangents, strict=True)
        ]
        both = self.apply(eqn, plain), self.apply(eqn, inputs)
        return [both[flag][k] for k, flag in enumerate(dependent_outputs(eqn, tangents))]

    def _put_on_tape(self, op: Op) -> None:
        moving = tuple(k in self.active for k in op.inputs)
        if any(moving) and len(self.open) == 1 and not self._in_backward:
            self.active.update(k for k in op.outputs if self.described[k].eps)
            self._tape.append(_Taped(self.path, op, moving))

    def phase(self) -> int:
        return Trait.BACKWARD.value if self._in_backward else 0

    def kept(self, nest: Any) -> tuple[int, ...]:
        return tuple(nest)  # they are numbers already, and every value is kept

    def paired(self, values: Sequence[int | None], cotangents: Any) -> Pairs:
        return tuple((k, c) for k, c in zip(values, cotangents, strict=True) if k is not None)

    def fingerprint(self, nest: Any) -> object:
        return None  # an array cannot be written over

    def run_group(
        self, op: Op, given: Any, proceed: Callable[[], Any]
    ) -> tuple[Any, Iterable[int]]:
        outputs = self.copied(proceed())
        self.varying.update(outputs)
        return outputs, outputs

    def custom(self, eqn: Any, inputs: list[int]) -> list[int]:
        _require_arrays(eqn)
        proceed = functools.partial(super().custom, eqn, inputs)
        if self._in_backward or len(self.open) > 1 or self.active.isdisjoint(inputs):
            return proceed()
        name, _, defined_at = private.custom_rule_of(eqn)
        source = defined_at if is_the_users(defined_at) else None
        rerun = Rerun(rules.equation_alone(eqn), self._traces, (eqn,), self._given(inputs))
        op = Op(name, tuple(inputs), (), Kind.CUSTOM_GRADIENT, rerun=rerun, source=source)
        if is_installed(defined_at):  # a library's rule may run the user's, unseen in its jaxpr
            op = replace(op, traits=Trait.HOLDS_RULES.value)
        op = self.record_group(self._placed(op), inputs, proceed)[1]
        self._put_on_tape(op)
        return list(op.outputs)

    def _given(self, values: Sequence[int]) -> Callable[[], list[Any]]:
        """Their tensors, which a proof computes only when they are asked for."""
        if self._defers:
            return lambda: [self.tensors[k] for k in values]
        return [self.tensors[k] for k in values].copy

    def backward(self, outputs: Sequence[int], vectors: Sequence[int]) -> dict[int, int]:
        """The gradient of each value that gets one."""
        self._in_backward, gradients = True, dict[int, int]()

        def hand_on(pairs: Any) -> None:
            for value, gradient in pairs:
                known = gradients.get(value)
                gradients[value] = (
                    gradient if known is None else self.inline(_sum, known, gradient)[0]
                )

        hand_on(zip(outputs, vectors, strict=False))
        for path, op, moving in reversed(self._tape):
            self.path = path
            output_cotangents = [(k, gradients.pop(k)) for k in op.outputs if k in gradients]
            if output_cotangents:
                pullback = self._primitive_rule if op.kind == Kind.OP else self._custom_rule
                hand_on(pullback(op, moving, output_cotangents))
        self.path = ()
        return gradients

    def _primitive_rule(self, op: Op, moving: tuple[bool, ...], output_cotangents: Any) -> Any:
        eqn, given = op.attrs["equation"].eqn, [*op.inputs, *(g for _, g in output_cotangents)]
        used = tuple(k in dict(output_cotangents) for k in op.outputs)
        rule = functools.partial(
            rules.jaxpr_of_rule,
            eqn.primitive,
            tuple(eqn.params.items()),
            rules.kinds_of(eqn),
            moving,
            used,
        )
        types = tuple(map(self.type_of, given))
        try:
            jaxpr = rule(types, jax.enable_x64.value)
        except failures.cannot_run():
            # JAX passes over an op that only symbolic zeros reach. Here those are real zeros.
            if any(numbers_of(self.tensors[g]).any() for _, g in output_cotangents):
                raise
            return []
        self._wide_literals = _as_written(jaxpr, rule, types)
        found = self.walk(jaxpr, given, False)
        self._wide_literals = {}
        return zip(
            (k for k, moves in zip(op.inputs, moving, strict=True) if moves), found, strict=True
        )

    def _custom_rule(self, op: Op, moving: tuple[bool, ...], output_cotangents: Any) -> Any:
        used = tuple(k in dict(output_cotangents) for k in op.outputs)
        eqn, (outputs, cotangents) = self.path[-1][0], zip(*output_cotangents, strict=True)
        given, rule = [*op.inputs, *cotangents], rules.backward_of(eqn, moving, used)
        rerun = Rerun(rule, self._traces, (eqn, moving, used), self._given(given))

        def backward() -> list[int]:
            if (jaxpr := rerun.path_taken()) is not None:
                return self.walk(jaxpr, given, False)
            # It is written in NumPy, which the proof will notice.
            return [self.value(tensor) for tensor in rerun(*self._given(given)())]

        owner = Owner(op, outputs, list(itertools.compress(op.inputs, moving)))
        found, recorded = self.record_rule(owner, cotangents, backward, rerun)
        self._derivative_values.update(found)
        return recorded.input_cotangents


def _require_arrays(eqn: Any) -> None:
    if not all(isinstance(var.aval, jax.core.ShapedArray) for var in (*eqn.invars, *eqn.outvars)):
        raise NotImplementedError(
            "a mutable array, or a value that is no array, cannot be recorded"
        )


def _literals(jaxpr: Any) -> Iterator[Any]:
    """The real floats among them, with those of the jaxprs that it calls."""
    eqns = live_equations(jaxpr)
    for var in itertools.chain(*(eqn.invars for eqn in eqns), jaxpr.outvars):
        if isinstance(var, Literal) and jax.dtypes.issubdtype(var.aval.dtype, np.floating):
            yield var
    for inner in itertools.chain(*map(private.jaxprs_in, eqns)):
        yield from _literals(inner)


def _as_written(jaxpr: Any, rule: Callable[..., Any], types: tuple[Any, ...]) -> dict[float, Any]:
    """A rule's constants, such as 2/√π, are rounded as it is traced. So it is traced in float64.

    Gives each 16-bit literal's value with that of the one literal there which rounds to it.
    """
    narrow = [v for v in _literals(jaxpr.jaxpr) if v.aval.dtype.itemsize < 4]
    if not any(float(var.val) % 0.5 for var in narrow):
        return {}
    wide = tuple(jax.ShapeDtypeStruct(t.shape, widened(t.dtype, Width.DOUBLE)) for t in types)
    try:
        exact = {float(var.val) for var in _literals(rule(wide, True).jaxpr)}
    except failures.cannot_run():
        return {}
    sources = {
        float(var.val): [x for x in exact if float(var.aval.dtype.type(x)) == float(var.val)]
        for var in narrow
    }
    return {value: found[0] for value, found in sources.items() if len(found) == 1}
