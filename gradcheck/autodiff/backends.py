"""Runs a program and its derivative eagerly, in a graph, or under XLA."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import tensorflow as tf

from gradcheck import clock
from gradcheck.autodiff.call import Call, Leaf, Program
from gradcheck.autodiff.devices import unoptimised
from gradcheck.autodiff.nests import to_numpy
from gradcheck.autodiff.private import eager_tensor, identity, with_autograph
from gradcheck.autodiff.rerun import Pull, recorded_pull
from gradcheck.autodiff.state import assign, copies_of
from gradcheck.autodiff.tape import AbstractGradientTape
from gradcheck.numerics.directions import signed_weights
from gradcheck.numerics.layout import Array

Taped = tuple[list[Any], Pull]  # outputs, and the backward pass from them


def dense(gradient: Any) -> Any:
    return tf.convert_to_tensor(gradient) if isinstance(gradient, tf.IndexedSlices) else gradient


def vjp(
    program: Callable[[Sequence[Any]], list[Any]],
    sources: Sequence[Any],
    upstream: Sequence[Any],
    use_tape: bool = True,
    wanted: Sequence[int] | None = None,
) -> tuple[list[Any], list[Any]]:
    """Outputs, and the gradient to each source: None where there is none, or it is not wanted."""
    outputs, pull = taped(program, sources, AbstractGradientTape(use_tape), wanted)
    return outputs, pull(upstream)


def taped(
    program: Callable[[Sequence[Any]], list[Any]],
    sources: Sequence[Any],
    tape: AbstractGradientTape,
    wanted: Sequence[int] | None = None,
) -> Taped:
    """The forward half of `vjp`, and a function that runs the backward half."""
    positions = range(len(sources)) if wanted is None else wanted
    with tape:
        tape.watch(list(sources))
        # A target that is also a source, or is listed twice, needs a tensor of its own.
        outputs = [identity(output) for output in program(sources)]

    def pull(upstream: Sequence[Any]) -> list[Any]:
        chosen = [sources[k] for k in positions]
        found = tape.gradient(outputs, chosen, upstream) if chosen else []
        gradients = dict(zip(positions, found, strict=True))
        return [dense(gradients.get(k)) for k in range(len(sources))]

    return outputs, pull


def jvp(
    program: Program, sources: Sequence[Any], tangents: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    with tf.autodiff.ForwardAccumulator(list(sources), list(tangents)) as accumulator:
        outputs = program(sources)
    return outputs, [dense(accumulator.jvp(output)) for output in outputs]


def sources_of(leaves: Sequence[Leaf], tensors: Sequence[Any]) -> list[Any]:
    """Variables in their places, and `tensors` in those of the other leaves."""
    rest = iter(tensors)
    return [next(rest) if leaf.variable is None else leaf.variable for leaf in leaves]


def random_like(arrays: Sequence[Array], rng: np.random.Generator) -> list[Array]:
    """Values of both signs, exact in every float type."""

    def one(array: Array) -> Array:
        real, imaginary = signed_weights(rng, 2 * array.size, 7).reshape(2, *array.shape)
        return np.asarray(real + 1j * imaginary if array.dtype.kind == "c" else real, array.dtype)

    return [one(array) for array in arrays]


class Engine:
    """Evaluates a program from restored state. A compiled backend is traced once."""

    def __init__(self, program: Program, backend: str = "eager", mode: str = "reverse") -> None:
        self.program, self.backend, self.mode = program, backend, mode
        self.wanted: list[int] | None = None
        self.kept: KeptTape | None = None
        self.optimised = True  # whether graphs go through TensorFlow's optimiser
        self._compiled: Callable[..., Any] | None = None
        like = program.outputs if mode == "reverse" else self.point
        self._idle_seeds = [] if backend == "eager" else [np.ones_like(a) for a in like]

    @property
    def point(self) -> list[Array]:
        return [leaf.value for leaf in self.program.leaves]

    def load(self, point: Sequence[Array]) -> list[Any]:
        """Restores state, assigns the variables among the leaves, and returns the other leaves."""
        call, tensors = self.program.root, []
        clock.tick()
        call.evaluations += 1
        call.state.restore()
        for leaf, value in zip(self.program.leaves, point, strict=True):
            if leaf.variable is None:
                tensors.append(eager_tensor(value))
            elif value is not leaf.value:
                for copy in copies_of(leaf.variable):
                    assign(copy, eager_tensor(value))
        return tensors

    def values(self, point: Sequence[Array]) -> list[Array]:
        if self.backend != "eager":
            return self.derivatives(point, self._idle_seeds)[0]
        sources = sources_of(self.program.leaves, self.load(point))
        with self._optimiser():
            return [to_numpy(output) for output in self.program(sources)]

    def _optimiser(self) -> AbstractContextManager[None]:
        return nullcontext() if self.optimised else unoptimised()

    def derivatives(
        self, point: Sequence[Array], seeds: Sequence[Array]
    ) -> tuple[list[Array], list[Array | None]]:
        """Outputs, and gradients for upstream `seeds` (in forward mode: tangents for tangents).

        As a rule the forward pass runs each time: a backward pass may use up what it left behind.
        """
        upstream = list(map(eager_tensor, seeds))
        with self._optimiser():
            if self.kept and all(map(operator.is_, point, self.point)):
                outputs, found = self.kept.pull(upstream)
            elif self.backend == "eager":
                outputs, found = self.differentiate(self.load(point), upstream)
            else:
                inputs = self.load(point), upstream
                self._compiled = self._compiled or self._compile(*inputs)
                outputs, found = self._compiled(*inputs)
        return [to_numpy(y) for y in outputs], [g if g is None else to_numpy(g) for g in found]

    def differentiate(self, tensors: list[Any], seeds: list[Any]) -> tuple[list[Any], list[Any]]:
        sources = sources_of(self.program.leaves, tensors)
        if self.mode == "forward":
            return jvp(self.program, sources, seeds)
        return vjp(self.program, sources, seeds, self.backend != "graph", self.wanted)

    def _compile(self, tensors: list[Any], seeds: list[Any]) -> Any:
        return trace(self.program.root, self.differentiate, [tensors, seeds], self.backend == "xla")


class KeptTape:
    """One forward pass that serves all pulls at the user's point."""

    def __init__(self, engine: Engine, forward: Taped | None, record: bool) -> None:
        """`forward` is that pass, if it has run. With `record`, the first pull is recorded too."""
        self._engine, self._forward, self._record = engine, forward, record

    def pull(self, upstream: list[Any]) -> tuple[list[Any], list[Any]]:
        clock.tick()
        if self._forward is None:
            program = self._engine.program
            sources = sources_of(program.leaves, self._engine.load(self._engine.point))
            self._forward = taped(program, sources, AbstractGradientTape(persistent=True))
        outputs, pull = self._forward
        if not self._record:
            return outputs, pull(upstream)
        gradients, again = recorded_pull(pull, upstream)
        self._forward, self._record = (outputs, again), False
        return outputs, gradients


def trace(call: Call, body: Callable[..., Any], inputs: list[Any], jit: bool = False) -> Any:
    """A concrete function. AutoGraph is slow, so it is used only if the user's code needs it."""

    def attempt() -> Any:
        function = tf.function(lambda *a: body(*a), autograph=False, jit_compile=jit or None)
        return function.get_concrete_function(*inputs)

    try:
        return attempt()
    except (TypeError, NotImplementedError):  # a symbolic tensor met `if`, `len`, `range` or so
        original = call.fn
        call.fn = with_autograph(original)
        try:
            return attempt()
        finally:
            call.fn = original


class Derivative:
    """A program's derivative as a program of its own, for checks of the next order.

    The upstream gradient (or tangent) is one more input, so terms in it are checked too.
    `kinks` flags the entries of each input that have no derivative: it counts as zero there.
    """

    def __init__(
        self, program: Program, mode: str, backend: str, seed: int, kinks: Sequence[Array] = ()
    ) -> None:
        self.inner, self.mode, self._backend, self._kinks = program, mode, backend, kinks
        self.root, self.order = program.root, getattr(program, "order", 0) + 1
        rng = np.random.default_rng([seed, 1 + self.order])
        point, names = [v.value for v in program.leaves], [v.name for v in program.leaves]
        if mode == "reverse":
            seeds = zip(program.output_names, random_like(program.outputs, rng), strict=True)
            self.output_names = [f"gradient({name})" for name in names]
        else:
            tangents = [np.asarray(t) for t in self._off_kinks(random_like(point, rng))]
            seeds = zip(names, tangents, strict=True)
            self.output_names = [f"tangent({name})" for name in program.output_names]
        role = "upstream" if mode == "reverse" else "tangent" + "'" * (self.order - 1)
        self.leaves = program.leaves + [Leaf(f"{role}({n})", v, None, role) for n, v in seeds]
        self.outputs = [np.zeros_like(a) for a in (point if mode == "reverse" else program.outputs)]

    def __call__(self, sources: Sequence[Any]) -> list[Any]:
        own, seeds = sources[: len(self.inner.leaves)], sources[len(self.inner.leaves) :]
        if self.mode == "forward":
            found = jvp(self.inner, own, self._off_kinks(seeds))[1]
        else:
            use_tape = self._backend != "graph" or tf.executing_eagerly()
            found = self._off_kinks(vjp(self.inner, own, seeds, use_tape)[1])
        pairs = zip(found, self.outputs, strict=True)
        return [tf.zeros(like.shape, like.dtype) if g is None else g for g, like in pairs]

    def _off_kinks(self, tensors: Sequence[Any]) -> list[Any]:
        return [
            t if t is None or not np.any(on) else tf.where(on, tf.zeros_like(t), t)
            for t, on in itertools.zip_longest(tensors, self._kinks)
        ]
