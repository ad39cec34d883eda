"""Completes a result with what was called, and how."""

from __future__ import annotations

from typing import Any

from gradcheck.calls.call import Call
from gradcheck.checks.origin import Origin, Standard, with_origin
from gradcheck.results.result import Result, amended


def described(
    result: Result, call: Call, standard: Standard | None = None, /, **settings: Any
) -> Result:
    """`settings` are further fields. A 16-bit type that the check has seen inside stays."""
    narrowest = {"dtype": result.dtype} if result.dtype else {}
    fields = {**call.facts(), **narrowest, **settings}
    result = amended(result, **fields, notes=result.notes + call.notes)
    return with_origin(result, Origin(call, standard))
