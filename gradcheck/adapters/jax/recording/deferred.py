"""The tensors of a recording that are computed only if something asks for them.

A proof compares ops and constants, and in JAX both follow from the trace. So it needs values only
to take a branch, or to try an opaque op, and mostly computes nothing.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from gradcheck import clock
from gradcheck.program.kernels import Run


class _Recipe(NamedTuple):
    run: Run
    inputs: list[int]
    outputs: list[int]


class DeferredTensors(dict[int, Any]):
    """Tensors by the numbers of their values."""

    def __init__(self) -> None:
        super().__init__()
        self._recipes: dict[int, _Recipe] = {}

    def defer(self, run: Run, inputs: list[int], outputs: list[int]) -> None:
        self._recipes.update(dict.fromkeys(outputs, _Recipe(run, inputs, outputs)))

    def __missing__(self, value: int) -> Any:
        pending = [value]  # and not recursion, as a chain of ops may be thousands long
        while pending:
            recipe = self._recipes[pending[-1]]
            if missing := [k for k in recipe.inputs if k not in self]:
                pending += missing
            elif pending.pop() not in self:
                clock.tick()
                found = recipe.run(*(self[k] for k in recipe.inputs))
                self.update(zip(recipe.outputs, found, strict=True))
        return self[value]
