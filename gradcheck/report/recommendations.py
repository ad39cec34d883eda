"""The tolerances that a report recommends, from what its passing results have measured."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradcheck.report.analysis import grouped, loose_overrides
from gradcheck.report.entries import Entry, Report, status
from gradcheck.text import short

QUESTION = (
    "With which rtol and atol does assert_allclose hold between an op's gradient in this type and "
    "its gradient in float64, for an upstream gradient of size 1, on inputs of these shapes and "
    "ranges? The same is given for its values. An op that failed gets none."
)
EARLIER = (
    "An earlier gradcheck took these from the errors of its own checks, and they may be far too "
    "loose. Run the checks again for tolerances to use in a test."
)
Row = dict[str, Any]


def recommendations(report: Report) -> list[Row]:
    """A row for each op, framework, type and set of shapes. Backends that agree share one."""
    failed = _failed(report)
    measured = (
        entry
        for entry in _measured(report)
        if failed.isdisjoint({(*_op(entry), None), (*_op(entry), entry["dtype"])})
    )
    loose = {(row.op, row.dtype) for row in loose_overrides(report)}
    rows: list[Row] = []
    for _, entries in sorted(grouped(measured, _setting).items()):
        alike: dict[str, Row] = {}
        for backend, own in sorted(grouped(entries, lambda e: str(e["backend"])).items()):
            row = _row(own)
            alike.setdefault(repr(row), row)["backends"].append(backend)
        rows += alike.values()
    return [row | {"too_loose": (row["op"], row["dtype"]) in loose} for row in rows]


def earlier_recommendations(report: Report) -> list[Row]:
    """Those that versions 0.1 and 0.2 stored. They answer another question, and are only kept."""
    return [row for row in report.get("recommendations", ()) if "backends" not in row]


def ops_without(report: Report) -> list[str]:
    """Those that were measured, and get no recommendation as they failed another check."""
    failed = _failed(report)
    return sorted({entry["op"] for entry in _measured(report) if (*_op(entry), None) in failed})


def _measured(report: Report) -> list[Entry]:
    return [entry for entry in report["results"] if "allclose" in (entry.get("details") or {})]


def _op(entry: Entry) -> tuple[str, str]:
    return entry["op"], entry.get("framework") or ""


def _failed(report: Report) -> set[tuple[str, str, str | None]]:
    """A known fault rules out the type that it was seen in, and any other failure all types."""
    failures = [entry for entry in report["results"] if entry["verdict"] == "fail"]
    found = {(*_op(e), e["dtype"] if status(e) == "known fault" else None) for e in failures}
    # A test that raised has no framework.
    frameworks = {_op(entry)[1] for entry in report["results"]}
    return found | {(op, each, dtype) for op, own, dtype in found if not own for each in frameworks}


def _setting(entry: Entry) -> tuple[Any, ...]:
    shapes = entry["details"]["allclose"]["shapes"]
    return *_op(entry), entry["dtype"], tuple((name, *shape) for name, shape in shapes.items())


def _row(entries: Sequence[Entry]) -> Row:
    """The loosest of several results, which holds for the inputs of each."""
    measured = [entry["details"]["allclose"] for entry in entries]
    values = [each["values"] for each in measured]
    ends = {
        name: [end for m in measured for end in m["ranges"][name]] for name in measured[0]["shapes"]
    }
    return {
        "op": entries[0]["op"],
        "framework": entries[0].get("framework") or "",
        "dtype": entries[0]["dtype"],
        "backends": [],
        **_loosest(measured),
        "tighter": {
            name: _loosest([each["tighter"][name] for each in measured])
            for name in measured[0]["tighter"]
            if all(name in each["tighter"] for each in measured)
        },
        "values": _loosest(values) if all(values) else None,
        "shapes": measured[0]["shapes"],
        "ranges": {name: [min(ends[name]), max(ends[name])] for name in ends},
        "override_rtol": max(entry.get("rtol") or 0 for entry in entries) or None,
        "override_atol": max(entry.get("atol") or 0 for entry in entries) or None,
    }


def _loosest(tolerances: Sequence[Row]) -> Row:
    return {key: max(each[key] for each in tolerances) for key in ("rtol", "atol")}


def as_arguments(tolerance: Row | None) -> str:
    """As they are pasted into a call of `assert_allclose`."""
    if tolerance is None:
        return "none"
    return f"rtol={short(tolerance['rtol'], 1)}, atol={short(tolerance['atol'], 1)}"


def where(row: Row) -> str:
    return f"{row['framework']}: {', '.join(row['backends'])}"


def inputs_of(row: Row) -> str:
    """Such as "x (3, 4) from -2.9 to 3.1"."""

    def one(name: str, low: float, high: float) -> str:
        span = f"at {low:.3g}" if low == high else f"from {low:.3g} to {high:.3g}"
        return f"{name} {tuple(row['shapes'][name])} {span}"

    return "; ".join(one(name, *ends) for name, ends in row["ranges"].items())
