"""The call behind a result, for what a report asks of it once the verdict is known."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from gradcheck.results.result import Result

if TYPE_CHECKING:
    from gradcheck.calls.call import Call
    from gradcheck.pipeline.allclose import Draw
    from gradcheck.pipeline.options import Options


class Standard(NamedTuple):
    """What a gradient was judged against, as `examine` takes it."""

    reference: Any
    intended: Any
    options: Options


@dataclass(frozen=True)
class Origin:
    """What it takes to run a check's function again.

    The call holds copies of the weights, so a result loses its origin before it reaches the user.
    """

    call: Call
    standard: Standard | None = None  # None if the check compared two runs
    draw: Draw | None = None  # from the specs of a registered op


def origin_of(result: Result) -> Origin | None:
    return vars(result).get("_origin")


def with_origin(result: Result, origin: Origin | None) -> Result:
    vars(result)["_origin"] = origin
    return result
