"""Finds what rules out a comparison: the function cannot run, is not finite, or is random."""

from __future__ import annotations

import numpy as np

from gradcheck.calls.defects import UnsupportedError
from gradcheck.calls.engine import Engine
from gradcheck.clock import OutOfTime
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.compare import compare, local_scale
from gradcheck.numerics.layout import Array
from gradcheck.results.inconclusive import RANDOM_REMEDY, inconclusive
from gradcheck.results.result import Condition, Result
from gradcheck.twin.real import RealProblem
from gradcheck.twin.traced import TracedFunction


def unsupported(engine: Engine, error: UnsupportedError) -> Result:
    where = f"{engine.label} mode, backend '{engine.backend}'"
    return inconclusive("unsupported", f"this cannot run in {where}: {error}")


def why_not_comparable(traced: TracedFunction) -> Result | None:
    """An inconclusive result if the function's value is not finite, or differs from run to run."""
    real = traced.real
    not_finite = ~np.isfinite(real.y)
    # Infinite outputs are just left out, unless they are all there is or have spoiled the gradient.
    if real.masked.size == real.y.size or not traced.derivative_is_finite:
        not_finite[real.masked] = True
    if not_finite.any():
        name = real.outputs.find(int(not_finite.argmax())).name
        why = f"'{name}' is not finite at this point. Choose inputs inside the domain"
        return inconclusive("non_finite", why, _conditions=Condition.VALUE_NOT_FINITE)
    repeats = limits.REPEATS if real.inputs.size <= limits.SMALL_INPUT else 1
    if traced.proved_twin is None and _varies(real, repeats):
        return inconclusive("random", RANDOM_REMEDY)
    return None


def unless_random(result: Result, traced: TracedFunction) -> Result:
    """Before a small function with no twin is failed, it must prove that it is not random."""
    if result or result.reason_code == "time" or traced.proved_twin is not None:
        return result
    # A random function could not have given a sharp slope over a whole sweep of step sizes.
    if any(f.steps and f.uncertainty < limits.SHARP * abs(f.numeric) for f in result.findings):
        return result
    small = sum(leaf.value.size for leaf in traced.real.engine.leaves) <= limits.SMALL_INPUT
    if small and _varies(traced.real, limits.REPEATS_BEFORE_FAILING):
        return inconclusive("random", RANDOM_REMEDY)
    return result


def _varies(real: RealProblem, repeats: int) -> bool:
    """Whether repeated runs differ by more than a changing order of summation explains."""

    def run() -> Array:  # never compiled, which would fix what it draws from NumPy
        return real.packed(real.engine.values(real.point))

    try:
        first = run()
        allowed = (
            limits.DECISIVE * limits.rounding_of_a_run(real.precision.eps) * local_scale(first)
        )
        return any(compare(run(), first, allowed).disagrees for _ in range(repeats))
    except OutOfTime:
        return False
    except real.engine.kernels.outside_domain():  # at the very point where it has just run
        return True
