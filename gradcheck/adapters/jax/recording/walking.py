"""Goes through a jaxpr one primitive at a time, with its calls opened and its loops unrolled."""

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
from gradcheck.calls.source_lines import ENTRANCES
from gradcheck.frameworks.discovery import is_library

T = TypeVar("T")
REMEMBERED = 1 << 12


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


@functools.lru_cache(REMEMBERED)
def _jaxpr_of(function: Callable[..., Any], types: tuple[Any, ...], _x64: bool) -> Any:
    return jax.make_jaxpr(function)(*types)


class Walker(ABC, Generic[T]):
    """Each use brings its own meaning for a value and a primitive."""

    def __init__(self) -> None:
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
        name, params = eqn.primitive.name, eqn.params
        if (called := private.called_by(eqn)) is not None:
            return self.walk(called, inputs)
        if name in private.CUSTOM:
            return self.custom(eqn, inputs)
        if name == "cond":
            return self.walk(params["branches"][self.decide(inputs[0])], inputs[1:])
        if name == "while" and not params["cond_jaxpr"].out_avals[0].shape:
            return self._while(params, inputs)
        if name == "scan" and params["length"]:
            return self._scan(params, inputs)
        return self.apply(eqn, inputs)

    def _while(self, params: dict[str, Any], inputs: list[T]) -> list[T]:
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carried = inputs[second:]
        while self.decide(self.walk(params["cond_jaxpr"], inputs[:first] + carried)[0]):
            carried = self.walk(params["body_jaxpr"], inputs[first:second] + carried)
        return carried

    def _scan(self, params: dict[str, Any], inputs: list[T]) -> list[T]:
        fixed, count = inputs[: params["num_consts"]], params["num_carry"]
        carried = inputs[len(fixed) :][:count]
        order = slice(None, None, -1 if params["reverse"] else 1)
        columns, found = [self.inline(_rows, xs) for xs in inputs[len(fixed) + count :]], []
        for k in range(params["length"])[order]:
            results = self.walk(params["jaxpr"], [*fixed, *carried, *(xs[k] for xs in columns)])
            carried = results[:count]
            found.append(results[count:])
        return carried + [self.inline(_stacked, *ys)[0] for ys in zip(*found[order], strict=True)]


def live_equations(jaxpr: Any) -> list[Any]:
    """The equations that lead to its outputs."""
    needed, kept = {var for var in jaxpr.outvars if not isinstance(var, Literal)}, []
    for eqn in reversed(jaxpr.eqns):
        if not needed.isdisjoint(eqn.outvars):
            needed.update(var for var in eqn.invars if not isinstance(var, Literal))
            kept.append(eqn)
    return kept[::-1]
