"""Draws arguments for input specs: at generic points, and on purpose at special ones."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from hypothesis import strategies as st

from gradcheck.errors import UsageError
from gradcheck.frameworks import nests
from gradcheck.numerics.layout import Array
from gradcheck.registry.specs import OF_MATRICES, OF_VECTORS, ArraySpec, Axis, IndexSpec, Spec

# Takes one of the options. The first is the simplest, which is where Hypothesis shrinks to.
Pick = Callable[[Sequence[Any]], Any]

_SMALL = (0.0, 1.0, -1.0, 2.0, -2.0, 0.5, -0.5, 3.0, -3.0, 1.5, -1.5, 4.0)
_GENERIC_SIZES = (3, 4, 2, 5)
# Just past the blocks that kernels work in. The first shows the cost, the second the most.
LONG_SIZES = (33, 257, 65, 129, 1025)
_LARGEST_DRAWN = 1 << 17  # entries of one array with a long axis
_ON_AN_AXIS = {
    "first_axis": 0,
    "last_axis": -1,
    "second_axis": 1,
    "third_axis": 2,
    "any_axis": None,
}
_NEAR_THE_END = 2.0**-10  # of a domain
_MOST_PICKED = 16  # entries of one array that are drawn, and shrunk, one by one


@dataclass(frozen=True)
class Theme:
    """A kind of point. All float inputs follow it, or else `only` one and the rest are generic."""

    kind: str
    value: float = 0.0
    only: int | None = None
    sizes: tuple[int, ...] = ()  # what named sizes may be; by default small and distinct
    long: tuple[str, int] | None = None  # one name that has this size instead


GENERIC = Theme("generic")
MOST_TELLING = 5  # of the themes, which come before any long axis


def themes(inputs: Sequence[Any]) -> list[Theme]:
    """The special points that are worth a visit each, most telling first."""
    specs = list(specs_in(inputs))
    arrays = [spec for spec in specs if isinstance(spec, ArraySpec)]
    found = [GENERIC, Theme("constant"), Theme("one_zero"), Theme("constant", 1), Theme("ties")]
    if any(len(spec.axes) > 1 for spec in arrays):
        found.append(Theme("identity", 2))
    if any(spec.structure in ("unit", "simplex") for spec in arrays):
        found += [Theme(kind, sign) for kind in _ON_AN_AXIS for sign in (-1, 1)]
    found += [Theme("constant", 2), Theme("zeros"), Theme("small"), Theme("constant", -1)]
    if any(spec.names for spec in specs):
        found += [Theme("generic", sizes=(1,)), Theme("generic", sizes=(0, 2))]
    if len(arrays) > 1:
        found += [Theme("shared"), *(Theme("constant", 0, k) for k in range(min(len(arrays), 3)))]
    found += [Theme("scaled", 1e-6), Theme("scaled", 30), Theme("positive")]
    found += [Theme("constant", value) for value in (0.5, -2, -0.5, 3)]
    return [*found, Theme("scaled", 1e3), Theme("scaled", 1e-3), Theme("scaled", 1e6)]


def long_themes(inputs: Sequence[Any]) -> list[Theme]:
    """Each named size in turn at each long size, the most telling first."""
    specs = list(specs_in(inputs))

    def fits(name: str, size: int) -> bool:
        def length(axis: Axis) -> int:
            return size if name in axis else axis[0] if isinstance(axis[0], int) else 3

        long = (spec for spec in specs if name in spec.names)
        return all(math.prod(map(length, spec.axes)) <= _LARGEST_DRAWN for spec in long)

    names = dict.fromkeys(name for spec in specs for name in spec.names)
    found = [
        Theme("generic", long=(n, size)) for size in LONG_SIZES for n in names if fits(n, size)
    ]
    for name in (name for name in names if fits(name, LONG_SIZES[1])):
        along = [spec for spec in specs if isinstance(spec, ArraySpec) and name in spec.names]
        ends = [side for side in (1, -1) if any(math.isfinite(_end(s, side)) for s in along)]
        found += [Theme("end", side, long=(name, LONG_SIZES[1])) for side in ends]
    return found


def crossed_themes(inputs: Sequence[Any]) -> list[Theme]:
    """Each kind of special point again: on a long axis, and in one input alone."""
    longs = [
        t.long
        for t in long_themes(inputs)
        if t.kind == "generic" and t.long and t.long[1] == LONG_SIZES[2]
    ]
    special = [t for t in themes(inputs) if t != GENERIC and not t.sizes and t.only is None]
    count = sum(isinstance(spec, ArraySpec) for spec in specs_in(inputs))
    found = [replace(theme, long=long) for theme in special for long in longs]
    alone = [replace(theme, only=k) for theme in special for k in range(count)] if count > 1 else []
    return [theme for pair in itertools.zip_longest(found, alone) for theme in pair if theme]


def _end(spec: ArraySpec, side: float) -> float:
    return spec.high if side > 0 else spec.low


def specs_in(inputs: Sequence[Any]) -> Iterator[Spec]:
    for item in inputs:
        if isinstance(item, Spec):
            yield item
        elif isinstance(item, list | tuple | dict):
            yield from specs_in(list(item.values()) if isinstance(item, dict) else item)


def as_inputs(inputs: Any) -> Any:
    """A strategy as it is, and anything else as a tuple with an item for each argument."""
    if isinstance(inputs, st.SearchStrategy):
        return inputs
    if isinstance(inputs, Spec) or nests.is_array(inputs):
        return (inputs,)
    if not isinstance(inputs, list | tuple):
        raise UsageError(
            f"inputs is a {type(inputs).__name__}: pass a list of specs and example values, "
            "or a Hypothesis strategy of argument tuples"
        )
    if any(isinstance(item, st.SearchStrategy) for item in inputs):
        raise UsageError("inputs holds a strategy: pass one strategy of whole argument tuples")
    names = {name for spec in specs_in(inputs) for name in spec.names}
    for spec in specs_in(inputs):
        if isinstance(spec, IndexSpec) and isinstance(spec.below, str) and spec.below not in names:
            raise UsageError(f"below={spec.below!r} names no size: use it in an input's shape")
    return tuple(inputs)


def strategy(inputs: Sequence[Any], dtype: str, among: Sequence[Theme]) -> st.SearchStrategy[Any]:
    """Examples whose inputs follow one of the themes, at any small size."""

    @st.composite
    def examples(draw: st.DrawFn) -> tuple[Any, ...] | None:
        def pick(options: Sequence[Any]) -> Any:
            return options[draw(st.integers(0, len(options) - 1))] if options[1:] else options[0]

        theme = pick(among)
        sizes = theme.sizes or (1, 2, 3, 4)
        if len(among) > 1:
            value = pick(_SMALL) if theme.kind in ("constant", "identity") else theme.value
            theme = Theme(theme.kind, value, pick([None, None, 0, 1, 2]))
        return build(inputs, dtype, Theme(theme.kind, theme.value, theme.only, sizes), pick)

    return examples().filter(lambda example: example is not None)


def seeded(seed: int | Sequence[int]) -> Pick:
    rng = np.random.default_rng(seed)
    return lambda options: options[int(rng.integers(len(options)))]


def cast(value: Any, dtype: str) -> Any:
    """Example values with their float arrays in `dtype`, or in its complex counterpart."""

    def one(_: str, leaf: Any) -> Any:
        if not nests.is_array(leaf) or not nests.is_float(leaf):
            return leaf
        values = nests.to_numpy(leaf)
        values = values.astype(_complex(dtype) if values.dtype.kind == "c" else np.dtype(dtype))
        return nests.with_values(leaf, values)

    return nests.map_leaves(one, value, "")


def _complex(dtype: str) -> str:
    return "complex128" if dtype in ("float64", "complex128") else "complex64"


def build(inputs: Sequence[Any], dtype: str, theme: Theme, pick: Pick) -> tuple[Any, ...] | None:
    """One tuple of arguments. None if the drawn sizes leave no valid indices."""
    drawer = _Drawer(list(specs_in(inputs)), dtype, theme, pick)
    try:
        return tuple(drawer.draw(item) for item in inputs)
    except _NoIndicesError:
        return None


class _NoIndicesError(Exception):
    pass


class _Drawer:
    def __init__(self, specs: list[Spec], dtype: str, theme: Theme, pick: Pick) -> None:
        self.dtype, self.theme, self.pick, self.arrays = dtype, theme, pick, 0
        names = dict.fromkeys(name for spec in specs for name in spec.names)
        usual = _GENERIC_SIZES if theme == GENERIC else _GENERIC_SIZES[::2]
        self.sizes = {
            name: pick(theme.sizes) if theme.sizes else usual[k % len(usual)]
            for k, name in enumerate(names)
        }
        if theme.sizes[:1] == (0,) and names and all(self.sizes.values()):
            self.sizes[next(iter(names))] = 0
        self.sizes |= dict([theme.long] if theme.long else [])
        for spec in specs:  # distinct indices need enough to choose from
            if isinstance(spec, IndexSpec) and not spec.repeats and isinstance(spec.below, str):
                count = math.prod(self._size(axis[0]) for axis in spec.axes)
                self.sizes[spec.below] = max(self.sizes[spec.below], count)
        self.seed = [pick(range(64)), pick(range(64))]
        self.rng = np.random.default_rng(self.seed)

    def _size(self, size: int | str) -> int:
        return self.sizes[size] if isinstance(size, str) else size

    def draw(self, item: Any) -> Any:
        if not any(specs_in([item])):
            return cast(item, self.dtype)
        if isinstance(item, dict):
            return {key: self.draw(value) for key, value in item.items()}
        if not isinstance(item, Spec):
            return type(item)(map(self.draw, item))
        long = self.theme.long and self.theme.long[0]
        shape = tuple(self._size(long if long in axis else self.pick(axis)) for axis in item.axes)
        if isinstance(item, ArraySpec):
            return self._array(item, shape)
        if isinstance(item, IndexSpec):
            return self._indices(item, shape)
        if self.theme.kind == "constant":
            return np.full(shape, self.theme.value > 0)
        return self.rng.permutation(math.prod(shape)).reshape(shape) % 2 == 0

    def _indices(self, spec: IndexSpec, shape: tuple[int, ...]) -> Array:
        below, count = self._size(spec.below), math.prod(shape)
        if count > below and (not spec.repeats or not below):
            raise _NoIndicesError
        values = self.rng.choice(max(below, 1), count, replace=spec.repeats)
        if spec.repeats and count:
            repeated = slice(None) if self.theme.kind == "constant" else -1
            values[repeated] = values[0]
        values = values.reshape(shape).astype(np.int32)
        return np.sort(values) if spec.ordered and shape else values

    def _array(self, spec: ArraySpec, shape: tuple[int, ...]) -> Array:
        theme = self.theme if self.theme.only in (None, self.arrays) else GENERIC
        self.arrays += 1
        dtype = spec.dtype or self.dtype
        dtype = _complex(dtype) if spec.complex else dtype
        values = self._values(spec, shape, theme)
        if dtype.startswith("complex"):
            real = theme.kind in ("constant", "identity")
            imaginary = np.zeros(shape) if real else self._values(spec, shape, theme, part=1)
            values = values + 1j * imaginary * (values != 0 if "zero" in theme.kind else 1)
        if spec.structure in OF_VECTORS:
            values = self._with_rows_of(spec, values)
        if spec.structure in OF_MATRICES:
            adjoint = np.conj(np.swapaxes(values, -1, -2))
            if spec.structure == "positive_definite":
                size = np.abs(values).max(initial=0.0) or 1.0
                values = values @ adjoint / size + size * np.eye(shape[-1])
                adjoint = np.conj(np.swapaxes(values, -1, -2))
            values = (values + adjoint) / 2
        return np.asarray(values).astype(np.dtype(dtype))

    def _with_rows_of(self, spec: ArraySpec, values: Array) -> Array:
        if spec.structure == "sorted":
            return np.sort(values.real)
        # A row of zeros has no direction.
        generic = _generic(spec, values.size, self.rng).reshape(values.shape)
        values = np.where(values.any(axis=-1, keepdims=True), values, generic)
        values, power = (values, 2) if spec.structure == "unit" else (np.abs(values), 1)
        return np.asarray(values / np.sum(abs(values) ** power, -1, keepdims=True) ** (1 / power))

    def _values(
        self, spec: ArraySpec, shape: tuple[int, ...], theme: Theme, part: int = 0
    ) -> Array:
        """Values of the theme where the domain allows them, and generic ones elsewhere."""
        count = math.prod(shape)
        rng = np.random.default_rng([*self.seed, part]) if theme.kind == "shared" else self.rng
        generic = _generic(spec, count, rng)
        values = generic.copy()
        pool = [v for v in (*_SMALL, spec.low, spec.high) if spec.low <= v <= spec.high]
        pool = [v for v in pool if math.isfinite(v)]
        if theme.kind == "constant":
            values[:] = (
                theme.value if theme.value in pool else pool[int(theme.value * 2) % len(pool)]
            )
        elif theme.kind == "identity" and len(shape) > 1:
            values = np.broadcast_to(theme.value * np.eye(shape[-2], shape[-1]), shape).ravel()
        elif theme.kind in ("small", "identity"):
            one_by_one = count <= _MOST_PICKED
            values[:] = [self.pick(pool) for _ in values] if one_by_one else rng.choice(pool, count)
        elif theme.kind in ("one_zero", "zeros"):
            values[
                rng.permutation(count)[: 1 if theme.kind == "one_zero" else max(2, count // 2)]
            ] = 0
        elif theme.kind == "ties":
            values = values[rng.permutation(count) // 2]
        elif theme.kind == "end" and math.isfinite(end := _end(spec, theme.value)):
            values = end + (generic - end) * _NEAR_THE_END
        elif theme.kind in _ON_AN_AXIS and spec.structure in ("unit", "simplex") and count:
            rows, place = np.zeros((count // shape[-1], shape[-1])), _ON_AN_AXIS[theme.kind]
            places = rng.integers(shape[-1], size=len(rows)) if place is None else place % shape[-1]
            rows[np.arange(len(rows)), places] = 0.0 if part else theme.value
            values = rows.ravel()
        elif theme.kind == "scaled":
            values *= theme.value
        elif theme.kind == "positive":
            values = np.abs(values)
        inside = (spec.low <= values) & (values <= spec.high)
        return np.where(inside, values, generic).reshape(shape)


def _generic(spec: ArraySpec, count: int, rng: np.random.Generator) -> Array:
    if math.isfinite(spec.low) and math.isfinite(spec.high):
        return spec.low + (spec.high - spec.low) * rng.uniform(0.02, 0.98, count)
    values = rng.normal(size=count)
    if math.isfinite(spec.low):
        return np.asarray(spec.low + 0.1 + np.abs(values))
    return spec.high - 0.1 - np.abs(values) if math.isfinite(spec.high) else values
