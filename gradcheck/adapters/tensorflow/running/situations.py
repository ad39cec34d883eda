"""Calls a function eagerly as real programs do, beside the plain calls that it must equal."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import tensorflow as tf

from gradcheck.adapters.tensorflow.binding.tape import dense
from gradcheck.adapters.tensorflow.failures import outside_domain
from gradcheck.adapters.tensorflow.running.autodiff import dense_vjp
from gradcheck.calls.call import Call
from gradcheck.calls.engine import Engine, sources_of
from gradcheck.calls.runs import Slot, gradient_slots, or_zeros
from gradcheck.calls.situations import Arrays, NotApplicableError, Situation
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import Array, Layout, widen
from gradcheck.numerics.sampling import random_like
from gradcheck.numerics.scales import Scales
from gradcheck.numerics.vectors import Vector


class Setup:
    """One call, with what all its contexts share."""

    def __init__(self, call: Call, rng: np.random.Generator) -> None:
        self.call, self.rng, self.engine = call, rng, Engine(call)
        self.point, self.cotangents = self.engine.point, random_like(call.outputs, rng)
        self.slots = [Slot(name, "output") for name in call.output_names]
        self.slots += gradient_slots(call.leaves)

    def plain(self, point: Arrays, cotangents: Arrays) -> list[Array]:
        return self.gathered(*self.engine.derivatives(point, cotangents))

    def gathered(self, outputs: Sequence[Any], gradients: Sequence[Any]) -> list[Array]:
        return or_zeros([*outputs, *map(dense, gradients)], [*self.call.outputs, *self.point])

    def sources(self, point: Arrays) -> list[Any]:
        return sources_of(self.call.leaves, self.engine.load(point))

    def like_plain(self, actual: Callable[[], list[Array]]) -> Situation:
        return Situation(self.slots, actual, self.plain, self.point, self.cotangents)

    @cached_property
    def elsewhere(self) -> list[Array]:
        """Another point inside the domain, with every input and weight moved."""
        layout = Layout(("", array.shape, array.dtype) for array in self.point)
        scales = Scales(Vector.of_arrays(layout, self.point))
        for size in limits.PROOF_MOVES:
            moved = scales.x + scales.random(self.rng) * size
            point = [block.shaped(part) for block, part in moved.parts()]
            try:
                if all(np.isfinite(widen(t)).all() for t in self.plain(point, self.cotangents)):
                    return point
            except outside_domain():
                continue
        raise NotApplicableError("no other point nearby has finite values and gradients")

    def other_inputs(self, point: Arrays) -> list[Array]:
        """`point` with the arguments of `elsewhere`, and its own variables."""
        parts = zip(self.call.leaves, point, self.elsewhere, strict=True)
        return [moved if leaf.variable is None else own for leaf, own, moved in parts]


def called_twice(setup: Setup) -> Iterator[Situation]:
    call, count = setup.call, len(setup.cotangents)
    pairs = zip(call.leaves, setup.elsewhere, strict=True)
    moved = [value for leaf, value in pairs if leaf.variable is None]
    # A model of tokens has no float input to move, so its examples change places.
    fixed = {} if moved else call.fixed_arrays
    rolled = {path: tf.roll(t, 1, 0) for path, t in fixed.items() if t.shape.rank}

    def second(tensors: Sequence[Any]) -> list[Any]:
        with call.given.replaced(rolled):
            return call(sources_of(call.leaves, tensors))

    try:
        second(list(map(tf.constant, moved)))
    except outside_domain():  # the order of the integers matters
        rolled.clear()

    def run(together: bool, point: Arrays, cotangents: Arrays) -> list[Array]:
        sources, vectors = setup.sources(point), list(map(tf.constant, cotangents))
        both, like = [*sources, *(others := list(map(tf.constant, moved)))], [*point, *moved]
        if together:
            outputs, found = dense_vjp(lambda _: [*call(sources), *second(others)], both, vectors)
            return or_zeros([*outputs, *found], [*call.outputs * 2, *like])
        first, one = dense_vjp(lambda _: call(sources), both, vectors[:count])
        last, other = dense_vjp(lambda _: second(others), both, vectors[count:])
        sums = map(np.add, or_zeros(one, like), or_zeros(other, like))
        return [*or_zeros([*first, *last], call.outputs * 2), *map(np.asarray, sums)]

    slots = setup.slots[:count] + setup.slots
    slots += gradient_slots([leaf for leaf in call.leaves if leaf.variable is None])
    cotangents = [*setup.cotangents, *random_like(call.outputs, setup.rng)]
    actual = partial(run, True, setup.point, cotangents)
    yield Situation(slots, actual, partial(run, False), setup.point, cotangents)


def after_an_update(setup: Setup) -> Iterator[Situation]:
    """The very same tensors go in again, once the variables have changed."""
    call = setup.call
    if all(leaf.variable is None for leaf in call.leaves):
        return
    parts = zip(call.leaves, setup.point, setup.elsewhere, strict=True)
    point = [own if leaf.variable is None else moved for leaf, own, moved in parts]

    def actual() -> list[Array]:
        sources, vectors = setup.sources(setup.point), list(map(tf.constant, setup.cotangents))
        dense_vjp(call, sources, vectors)
        with call.state.leaving_objects():  # what a layer has cached must meet the new weights
            setup.engine.load(point)
        return setup.gathered(*dense_vjp(call, sources, vectors))

    def expected(point: Arrays, cotangents: Arrays) -> list[Array]:
        with call.given.replaced({path: tf.identity(t) for path, t in call.fixed_arrays.items()}):
            return setup.plain(point, cotangents)

    yield Situation(setup.slots, actual, expected, point, setup.cotangents)


def moved_arguments(setup: Setup) -> tuple[list[Any], dict[str, Any]]:
    """The arguments of `setup.elsewhere`. Its variables are assigned, until the next run."""
    call = setup.call
    call.state.restore()
    pairs = list(zip(call.leaves, setup.elsewhere, strict=True))
    for leaf, value in pairs:
        if leaf.variable is not None:
            call.state.assign(leaf.variable, tf.constant(value))
    return call.arguments({leaf: tf.constant(value) for leaf, value in pairs})


def second_backward(setup: Setup) -> Iterator[Situation]:
    def actual() -> list[Array]:
        sources = setup.sources(setup.point)
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(sources)
            outputs = list(map(tf.identity, setup.call(sources)))
        for cotangents in (random_like(setup.cotangents, setup.rng), setup.cotangents):
            found = tape.gradient(outputs, sources, list(map(tf.constant, cotangents)))
        return setup.gathered(outputs, found)

    yield setup.like_plain(actual)


def sparse_upstream(setup: Setup) -> Iterator[Situation]:
    outputs = setup.call.outputs
    if not any(y.ndim and y.size for y in outputs):
        raise NotApplicableError("no output has rows to gather")
    # Every row, backwards, and the last one twice.
    rows = [
        np.append(len(y) - 1, np.arange(len(y))[::-1]) if y.ndim and y.size else None
        for y in outputs
    ]
    vectors = random_like(
        [y if r is None else y[r] for y, r in zip(outputs, rows, strict=True)], setup.rng
    )
    cotangents = [u if r is None else u[:0:-1].copy() for u, r in zip(vectors, rows, strict=True)]
    for total, cotangent, taken in zip(cotangents, vectors, rows, strict=True):
        if taken is not None:
            total[-1] += cotangent[0]

    def gathering(sources: Sequence[Any]) -> list[Any]:
        pairs = zip(setup.call(sources), rows, strict=True)
        return [y if taken is None else tf.gather(y, taken) for y, taken in pairs]

    def actual() -> list[Array]:
        found = dense_vjp(gathering, setup.sources(setup.point), list(map(tf.constant, vectors)))[1]
        return or_zeros(found, setup.point)

    def expected(point: Arrays, cotangents: Arrays) -> list[Array]:
        return setup.plain(point, cotangents)[len(outputs) :]

    yield Situation(setup.slots[len(outputs) :], actual, expected, setup.point, cotangents)


def unused_output(setup: Setup) -> Iterator[Situation]:
    call, count = setup.call, len(setup.cotangents)
    if count < 2:
        raise NotApplicableError("there is only one float output")

    def actual(used: int) -> list[Array]:
        sources, cotangent = setup.sources(setup.point), tf.constant(setup.cotangents[used])
        return or_zeros(dense_vjp(lambda s: [call(s)[used]], sources, [cotangent])[1], setup.point)

    def expected(used: int, point: Arrays, cotangents: Arrays) -> list[Array]:
        """Zeros might be mishandled too, so the others get faint upstreams of either sign."""
        sides = []
        for faint in (limits.SMALL_COTANGENT, -limits.SMALL_COTANGENT):
            vectors = [
                np.asarray(u * (1 if k == used else faint), u.dtype)
                for k, u in enumerate(cotangents)
            ]
            sides.append(setup.plain(point, vectors)[count:])
        return [np.asarray(a / 2 + b / 2, a.dtype) for a, b in zip(*sides, strict=True)]

    for used in range(count):
        runs = partial(actual, used), partial(expected, used)
        yield Situation(setup.slots[count:], *runs, setup.point, setup.cotangents)


def no_tape(setup: Setup) -> Iterator[Situation]:
    count = len(setup.cotangents)

    def taped(point: Arrays, cotangents: Arrays) -> list[Array]:
        return setup.plain(point, cotangents)[:count]

    actual = partial(setup.engine.values, setup.point)
    yield Situation(setup.slots[:count], actual, taped, setup.point, setup.cotangents)
