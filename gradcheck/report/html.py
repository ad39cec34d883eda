"""A report as one page that needs nothing else."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jinja2

from gradcheck.report import analysis, recommendations
from gradcheck.report.entries import STATUSES, Entry, Report, finite, headline, headroom, status
from gradcheck.settings import DTYPES, FAULT_CLASSES
from gradcheck.text import printable

SYMBOLS = dict(zip(STATUSES, "✗△?◇–✓", strict=True))
_MOST_CARDS, _MOST_POINTS, _FEWEST_BARS = 100, 1500, 5


@dataclass(frozen=True)
class Axis:
    """A logarithmic axis over whole decades, from pixel `start` to pixel `stop`."""

    low: int
    high: int
    start: int
    stop: int

    @classmethod
    def over(cls, values: Sequence[float], start: int, stop: int) -> Axis:
        logs = [min(max(math.log10(value), -30), 30) for value in values if value > 0] or [0.0]
        return cls(math.floor(min(logs)), math.floor(max(logs)) + 1, start, stop)

    def at(self, value: float) -> float:
        log = min(max(math.log10(value), self.low), self.high) if value > 0 else self.low
        return round(
            self.start + (log - self.low) / (self.high - self.low) * (self.stop - self.start), 1
        )

    @property
    def ticks(self) -> list[tuple[str, float]]:
        stride = math.ceil((self.high - self.low) / 5)
        return [(f"1e{k}", self.at(10.0**k)) for k in range(self.low, self.high + 1, stride)]


@functools.cache
def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("gradcheck.report", ""),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": analysis.figure, "status": status, "headline": headline}
    environment.filters |= {"text": _text, "steps": _steps, "picture": _picture, "depth": _depth}
    environment.filters |= {
        "ops": analysis.ops_of,
        "arguments": recommendations.as_arguments,
        "where": recommendations.where,
        "inputs": recommendations.inputs_of,
    }
    return environment.get_template(name)


def render_html(report: Report) -> str:
    groups = analysis.by_status(report)
    results = [entry for entries in groups.values() for entry in sorted(entries, key=headroom)]
    return _template("page.html").render(
        report=report,
        totals=analysis.totals(report),
        groups=groups,
        known=analysis.known_by_class(report),
        classes=FAULT_CLASSES,
        incomplete=analysis.incompleteness(report),
        symbols=SYMBOLS,
        most_cards=_MOST_CARDS,
        notices=analysis.notices(report),
        coverage=analysis.coverage_line(report),
        close=analysis.close_to_failing(report),
        recommended=recommendations.recommendations(report),
        question=recommendations.QUESTION,
        failed_ops=recommendations.ops_without(report),
        earlier=recommendations.earlier_recommendations(report),
        about_earlier=recommendations.EARLIER,
        matrix=_matrix(results),
        scatter=_scatter(results),
        rows=[_row(entry) for entry in results],
    )


def render_result(entry: Entry) -> str:
    """One result, for a notebook."""
    return _template("page.result.html").render(entry=entry)


def _text(value: Any) -> str:
    return "\n".join(map(printable, str(value).split("\n")))


def _row(entry: Entry) -> list[Any]:
    numbers = ("resolution", "left_out", "evaluations", "seconds", "seed")
    intended = ", ".join(map(str, entry.get("intended") or ()))
    runs = ", ".join(f"{stage} {count}" for stage, count in (entry.get("runs") or {}).items())
    remarks = [headline(entry), *(entry.get("notes") or ())]
    if intended:
        remarks.insert(1, f"taken at their word: {intended}")
    if runs:
        remarks.append(f"runs: {runs}")
    return [
        status(entry),
        *(printable(entry[key]) for key in ("id", "op", "check", "dtype", "backend")),
        entry["error"],
        entry["tolerance"],
        finite(headroom(entry)),
        *(finite(entry.get(key)) for key in numbers),
        _text("\n".join(map(str, remarks)).strip()),
        printable(entry.get("framework") or ""),
        finite(entry.get("rounding")),
    ]


def _matrix(results: list[Entry]) -> dict[str, Any]:
    """For each op and float type, the worst result on each backend. `results` come worst first."""
    rows: dict[tuple[str, str], dict[str, dict[str, Entry]]] = {}
    # A comparison of NumPy arrays has no framework, and joins the row of its op.
    usual = {entry["op"]: entry["framework"] for entry in results if entry.get("framework")}
    for entry in (entry for entry in results if entry["dtype"] in DTYPES):
        framework = entry.get("framework") or usual.get(entry["op"], "")
        row = rows.setdefault((entry["op"], framework), {})
        for backend in entry["backend"].split("+"):
            row.setdefault(entry["dtype"], {}).setdefault(backend, entry)

    def rank(op: tuple[str, str]) -> tuple[int, str]:
        found = (status(entry) for cell in rows[op].values() for entry in cell.values())
        return min(map(STATUSES.index, found)), op[0].lower()

    return {
        "dtypes": [dtype for dtype in DTYPES if any(dtype in row for row in rows.values())],
        "rows": {op: rows[op] for op in sorted(rows, key=rank)},
        "has_several_frameworks": len({framework for _, framework in rows} - {""}) > 1,
    }


def _scatter(results: list[Entry]) -> dict[str, Any]:
    measured = [e for e in results if e["error"] is not None and (e["tolerance"] or 0) > 0]
    values = [max(e[key], 1e-17) for e in measured for key in ("error", "tolerance")]
    x, y = Axis.over(values, 60, 470), Axis.over(values, 270, 10)
    points: dict[Any, Any] = {}
    for entry in measured:  # one mark for all that would overlap
        place = x.at(entry["tolerance"]), y.at(entry["error"])
        if len(points) < _MOST_POINTS:
            points.setdefault((place[0] // 4, place[1] // 4, status(entry)), (*place, entry))
    return {"x": x, "y": y, "points": list(points.values())[::-1]}


def _steps(finding: dict[str, Any]) -> dict[str, Any] | None:
    given = finding.get("steps")
    pairs = [p for p in given if isinstance(p, list)] if isinstance(given, list) else []
    pairs = [p for p in pairs if len(p) == 2 and all((finite(v) or 0) > 0 for v in p)]
    if len(pairs) < 2:
        return None
    x, y = Axis.over([p[0] for p in pairs], 50, 310), Axis.over([p[1] for p in pairs], 130, 10)
    return {"x": x, "y": y, "line": " ".join(f"{x.at(a)},{y.at(b)}" for a, b in pairs)}


def _picture(finding: dict[str, Any]) -> dict[str, Any] | None:
    rows = finding.get("picture")
    if not isinstance(rows, list) or not rows or not all(isinstance(r, str) and r for r in rows):
        return None
    cells = [(x, y) for y, row in enumerate(rows) for x, cell in enumerate(row) if cell == "#"]
    path = "".join(f"M{x} {y}h1v1h-1z" for x, y in cells)
    return {"width": len(rows[0]), "height": len(rows), "path": path}


def _depth(entry: Entry) -> dict[str, Any] | None:
    given = (entry.get("details") or {}).get("by_depth")
    rows = [row for row in given if isinstance(row, dict)] if isinstance(given, list) else []
    errors = [finite(row.get("error")) or 0.0 for row in rows]
    if len(rows) < _FEWEST_BARS or max(errors) <= 0:
        return None
    y, pitch = Axis.over([max(errors), max(errors) * 1e-5], 150, 45), 580 / len(rows)
    bars = [
        {
            "name": str(row.get("name")),
            "culprit": bool(row.get("culprit")),
            "error": error,
            "x": round(50 + k * pitch, 1),
            "middle": round(50 + (k + 0.4) * pitch, 1),
            "top": y.at(error),
        }
        for k, (row, error) in enumerate(zip(rows, errors, strict=True))
    ]
    culprits = [bar for bar in bars if bar["culprit"]][-3:]
    return {"y": y, "bars": bars, "width": round(0.8 * pitch, 1), "culprits": culprits}
