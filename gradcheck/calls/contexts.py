"""The situations that every framework has. Each adapter lists them, with its own, by context."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from gradcheck.calls.runs import gradient_slots, or_zeros, state_variables
from gradcheck.calls.situations import (
    Arrays,
    NotApplicableError,
    OfSources,
    Setup,
    Situation,
    Variant,
)
from gradcheck.frameworks.engine import Function, Pass
from gradcheck.frameworks.nests import to_numpy
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import Array, peak, widen
from gradcheck.numerics.sampling import random_like
from gradcheck.text import listing

Around = Callable[[Any], AbstractContextManager[Any]]


def called_twice(setup: Setup) -> Iterator[Situation]:
    """On other inputs the second time, before one backward pass."""
    call, count, framework = setup.call, len(setup.cotangents), setup.call.framework
    moved = {v: x for v, x in zip(call.leaves, setup.elsewhere, strict=True) if v.variable is None}
    # A model of tokens has no float input to move, so its examples change places.
    fixed = {} if moved else {path: t for path, t in call.fixed_arrays.items() if len(t.shape)}
    rolled = {path: framework.tensor(np.roll(to_numpy(t), 1, 0), t) for path, t in fixed.items()}

    def first(both: Sequence[Any]) -> list[Any]:
        return call(both[: len(call.leaves)])

    def second(both: Sequence[Any]) -> list[Any]:
        with call.given.replaced(rolled):
            return call(setup.with_inputs(both, both[len(call.leaves) :]))

    def differentiate(together: bool, sources: list[Any], vectors: list[Any]) -> Pass:
        both = [*sources, *(framework.source(x, leaf.like) for leaf, x in moved.items())]
        if together:
            return setup.vjp(lambda own: [*first(own), *second(own)], both, vectors)
        one = setup.vjp(first, both, vectors[:count])
        other = setup.vjp(second, both, vectors[count:])
        pairs = zip(one[1], other[1], strict=True)
        return one[0] + other[0], [b if a is None else a if b is None else a + b for a, b in pairs]

    def run(together: bool, point: Arrays, cotangents: Arrays) -> list[Array]:
        outputs, found = setup.run(partial(differentiate, together), point, cotangents)
        return [*outputs, *or_zeros(found, [*point, *moved.values()])]

    try:
        if rolled:
            setup.run(lambda sources, _: (second(sources), []), setup.point, [])
    except framework.kernels.outside_domain():  # the order of the integers matters
        rolled.clear()
    slots = setup.value_slots + setup.slots + gradient_slots(list(moved))
    cotangents = [*setup.cotangents, *random_like(call.outputs, setup.rng)]
    actual = partial(run, True, setup.point, cotangents)
    yield Situation(slots, actual, partial(run, False), setup.point, cotangents)


def after_an_update(setup: Setup, updating: Around = nullcontext) -> Iterator[Situation]:
    """The very same tensors go in again, once the variables have changed."""
    call, kept = setup.call, list[Any]()
    if all(leaf.variable is None for leaf in call.leaves):
        return
    parts = zip(call.leaves, setup.point, setup.elsewhere, strict=True)
    point = [own if leaf.variable is None else moved for leaf, own, moved in parts]

    def differentiate(sources: list[Any], vectors: list[Any]) -> Pass:
        kept[:] = kept or sources
        return setup.vjp(call, kept, vectors)

    def actual() -> list[Array]:
        setup.run(differentiate, setup.point, setup.cotangents)
        # What a layer has cached must meet the new weights.
        with call.state.leaving_objects(), updating(call):
            return setup.gathered(*setup.run(differentiate, point, setup.cotangents))

    def expected(point: Arrays, cotangents: Arrays) -> list[Array]:
        renewed = {path: call.framework.renewed(t) for path, t in call.fixed_arrays.items()}
        with call.given.replaced(renewed):
            return setup.plain(point, cotangents)

    yield Situation(setup.slots, actual, expected, point, setup.cotangents)


def second_backward(
    setup: Setup, pulling: Callable[[Function, list[Any], list[list[Any]]], Pass]
) -> Iterator[Situation]:
    """`pulling` makes one forward pass, and a backward pass for each list of cotangents."""
    earlier = random_like(setup.cotangents, setup.rng)

    def differentiate(sources: list[Any], vectors: list[Any]) -> Pass:
        tensors = list(map(setup.call.framework.tensor, earlier))
        return pulling(setup.call, sources, [tensors, vectors])

    yield setup.like_plain(differentiate)


def unused_output(setup: Setup) -> Iterator[Situation]:
    call, count = setup.call, len(setup.cotangents)
    if count < 2:
        raise NotApplicableError("there is only one float output")

    @cache
    def actual(used: int) -> list[Array]:
        differentiate = partial(setup.vjp, lambda sources: [call(sources)[used]])
        found = setup.run(differentiate, setup.point, [setup.cotangents[used]])[1]
        return or_zeros(found, setup.point)

    def others_times(factor: float, used: int, point: Arrays, cotangents: Arrays) -> list[Array]:
        scaled = (u * (1 if k == used else factor) for k, u in enumerate(cotangents))
        vectors = [np.asarray(u, like.dtype) for u, like in zip(scaled, cotangents, strict=True)]
        return setup.plain_gradients(point, vectors)

    def others_faint(*given: Any) -> list[Array]:
        """Zeros might be mishandled too, so the others get faint upstreams of either sign."""
        sides = (others_times(sign * limits.SMALL_COTANGENT, *given) for sign in (1, -1))
        return [np.asarray(a / 2 + b / 2, a.dtype) for a, b in zip(*sides, strict=True)]

    usual = setup.plain_gradients(setup.point, setup.cotangents)
    faint = limits.SMALL_COTANGENT * max(peak(widen(gradient)) for gradient in usual)
    for used, name in enumerate(call.output_names):
        runs = partial(actual, used), partial(others_times, 0, used)
        how = f"only '{name}' is used"
        zeros = Situation(setup.slots[count:], *runs, setup.point, setup.cotangents, how)
        yield zeros
        yield replace(
            zeros, expected=partial(others_faint, used), is_contrived=True, cancelled=faint
        )


def no_tape(
    setup: Setup, untaped: Callable[[], AbstractContextManager[Any]] = nullcontext
) -> Iterator[Situation]:
    def forward(sources: list[Any], _: list[Any]) -> Pass:
        with untaped(), setup.unless_refused("it runs only where it can be differentiated"):
            return setup.call(sources), []

    def actual() -> list[Array]:
        return setup.run(forward, setup.point, [])[0]

    def taped(point: Arrays, cotangents: Arrays) -> list[Array]:
        return setup.plain(point, cotangents)[: len(setup.value_slots)]

    yield Situation(setup.value_slots, actual, taped, setup.point, setup.cotangents)


def frozen_inputs(setup: Setup, freezing: Around = nullcontext) -> Iterator[Situation]:
    """Some inputs or weights need no gradient, as under LoRA. The others must keep theirs."""
    call, count = setup.call, len(setup.value_slots)
    if len(call.leaves) < 2:
        raise NotApplicableError("there is only one input")

    def situation(frozen: frozenset[int]) -> Situation:
        live = [k for k in range(len(call.leaves)) if k not in frozen]
        kept = [*range(count), *(count + k for k in live)]
        how = listing([f"'{call.leaves[k].name}'" for k in sorted(frozen)]) + " frozen"

        def differentiate(sources: list[Any], vectors: list[Any]) -> Pass:
            def forward(moving: Sequence[Any]) -> list[Any]:
                given = dict(zip(live, moving, strict=True))
                with setup.unless_refused(f"the forward pass raises with {how}"):
                    return call([given.get(k, source) for k, source in enumerate(sources)])

            with freezing([sources[k] for k in frozen]):
                return setup.vjp(forward, [sources[k] for k in live], vectors)

        def actual() -> list[Array]:
            outputs, found = setup.run(differentiate, setup.point, setup.cotangents)
            return [*outputs, *or_zeros(found, [setup.point[k] for k in live])]

        def expected(point: Arrays, cotangents: Arrays) -> list[Array]:
            whole = setup.plain(point, cotangents)
            return [whole[k] for k in kept]

        slots = [setup.slots[k] for k in kept]
        return Situation(slots, actual, expected, setup.point, setup.cotangents, f"with {how}")

    yield from map(situation, _frozen_sets(len(call.leaves)))


def _frozen_sets(count: int) -> list[frozenset[int]]:
    """Each leaf in turn, and all but each.

    A model has too many for that. Its leaves are split by each bit of their positions, so that for
    any two of them there is still a run in which the one is frozen and the other is not.
    """
    every = frozenset(range(count))
    sets = [frozenset([k]) for k in range(count)]
    if count > limits.MODEL_TENSORS:
        bits = range((count - 1).bit_length())
        sets = [sets[0], *(frozenset(k for k in every if k >> bit & 1) for bit in bits)]
    return list(dict.fromkeys([*sets, *(every - each for each in sets)]))


def jacobian_rows(
    setup: Setup, name: str, pull_rows: Callable[[Function, list[Any], list[Any]], list[Any]]
) -> Iterator[Situation]:
    """`pull_rows` takes two stacked cotangents for each output, in one vectorized pass."""
    count, (cotangents, stacked) = len(setup.cotangents), _two_cotangents(setup)

    def differentiate(sources: list[Any], vectors: list[Any]) -> Pass:
        with setup.unless_refused(f"{name} cannot run it"):
            return [], pull_rows(Variant(setup.call, setup.call), sources, vectors)

    def actual() -> list[Array]:
        found = setup.run(differentiate, setup.point, stacked)[1]
        return or_zeros(
            [g if g is None else g[k] for k in (0, 1) for g in found], [*setup.point] * 2
        )

    def expected(point: Arrays, cotangents: Arrays) -> list[Array]:
        halves = cotangents[:count], cotangents[count:]
        return [gradient for half in halves for gradient in setup.plain_gradients(point, half)]

    slots = setup.slots[count:] * 2
    yield Situation(slots, actual, expected, setup.point, cotangents, f"under {name}")


def mapped_examples(
    setup: Setup, name: str, vmap: Callable[[OfSources, list[Any]], Sequence[Any]]
) -> Iterator[Situation]:
    """Over two examples, each of which is a whole set of arguments."""
    call, count = setup.call, len(setup.cotangents)
    is_input = [leaf.variable is None for leaf in call.leaves]
    cotangents, stacked = _two_cotangents(setup)
    setup.engine.values(setup.point)
    if any(map(call.state.has_changed, state_variables(call).values())):
        raise NotApplicableError(f"{name} has no order for its updates of state")

    def mapped(sources: Sequence[Any]) -> list[Any]:
        inputs = [source for source, apart in zip(sources, is_input, strict=True) if apart]
        return list(vmap(lambda own: call(setup.with_inputs(sources, own)), inputs))

    def differentiate(sources: list[Any], vectors: list[Any]) -> Pass:
        with setup.unless_refused(f"{name} cannot run it"):
            return setup.vjp(mapped, sources, vectors)

    def actual() -> list[Array]:
        parts = zip(setup.point, setup.other_inputs(setup.point), is_input, strict=True)
        point = [np.stack([a, b]) if apart else a for a, b, apart in parts]
        outputs, found = setup.run(differentiate, point, stacked)
        return [*outputs, *or_zeros(found, point)]

    def expected(point: Arrays, cotangents: Arrays) -> list[Array]:
        one = setup.plain(point, cotangents[:count])
        other = setup.plain(setup.other_inputs(point), cotangents[count:])
        parts = zip(one, other, [True] * count + is_input, strict=True)
        return [np.stack([a, b]) if apart else np.asarray(a + b) for a, b, apart in parts]

    yield Situation(setup.slots, actual, expected, setup.point, cotangents, f"under {name}")


def _two_cotangents(setup: Setup) -> tuple[list[Array], list[Array]]:
    """For each output: one list after the other, and the pairs stacked."""
    others = random_like(setup.call.outputs, setup.rng)
    stacked = [np.stack(pair) for pair in zip(setup.cotangents, others, strict=True)]
    return [*setup.cotangents, *others], stacked
