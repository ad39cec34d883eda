"""Clips a gradient as a loop has clipped it: by calls that were seen, as declared, or by hand."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gradcheck.errors import UsageError
from gradcheck.frameworks import nests
from gradcheck.frameworks.protocol import Framework
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import EPS32, Array, distance, norm
from gradcheck.observing.events import Clip, Clipping, Weight
from gradcheck.training.gradients import Gradient, Mistake, factor_between, flat, length, scaled


def _clipped(part: Array, clip: Clip) -> Array:
    """`part` has no loss scale, though the clip may have met one."""
    if clip.kind == Clipping.GLOBAL_NORM:
        return part * clip.numbers[0]
    limit = [number / clip.scale for number in clip.numbers]
    if clip.kind == Clipping.VALUE:
        return part.clip(limit[0], limit[1])
    return part * (limit[0] / max(norm(part), limit[0]) if limit[0] else 0.0)


def as_seen(gradient: Gradient, clips: Sequence[Clip], handed: Gradient) -> Gradient:
    """A clip that is not known to be for a weight is applied if that brings it nearer."""

    def one(weight: Weight, part: Array) -> Array:
        for clip in (each for each in clips if each.weights and weight in each.weights):
            part = _clipped(part, clip)
        if not (others := [clip for clip in clips if clip.weights is None]) or weight not in handed:
            return part
        candidates, in_turn = [part], part
        for clip in dict.fromkeys(others):
            in_turn = _clipped(in_turn, clip)
            candidates += [_clipped(part, clip), in_turn]
        return min(candidates, key=lambda candidate: distance(candidate, handed[weight]))

    return {weight: one(weight, part) for weight, part in gradient.items()}


def as_declared(
    gradient: Gradient, clip: Callable[[list[Any]], Any], handed: Gradient, framework: Framework
) -> Gradient:
    """By the user's `clip`, which takes a tensor for each weight that the optimizer gets."""

    def tensor(weight: Weight) -> Any:
        part, dtype = gradient.get(weight, 0 * handed[weight]), nests.dtype_of(weight.variable)
        assert dtype is not None
        part = part.view(dtype) if dtype.kind == "c" else part.astype(dtype)
        return framework.tensor(part.reshape(tuple(weight.variable.shape)))

    given = list(map(tensor, handed))
    shapes, found = [tuple(t.shape) for t in given], list(map(nests.to_numpy, clip(given)))
    if [array.shape for array in found] != shapes:
        raise UsageError("clip must return a list with a tensor like each that it is given")
    return dict(zip(handed, map(flat, found), strict=True))


def by_hand(gradient: Gradient, handed: Gradient) -> Iterator[Mistake]:
    """The ways in which the loop's own arithmetic may have clipped it."""
    parts = [part for part in handed.values() if part.size]
    low, high = min(part.min() for part in parts), max(part.max() for part in parts)
    values = Clip("", None, Clipping.VALUE, (float(low), float(high)))
    norms = Clip("", None, Clipping.NORM, (max(map(norm, parts)),))
    whole = length(handed)
    factor = factor_between(handed, gradient)
    # A clipped norm looks like a constant factor, but ends at a number that people write.
    is_round = math.isclose(whole, float(f"{whole:.2g}"), rel_tol=limits.allowance(EPS32))
    if is_round and 0 < factor < 1:
        yield _mistake(f"a global norm of {whole:.3g}", scaled(gradient, factor))
    how = {
        values: f"values within {max(-low, high):.3g}",
        norms: f"a norm of {norms.numbers[0]:.3g}",
    }
    for clip, limit in how.items() if len(parts) > 1 else [(values, how[values])]:
        yield _mistake(limit, {w: _clipped(part, clip) for w, part in gradient.items()})


def _mistake(limit: str, gradient: Gradient) -> Mistake:
    return Mistake("clipped", f"the step clips the gradients by hand, to {limit}", gradient)
