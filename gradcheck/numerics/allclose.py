"""From the errors of many draws to the `rtol` and `atol` with which `assert_allclose` holds."""

from __future__ import annotations

import decimal
from collections.abc import Sequence

import numpy as np

from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import Array, epsilon, widen

_DROPPED_BITS = 49  # of a float64, which leaves its exponent and three bits: eight bins an octave
_LOWER_EDGES = (np.arange(0x7FF << 3, dtype=np.int64) << _DROPPED_BITS).view(np.float64)


class Errors:
    """How far the entries of one tensor lay from their float64 values, over many draws.

    What an entry is allowed depends on its size alone, so the largest error at each size is enough.
    """

    def __init__(self) -> None:
        self._largest = np.zeros(_LOWER_EDGES.size)
        self._scales: list[float] = []  # the root mean square of each draw

    def add(self, found: Array, expected: Array) -> None:
        """One draw. An entry whose float64 value is not finite is left out."""
        kept = np.isfinite(expected)
        exact = widen(expected[kept])
        sizes, errors = np.abs(exact), np.abs(widen(found[kept]) - exact)
        errors[np.isnan(errors)] = np.inf
        np.maximum.at(self._largest, sizes.view(np.int64) >> _DROPPED_BITS, errors)
        if sizes.any():
            self._scales.append(float(np.sqrt(np.mean(np.square(sizes)))))

    @property
    def typical(self) -> float:
        return float(np.median(self._scales or [0.0]))

    def needed_rtol(self, size: float) -> float:
        """The smallest `rtol` that holds every error seen, with `atol = rtol * size`."""
        seen = self._largest > 0
        return float((self._largest[seen] / (size + _LOWER_EDGES[seen])).max(initial=0.0))


def tolerance_of(tensors: Sequence[Errors], dtype: str) -> dict[str, float] | None:
    """One pair that holds for all these tensors. None if it would also accept a tensor of zeros.

    Many pairs hold. In this one, `atol` is `rtol` times a typical entry of the largest tensor. So
    larger entries are held to a relative error, and smaller ones to an absolute one.
    """
    typical = max(each.typical for each in tensors)
    rtol = limits.ALLCLOSE_MARGIN * max(each.needed_rtol(typical) for each in tensors)
    if not (rtol < 1 / 2 and np.isfinite(typical)):
        return None
    # Even an exact op gets half an ulp, which storing a number in its type may cost. In float16 an
    # ordinary entry can be subnormal, and there that is an absolute amount.
    least = float(np.finfo(np.float16).smallest_subnormal) if dtype == "float16" else 0.0
    return {
        "rtol": _rounded_up(max(rtol, epsilon(np.dtype(dtype)) / 2)),
        "atol": _rounded_up(max(rtol * typical, least)),
    }


def _rounded_up(value: float) -> float:
    """To one significant digit. Steps of 1, 2 and 5 would loosen a tolerance too much."""
    context = decimal.Context(prec=1, rounding=decimal.ROUND_UP)
    return float(context.create_decimal_from_float(value))
