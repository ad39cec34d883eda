"""Measures rounding noise, from runs whose inputs differ by a few ulps."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gradcheck.numerics.layout import Array, widen
from gradcheck.numerics.sampling import signed_weights
from gradcheck.numerics.scales import huge_entries


def jitter(values: Array, amount: float, rng: np.random.Generator) -> Array:
    """`values`, each moved by about `amount` of itself."""
    wide = widen(values)
    factor = 1 + amount * signed_weights(rng, wide.size).astype(np.float64).reshape(wide.shape)
    return np.asarray(wide * factor).astype(values.dtype)


def moves(base: Array, variants: Sequence[Array]) -> Array:
    """How far each entry of each variant lies from `base`, with a row for each variant."""
    with np.errstate(all="ignore"):
        return np.nan_to_num([np.abs(widen(v) - widen(base)) for v in variants or [base]], posinf=0)


def typical(moved: Array, base: Array) -> float:
    """The usual noise of a tensor. One entry has few samples, but its neighbours round alike."""
    return float(np.quantile(moved[~huge_entries(widen(base))], 0.75)) if base.size else 0.0


def spread(base: Array, variants: Sequence[Array]) -> Array:
    """How far each entry moves among `variants`, and at least the typical amount."""
    own = moves(base, variants).max(axis=0)
    return np.asarray(np.maximum(own, typical(own, base)))
