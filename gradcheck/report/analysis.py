"""What a report's results add up to: counts, known faults and notices."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, TypeVar

from gradcheck.report.entries import (
    STATUSES,
    Entry,
    Report,
    finite,
    headline,
    headroom,
    is_complete,
    status,
)
from gradcheck.settings import FAULT_CLASSES
from gradcheck.text import listing, round_up, short

_Key = TypeVar("_Key", bound=Hashable)
_ULP = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "float32": 2.0**-23, "complex64": 2.0**-23}
_MARGIN = 4  # of the override that is suggested, over the worst error seen
_FAR_LOOSER = 100
_CLOSE = 2  # headroom below which a pass is close to failing


def ulp(dtype: str) -> float:
    return _ULP.get(dtype, 2.0**-52)


def grouped(entries: Iterable[Entry], key: Callable[[Entry], _Key]) -> dict[_Key, list[Entry]]:
    groups = defaultdict(list)
    for entry in entries:
        groups[key(entry)].append(entry)
    return groups


def by_status(report: Report) -> dict[str, list[Entry]]:
    groups = grouped(report["results"], status)
    return {name: groups[name] for name in STATUSES}


def totals(report: Report) -> str:
    counts = Counter(map(status, report["results"]))
    parts = [f"{counts[name]} {name}" for name in STATUSES if counts[name]]
    noun = "result" if counts.total() == 1 else "results"
    return f"{counts.total()} {noun}" + (f": {', '.join(parts)}" if parts else "")


def close_to_failing(report: Report) -> list[Entry]:
    close = [e for e in report["results"] if e["verdict"] == "pass" and headroom(e) < _CLOSE]
    return sorted(close, key=headroom)


def _largest_error(entry: Entry) -> float:
    return max(
        entry["error"] or 0.0, finite((entry.get("details") or {}).get("largest_error")) or 0.0
    )


class Override(NamedTuple):
    """The `rtol` and `atol` that would do, for the checks of one op in one type."""

    op: str
    dtype: str
    rtol: float
    atol: float


def loose_overrides(report: Report) -> list[Override]:
    """Where checks were handed a tolerance far above every error that they met."""
    exact = ("determinism", "no_gradient")
    passed = [e for e in report["results"] if e["verdict"] == "pass" and e["check"] not in exact]
    found = []
    for (op, dtype), entries in sorted(grouped(passed, lambda e: (e["op"], e["dtype"])).items()):
        errors = [max(_largest_error(entry), ulp(dtype)) for entry in entries]
        scales = [entry.get("scale") or 1.0 for entry in entries]
        rtol = round_up(_MARGIN * max(errors))
        atol = round_up(_MARGIN * max(e * s for e, s in zip(errors, scales, strict=True)))
        used = {key: max(entry.get(key) or 0.0 for entry in entries) for key in ("rtol", "atol")}
        if used["rtol"] > _FAR_LOOSER * rtol or used["atol"] > _FAR_LOOSER * atol:
            found.append(Override(op, dtype, rtol, atol))
    return found


def incompleteness(report: Report) -> str:
    """Why the report is not complete; empty if it is."""
    if is_complete(report):
        return ""
    if report.get("complete", True) or report.get("lacks_only_shards"):
        return f"of its shards, it holds only {listing(report.get('shards', []))}"
    return "a run was interrupted, a module could not be imported, or a process died"


def known_by_class(report: Report) -> dict[str, dict[str, list[Entry]]]:
    """The known faults of each class, by their reason. Those with no class come last."""
    classes = grouped(by_status(report)["known fault"], lambda e: str(e.get("fault_class") or ""))
    order = [*FAULT_CLASSES, *sorted(classes.keys() - FAULT_CLASSES.keys(), reverse=True)]
    return {name: grouped(classes[name], headline) for name in order if name in classes}


def ops_of(entries: Iterable[Entry]) -> str:
    return listing(list(dict.fromkeys(entry["op"] for entry in entries)), 3)


def notices(report: Report) -> list[str]:
    """What deserves a look though nothing failed."""
    results, found = report["results"], []
    if why := incompleteness(report):
        found.append(f"the report is incomplete: {why}")
    seen = {(e["op"], e["known_fault"]) for e in results if e.get("known_fault")}
    unseen = {(e["op"], e["unseen_fault"]) for e in results if e.get("unseen_fault")}
    for op, reason in sorted(unseen - seen):
        found.append(
            f"{op}: a known fault did not reproduce, and may be no longer needed: {reason}"
        )
    declared = [e for e in results if (e.get("details") or {}).get("tolerance_reason")]
    reasons = grouped(declared, lambda e: (e["op"], str(e["details"]["tolerance_reason"])))
    for (op, reason), entries in sorted(reasons.items()):
        if not any(entry["details"].get("tolerance_needed") for entry in entries):
            found.append(f"{op}: its tolerance is no longer needed: {reason}")
    for op, dtype, rtol, atol in loose_overrides(report):
        found.append(
            f"{op}: the override in {dtype} is far looser than needed; "
            f"rtol={short(rtol, 1)}, atol={short(atol, 1)} would do"
        )
    unguarded = [
        e["op"] for e in results if any(str(n).startswith("notice:") for n in e.get("notes") or ())
    ]
    if unguarded:
        names = listing(list(dict.fromkeys(unguarded)))
        found.append(f"autodiff is not finite at a point with no derivative: {names}")
    return found


def coverage_line(report: Report) -> str | None:
    if not (coverage := report.get("coverage")):
        return None
    checked, excluded, unchecked = (
        coverage.get(k, ()) for k in ("checked", "excluded", "unchecked")
    )
    total = len(checked) + len(excluded) + len(unchecked)
    line = f"coverage: {len(checked)} of {total} registered gradients ran"
    line += f"; {len(excluded)} excluded, with reasons in the report" if excluded else ""
    return line + (f"; never ran: {listing(list(unchecked), 20)}" if unchecked else "")


def figure(value: Any) -> str:
    """A number for a table."""
    return short(float(value)) if isinstance(value, int | float) else "-"
