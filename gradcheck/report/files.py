"""Reads and writes report files."""

from __future__ import annotations

import json
import math
import os
import stat
import tempfile
from pathlib import Path
from typing import Any

from gradcheck.errors import UsageError
from gradcheck.report.analysis import recommendations
from gradcheck.report.entries import FORMAT, Report
from gradcheck.report.markdown import render_markdown

LARGEST_FILE = 256 << 20
_NAMES = ("report.json", "report.html", "report.md")
_NUMBER, _TEXT = (int, float, type(None)), (str, type(None))
_REQUIRED: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("id", "op", "check", "dtype", "backend", "verdict"), (str,)),
    **dict.fromkeys(("error", "tolerance"), _NUMBER),
}
_OPTIONAL: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("resolution", "scale", "rtol", "atol", "seconds", "evaluations"), _NUMBER),
    **dict.fromkeys(("left_out", "seed", "headroom", "rounding"), _NUMBER),
    **dict.fromkeys(("reason", "message", "known_fault", "unseen_fault", "fault_class"), _TEXT),
    **dict.fromkeys(("findings", "notes", "intended"), (list, type(None))),
    "framework": _TEXT,
    **dict.fromkeys(("details", "runs"), (dict, type(None))),
}


def require_writable(folder: str | os.PathLike[str]) -> None:
    """Tries the folder, or the nearest one above it that exists, and leaves nothing behind."""
    path = Path(folder).absolute()
    try:
        with tempfile.TemporaryFile(
            dir=next(p for p in (path, *path.parents) if os.path.lexists(p))
        ):
            taken = [name for name in _NAMES if (path / name).is_dir()]
    except OSError as error:
        raise UsageError(f"cannot write a report to {folder}: {error.strerror}") from None
    if taken:
        raise UsageError(f"cannot write a report to {folder}: {taken[0]} there is a folder")


def write_report(report: Report, folder: Path) -> None:
    """Each file is replaced whole, and none before all three are ready."""
    from gradcheck.report.html import render_html  # Jinja is slow to import

    whole = {**report, "recommendations": recommendations(report)}
    texts = json.dumps(whole, allow_nan=False) + "\n", render_html(report), render_markdown(report)
    folder.mkdir(parents=True, exist_ok=True)
    drafts = [folder / f".{name}.{os.getpid()}.tmp" for name in _NAMES]
    try:
        for draft, text in zip(drafts, texts, strict=True):
            draft.write_bytes(text.encode("utf-8", "backslashreplace"))
        for draft, name in zip(drafts, _NAMES, strict=True):
            draft.replace(folder / name)
    finally:
        for draft in drafts:
            draft.unlink(missing_ok=True)


def read_report(path: str | os.PathLike[str]) -> Report:
    """From a report.json, or its folder, in UTF-8, UTF-16 or UTF-32."""
    file = Path(path, "report.json") if Path(path).is_dir() else Path(path)
    try:
        report: Report = _parse(_content(file))
        _validate(report)
    except OSError as error:
        raise UsageError(f"{file}: {error.strerror}") from None
    except UsageError as error:
        raise UsageError(f"{file}: {error}") from None
    return report


def _content(file: Path) -> bytes:
    info = file.stat()
    with open(file, "rb") as stream:
        known_large = stat.S_ISREG(info.st_mode) and info.st_size > LARGEST_FILE
        if known_large or len(content := stream.read(LARGEST_FILE + 1)) > LARGEST_FILE:
            raise UsageError(f"too large: the limit for a report is {LARGEST_FILE >> 20} MiB")
    return content


def _parse(content: bytes) -> Any:
    if not content.strip():
        raise UsageError("the file is empty")
    try:
        return json.loads(
            content, parse_constant=lambda _: None, parse_float=_real, parse_int=_integer
        )
    except UnicodeDecodeError:
        raise UsageError("not JSON text in UTF-8 or UTF-16, or truncated") from None
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise UsageError(
            f"truncated or not JSON: {error.msg.removesuffix(' at')} at {place}"
        ) from None
    except RecursionError:
        raise UsageError("not a gradcheck report: nested too deeply") from None


def _real(text: str) -> float:
    if math.isinf(number := float(text)):
        raise UsageError(
            f"not a gradcheck report: the number {text[:12]}... is too long or too large"
        )
    return number


def _integer(text: str) -> int:
    _real(text)
    return int(text)


def _validate(report: Any) -> None:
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
    lists = {"shards": (list,), "other_environments": (list,), "coverage": (dict,)}
    flags = dict.fromkeys(("complete", "lacks_only_shards"), (bool,))
    _require_fields("the report", report, {**lists, **flags}, False)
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


def _require_fields(what: str, item: Any, fields: dict[str, Any], needed: bool) -> None:
    if not isinstance(item, dict):
        raise UsageError(f"not a gradcheck report: {what} is no object")
    for name, types in fields.items():
        value = item.get(name)
        negative = isinstance(value, int | float) and value < 0  # all are sizes or counts
        if (not isinstance(value, types) or negative) if name in item else needed:
            raise UsageError(f"not a gradcheck report: {what} has no valid '{name}'")
