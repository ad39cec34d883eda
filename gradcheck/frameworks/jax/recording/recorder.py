"""Turns a jaxpr into a Program, and adds its backward pass an equation at a time.

A jaxpr of the whole gradient would not show where a custom rule begins and ends.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from gradcheck.frameworks.jax import failures, private
from gradcheck.frameworks.jax.binding.tensors import is_inexact, is_key, numbers_of
from gradcheck.frameworks.jax.recording import op_kinds, rules
from gradcheck.frameworks.jax.recording.evaluating import (
    as_tensor,
    constant_of,
    is_a_copy,
    runner,
    widened,
)
from gradcheck.frameworks.jax.recording.tracing import Layers, traced
from gradcheck.frameworks.jax.recording.walking import (
    Walker,
    is_an_explicit_stop,
    is_the_users,
    live_equations,
)
from gradcheck.numerics.layout import widen
from gradcheck.program.kernels import Width
from gradcheck.program.numbering import Numbering
from gradcheck.program.program import Kind, Op, Recording, Trait, Value

_STOP = (Trait.STOPS | Trait.CUSTOM_RULE).value


@dataclass(frozen=True, repr=False)
class Equation:
    eqn: Any

    def __repr__(self) -> str:
        return "Equation"  # its parameters cannot follow from values, so a proof need not see them


class _Taped(NamedTuple):
    path: tuple[tuple[Any, bool], ...]
    op: Op
    moving: tuple[bool, ...]


def _copy(tensor: Any) -> list[Any]:
    return [jnp.copy(tensor)]


def _sum(one: Any, other: Any) -> list[Any]:
    return [jax.lax.add(one, other)]


class Recorder(Walker[int], Numbering):
    def __init__(self, layers: Layers | None, exact_literals: bool) -> None:
        """With `layers`, steps get their places. Without `exact_literals`, one of 16 bits may stand
        for a number with more digits, as that in a rule may."""
        Walker.__init__(self)
        Numbering.__init__(self)
        self.active: set[int] = set()  # the values that a gradient can flow back from
        self._derivative_values: set[int] = set()
        self._drawn = set[int](), set[int]()
        self._open: list[list[Op]] = [[]]
        self._tape: list[_Taped] = []
        self._layers, self._exact_literals, self._x64 = layers, exact_literals, jax.enable_x64.value
        self._in_backward, self._wide_literals = False, iter(list[Any]())

    def value(self, tensor: Any, varies: bool = False) -> int:
        number, tensor = len(self.described), as_tensor(tensor)
        dtype = None if is_key(tensor) else tensor.dtype
        eps = float(jax.dtypes.finfo(dtype).eps) if is_inexact(tensor) else 0.0
        self.described.append(Value(tensor.shape, dtype, eps))
        self.tensors[number] = tensor
        self.varying.update([number] * varies)
        return number

    def vector(self, tensor: Any) -> int:
        self._derivative_values.add(number := self.value(tensor, varies=True))
        return number

    def constant(self, value: Any, aval: Any, is_literal: bool) -> int:
        number = self.value(constant_of(value, aval))
        exact = next(self._wide_literals, value) if is_literal else None
        if self.described[number].eps and exact is not None and exact is not value:
            self.written[number] = widen(np.asarray(exact, widened(aval.dtype, Width.DOUBLE)))
        elif not is_literal and aval.shape or self._exact_literals and len(self._open) == 1:
            self.data.add(number)
        return number

    def decide(self, value: int) -> int:
        return int(self.tensors[value])

    def type_of(self, value: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.tensors[value].shape, self.tensors[value].dtype)

    def copied(self, values: Sequence[int]) -> tuple[int, ...]:
        return tuple(self.call(_copy, k)[0] if self.described[k].eps else k for k in values)

    def _placed(self, op: Op) -> Op:
        if self._layers is None:
            return op
        return replace(op, source=op.source or self.line, layers=self._layers.within(self.scopes))

    def _phase(self, inputs: Sequence[int]) -> int:
        if not self._in_backward:
            return Trait.BACKWARD.value * (not self.active and "transpose(" in self.scopes)
        return (
            Trait.REPLAYS if self._derivative_values.isdisjoint(inputs) else Trait.BACKWARD
        ).value

    def apply(self, eqn: Any, inputs: list[int]) -> list[int]:
        name, varies = eqn.primitive.name, not self.varying.isdisjoint(inputs)
        if any(isinstance(var.aval, jax.ref.AbstractRef) for var in (*eqn.invars, *eqn.outvars)):
            raise NotImplementedError("a mutable array cannot be recorded")
        found = runner(eqn, Width.OWN, self._x64)(*(self.tensors[k] for k in inputs))
        outputs, traits = [self.value(y, varies) for y in found], op_kinds.traits(name)
        closed = traits & (Trait.ESCAPES | Trait.OPAQUE).value or name.startswith("random_")
        if not varies and (closed or not any(self.described[k].eps for k in outputs)):
            self.data.update(outputs)
            if name == "random_bits":
                self._drawn[self._in_backward].add(hash(numbers_of(found[0]).tobytes()))
            return outputs
        if name == "reduce_precision" and is_a_copy(eqn):
            traits = op_kinds.traits("copy")
        traits |= self._phase(inputs) | _STOP * is_an_explicit_stop(eqn)
        attrs = {"equation": Equation(eqn), "x64": self._x64}
        op = self._placed(Op(name, tuple(inputs), tuple(outputs), Kind.OP, attrs, traits))
        self._open[-1].append(op)
        if not self._derivative_values.isdisjoint(inputs):
            self._derivative_values.update(outputs)
        if name != "stop_gradient":
            self._put_on_tape(op)
        return outputs

    def _put_on_tape(self, op: Op) -> None:
        moving = tuple(k in self.active for k in op.inputs)
        if any(moving) and len(self._open) == 1 and not self._in_backward:
            self.active.update(k for k in op.outputs if self.described[k].eps)
            self._tape.append(_Taped(self.path, op, moving))

    @contextmanager
    def _body(self) -> Iterator[list[Op]]:
        self._open.append(body := list[Op]())
        try:
            yield body
        finally:
            self._open.pop()

    def custom(self, eqn: Any, inputs: list[int]) -> list[int]:
        if self._in_backward or len(self._open) > 1 or self.active.isdisjoint(inputs):
            return super().custom(eqn, inputs)
        with self._body() as body:
            outputs = self.copied(super().custom(eqn, inputs))
        self.varying.update(outputs)
        name, _, source = private.custom_rule_of(eqn)
        rerun = self._alone(functools.partial(private.bind, eqn.primitive, eqn.params))
        op = Op(name, tuple(inputs), outputs, Kind.CUSTOM_GRADIENT, {}, Trait.CUSTOM_RULE.value)
        op = replace(
            op, body=tuple(body), rerun=rerun, source=source * is_the_users(source) or None
        )
        self._open[-1].append(op := self._placed(op))
        self._put_on_tape(op)
        return list(outputs)

    def _alone(self, function: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
        x64 = self._x64

        def rerun(*tensors: Any) -> list[Any]:
            with jax.enable_x64(x64), failures.NAMING_MEMORY:
                given = (jnp.asarray(t) if type(t) is np.ndarray else t for t in tensors)
                return list(map(as_tensor, function(*given)))

        return rerun

    def backward(self, outputs: Sequence[int], vectors: Sequence[int]) -> dict[int, int]:
        """The gradient of each value that gets one."""
        self._in_backward, gradients = True, dict[int, int]()

        def hand_on(pairs: Any) -> None:
            for value, gradient in pairs:
                known = gradients.get(value)
                gradients[value] = (
                    gradient if known is None else self.call(_sum, known, gradient)[0]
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
            rules.jaxpr_of_rule, eqn.primitive, tuple(eqn.params.items()), moving, used
        )
        types = tuple(map(self.type_of, given))
        jaxpr = rule(types, self._x64)
        self._wide_literals = iter(_as_written(jaxpr, rule, types))
        found = self.walk(jaxpr, given, False)
        self._wide_literals = iter(())
        return zip(
            (k for k, moves in zip(op.inputs, moving, strict=True) if moves), found, strict=True
        )

    def _custom_rule(self, owner: Op, moving: tuple[bool, ...], output_cotangents: Any) -> Any:
        used = tuple(k in dict(output_cotangents) for k in owner.outputs)
        rule = rules.backward_of(self.path[-1][0], moving, used)
        given = [*owner.inputs, *(g for _, g in output_cotangents)]
        tensors, rerun = [self.tensors[k] for k in given], self._alone(rule)
        with self._body() as body:
            try:
                found = self.walk(traced(rule, tensors)[0], given, False)
            except failures.NEEDS_VALUES:  # it is written in NumPy, which a proof will see
                found = [self.value(tensor) for tensor in rerun(*tensors)]
            outputs = self.copied(found)
        self._derivative_values.update(outputs)
        self.varying.update(outputs)
        sources = [k for k, moves in zip(owner.inputs, moving, strict=True) if moves]
        input_cotangents = tuple(zip(sources, outputs, strict=True))
        op = Op(owner.name, tuple(given), outputs, Kind.RULE, {}, Trait.BACKWARD.value, tuple(body))
        op = replace(op, rerun=rerun, source=owner.source, layers=owner.layers)
        self._open[-1].append(
            replace(
                op,
                rule_of=owner.outputs[0],
                output_cotangents=tuple(output_cotangents),
                input_cotangents=input_cotangents,
            )
        )
        return input_cotangents

    def recording(
        self,
        vectors: Sequence[int],
        outputs: Sequence[int],
        derivatives: Sequence[int | None],
        whole: bool,
    ) -> Recording:
        """A `whole` one was traced with its derivative, and shows no custom rules."""
        program = self.program(self._open[0], vectors, outputs, derivatives)
        return Recording(program, self.tensors, True, whole, None, self._drawn)


def _literals(closed: Any) -> list[Any] | None:
    """In the order of their use. None if it calls other jaxprs."""
    eqns = live_equations(closed.jaxpr)
    if any(any(True for _ in jaxprs_in_params(eqn.params)) for eqn in eqns):
        return None
    used = (var for each in (*(eqn.invars for eqn in eqns), closed.jaxpr.outvars) for var in each)
    return [var for var in used if isinstance(var, Literal)]


def _as_written(jaxpr: Any, rule: Callable[..., Any], types: tuple[Any, ...]) -> list[Any]:
    """A rule's constants, such as 2/√π, are rounded as it is traced. So it is traced in float64."""
    own = _literals(jaxpr) or []
    if not any(
        is_inexact(v.aval) and v.aval.dtype.itemsize < 4 and float(v.val) % 0.5 for v in own
    ):
        return []
    wide = tuple(jax.ShapeDtypeStruct(t.shape, widened(t.dtype, Width.DOUBLE)) for t in types)
    try:
        exact = _literals(rule(wide, True)) or []
    except failures.CANNOT_RUN:
        return []
    return [var.val for var in exact] if len(exact) == len(own) else []
