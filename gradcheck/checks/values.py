"""`check_values`: computed tensors against expected ones, recorded like any other check."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradcheck.calls.runs import Slot
from gradcheck.checks.announcing import announced
from gradcheck.errors import UsageError, require_choice
from gradcheck.frameworks import loading, nests
from gradcheck.frameworks.nests import to_numpy
from gradcheck.numerics.compare import require_slack
from gradcheck.numerics.layout import Array, epsilon, is_inexact, widen
from gradcheck.pipeline.two_runs import Pair, tally, usual_rounding
from gradcheck.results.result import Result, amended
from gradcheck.settings import FRAMEWORKS


@announced
def check_values(
    actual: Any,
    expected: Any,
    *,
    name: str = "values",
    backend: str = "eager",
    rtol: float | None = None,
    atol: float | None = None,
    time_limit: float | None = None,
    framework: str | None = None,
) -> Result:
    """Checks a tensor, or a nest of them, against a closed form or a reference.

    Floats may differ by 256 ulps of their tensor's scale (4 in 16 bits), and integers
    not at all. `name` and `backend` only label the result.
    """
    __tracebackhide__ = True
    slack = require_slack(rtol, atol)
    owners = (loading.owner(leaf) for _, leaf in nests.leaves(actual, ""))
    require_choice("framework", framework, (None, *FRAMEWORKS))
    framework = framework or next((owner.name for owner in owners if owner), "")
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
        eps = epsilon(array.dtype) if is_inexact(array) else 0.0
        allowed = usual_rounding(widen(goal), eps) if eps else 0.0
        pairs.append(Pair(Slot(path, "output"), array, goal, allowed))
        pairs += _structure(path, value, standard)
    eps = max((epsilon(p.actual.dtype) for p in pairs if is_inexact(p.actual)), default=0.0)
    with np.errstate(all="ignore"):
        result = tally(pairs, ("actual", "expected"), slack, eps)
    pairs = [pair for pair in pairs if pair.slot.name in dict(got)]
    dtype = min((pair.actual.dtype for pair in pairs), key=lambda d: d.itemsize).name
    return amended(
        result,
        name=name,
        check="values",
        backend=backend,
        dtype=dtype,
        rtol=rtol,
        atol=atol,
        framework=framework,
    )


def _structure(path: str, actual: Any, expected: Any) -> list[Pair]:
    """Against a plain array, only the numbers of a sparse or ragged tensor are compared."""
    got, wanted = dict(nests.structure(actual)), dict(nests.structure(expected))
    if got and wanted and got.keys() != wanted.keys():
        raise UsageError(f"actual and expected are different kinds of tensor at {path}")
    return [
        Pair(Slot(path + suffix, "output"), to_numpy(got[suffix]), to_numpy(wanted[suffix]), 0.0)
        for suffix in got
        if wanted
    ]


def _as_array(argument: str, path: str, value: Any) -> Array:
    array = to_numpy(value)
    if not nests.is_array(array):
        raise UsageError(f"{argument} holds a {type(value).__name__} at {path}: pass numbers")
    return array
