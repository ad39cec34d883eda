"""The inconclusive results that several checks give."""

from __future__ import annotations

import math
from typing import Any

from gradcheck.errors import first_line
from gradcheck.results.result import Result, Verdict

RANDOM_REMEDY = (
    "fn gives different values for the same arguments. Draw random numbers from a seed or from the "
    "framework's own generator, or name hidden state in `variables`"
)


def inconclusive(code: str, reason: str, **fields: Any) -> Result:
    fields.setdefault("resolution", math.inf)
    return Result(verdict=Verdict.INCONCLUSIVE, reason_code=code, reason=reason, **fields)


def cannot_run(where: str, error: BaseException) -> Result:
    return inconclusive("unsupported", f"this cannot run {where}: {first_line(error)}")


def out_of_time(what: str = "nothing was compared", **fields: Any) -> Result:
    reason = f"the time limit was reached: {what}. Allow more time, or narrow the check with `wrt`"
    return inconclusive("time", reason, **fields)
