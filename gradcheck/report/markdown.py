"""A report that fits in a pull-request comment."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from gradcheck.report import analysis, recommendations
from gradcheck.report.analysis import figure
from gradcheck.report.entries import Report, headline
from gradcheck.report.recommendations import Row
from gradcheck.text import printable

_MOST_ROWS, _MOST_TOLERANCES, _LONGEST_CELL = 15, 50, 250


def escaped(text: object) -> str:
    """Text that Markdown shows as it is: no markup, links, mentions or table breaks."""
    whole = printable(str(text))
    cut = whole if len(whole) <= _LONGEST_CELL else whole[:_LONGEST_CELL] + "..."
    cut = cut.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    cut = re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", cut)
    return re.sub(
        r"[@#]|:(?=//|[\w+-]+:)|(?<=www)\.|(?i:(?<=gh)-(?=\d))",
        lambda m: f"&#{ord(m[0])};&#8203;",
        cut,
    )


class _Markup(str):
    """A cell in which the user's text has been escaped already."""


def _cell(text: object) -> str:
    return text if isinstance(text, _Markup) else escaped(text)


def _tolerances(shared: Row | None, tighter: Mapping[str, Row]) -> _Markup:
    """As code, so that each is easy to copy."""
    lines = [f"`{recommendations.as_arguments(shared)}`"]
    for name, own in tighter.items():
        lines.append(f"{escaped(name)} alone: `{recommendations.as_arguments(own)}`")
    return _Markup("<br>".join(lines))


def _table(
    title: str,
    header: Sequence[str],
    rows: Sequence[Sequence[object]],
    lead: str = "",
    most: int = _MOST_ROWS,
) -> list[str]:
    if not rows:
        return []
    lines = ["", f"### {title}", "", *([lead, ""] if lead else [])]
    lines += [f"| {' | '.join(header)} |", "|" + "---|" * len(header)]
    lines += [f"| {' | '.join(map(_cell, row))} |" for row in rows[:most]]
    if len(rows) > most:
        lines += ["", f"And {len(rows) - most} more, in report.html."]
    return lines


def _recommended(report: Report) -> list[str]:
    def cells(row: Row) -> list[object]:
        tolerances = _tolerances(row, row["tighter"]), _tolerances(row["values"], {})
        setting = recommendations.where(row), recommendations.inputs_of(row)
        return [row["op"], row["dtype"], *tolerances, *setting]

    header = ["Op", "Dtype", "Gradient", "Values", "Backends", "Inputs"]
    rows = list(map(cells, recommendations.recommendations(report)))
    lines = _table(
        "Recommended tolerances", header, rows, recommendations.QUESTION, _MOST_TOLERANCES
    )
    earlier = [
        [row["op"], row["dtype"], figure(row["rtol"]), figure(row["atol"])]
        for row in recommendations.earlier_recommendations(report)
    ]
    title, header = "Tolerances from an earlier version", ["Op", "Dtype", "rtol", "atol"]
    return lines + _table(title, header, earlier, recommendations.EARLIER)


def render_markdown(report: Report) -> str:
    groups = analysis.by_status(report)
    setting = ", ".join(f"{key} {value}" for key, value in report["environment"].items())
    lines = [f"## gradcheck: {analysis.totals(report)}", ""]
    if why := analysis.incompleteness(report):
        lines += [f"**Incomplete:** {escaped(why)}.", ""]
    lines.append(escaped(setting))
    if coverage := analysis.coverage_line(report):
        lines += ["", escaped(coverage)]
    rows = [
        [e["id"], figure(e["error"]), figure(e["tolerance"]), headline(e)] for e in groups["fail"]
    ]
    lines += _table("Failures", ["Case", "Error", "Tolerance", "Why"], rows)
    for name, faults in analysis.known_by_class(report).items():
        known = [(analysis.ops_of(entries), why) for why, entries in faults.items()]
        title = f"Known faults: {escaped(name)}" if name else "Known faults"
        lines += _table(title, ["Ops", "Reason"], known)
    rows = [[entry["id"], headline(entry)] for entry in groups["inconclusive"]]
    lines += _table("Inconclusive", ["Case", "Why"], rows)
    close = analysis.close_to_failing(report)
    rows = [[e["id"], figure(e["error"]), figure(e["tolerance"])] for e in close]
    lines += _table("Close to failing", ["Case", "Error", "Tolerance"], rows)
    lines += _table("Notices", ["Notice"], [[notice] for notice in analysis.notices(report)])
    lines += _recommended(report)
    return "\n".join(lines) + "\n"
