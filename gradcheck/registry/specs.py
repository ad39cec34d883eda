"""Describes inputs, so that examples can be drawn for them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from gradcheck.errors import UsageError, require_choice
from gradcheck.settings import DTYPES, name_of_dtype

OF_MATRICES, OF_VECTORS = ("symmetric", "positive_definite"), ("unit", "simplex", "sorted")
Shape = str | int | Sequence[int | str]
Axis = tuple[int | str, ...]  # the sizes that it may take: numbers, or names shared by all inputs


@dataclass(frozen=True)
class Spec:
    axes: tuple[Axis, ...]

    @property
    def names(self) -> list[str]:
        return [size for axis in self.axes for size in axis if isinstance(size, str)]


@dataclass(frozen=True)
class ArraySpec(Spec):
    low: float
    high: float
    dtype: str | None
    complex: bool
    structure: str | None


@dataclass(frozen=True)
class IndexSpec(Spec):
    below: int | str
    repeats: bool
    ordered: bool


@dataclass(frozen=True)
class MaskSpec(Spec):
    pass


def array(
    shape: Shape,
    *,
    low: float | None = None,
    high: float | None = None,
    dtype: Any = None,
    complex: bool = False,
    structure: str | None = None,
) -> ArraySpec:
    """A float input: `array((2, 3))`, or `array("b n")` with sizes drawn and shared by name.

    "b|1" is an axis that may also broadcast. `low` and `high` bound the values, inclusively.
    `dtype` pins the type, whatever the case's is. A `structure` of "symmetric" or
    "positive_definite" holds for the last two axes; "unit", "simplex" and "sorted" hold along the
    last. The probes keep to it.
    """
    axes = _axes(shape)
    for name, bound in (("low", low), ("high", high)):
        if bound is not None and (not isinstance(bound, Real) or math.isnan(bound)):
            raise UsageError(f"{name}={bound!r} will not do: pass a number, or None")
    bounds = -math.inf if low is None else float(low), math.inf if high is None else float(high)
    if not bounds[0] < bounds[1]:
        raise UsageError(f"low={low!r} is not below high={high!r}: leave room between them")
    require_choice("structure", structure, (None, *OF_MATRICES, *OF_VECTORS))
    if structure in OF_MATRICES and (len(axes) < 2 or axes[-1] != axes[-2] or len(axes[-1]) > 1):
        raise UsageError(f"shape={shape!r} is not square: a {structure} input needs, say, 'n n'")
    if structure in OF_VECTORS and not axes:
        raise UsageError(f"shape={shape!r} has no axis: a {structure} input needs one")
    if structure in ("positive_definite", "unit", "simplex") and (low, high) != (None, None):
        raise UsageError(f"a {structure} input takes no low or high: leave them out")
    if structure in ("simplex", "sorted") and complex:
        raise UsageError(f"a {structure} input is real: leave out complex=True")
    return ArraySpec(axes, *bounds, dtype and dtype_name("dtype", dtype), complex, structure)


def indices(
    shape: Shape, *, below: int | str, repeats: bool = True, ordered: bool = False
) -> IndexSpec:
    """An int32 input with values from 0 up to `below`, which is a number or a size's name."""
    axes, limit = _axes(shape), _axes([below])[0]
    if len(limit) > 1 or limit == (0,):
        raise UsageError(f"below={below!r} will not do: pass a positive number or one name")
    return IndexSpec(axes, limit[0], repeats, ordered)


def mask(shape: Shape) -> MaskSpec:
    """A boolean input."""
    return MaskSpec(_axes(shape))


def dtype_name(option: str, dtype: Any) -> str:
    name = name_of_dtype(dtype)
    require_choice(option, name, DTYPES)
    return str(name)


def _axes(shape: Any) -> tuple[Axis, ...]:
    def size(item: Any) -> int | str:
        if isinstance(item, str) and item.isidentifier():
            return item
        if isinstance(item, Integral | str) and str(item).isascii() and str(item).isdigit():
            return int(item)
        raise UsageError(
            f"shape={shape!r} has the size {item!r}: use whole numbers and names, "
            "as in (2, 3) or 'b n 3'"
        )

    if isinstance(shape, str):
        items = shape.replace(",", " ").split()
    else:
        items = list(shape) if hasattr(shape, "__iter__") else [shape]
    return tuple(tuple(map(size, i.split("|") if isinstance(i, str) else [i])) for i in items)
