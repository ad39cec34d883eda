"""Goes through a jaxpr one primitive at a time, with its calls opened and its branches taken.

A loop is unrolled, unless it is long and the walker `compiles_loops`.
"""

from __future__ import annotations

import functools
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from gradcheck import clock
from gradcheck.adapters.jax import private
from gradcheck.adapters.jax.binding.tensors import is_key
from gradcheck.adapters.jax.recording.outline import LONGEST_UNROLLED, outline_of
from gradcheck.calls.source_lines import ENTRANCES
from gradcheck.frameworks.discovery import is_library

T = TypeVar("T")
REMEMBERED = 1 << 12
CONTROL_FLOW = ("cond", "while", "scan")


@functools.lru_cache(REMEMBERED)
def module_of_file(file: str) -> str:
    found = (name for name, m in list(sys.modules.items()) if vars(m).get("__file__") == file)
    return next(found, "sys" if file.startswith("<frozen") else "__main__")


def is_the_users(source: str) -> bool:
    return bool(source) and not is_library(module_of_file(source.rpartition(":")[0]))


def is_an_explicit_stop(eqn: Any) -> bool:
    """JAX stops gradients inside a softmax or a solver, where that changes nothing."""
    if eqn.primitive.name != "stop_gradient":
        return False
    frames = list(private.frames_of(eqn))
    calls = [k for k, (_, _, name) in enumerate(frames) if name == "stop_gradient"]
    callers = frames[calls[0] + 1 :] if calls else []
    return bool(callers) and not module_of_file(callers[0][0]).startswith("jax.")


def _line_of(eqn: Any) -> str | None:
    for file, line, _ in private.frames_of(eqn):
        if (module := module_of_file(file)) in ENTRANCES:
            break
        if not is_library(module):
            return f"{file}:{line}"
    return None


def _rows(array: Any) -> list[Any]:
    return list(array if is_key(array) else jnp.unstack(array))


def _stacked(*rows: Any) -> list[Any]:
    return [jnp.stack(rows)]


def _ends_and_middle(array: Any) -> list[Any]:
    return [array[:1], array[1:-1], array[-1:]]


def _joined(*parts: Any) -> list[Any]:
    return [jnp.concatenate(parts)]


def alone(primitive: Any, params: dict[str, Any], types: tuple[Any, ...]) -> Any:
    """A jaxpr of this one primitive. It is the same object each time, and so is compiled once."""
    return _alone(primitive, tuple(params.items()), types, jax.enable_x64.value)


@functools.lru_cache(REMEMBERED)
def _alone(primitive: Any, params: Any, types: tuple[Any, ...], _x64: bool) -> Any:
    return jax.make_jaxpr(functools.partial(private.bind, primitive, dict(params)))(*types)


@functools.lru_cache(REMEMBERED)
def _jaxpr_of(function: Callable[..., Any], types: tuple[Any, ...], _x64: bool) -> Any:
    return jax.make_jaxpr(function)(*types)


class Walker(ABC, Generic[T]):
    """Each use brings its own meaning for a value and a primitive."""

    compiles_loops = False  # if so, a long loop is applied as one equation

    def __init__(self) -> None:
        self._iterated = 0  # equations so far in the bodies of `while` loops
        # The equations that are running, outermost first, each with whether its line is to be
        # trusted: a library's function is traced once, for its first caller.
        self.path: tuple[tuple[Any, bool], ...] = ()

    @abstractmethod
    def constant(self, value: Any, aval: Any, is_literal: bool) -> T: ...

    @abstractmethod
    def apply(self, eqn: Any, inputs: list[T]) -> list[T]: ...

    @abstractmethod
    def decide(self, value: T) -> int:
        """Which branch it chooses."""

    @abstractmethod
    def type_of(self, value: T) -> jax.ShapeDtypeStruct: ...

    def custom(self, eqn: Any, inputs: list[T]) -> list[T]:
        """A function with a rule of its own."""
        return self.walk(*private.body_of(eqn, inputs))

    @property
    def line(self) -> str | None:
        return next(filter(None, (_line_of(e) for e, trusted in self.path[::-1] if trusted)), None)

    @property
    def scopes(self) -> str:
        return "/".join(private.scopes_of(eqn) for eqn, _ in self.path)

    def walk(self, closed: Any, inputs: Sequence[T], trusted: bool | None = None) -> list[T]:
        jaxpr, outer = closed.jaxpr, self.path
        trusted = is_the_users(private.defined_at(closed)[1]) if trusted is None else trusted
        pairs = zip(jaxpr.constvars, closed.consts, strict=True)
        values = {var: self.constant(value, var.aval, False) for var, value in pairs}
        values.update(zip(jaxpr.invars, inputs, strict=True))

        def read(var: Any) -> T:
            return (
                self.constant(var.val, var.aval, True) if isinstance(var, Literal) else values[var]
            )

        try:
            for eqn in live_equations(jaxpr):
                clock.tick()
                self.path = (*outer, (eqn, trusted))
                values.update(
                    zip(eqn.outvars, self._equation(eqn, [*map(read, eqn.invars)]), strict=True)
                )
        finally:
            self.path = outer
        return list(map(read, jaxpr.outvars))

    def inline(self, function: Callable[..., Any], *inputs: T) -> list[T]:
        """Walks a function of gradcheck's own, as if the user's code had called it."""
        types = tuple(map(self.type_of, inputs))
        return self.walk(_jaxpr_of(function, types, jax.enable_x64.value), inputs, False)

    def _equation(self, eqn: Any, inputs: list[T]) -> list[T]:
        if (called := private.called_by(eqn)) is not None:
            return self.walk(called, inputs)
        if eqn.primitive.name in private.CUSTOM and private.function_of_bits(eqn) is None:
            return self.custom(eqn, inputs)
        if eqn.primitive.name in CONTROL_FLOW:
            return self.control_flow(eqn, inputs)
        return self.apply(eqn, inputs)

    def control_flow(self, eqn: Any, inputs: list[T]) -> list[T]:
        name, params = eqn.primitive.name, eqn.params
        if name == "cond":
            return self.walk(params["branches"][self.decide(inputs[0])], inputs[1:])
        if self.compiles_loops and outline_of(eqn).is_long:
            return self.long_loop(eqn, inputs)
        if name == "while" and not params["cond_jaxpr"].out_avals[0].shape:
            return self._while(eqn, inputs)
        if name == "scan" and params["length"]:
            return self._scan(params, inputs)
        return self.apply(eqn, inputs)

    def long_loop(self, eqn: Any, inputs: list[T]) -> list[T]:
        return self.whole_loop(eqn, inputs)

    def whole_loop(self, eqn: Any, inputs: list[T]) -> list[T]:
        return self.apply(eqn, inputs)

    def _while(self, eqn: Any, inputs: list[T]) -> list[T]:
        """How long it is shows only as it runs. Once it is long, the rest of it is one equation."""
        params, outline = eqn.params, outline_of(eqn)
        of_test, of_body, carried = private.parts_of_while(params, inputs)
        while self.decide(self.walk(params["cond_jaxpr"], of_test + carried)[0]):
            is_long = self._iterated > LONGEST_UNROLLED and not outline.must_be_unrolled
            if is_long and self.compiles_loops:
                return self.whole_loop(eqn, of_test + of_body + carried)
            carried = self.walk(params["body_jaxpr"], of_body + carried)
            self._iterated += len(params["body_jaxpr"].eqns)
        return carried

    def _scan(self, params: dict[str, Any], inputs: list[T]) -> list[T]:
        fixed, carried, arrays = private.parts_of_scan(params, inputs)
        order, count = slice(None, None, -1 if params["reverse"] else 1), len(carried)
        columns, found = [self.inline(_rows, xs) for xs in arrays], []
        for k in range(params["length"])[order]:
            results = self.walk(params["jaxpr"], [*fixed, *carried, *(xs[k] for xs in columns)])
            carried = results[:count]
            found.append(results[count:])
        return carried + [self.inline(_stacked, *ys)[0] for ys in zip(*found[order], strict=True)]

    def scan_with_open_ends(self, eqn: Any, inputs: list[T]) -> list[T]:
        """Unrolls the first and the last step, and applies those between as one equation."""
        params, order = eqn.params, slice(None, None, -1 if eqn.params["reverse"] else 1)
        fixed, carried, arrays = private.parts_of_scan(params, inputs)
        thirds, found = [self.inline(_ends_and_middle, xs) for xs in arrays], []
        for k, length in list(enumerate((1, params["length"] - 2, 1)))[order]:
            given, own = [*fixed, *carried, *(xs[k] for xs in thirds)], params | {"length": length}
            if k == 1:
                middle = alone(eqn.primitive, own, tuple(map(self.type_of, given)))
                results = self.whole_loop(middle.eqns[0], given)
            else:
                results = self._scan(own, given)
            carried = results[: len(carried)]
            found.append(results[len(carried) :])
        return carried + [self.inline(_joined, *ys)[0] for ys in zip(*found[order], strict=True)]


def live_equations(jaxpr: Any) -> list[Any]:
    """The equations that lead to its outputs."""
    needed, kept = {var for var in jaxpr.outvars if not isinstance(var, Literal)}, []
    for eqn in reversed(jaxpr.eqns):
        if not needed.isdisjoint(eqn.outvars):
            needed.update(var for var in eqn.invars if not isinstance(var, Literal))
            kept.append(eqn)
    return kept[::-1]
