"""Refuses JSON that is no report, so that the rest may rely on each field's type."""

from __future__ import annotations

from typing import Any

from gradcheck.errors import UsageError
from gradcheck.report.entries import FORMAT

_NUMBER, _TEXT = (int, float, type(None)), (str, type(None))
_REQUIRED: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("id", "op", "check", "dtype", "backend", "verdict"), (str,)),
    **dict.fromkeys(("error", "tolerance"), _NUMBER),
}
_OPTIONAL: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("resolution", "scale", "rtol", "atol", "seconds", "evaluations"), _NUMBER),
    **dict.fromkeys(("left_out", "seed", "headroom", "rounding"), _NUMBER),
    **dict.fromkeys(("reason", "message", "known_fault", "unseen_fault", "fault_class"), _TEXT),
    **dict.fromkeys(("findings", "culprits", "notes", "intended"), (list, type(None))),
    "framework": _TEXT,
    **dict.fromkeys(("details", "runs"), (dict, type(None))),
}
_TOLERANCE = dict.fromkeys(("rtol", "atol"), (int, float))


def validate(report: Any) -> None:
    if (
        not isinstance(report, dict)
        or type(report.get("format")) is not int
        or report["format"] < 1
    ):
        raise UsageError("not a gradcheck report: it has no format number")
    if report["format"] > FORMAT:
        raise UsageError(
            f"format {report['format']} is newer than this gradcheck reads ({FORMAT}): upgrade it"
        )
    _require_fields("the report", report, {"environment": (dict,), "results": (list,)}, True)
    lists = dict.fromkeys(("shards", "other_environments", "recommendations"), (list,))
    flags = dict.fromkeys(("complete", "lacks_only_shards"), (bool,))
    _require_fields("the report", report, {**lists, **flags, "coverage": (dict,)}, False)
    coverage = report.get("coverage", {})
    parts = {"checked": (list,), "unchecked": (list,), "excluded": (dict,)}
    _require_fields("coverage", coverage, parts, False)
    names = [
        *report.get("shards", ()),
        *coverage.get("checked", ()),
        *coverage.get("unchecked", ()),
    ]
    if not all(isinstance(name, str) for name in names):
        raise UsageError("not a gradcheck report: shards and coverage must list text")
    for number, entry in enumerate(report["results"], 1):
        _require_fields(f"result {number}", entry, _REQUIRED, True)
        _require_fields(f"result {number}", entry, _OPTIONAL, False)
        if entry["verdict"] not in ("pass", "fail", "inconclusive"):
            raise UsageError(f"result {number} has the unknown verdict {entry['verdict']!r}")
        for finding in entry.get("findings") or ():
            _require_fields(f"a finding of result {number}", finding, {}, False)
        for culprit in entry.get("culprits") or ():
            _require_fields(f"a culprit of result {number}", culprit, {}, False)
        if "allclose" in (details := entry.get("details") or {}):
            _validate_allclose(f"'allclose' of result {number}", details["allclose"])
    for row in report.get("recommendations", ()):
        _require_fields(
            "a recommendation", row, {"op": (str,), "dtype": (str,), **_TOLERANCE}, True
        )


def _validate_allclose(what: str, measured: Any) -> None:
    parts = {
        "values": (dict, type(None)),
        **dict.fromkeys(("tighter", "shapes", "ranges"), (dict,)),
    }
    _require_fields(what, measured, {**_TOLERANCE, **parts}, True)
    values = [] if measured["values"] is None else [measured["values"]]
    for tolerance in (*values, *measured["tighter"].values()):
        _require_fields(what, tolerance, _TOLERANCE, True)
    for name, shape in measured["shapes"].items():
        ends = measured["ranges"].get(name)
        if not (_are_numbers(shape) and _are_numbers(ends) and len(ends) == 2):
            raise UsageError(f"not a gradcheck report: {what} has no valid shapes and ranges")


def _are_numbers(items: Any) -> bool:
    return isinstance(items, list) and all(isinstance(item, int | float) for item in items)


def _require_fields(what: str, item: Any, fields: dict[str, Any], needed: bool) -> None:
    if not isinstance(item, dict):
        raise UsageError(f"not a gradcheck report: {what} is no object")
    for name, types in fields.items():
        value = item.get(name)
        negative = isinstance(value, int | float) and value < 0  # all are sizes or counts
        if (not isinstance(value, types) or negative) if name in item else needed:
            raise UsageError(f"not a gradcheck report: {what} has no valid '{name}'")
