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

    Nothing can end a compiled loop, and JAX compiles a loop or a kernel outside `jit` again at
    every call. A function with such parts runs in the form that its framework has `for_probes`.
    """

    def __init__(
        self,
        engine: Engine,
        vectors: Sequence[Array] = (),
        is_faithful: Callable[[Derivatives], bool] | None = None,
    ) -> None:
        """That form is used only if `is_faithful` accepts what it gives at the user's point."""
        self.engine, self._vectors, self._is_faithful = engine, vectors, is_faithful

    def values(self, point: Sequence[Array]) -> list[Array]:
        run = self._forward
        with self.engine.probing():
            return self.engine.run_with(run, point, [])[0] if run else self.engine.values(point)

    def derivatives(self, point: Sequence[Array], vectors: Sequence[Array]) -> Derivatives:
        run = self._differentiate
        with self.engine.probing():
            if run is None:
                return self.engine.derivatives(point, vectors)
            return self.engine.run_with(run, point, vectors)

    @cached_property
    def _forward(self) -> Callable[..., Any] | None:
        function, sources = self.engine.function, self.engine.sources
        return self._bounded(lambda tensors, _: (function(sources(tensors)), []), [])

    @cached_property
    def _differentiate(self) -> Callable[..., Any] | None:
        return self._bounded(lambda *given: self.engine.runner(*given)(*given), self._vectors)

    def _bounded(
        self, run: Callable[..., Any], vectors: Sequence[Array]
    ) -> Callable[..., Any] | None:
        """None if it needs no such form, cannot have one, or then gives something else."""
        if self._is_faithful is None:
            return None
        engine, made = self.engine, list[Callable[..., Any]]()

        def first_run(*given: Any) -> Any:
            made.append(engine.framework.for_probes(run, *given))
            return made[0](*given)

        try:
            found = engine.run_with(first_run, engine.point, vectors)
        except engine.kernels.cannot_run():
            return None
        finally:
            engine.restore()
        return made[0] if self._is_faithful(found) else None
