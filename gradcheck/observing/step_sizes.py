"""How far an optimizer that is held back would move each entry of a 16-bit weight."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gradcheck.frameworks import nests
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import Array, epsilon, widen
from gradcheck.observing.events import Weight


def is_narrow(weight: Weight) -> bool:
    dtype = nests.dtype_of(weight.variable)
    return dtype is not None and limits.is_half(epsilon(dtype))


def usual_sizes(
    gradients: dict[Weight, Array | None], optimizer: str, rate_of: Callable[[Weight], Any]
) -> dict[Weight, Array]:
    """SGD moves an entry by its gradient times the learning rate, and the adaptive ones by about
    that rate. Of an optimizer with no such rate nothing is said."""
    sizes = {}
    for weight, gradient in gradients.items():
        if gradient is None or not is_narrow(weight) or (rate := rate_of(weight)) is None:
            continue
        size = np.abs(widen(gradient)) if "SGD" in optimizer else gradient != 0
        sizes[weight] = (size * float(nests.to_numpy(rate))).astype(np.float32)
    return sizes
