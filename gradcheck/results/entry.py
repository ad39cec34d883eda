"""A result as an entry of report.json. docs/reports.md describes the format."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gradcheck.report.entries import Entry, finite, plain

if TYPE_CHECKING:
    from gradcheck.results.result import Result


def entry_of(result: Result, id: str, op: str) -> Entry:
    left_out = ("name", "args", "kwargs", "_conditions")
    fields = {key: value for key, value in result.__getstate__().items() if key not in left_out}
    fields |= {key: finite(fields[key]) for key in ("error", "tolerance", "resolution", "scale")}
    fields["rounding"] = finite(result.rounding)
    headroom = finite(result.tolerance / result.error) if result.error else None
    message = "" if result else str(result)
    entry: Entry = plain({"id": id, "op": op, **fields, "headroom": headroom, "message": message})
    return entry
