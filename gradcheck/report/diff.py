"""What changed between two reports."""

from __future__ import annotations

from gradcheck.report.analysis import figure, incompleteness, ulp
from gradcheck.report.entries import Entry, Report, headline, status
from gradcheck.report.merge import distinct
from gradcheck.text import printable

_REGRESSIONS = ("new failures", "errors that grew")
# For each status, those that are a regression after it. docs/reports.md has the table.
_WORSE = {
    "pass": {"skipped", "known fault", "inconclusive", "fail"},
    "expected": {"skipped", "inconclusive", "fail"},
    "skipped": {"known fault", "inconclusive", "fail"},
    "known fault": {"inconclusive", "fail"},
    "inconclusive": {"fail"},
    "fail": set(),
}


def _grew(old: Entry, new: Entry) -> bool:
    """Tenfold and past the old bound, or a hundredfold and no longer negligible beside it."""
    before, after = max(old["error"] or 0.0, ulp(old["dtype"])), new["error"] or 0.0
    bound = old["tolerance"] or 0.0
    return bool(after > max(10 * before, bound) or after > max(100 * before, bound / 100))


def _kind_of_change(old: Entry | None, new: Entry) -> str | None:
    if old is None:
        return "new failures" if status(new) in ("fail", "inconclusive") else "new cases"
    before, after = status(old), status(new)
    if before == after:
        return "errors that grew" if after == "pass" and _grew(old, new) else None
    if after in _WORSE[before]:
        return "new failures"
    return "fixed" if after == "pass" else "other changes"


def compare_reports(old: Report, new: Report, keep_all: bool = False) -> tuple[list[str], bool]:
    """Lines that describe the changes, and whether the gate fails.

    With `keep_all`, a case that vanished fails it too.
    """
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
        if why := incompleteness(report):
            lines.append(f"the {name} report is incomplete: {why}")
    for kind, found in changes.items():
        if found:
            lines += [f"{kind} ({len(found)}):", *(f"  {line}" for line in found)]
    if not any(changes.values()):
        lines.append(f"no changes in {len(after)} results")
    failing = [changes[kind] for kind in _REGRESSIONS]
    if keep_all:
        failing.append(changes["vanished cases"])
    return [printable(line) for line in lines], any(failing) or bool(incompleteness(new))
