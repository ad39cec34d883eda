"""Measures the precision in which a closed op computes, which its types need not show.

A fused kernel takes float64, and works in float32 inside. To find that out, its inputs are scaled
in a few even steps of about one ulp of the narrower type. Over so short a way a smooth function is
a cubic, so the fourth difference of the results is their rounding.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import EPS32, Array, thinned, widen
from gradcheck.program.kernels import Width
from gradcheck.program.program import Kind, Op, Tensor, Trait
from gradcheck.twin.wide_program import WideProgram

# The eps of each type, with the least noise that shows it. One rounding gives about an ulp, and a
# few roundings in float16 give half an ulp of bfloat16.
_IN_16_BITS = {2.0**-7: 0.6 * 2.0**-7, 2.0**-10: 2.0**-10 / 4}
_IN_32_BITS = {EPS32: EPS32 / 4}
# The step in ulps. It is irrational, so that the rounding errors of the steps do not repeat.
_UNEVEN = (math.sqrt(5) - 1) / 2


def is_closed(op: Op) -> bool:
    """Whether its arithmetic is out of sight, in Python or in a kernel of the user's."""
    return op.kind != Kind.OP or op.has(Trait.FOREIGN)


def measure_precision(wide: WideProgram, op: Op, inputs: list[Tensor]) -> None:
    """Makes a closed op opaque if it is narrower inside, and notes its precision in `wide`."""
    if not (eps := _inner_eps(wide, op, inputs)):
        return
    # Where a rule computes in 16 bits, so does its forward op, which cannot show that.
    owner = wide.program.owners.get(op.rule_of)
    for each in (op,) if owner is None or owner.body else (op, owner):
        wide.opaque.setdefault(each, Width.OWN)
        wide.inner_eps[each] = max(eps, wide.inner_eps.get(each, 0.0))


def _inner_eps(wide: WideProgram, op: Op, inputs: list[Tensor]) -> float:
    """That of a narrower type than the op runs in, if its results are rounded so. Else 0."""
    width, own = wide.opaque.get(op, Width.DOUBLE), wide.eps_of(op)
    noise = functools.partial(_noise, wide, op, wide.narrowed(op, inputs, width), width)
    # In a forward op, stairs as coarse as 16 bits may be a quantiser's. A rule is linear.
    for eps, least in (_IN_16_BITS | _IN_32_BITS if op.kind == Kind.RULE else _IN_32_BITS).items():
        if eps > own and least <= (found := noise(eps)) <= limits.RUN_ULPS * eps:
            # Curvature would grow with the step, and an ill-conditioned op is noisy at any step.
            is_flat = noise(limits.FEW_ULPS * eps) <= limits.SUM_ULPS * found
            if is_flat and noise(limits.FEW_ULPS * own) <= limits.NEGLIGIBLE * found:
                return eps
    return 0.0


def _noise(wide: WideProgram, op: Op, inputs: list[Tensor], width: Width, step: float) -> float:
    """The fourth difference of a typical entry as a share of it, in the noisiest output."""
    kernels, program = wide.kernels, wide.program
    moving, floats = program.floats(op.inputs), [program.values[k].eps > 0 for k in op.outputs]

    def results(number: int) -> list[Array]:
        def scaled(value: int, tensor: Tensor) -> Tensor:
            if value not in moving:
                return tensor
            x = kernels.numbers(tensor)
            return kernels.tensor(np.asarray(widen(x) * (1 + number * step * _UNEVEN), x.dtype))

        found = wide.prepared(op, width)(*map(scaled, op.inputs, inputs))
        kept = (tensor for tensor, is_float in zip(found, floats, strict=True) if is_float)
        return [widen(thinned(np.ravel(kernels.numbers(tensor)))) for tensor in kept]

    try:
        outputs = list(map(np.array, zip(*map(results, range(1, 6)), strict=True)))
    except kernels.cannot_run():
        return 0.0
    shares = (np.abs(np.diff(rows, 4, axis=0)[0] / rows[0]) for rows in outputs)
    usable = (share[np.isfinite(share)] for share in shares)
    return max((float(np.median(share)) for share in usable if share.size), default=0.0)
