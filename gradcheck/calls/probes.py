"""Runs a function away from the user's point, where it may take far longer, or never return."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from gradcheck.calls.engine import Engine
from gradcheck.numerics.layout import Array

Derivatives = tuple[list[Array], list[Array | None]]


class Probes:
    """An engine's runs at moved points and under other cotangents, each of which is bounded.

    JAX compiles a loop or a kernel outside `jit` again at every call, and nothing can end a loop
    that it has compiled. Such a function is compiled once here, with a limit on its iterations.
    """

    def __init__(
        self,
        engine: Engine,
        vectors: Sequence[Array] = (),
        is_faithful: Callable[[Derivatives], bool] | None = None,
    ) -> None:
        """It compiles only if `is_faithful` is given, and accepts what that gives for `vectors`."""
        self.engine, self._vectors, self._is_faithful = engine, vectors, is_faithful

    def values(self, point: Sequence[Array]) -> list[Array]:
        if self._forward is None:
            with self.engine.probing():
                return self.engine.values(point)
        return self.engine.run_with(self._forward, point, [])[0]

    def derivatives(self, point: Sequence[Array], vectors: Sequence[Array]) -> Derivatives:
        if self._differentiate is None:
            with self.engine.probing():
                return self.engine.derivatives(point, vectors)
        return self.engine.run_with(self._differentiate, point, vectors)

    @cached_property
    def _forward(self) -> Callable[..., Any] | None:
        function, sources = self.engine.function, self.engine.sources
        return self._compiled(lambda tensors, _: (function(sources(tensors)), []), [])

    @cached_property
    def _differentiate(self) -> Callable[..., Any] | None:
        return self._compiled(self.engine.differentiate, self._vectors)

    def _compiled(
        self, run: Callable[..., Any], vectors: Sequence[Array]
    ) -> Callable[..., Any] | None:
        """None if it needs no compiling, cannot be traced, or then gives something else."""
        if self._is_faithful is None:
            return None
        engine, made = self.engine, list[Callable[..., Any]]()

        def first_run(*given: Any) -> Any:
            made.append(engine.framework.compiled_once(run, *given))
            return made[0](*given)

        try:
            found = engine.run_with(first_run, engine.point, vectors)
        except engine.kernels.cannot_run:
            return None
        finally:
            engine.restore()
        return made[0] if self._is_faithful(found) else None
