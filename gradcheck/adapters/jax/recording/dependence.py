"""Tells which outputs of a loop depend on some of its inputs.

In forward mode one loop carries both the values and their tangents. A twin needs the values alone.
"""

from __future__ import annotations

from typing import Any

import jax

from gradcheck.adapters.jax import private
from gradcheck.adapters.jax.recording.walking import Walker


def dependent_outputs(eqn: Any, chosen: list[bool]) -> list[bool]:
    """Flags the outputs that the `chosen` inputs can reach."""
    return _Dependence().control_flow(eqn, chosen)


class _Dependence(Walker[bool]):
    """Walks a jaxpr with a flag in the place of each value."""

    def constant(self, value: Any, aval: Any, is_literal: bool) -> bool:
        return False

    def apply(self, eqn: Any, inputs: list[bool]) -> list[bool]:
        return [any(inputs)] * len(eqn.outvars)

    def decide(self, value: bool) -> int:
        raise NotImplementedError("all branches are followed")

    def type_of(self, value: bool) -> jax.ShapeDtypeStruct:
        raise NotImplementedError("nothing is unrolled")

    def control_flow(self, eqn: Any, inputs: list[bool]) -> list[bool]:
        name, params = eqn.primitive.name, eqn.params
        if name == "cond":
            found = (self.walk(branch, inputs[1:], False) for branch in params["branches"])
            return [inputs[0] or any(flags) for flags in zip(*found, strict=True)]
        if name == "scan":
            return self._settled(params["jaxpr"], *private.parts_of_scan(params, inputs))
        of_test, of_body, carried = private.parts_of_while(params, inputs)
        carried = self._settled(params["body_jaxpr"], of_body, carried, [])
        (decides,) = self.walk(params["cond_jaxpr"], of_test + carried, False)
        return [decides or flag for flag in carried]

    def _settled(
        self, body: Any, fixed: list[bool], carried: list[bool], rows: list[bool]
    ) -> list[bool]:
        """Goes round until no more of what is carried gets flagged."""
        while True:
            found = self.walk(body, [*fixed, *carried, *rows], False)
            more = [old or new for old, new in zip(carried, found, strict=False)]
            if more == carried:
                return carried + found[len(carried) :]
            carried = more
