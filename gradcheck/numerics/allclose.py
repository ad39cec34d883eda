"""From the errors of many draws to the `rtol` and `atol` with which `assert_allclose` holds."""

from __future__ import annotations

import decimal
from collections.abc import Sequence

import numpy as np

from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import Array, epsilon, widen


class Errors:
    """How far the entries of some tensors lay from their float64 values, over many draws."""

    def __init__(self) -> None:
        self._sizes: list[Array] = []
        self._errors: list[Array] = []
        self._scales: list[float] = []  # the root mean square of each draw

    def add(self, found: Sequence[Array], expected: Sequence[Array]) -> None:
        """One draw. Entries that are not finite in float64 either are left out."""
        actual, exact = (
            np.concatenate([widen(array).ravel() for array in side]) for side in (found, expected)
        )
        kept = np.isfinite(exact)
        sizes, errors = np.abs(exact[kept]), np.abs(actual[kept] - exact[kept])
        if not sizes.size:
            return
        self._scales.append(float(np.sqrt(np.mean(np.square(sizes)))))
        # A larger entry is allowed more, so it matters only if its error is larger too.
        order = np.argsort(sizes)
        sizes, errors = sizes[order], np.where(np.isnan(errors), np.inf, errors)[order]
        matters = (errors == np.maximum.accumulate(errors)) & (errors > 0)
        self._sizes.append(sizes[matters])
        self._errors.append(errors[matters])

    def tolerance(self, dtype: str) -> dict[str, float] | None:
        """None if it would accept zeros in the place of typical entries, and so tests nothing.

        Many pairs hold. In this one, `atol` is `rtol` times the size of a typical entry, so entries
        above that size are held to a relative error, and those below it to an absolute one.
        """
        if not self._scales:
            return None
        sizes, errors = np.concatenate(self._sizes), np.concatenate(self._errors)
        typical = float(np.median([scale for scale in self._scales if scale] or [0.0]))
        rtol = limits.ALLCLOSE_MARGIN * float((errors / (typical + sizes)).max(initial=0.0))
        if not (rtol < 1 / 2 and np.isfinite(typical)):
            return None
        # Even an exact op gets half an ulp, which storing a number in its type may cost. In float16
        # an ordinary entry can be subnormal, and there that is an absolute amount.
        least = float(np.finfo(np.float16).smallest_subnormal) if dtype == "float16" else 0.0
        return {
            "rtol": _rounded_up(max(rtol, epsilon(np.dtype(dtype)) / 2)),
            "atol": _rounded_up(max(rtol * typical, least)),
        }


def _rounded_up(value: float) -> float:
    """To one significant digit."""
    context = decimal.Context(prec=1, rounding=decimal.ROUND_UP)
    return float(context.create_decimal_from_float(value))
