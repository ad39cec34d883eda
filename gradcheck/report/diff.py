"""What changed between two reports."""

from __future__ import annotations

from gradcheck.report.analysis import figure, last_place
from gradcheck.report.entries import Entry, Report, headline, status
from gradcheck.report.merge import distinct
from gradcheck.text import printable

_REGRESSIONS = ("new failures", "errors that grew")
_RANK = {"pass": 0, "expected": 0, "skipped": 1, "known fault": 2, "inconclusive": 3, "fail": 4}


def _grew(old: Entry, new: Entry) -> bool:
    """Tenfold and past the old bound, or a hundredfold and no longer negligible beside it."""
    before, after = max(old["error"] or 0.0, last_place(old["dtype"])), new["error"] or 0.0
    bound = old["tolerance"] or 0.0
    return bool(after > max(10 * before, bound) or after > max(100 * before, bound / 100))


def _kind_of_change(old: Entry | None, new: Entry) -> str | None:
    if old is None:
        return "new failures" if status(new) in ("fail", "inconclusive") else "new cases"
    if old["verdict"] == new["verdict"] == "pass":
        return "errors that grew" if _grew(old, new) else None
    if new["verdict"] == "pass":
        return "fixed"
    if old["verdict"] == new["verdict"]:
        return None
    return "new failures" if _RANK[status(new)] > _RANK[status(old)] else "other changes"


def compare_reports(old: Report, new: Report) -> tuple[list[str], bool]:
    """Lines that describe the changes, and whether any of them is a regression."""
    before, after = distinct(old["results"]), distinct(new["results"])
    kinds = (*_REGRESSIONS, "fixed", "other changes", "vanished cases", "new cases")
    changes: dict[str, list[str]] = {kind: [] for kind in kinds}
    for key, entry in after.items():
        earlier = before.get(key)
        if (kind := _kind_of_change(earlier, entry)) is None:
            continue
        text = f"{status(earlier)} -> {status(entry)}" if earlier else status(entry)
        if earlier and kind == "errors that grew":
            text = f"{figure(earlier['error'])} -> {figure(entry['error'])}"
        why = f" ({headline(entry)})" if headline(entry) else ""
        changes[kind].append(f"{key}: {text}{why}")
    changes["vanished cases"] = [key for key in before if key not in after]
    lines = [
        f"{key}: {value} -> {new['environment'][key]}"
        for key, value in old["environment"].items()
        if new["environment"].get(key, value) != value
    ]
    for name, report in (("old", old), ("new", new)):
        if not report.get("complete", True):
            lines.append(f"the {name} report is incomplete")
    for kind, found in changes.items():
        if found:
            lines += [f"{kind} ({len(found)}):", *(f"  {line}" for line in found)]
    if not any(changes.values()):
        lines.append(f"no changes in {len(after)} results")
    return [printable(line) for line in lines], any(changes[kind] for kind in _REGRESSIONS)
