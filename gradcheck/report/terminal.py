"""A run as lines for a terminal or a CI log."""

from __future__ import annotations

from gradcheck.report.analysis import (
    by_status,
    coverage_line,
    figure,
    known_by_class,
    notices,
    ops_of,
    totals,
)
from gradcheck.report.entries import Entry, Report, headline, status
from gradcheck.settings import FAULT_CLASSES
from gradcheck.text import printable

HEADER = f"{'verdict':12} {'error':>8} {'tolerance':>9}  case"
_COLOURS = {"fail": "31", "inconclusive": "33", "known fault": "33", "pass": "32"}


def row(entry: Entry, colour: bool = False) -> str:
    word = f"{status(entry):12}"
    if colour and status(entry) in _COLOURS:
        word = f"\x1b[{_COLOURS[status(entry)]}m{word}\x1b[0m"
    numbers = f"{figure(entry['error']):>8} {figure(entry['tolerance']):>9}"
    why = f"  ({headline(entry)[:160]})" if status(entry) == "skipped" else ""
    return f"{word} {numbers}  {printable(entry['id'] + why)}"


def failure_lines(report: Report) -> list[str]:
    groups, lines = by_status(report), []
    for entry in groups["fail"] + groups["inconclusive"]:
        lines += ["", entry["id"], *(entry.get("message") or headline(entry)).split("\n")]
    return [printable(line) for line in lines]


def closing_lines(report: Report) -> list[str]:
    lines = []
    for name, faults in known_by_class(report).items():
        meaning = FAULT_CLASSES.get(name, "a class that this version does not know")
        indent = "  " if name else ""
        if name:
            lines.append(f"{name} ({len(faults)}): {meaning}")
        for reason, entries in faults.items():
            lines.append(f"{indent}known fault in {ops_of(entries)}: {reason}")
    lines += [f"notice: {notice}" for notice in notices(report)]
    return [printable(line) for line in (*lines, coverage_line(report), totals(report)) if line]
