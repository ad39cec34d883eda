"""What a report adds to a result: the culprits of a failure, and the tolerances of a pass.

Both run the user's function again, after its check. Neither may change the verdict, or break the
test that made the check, so whatever goes wrong here becomes a note.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from gradcheck import clock
from gradcheck.checks.origin import Origin, origin_of
from gradcheck.errors import first_line
from gradcheck.pipeline.allclose import NoToleranceError, measure_allclose
from gradcheck.pipeline.culprits import culprits_of_two_runs
from gradcheck.pipeline.examine import examine
from gradcheck.results.result import Result, Verdict, amended
from gradcheck.settings import order_name


def for_a_report(result: Result) -> Result:
    return with_tolerances(result) if result else with_culprits_named(result)


def with_culprits_named(result: Result) -> Result:
    """As `blame` would have named them."""
    may_have_one = result.verdict == Verdict.FAIL or result.reason_code == "non_finite"
    if result.culprits or not may_have_one or result.check == "blame":
        return result
    return _extended(result, _with_culprits, "no culprit was found")


def with_tolerances(result: Result) -> Result:
    if result.dtype in ("float64", "complex128") or not _has_judged_the_gradient(result):
        return result
    return _extended(result, _with_tolerances, "no tolerance is recommended")


def _has_judged_the_gradient(result: Result) -> bool:
    """Whether the check judged the gradient of the user's own function, at an ordinary input.

    A search did not, as its inputs are extreme. Nor did `gradgradcheck`, whose function is itself a
    gradient.
    """
    if (origin := origin_of(result)) is None or "reverse" not in result.modes:
        return False
    if origin.standard is None:
        return result.check.endswith("precision")
    return result.check in ("blame", order_name(origin.standard.options.order))


def _extended(result: Result, extend: Callable[[Result, Origin], Result], lack: str) -> Result:
    if (origin := origin_of(result)) is None:
        return result
    try:
        with origin.call.resumed(), np.errstate(all="ignore"):
            return extend(result, origin)
    except NoToleranceError as error:
        why = str(error)
    except clock.OutOfTime:
        why = "the time ran out"
    except Exception as error:
        why = f"a further run raised {first_line(error, 160)}"
    return amended(result, notes=[*result.notes, f"{lack}, as {why}"])


def _with_culprits(result: Result, origin: Origin) -> Result:
    if origin.standard is not None:
        blamed = examine(origin.call, *origin.standard, blaming=True)
        if blamed.culprits:
            by_depth = {key: blamed.details[key] for key in blamed.details.keys() & {"by_depth"}}
            return amended(result, culprits=blamed.culprits, details=result.details | by_depth)
    return amended(result, culprits=culprits_of_two_runs(origin.call, result))


def _with_tolerances(result: Result, origin: Origin) -> Result:
    found = measure_allclose(origin.call, result.dtype, result.backend, result.seed, origin.draw)
    return amended(result, details=result.details | {"allclose": found})
