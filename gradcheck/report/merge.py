"""Joins the reports of several shards."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from gradcheck.report.entries import Entry, Report, with_completeness
from gradcheck.report.recommendations import earlier_recommendations


def distinct(entries: Iterable[Entry]) -> dict[str, Entry]:
    """By id. An exact repeat counts once; another result with a taken id gets a number."""
    found: dict[str, Entry] = {}
    for entry in entries:
        key, number = entry["id"], 1
        while key in found and {**found[key], "id": entry["id"]} != entry:
            number += 1
            key = f"{entry['id']} (run {number})"
        found[key] = {**entry, "id": key}
    return found


def merge_reports(reports: Sequence[Report]) -> Report:
    merged: Report = {key: value for report in reversed(reports) for key, value in report.items()}
    merged["results"] = list(distinct(e for report in reports for e in report["results"]).values())
    merged["results"].sort(key=lambda entry: entry["id"])
    earlier = (row for report in reports for row in earlier_recommendations(report))
    merged["recommendations"] = list({repr(row): row for row in earlier}.values())
    shards = sorted({shard for report in reports for shard in report.get("shards", ())})
    finished = all(r.get("complete", True) or r.get("lacks_only_shards") for r in reports)
    merged = with_completeness(merged | {"shards": shards}, finished)

    # An empty shard never imports TensorFlow, and so describes less.
    described = [e for r in reports for e in (r["environment"], *r.get("other_environments", ()))]
    merged["environment"] = max(
        (r["environment"] for r in reports if r["results"]), key=len, default=described[0]
    )
    others: list[Any] = []
    for other in described:
        same = (
            isinstance(other, dict) and {**merged["environment"], **other} == merged["environment"]
        )
        if not same and other not in others:
            others.append(other)
    if others:
        merged["other_environments"] = others
    if coverages := [report["coverage"] for report in reports if "coverage" in report]:
        checked = {name for coverage in coverages for name in coverage.get("checked", ())}
        excluded = {k: v for coverage in coverages for k, v in coverage.get("excluded", {}).items()}
        unchecked = {name for coverage in coverages for name in coverage.get("unchecked", ())}
        merged["coverage"] = {
            "checked": sorted(checked),
            "excluded": {name: why for name, why in excluded.items() if name not in checked},
            "unchecked": sorted(unchecked - checked),
        }
    return merged
