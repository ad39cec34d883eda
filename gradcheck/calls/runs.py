"""For the checks that compare two runs: one pass, with its values, gradients and new state."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradcheck.calls.call import BoundFunction, Call
from gradcheck.calls.engine import Engine
from gradcheck.frameworks import nests
from gradcheck.frameworks.engine import Leaf
from gradcheck.frameworks.nests import to_numpy
from gradcheck.numerics.layout import Array


@dataclass(frozen=True)
class Slot:
    """Names one tensor of a run."""

    name: str
    kind: str  # "input" or "weight" for a gradient; else "output", "state" or "reconstruction"
    where: str = ""  # which backend, replica or derivative it comes from

    @property
    def is_gradient(self) -> bool:
        return self.kind in ("input", "weight")

    @property
    def phrase(self) -> str:
        """As a message names it."""
        return f"the gradient to '{self.name}'" if self.is_gradient else f"'{self.name}'"

    @property
    def is_of_input(self) -> bool:
        return self.is_gradient or self.kind == "reconstruction"


def gradient_slots(leaves: Sequence[Leaf], where: str = "") -> list[Slot]:
    return [Slot(leaf.name, leaf.kind, where) for leaf in leaves]


def or_zeros(found: Sequence[Any], like: Sequence[Array]) -> list[Array]:
    pairs = zip(found, like, strict=True)
    return [np.zeros_like(array) if value is None else to_numpy(value) for value, array in pairs]


def state_variables(call: Call) -> dict[int, Any]:
    """The numeric variables that are not differentiated by."""
    leaves = {id(leaf.variable) for leaf in call.leaves}
    return {
        key: variable
        for key, variable in call.state.variables.items()
        if key not in leaves and nests.dtype_of(variable) is not None
    }


class _WithIntegers(BoundFunction):
    """A call, with all its outputs."""

    def __init__(self, call: Call) -> None:
        self.root, self.leaves, self.output_names = call, call.leaves, []

    def __call__(self, sources: Sequence[Any]) -> list[Any]:
        named = self.root.run(sources, differentiable=False)[0]
        self.output_names = [name for name, _ in named]
        return [tensor for _, tensor in named]


class Runner(Engine):
    """Returns all outputs (integer ones too), then the gradients, then the updated state."""

    def __init__(self, call: Call, backend: str = "eager") -> None:
        super().__init__(call, backend)
        self.call, self._forward = call, _WithIntegers(call)

    def differentiate(self, tensors: list[Any], vectors: list[Any]) -> tuple[list[Any], list[Any]]:
        sources = self.sources(tensors)
        return self.framework.vjp(self._forward, sources, vectors, self.backend)

    def __call__(self, point: Sequence[Array], vectors: Sequence[Array]) -> list[Array]:
        outputs, gradients = self.derivatives(point, vectors)
        state = [to_numpy(self.call.state.held(v)) for v in state_variables(self.call).values()]
        return [*outputs, *or_zeros(gradients, point), *state]

    def slots(self, where: str = "") -> list[Slot]:
        """Known after the first run."""
        names = map(self.call.state.name, state_variables(self.call).values())
        return [
            *(Slot(name, "output", where) for name in self._forward.output_names),
            *gradient_slots(self.call.leaves, where),
            *(Slot(name, "state", where) for name in names),
        ]
