"""A way in which real programs call a function, beside the plain calls that it must equal."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gradcheck.calls.call import BoundFunction, Call
from gradcheck.calls.engine import Engine
from gradcheck.calls.runs import Slot, gradient_slots, or_zeros
from gradcheck.errors import first_line
from gradcheck.frameworks.engine import Differentiate, Pass
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.compare import Slack
from gradcheck.numerics.layout import Array, Layout, widen
from gradcheck.numerics.sampling import random_like
from gradcheck.numerics.scales import Scales
from gradcheck.numerics.vectors import Vector

Arrays = Sequence[Array]
OfSources = Callable[[Sequence[Any]], list[Any]]


class NotApplicableError(Exception):
    """Its text says why a context cannot be run on this function."""


class OverwrittenError(Exception):
    """The backward pass of a situation has changed the upstream gradient that it was handed."""


@dataclass
class Situation:
    """`actual()` must give what `expected(point, cotangents)` does: a tensor for each slot."""

    slots: list[Slot]
    actual: Callable[[], list[Array]]
    expected: Callable[[Arrays, Arrays], list[Array]]
    point: Arrays
    cotangents: Arrays
    how: str = ""  # for a message, where a context has several situations
    # It has values of its own, such as equal rows. So it may lie outside the domain, or be all
    # rounding, and counts only if it fails.
    is_contrived: bool = False
    cancelled: float = 0.0  # the size of terms that cancel in `expected`, but for their rounding


class Variant(BoundFunction):
    """Any function that is made of a call, in the form that a framework differentiates."""

    def __init__(self, call: Call, function: OfSources) -> None:
        self.root, self.leaves, self._function = call, call.leaves, function

    def __call__(self, sources: Sequence[Any]) -> list[Any]:
        return self._function(sources)


class Setup:
    """One call, with what all its contexts share."""

    def __init__(self, call: Call, rng: np.random.Generator, slack: Slack | None = None) -> None:
        self.call, self.rng, self.engine, self.slack = call, rng, Engine(call), slack or Slack()
        self.point, self.cotangents = self.engine.point, random_like(call.outputs, rng)
        self.value_slots = [Slot(name, "output") for name in call.output_names]
        self.slots = self.value_slots + gradient_slots(call.leaves)

    def plain(self, point: Arrays, cotangents: Arrays) -> list[Array]:
        """The outputs and then the gradients of a plain call."""
        if point is self.point and cotangents is self.cotangents:
            return self._usual
        return self.gathered(*self.engine.derivatives(point, cotangents))

    @cached_property
    def _usual(self) -> list[Array]:
        return self.gathered(*self.engine.derivatives(self.point, self.cotangents))

    def plain_gradients(self, point: Arrays, cotangents: Arrays) -> list[Array]:
        return self.plain(point, cotangents)[len(self.value_slots) :]

    def gathered(self, outputs: Sequence[Any], gradients: Sequence[Any]) -> list[Array]:
        return or_zeros([*outputs, *gradients], [*self.call.outputs, *self.point])

    def run(self, differentiate: Differentiate, point: Arrays, cotangents: Arrays) -> Pass:
        """Like a plain call, it starts from the saved state. It gets a source for each leaf."""

        def loaded(tensors: list[Any], vectors: list[Any]) -> Pass:
            outputs, found = differentiate(self.engine.sources(tensors), vectors)
            return outputs, list(map(self.call.framework.dense, found))

        return self.engine.run_with(loaded, point, cotangents)

    def vjp(self, function: OfSources, sources: Sequence[Any], cotangents: Sequence[Any]) -> Pass:
        framework = self.call.framework
        outputs, found = framework.vjp(Variant(self.call, function), sources, cotangents)
        return outputs, list(map(framework.dense, found))

    def like_plain(self, differentiate: Differentiate, how: str = "") -> Situation:
        return self.like_plain_at(differentiate, self.point, self.cotangents, how)

    def like_plain_at(
        self, differentiate: Differentiate, point: Arrays, cotangents: Arrays, how: str = ""
    ) -> Situation:
        def actual() -> list[Array]:
            return self.gathered(*self.run(differentiate, point, cotangents))

        return Situation(self.slots, actual, self.plain, point, cotangents, how)

    def giving(self, actual: Callable[[], list[Array]]) -> Situation:
        return Situation(self.slots, actual, self.plain, self.point, self.cotangents)

    @contextmanager
    def unless_refused(self, what: str) -> Iterator[None]:
        """An exception in here is loud, and leaves the user a choice, so it is no fault."""
        try:
            yield
        except self.call.framework.kernels.cannot_run() as error:
            raise NotApplicableError(f"{what} ({first_line(error, 160)})") from error

    @cached_property
    def elsewhere(self) -> list[Array]:
        """Another point inside the domain, with every input and weight moved."""
        layout = Layout(("", array.shape, array.dtype) for array in self.point)
        scales, sizes = Scales(Vector.of_arrays(layout, self.point)), list(limits.PROOF_MOVES)
        if limits.is_half(layout.eps):  # the usual move is no larger than its rounding
            sizes.insert(0, limits.OTHER_POINT * sizes[0])
        for size in sizes:
            moved = scales.x + scales.random(self.rng) * size
            point = [block.shaped(part) for block, part in moved.parts()]
            try:
                if all(np.isfinite(widen(t)).all() for t in self.plain(point, self.cotangents)):
                    return point
            except self.call.framework.kernels.outside_domain():
                continue
        raise NotApplicableError("no other point nearby has finite values and gradients")

    def other_inputs(self, point: Arrays) -> list[Array]:
        """`point` with the arguments of `elsewhere`, and its own variables."""
        parts = zip(self.call.leaves, point, self.elsewhere, strict=True)
        return [moved if leaf.variable is None else own for leaf, own, moved in parts]

    def with_inputs(self, sources: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
        """`sources`, with others for the leaves that are no variables."""
        rest, pairs = iter(inputs), zip(self.call.leaves, sources, strict=False)
        return [next(rest) if leaf.variable is None else own for leaf, own in pairs]
