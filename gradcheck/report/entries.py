"""The entries of report.json, as plain data. docs/reports.md describes the format."""

from __future__ import annotations

import dataclasses
import math
import platform
from collections import Counter
from numbers import Integral, Real
from pathlib import PurePath
from typing import Any

FORMAT = 1
Entry = dict[str, Any]
Report = dict[str, Any]

# Worst first, which is the order that they are shown in.
STATUSES = ("fail", "known fault", "inconclusive", "expected", "skipped", "pass")


def plain(value: Any) -> Any:
    """`value` in strict JSON: numbers that it cannot hold become text."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = vars(value)
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, Integral):
        return int(value)
    return float(value) if isinstance(value, Real) and math.isfinite(value) else str(value)


def finite(value: Any) -> float | None:
    return float(value) if isinstance(value, Real) and math.isfinite(value) else None


def own_environment(version: str) -> dict[str, Any]:
    """The part of a report's `environment` that needs no framework."""
    system = f"{platform.system()} {platform.machine()}"
    return {"gradcheck": version, "python": platform.python_version(), "platform": system}


def entry_of_error(id: str, reason: str, message: str, made_checks: bool) -> Entry:
    """For a test that failed without a failed check: by an exception, or by killing its process."""
    return {
        "id": f"{id} #error" if made_checks else id,
        "op": id.rpartition("::")[2].partition("[")[0],
        "check": "test",
        "dtype": "",
        "backend": "",
        "verdict": "fail",
        "error": None,
        "tolerance": None,
        "reason": reason.strip().partition("\n")[0][:300],
        "message": message[-4000:],
        "test_outcome": "failed",
    }


def entry_of_skip(id: str, case: dict[str, str], reason: str) -> Entry:
    """For the case of a registered op that a mark or a fixture kept from running."""
    nothing = {"verdict": "inconclusive", "error": None, "tolerance": None}
    return {"id": id, **case, **nothing, "reason": reason, "reason_code": "unsupported"}


def lacks_shards(report: Report) -> bool:
    shards = set(report.get("shards", ()))
    counts = Counter(shard.partition("/")[2] for shard in shards)
    return any(count != str(given) for count, given in counts.items())


def is_complete(report: Report) -> bool:
    return bool(report.get("complete", True)) and not lacks_shards(report)


def with_completeness(report: Report, finished: bool) -> Report:
    """A shard that ran to its end says so, for the sake of the merge that completes it."""
    report = {key: value for key, value in report.items() if key != "lacks_only_shards"}
    if finished and lacks_shards(report):
        return report | {"complete": False, "lacks_only_shards": True}
    return report | {"complete": finished}


def status(entry: Entry) -> str:
    """The verdict, in the light of what the test made of it."""
    verdict, outcome = str(entry["verdict"]), entry.get("test_outcome")
    if verdict == "fail" and entry.get("known_fault"):
        return "known fault"
    if verdict == "inconclusive" and outcome == "skipped":
        return "skipped"
    return "expected" if verdict != "pass" and outcome in ("passed", "xfailed") else verdict


def headroom(entry: Entry) -> float:
    """How many times the error fits into the tolerance."""
    error, tolerance = entry["error"], entry["tolerance"]
    if error is None or tolerance is None:
        return 0.0 if entry["verdict"] == "fail" else math.inf
    return float(tolerance / error) if error else math.inf


def headline(entry: Entry) -> str:
    """Why an entry is not a pass, on one line."""
    if entry.get("known_fault") or entry.get("reason"):
        return str(entry.get("known_fault") or entry["reason"])
    for culprit in entry.get("culprits") or ():
        kind, name = str(culprit.get("kind")), culprit.get("path") or culprit.get("name")
        # The end of a path tells the file, and leaves room for the rest on the line.
        place = "/".join(PurePath(str(culprit.get("source") or "")).parts[-2:])
        at = f" at {place}" if place else ""
        return f"{kind.replace('_', ' ')} '{name}'{at}, {culprit.get('detail')}"
    for finding in entry.get("findings") or ():
        explanation = f": {finding['explanation']}" if finding.get("explanation") else ""
        name = finding.get("input") or finding.get("output")
        return f"'{name}', {finding.get('cause', 'unknown')}{explanation}"
    return ""
