"""What can be told about a loop from its jaxpr alone: what is in it, and how much work it is."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from gradcheck.adapters.jax import private
from gradcheck.adapters.jax.binding import op_kinds
from gradcheck.program.program import Trait

LONGEST_UNROLLED = 2000  # equations; the twin runs more than these faster if they are compiled
_USUAL_ITERATIONS = 32  # of a `while`, whose count is not known beforehand
_INHERITED = (Trait.SUMS | Trait.ROUNDS | Trait.CONTRACTS).value


class Outline(NamedTuple):
    """Of one equation, with all the equations inside it."""

    length: int  # in equations, once it is unrolled
    work: int  # in entries computed
    largest: int  # of its results
    traits: int
    iterates: bool  # it has a `while`
    # The recorder must see each 16-bit value and mutable array, so such a loop is not compiled.
    must_be_unrolled: bool

    @property
    def is_long(self) -> bool:
        return self.length > LONGEST_UNROLLED and not self.must_be_unrolled


def outline_of(eqn: Any) -> Outline:
    name, avals = eqn.primitive.name, [var.aval for var in (*eqn.invars, *eqn.outvars)]
    unrolled = any(isinstance(aval, jax.ref.AbstractRef) or _is_narrow(aval) for aval in avals)
    is_a_view = op_kinds.traits(name) & Trait.REARRANGES.value or private.called_by(eqn)
    work = 0 if is_a_view else sum(math.prod(getattr(v.aval, "shape", ())) for v in eqn.outvars)
    traits = op_kinds.traits(name) & _INHERITED
    if name in private.CUSTOM:
        traits |= Trait.CUSTOM_RULE.value
    own = Outline(1, work, work, traits, name == "while", unrolled)
    inner = _total([_outline_of_jaxpr(jaxpr) for jaxpr in private.jaxprs_in(eqn)])
    times = {"scan": eqn.params.get("length"), "while": _USUAL_ITERATIONS}.get(name, 1)
    return _total([own, inner._replace(length=inner.length * times, work=inner.work * times)])


@functools.lru_cache(1 << 8)
def _outline_of_jaxpr(jaxpr: Any) -> Outline:
    return _total(list(map(outline_of, jaxpr.eqns)))


def _total(parts: list[Outline]) -> Outline:
    return Outline(
        sum(part.length for part in parts),
        sum(part.work for part in parts),
        max((part.largest for part in parts), default=0),
        functools.reduce(int.__or__, (part.traits for part in parts), 0),
        any(part.iterates for part in parts),
        any(part.must_be_unrolled for part in parts),
    )


def _is_narrow(aval: Any) -> bool:
    dtype = getattr(aval, "dtype", None)
    return dtype is not None and jax.dtypes.issubdtype(dtype, np.floating) and dtype.itemsize < 4
