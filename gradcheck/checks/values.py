"""`check_values`: computed tensors against expected ones, recorded like any other check."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradcheck.autodiff import nests
from gradcheck.autodiff.nests import to_numpy
from gradcheck.autodiff.runs import Slot
from gradcheck.checks.comparison import Pair, is_inexact, last_places, tally
from gradcheck.errors import UsageError, require_tolerance
from gradcheck.numerics.agreement import widen
from gradcheck.numerics.problem import Array, epsilon, peak
from gradcheck.recording import recorded
from gradcheck.result import Result, amended


@recorded
def check_values(
    actual: Any,
    expected: Any,
    *,
    name: str = "values",
    backend: str = "eager",
    rtol: float | None = None,
    atol: float | None = None,
) -> Result:
    """Checks a tensor, or a nest of them, against a closed form or a reference.

    Floats may differ by 256 last places of their tensor's scale (4 in 16 bits), and integers
    not at all. `name` and `backend` only label the result.
    """
    __tracebackhide__ = True
    slack = require_tolerance("rtol", rtol), require_tolerance("atol", atol)
    single = nests.is_array(actual) or nests.is_variable(actual)
    got, wanted = ([(name, n)] if single else nests.leaves(n, name) for n in (actual, expected))
    if not got or [path for path, _ in got] != [path for path, _ in wanted]:
        raise UsageError(
            f"actual holds {[p for p, _ in got]} and expected {[p for p, _ in wanted]}: "
            "pass the same non-empty structure for both"
        )
    pairs = []
    for (path, value), (_, standard) in zip(got, wanted, strict=True):
        array, goal = _as_array("actual", path, value), _as_array("expected", path, standard)
        allowed = last_places(epsilon(array.dtype)) * peak(widen(goal)) if is_inexact(array) else 0
        pairs.append(Pair(Slot(path, "output"), array, goal, allowed))
    with np.errstate(all="ignore"):
        result = tally(pairs, ("actual", "expected"), *slack)
    dtype = min((pair.actual.dtype for pair in pairs), key=lambda d: d.itemsize).name
    return amended(
        result, name=name, check="values", backend=backend, dtype=dtype, rtol=rtol, atol=atol
    )


def _as_array(argument: str, path: str, value: Any) -> Array:
    tensor = nests.is_array(value) or nests.is_variable(value)
    array = to_numpy(nests.values_of(value) if tensor else value)
    if not nests.is_array(array):
        raise UsageError(f"{argument} holds a {type(value).__name__} at {path}: pass numbers")
    return array
