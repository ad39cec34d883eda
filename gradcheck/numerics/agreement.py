"""Compares two computations of the same tensor, within what rounding explains."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gradcheck.numerics.directions import signed_weights
from gradcheck.numerics.problem import Array, peak


@dataclass(frozen=True)
class Agreement:
    """The entry that came closest to failing. Errors are relative to the tensor's scale."""

    error: float
    tolerance: float
    resolution: float
    scale: float
    entry: int
    wrong: Array

    @property
    def holds(self) -> bool:
        return not self.wrong.any()


def widen(values: Array) -> Array:
    values = np.asarray(values)
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)


def agree(actual: Array, expected: Array, allowed: Array | float) -> Agreement:
    """Equal infinities agree, and so do two NaNs."""
    actual, expected = widen(actual), widen(expected)
    if not expected.size:
        return Agreement(0.0, 0.0, 0.0, 0.0, 0, np.zeros(expected.shape, bool))
    with np.errstate(all="ignore"):
        same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        gap = np.where(same, 0, np.nan_to_num(np.abs(actual - expected), nan=np.inf, posinf=np.inf))
        allowed = np.nan_to_num(np.broadcast_to(allowed, gap.shape), nan=0.0, posinf=0.0)
        size = np.nan_to_num(np.abs(expected), nan=0.0, posinf=0.0)
        best = np.where(size > 0, (allowed + gap) / size, np.inf)
        entry = int((gap / (allowed + 1e-300)).argmax() if gap.any() else best.argmin())
    scale = peak(size) or peak(actual) or 1.0
    return Agreement(
        float(gap.flat[entry]) / scale,
        float(allowed.flat[entry]) / scale,
        float(best.min()),
        scale,
        entry,
        np.asarray(gap > allowed),
    )


def jitter(values: Array, amount: float, rng: np.random.Generator) -> Array:
    """`values`, each moved by about `amount` of itself."""
    wide = widen(values)
    factor = 1 + amount * signed_weights(rng, wide.size).astype(np.float64).reshape(wide.shape)
    return np.asarray(wide * factor).astype(values.dtype)


def spread(base: Array, variants: list[Array], floor: bool = True) -> Array:
    """How far each entry moves under rounding-sized changes, and at least the typical amount.

    One entry's own samples are few, and its neighbours went through the same arithmetic.
    """
    if not base.size or not variants:
        return np.zeros(base.shape)
    with np.errstate(all="ignore"):
        moves = np.nan_to_num([np.abs(widen(v) - widen(base)) for v in variants], posinf=0.0)
    own = moves.max(axis=0)
    return np.asarray(np.maximum(own, np.quantile(own, 0.75)) if floor else own)
