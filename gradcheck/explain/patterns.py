"""Describes a set of flagged entries in words or as a picture: one row, the border, a block."""

from __future__ import annotations

import numpy as np

from gradcheck.numerics.layout import Array

_MAP_SIDE = 48


def borders(shape: tuple[int, ...]) -> list[Array]:
    """The borders of each pair of neighbouring axes (or of the only axis)."""
    grids = np.indices(shape, sparse=True)
    edges = [(grid == 0) | (grid == size - 1) for grid, size in zip(grids, shape, strict=True)]
    groups = [(a, a + 1) for a in range(len(shape) - 1)] or [(0, 0)] * len(shape)
    return [
        np.broadcast_to(edges[a] | edges[b], shape)
        for a, b in groups
        if min(shape[a], shape[b]) > 3
    ]


def describe(wrong: Array) -> str:
    count = int(wrong.sum())
    if count == wrong.size:
        return "all"
    if count == 1:
        return "one entry"
    if patch := name_patch(wrong):
        return patch
    if any(
        not (wrong & ~border).any() and count > border.sum() / 3 for border in borders(wrong.shape)
    ):
        return "the border"
    if wrong.ndim == 2 and count == min(wrong.shape) and wrong.diagonal().all():
        return "the diagonal"
    _, cut, box = _bounding_box(wrong)
    return f"scattered within {box}" if cut else "scattered"


def name_patch(wrong: Array) -> str | None:
    """If the flagged entries make up one row, column, slice or block of their tensor."""
    if (count := int(wrong.sum())) in (1, wrong.size):
        return None
    spans, cut, box = _bounding_box(wrong)
    filled = count == np.prod([stop - start for start, stop in spans])
    long = [a for a, (start, stop) in enumerate(spans) if stop - start > 1]
    if filled and set(cut).isdisjoint(long):
        if len(long) == 1:
            return f"one {'row' if long[0] == wrong.ndim - 1 else 'column'} {box}"
        return f"one slice {box}"
    if wrong.ravel()[-count:].all():
        return f"the last block, of {count} entries" + (f" {box}" if filled else "")
    last = all(spans[a][1] == wrong.shape[a] for a in cut)
    first = all(spans[a][0] == 0 for a in cut)
    which = "the last" if last else "the first" if first else "one"
    return f"{which} block {box}" if filled else None


def _bounding_box(wrong: Array) -> tuple[list[tuple[int, int]], list[int], str]:
    """Its span along each axis, the axes that it does not cover, and its slices as text."""
    axes = range(wrong.ndim)
    hits = [np.flatnonzero(wrong.any(axis=tuple(b for b in axes if b != a))) for a in axes]
    spans = [(int(hit[0]), int(hit[-1]) + 1) for hit in hits]
    cut = [a for a in axes if spans[a] != (0, wrong.shape[a])]
    box = ", ".join(_slice_text(*spans[a]) if a in cut else ":" for a in axes)
    return spans, cut, f"[{box}]"


def _slice_text(start: int, stop: int) -> str:
    return str(start) if stop == start + 1 else f"{start}:{stop}"


def thumbnail(wrong: Array) -> tuple[str, ...]:
    """A coarse picture, as rows of '#' and '.', with the last axis across."""
    grid = wrong.reshape(-1, wrong.shape[-1] if wrong.ndim else 1)
    for axis in (0, 1):
        starts = np.unique(np.linspace(0, grid.shape[axis], _MAP_SIDE, endpoint=False).astype(int))
        grid = np.logical_or.reduceat(grid, starts, axis=axis)
    return tuple("".join(".#"[cell] for cell in row) for row in grid.tolist())
