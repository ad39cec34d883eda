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
from gradcheck.report.entries import Report
from gradcheck.report.markdown import render_markdown
from gradcheck.report.recommendations import QUESTION, earlier_recommendations, recommendations
from gradcheck.report.validation import validate

LARGEST_FILE = 256 << 20
_NAMES = ("report.json", "report.html", "report.md")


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

    rows, earlier = recommendations(report), earlier_recommendations(report)
    whole = {**report, "recommendations": rows + earlier}
    if rows or not earlier:
        whole["recommendations_answer"] = QUESTION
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
        validate(report)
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
