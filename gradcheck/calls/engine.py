"""Runs a bound function and its derivative, eagerly or compiled, on NumPy arrays."""

from __future__ import annotations

import itertools
import re
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np

from gradcheck import clock, watchdog
from gradcheck.calls.call import BoundFunction
from gradcheck.calls.defects import Defect, UnsupportedError
from gradcheck.errors import first_line
from gradcheck.frameworks.discovery import is_library
from gradcheck.frameworks.engine import Differentiate, Keep, Leaf, Pass
from gradcheck.frameworks.protocol import Failure
from gradcheck.numerics.layout import Array
from gradcheck.numerics.sampling import random_like
from gradcheck.program.program import Recording, RuleCall

_SHAPE = re.compile(r"shape|dimension|broadcast|size.incompatible|\brank\b", re.IGNORECASE)
_DTYPE = re.compile(r"dtype(?!=variant)|expected to be a \w+ tensor|has type \w+", re.IGNORECASE)


def sources_of(leaves: Sequence[Leaf], tensors: Sequence[Any]) -> list[Any]:
    """Variables in their places, unless `tensors` has an item for every leaf."""
    if len(tensors) == len(leaves):
        return list(tensors)
    rest = iter(tensors)
    return [next(rest) if leaf.variable is None else leaf.variable for leaf in leaves]


def passed_user_code(error: BaseException) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return not all(is_library(frame.f_globals.get("__name__")) for frame, _ in frames)


class Engine:
    """One derivative of one function. Every run starts from the same saved state.

    A compiled backend is traced once, at its first run.
    """

    def __init__(
        self, function: BoundFunction, backend: str = "eager", mode: str = "reverse"
    ) -> None:
        self.function, self.backend, self.mode = function, backend, mode
        self.framework = function.root.framework
        self.kernels = self.framework.kernels
        self.wanted: list[int] | None = None
        self._is_probing = False
        self._filler: float | None = None
        self._timers = defaultdict[str, watchdog.RunTimer](watchdog.RunTimer)  # by kind of run
        self._compiled: Callable[..., Any] | None = None

    @property
    def leaves(self) -> list[Leaf]:
        return self.function.leaves

    @property
    def outputs(self) -> list[tuple[str, Array]]:
        return list(zip(self.function.output_names, self.function.outputs, strict=True))

    @property
    def point(self) -> list[Array]:
        return [leaf.value for leaf in self.leaves]

    @property
    def order(self) -> int:
        return self.function.order

    @property
    def label(self) -> str:
        """Its mode over those of the derivatives below, such as "forward over reverse"."""
        return " over ".join((self.mode, *self.function.modes))

    def sources(self, tensors: Sequence[Any]) -> list[Any]:
        return sources_of(self.leaves, tensors)

    def eager(self) -> Engine:
        """The same function, run eagerly and in reverse mode."""
        return Engine(self.function)

    def restore(self) -> None:
        self.function.root.state.restore()

    def load(self, point: Sequence[Array]) -> list[Any]:
        """Restores state, assigns the variables among the leaves, and returns the other leaves."""
        call, tensors = self.function.root, []
        clock.tick()
        call.count_evaluation()
        self.restore()
        for leaf, value in zip(self.leaves, point, strict=True):
            if leaf.variable is None or self.framework.passes_weights:
                tensors.append(self.framework.source(value, leaf.like))
            elif value is not leaf.value:
                call.state.assign(leaf.variable, self.kernels.tensor(value))
        return tensors

    @contextmanager
    def _run(self, point: Sequence[Array], kind: str) -> Iterator[list[Any]]:
        tensors, timer = self.load(point), self._timers[kind]
        state, filler = self.function.root.state, self._filler
        filling = nullcontext() if filler is None else state.filling(filler)
        timing = timer.running(self._is_probing)
        with self._holding_draws(), self.framework.running(), filling, timing:
            yield tensors

    @contextmanager
    def filling(self, filler: float) -> Iterator[None]:
        """The runs inside find this number in the memory that they allocate."""
        self._filler = filler
        try:
            yield
        finally:
            self._filler = None

    @contextmanager
    def probing(self) -> Iterator[None]:
        """The runs inside are away from the user's point, and are ended if they take far longer."""
        before, self._is_probing = self._is_probing, True
        try:
            yield
        finally:
            self._is_probing = before

    def _numbers(self, tensors: list[Any]) -> list[Any]:
        """In place, so that each tensor is let go as soon as it has been copied."""
        for position, tensor in enumerate(tensors):
            tensors[position] = None if tensor is None else self.framework.numbers(tensor)
        return tensors

    def _vectors(self, vectors: Sequence[Array]) -> list[Any]:
        """Tensors of their own, as a backward pass may write over them."""
        return list(map(self.framework.tensor, vectors))

    def _holding_draws(self) -> AbstractContextManager[None]:
        return self.function.root.holding_draws()

    def values(self, point: Sequence[Array]) -> list[Array]:
        """The outputs at a point. A compiled backend has them only together with the derivative."""
        if self.backend != "eager":
            like = self.function.outputs if self.mode == "reverse" else self.point
            return self.derivatives(point, [np.ones_like(a) for a in like])[0]
        with self._run(point, "values") as tensors:
            return self._numbers(list(self.function(self.sources(tensors))))

    def derivatives(
        self, point: Sequence[Array], vectors: Sequence[Array]
    ) -> tuple[list[Array], list[Array | None]]:
        """The outputs, and the VJP of `vectors`, or in forward mode their JVP.

        The forward pass runs each time, as a backward pass may use up what it left behind.
        """
        return self.run_with(lambda *given: self.runner(*given)(*given), point, vectors)

    def run_with(
        self, run: Differentiate, point: Sequence[Array], vectors: Sequence[Array]
    ) -> tuple[list[Array], list[Array | None]]:
        """The same, with another function in the place of `differentiate`."""
        cotangents = self._vectors(vectors)
        with self._run(point, "derivatives" if vectors else "values") as tensors:
            outputs, found = run(tensors, cotangents)
            outputs, found = list(outputs), list(found)
            return self._numbers(outputs), self._numbers(found)

    def record(self, point: Sequence[Array], vectors: Sequence[Array], keep: Keep) -> Recording:
        """The same run, as a program."""
        with self._run(point, "recording") as tensors:
            return self.framework.record(self, tensors, self._vectors(vectors), keep)

    def hidden_rules(self) -> list[RuleCall]:
        """As the framework gives them, at the user's point."""
        with self._run(self.point, "hidden rules") as tensors:
            return self.framework.hidden_rules(self, tensors)

    def runner(self, tensors: list[Any], vectors: list[Any]) -> Callable[..., Any]:
        if self.backend != "eager" and self._compiled is None:
            self._compiled = self.framework.compiled(self, tensors, vectors)
        return self._compiled or self.differentiate

    def differentiate(self, tensors: list[Any], vectors: list[Any]) -> Pass:
        sources = self.sources(tensors)
        if self.mode == "forward":
            return self.framework.jvp(self.function, sources, vectors)
        outputs, found = self.framework.vjp(
            self.function, sources, vectors, self.backend, self.wanted
        )
        return outputs, list(map(self.framework.dense, found))

    def defects(self, error: Exception, vectors: Sequence[Array]) -> dict[int, Defect]:
        """Why `derivatives` raised: tries the eager backward pass to each leaf alone.

        Raises `UnsupportedError` if the exception is no fault of the gradient.
        """
        compiled, failure = self.backend != "eager", self.framework.failure_of(error)
        uncompilable = compiled and Failure.NO_KERNEL in failure
        if uncompilable or self.mode == "forward" or self.function.order:
            raise UnsupportedError(first_line(error)) from error
        alone, found = self.eager(), {}
        for position in range(len(self.leaves)):
            alone.wanted = [position]
            try:
                alone.derivatives(self.point, vectors)
            except self.kernels.cannot_run() as own:
                found[position] = self._defect(own)
        if not found and compiled and Failure.WRONG_SHAPE in failure:
            found[0] = Defect("shape", first_line(error))
        if not found:
            raise UnsupportedError(first_line(error)) from error
        return found

    def _defect(self, error: Exception) -> Defect:
        text, failure = first_line(error), self.framework.failure_of(error)
        if Failure.NO_RULE in failure:
            return Defect("missing", text)
        if Failure.NO_KERNEL in failure:
            raise UnsupportedError(text) from error
        cause = "dtype" if _DTYPE.search(text) else "shape" if _SHAPE.search(text) else "error"
        library = not passed_user_code(error)
        return Defect(cause, f"the backward pass raises {text}", raised_by_library=library)


class Derivative(BoundFunction):
    """A function's derivative as a function of its own, for checks of the next order.

    The cotangent, or the tangent, is one more input, so terms in it are checked too. `kinks` flags
    the entries of each input that have no derivative, which counts as zero there.
    """

    def __init__(
        self,
        function: BoundFunction,
        mode: str,
        backend: str,
        seed: int,
        kinks: Sequence[Array] = (),
    ) -> None:
        self.inner, self.mode, self._backend, self._kinks = function, mode, backend, kinks
        self.root, self.modes = function.root, (mode, *function.modes)
        rng = np.random.default_rng([seed, 1 + self.order])
        point, names = [v.value for v in function.leaves], [v.name for v in function.leaves]
        if mode == "reverse":
            # If every entry lies on a kink, none is zeroed: the cotangent's part can be checked.
            self._kinks = () if all(map(np.all, kinks)) else kinks
            vectors = zip(function.output_names, random_like(function.outputs, rng), strict=True)
            self.output_names = [f"gradient({name})" for name in names]
        else:
            flagged = itertools.zip_longest(random_like(point, rng), kinks, fillvalue=False)
            tangents = [np.where(on, np.zeros_like(t), t) for t, on in flagged]
            vectors = zip(names, tangents, strict=True)
            self.output_names = [f"tangent({name})" for name in function.output_names]
        role = "upstream" if mode == "reverse" else "tangent" + "'" * (self.order - 1)
        self.leaves = function.leaves + [Leaf(f"{role}({n})", v, None, role) for n, v in vectors]
        self.outputs = [
            np.zeros_like(a) for a in (point if mode == "reverse" else function.outputs)
        ]

    def __call__(self, sources: Sequence[Any]) -> list[Any]:
        own, vectors = sources[: len(self.inner.leaves)], sources[len(self.inner.leaves) :]
        framework = self.root.framework
        if self.mode == "forward":
            found = framework.jvp(self.inner, own, self._off_kinks(vectors))[1]
        else:
            found = framework.vjp(self.inner, own, vectors, self._backend, inner=True)[1]
            found = self._off_kinks(found)
        pairs = zip(found, self.outputs, strict=True)
        return [framework.tensor(np.zeros_like(like)) if g is None else g for g, like in pairs]

    def _off_kinks(self, tensors: Sequence[Any]) -> list[Any]:
        return [
            t if t is None or not np.any(on) else self.root.framework.where(on, 0, t)
            for t, on in itertools.zip_longest(tensors, self._kinks)
        ]
