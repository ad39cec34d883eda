"""Gathers the results of a run, and keeps its report on disk up to date."""

from __future__ import annotations

import json
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pytest

import gradcheck
from gradcheck.audit.excluded import EXCLUDED
from gradcheck.report.entries import (
    FORMAT,
    Entry,
    Report,
    entry_of_error,
    own_environment,
    with_completeness,
)
from gradcheck.report.files import write_report
from gradcheck.report.terminal import closing_lines
from gradcheck.settings import Settings


def entries_of(report: Any) -> list[Entry]:
    """A test's results; and one for the test itself, if it failed for another reason."""
    entries: list[Entry] = json.loads(getattr(report, "gradcheck", "{}")).get("results", [])
    if report.failed and all(entry["verdict"] == "pass" for entry in entries):
        crash = getattr(report.longrepr, "reprcrash", None)
        reason = (
            "its process died"
            if _crashed(report)
            else str(getattr(crash, "message", report.longrepr))
        )
        # A subtest has its parent's id, and a title of its own.
        subtest = ""
        if hasattr(report, "context"):
            subtest = report.head_line.removeprefix(report.location[2])
        entry = entry_of_error(report.nodeid, reason, report.longreprtext, bool(entries))
        entries.append(entry | {"id": entry["id"] + subtest})
    return entries


def _crashed(report: Any) -> bool:
    return bool(report.failed) and report.when not in ("setup", "call", "teardown")


class Reporter:
    """The hooks that gather the results of all tests, and write the report."""

    def __init__(
        self, config: pytest.Config, settings: Settings, shard: tuple[int, int] | None
    ) -> None:
        self._config, self._settings, self._shard = config, settings, shard
        self.folder = settings.report and Path(config.invocation_params.dir, settings.report)
        self._asked = bool(config.getoption("gradcheck_report"))
        self._entries: list[Entry] = []
        self._environment = own_environment(gradcheck.__version__)
        self._registered: dict[str, str] = {}
        self._ran: set[str] = set()
        self._used, self._complete, self._lost, self._next_save = False, False, False, 0.0
        self._waiting: set[str] = set()  # the tests that were collected, and have not ended yet
        self._collected = self.written = False

    @property
    def finished(self) -> bool:
        return self._complete

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.pytest_xdist_node_collection_finished([item.nodeid for item in session.items])

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        if ids and not self._collected and not self._config.getoption("collectonly"):
            self._waiting, self._collected = set(ids), True
            self._save()  # so that an earlier run's report cannot pass for this one's

    def pytest_runtest_logreport(self, report: Any) -> None:
        carried = json.loads(getattr(report, "gradcheck", "{}"))
        self._used |= bool(carried)
        self._lost |= _crashed(report)
        if report.when == "call" or report.failed or report.skipped:
            self._waiting.discard(report.nodeid)
        self._environment |= carried.get("environment", {})
        self._registered |= carried.get("registered", {})
        self._ran.update(carried.get("ran", ()))
        entries = entries_of(report)
        self._entries += entries
        if entries and time.monotonic() >= self._next_save:
            start = time.monotonic()
            self._save()  # so that a killed run leaves what it had
            if len(self._entries) > 30:
                self._next_save = start + 50 * (time.monotonic() - start)

    def pytest_collectreport(self, report: Any) -> None:
        self._lost |= report.failed

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        stopped = session.shouldfail or session.shouldstop or exitstatus not in (0, 1, 5)
        self._complete = not (stopped or self._lost or self._waiting)
        ran_nothing = not (self._collected or self._lost or self._shard and self._complete)
        if not ran_nothing and not self._config.getoption("collectonly"):
            self._save()

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        lines = closing_lines(self.report()) if self._used else []
        if self.folder and self.written:
            lines.append(f"report: {self.folder / 'report.html'}")
        if lines:
            terminalreporter.section("gradcheck")
            for line in lines:
                terminalreporter.line(line)

    def _save(self) -> None:
        if self.folder and (self._used or self._asked):
            write_report(self.report(), self.folder)
            self.written = True

    def report(self) -> Report:
        report: Report = {
            "format": FORMAT,
            "created": datetime.now(UTC).isoformat(timespec="seconds"),
            "complete": self._complete,
            "seed": self._settings.seed,
            "shards": ["{}/{}".format(*self._shard)] if self._shard else [],
            "environment": self._environment,
            "results": sorted(self._entries, key=lambda entry: entry["id"]),
        }
        if self._config.getoption("gradcheck_coverage"):
            report["coverage"] = self._coverage()
        return with_completeness(report, self._complete)

    def _coverage(self) -> dict[str, Any]:
        audit = self._config.getoption("gradcheck_command") == "audit"
        wanted = {name for name, owner in self._registered.items() if audit or owner == "user"}
        reasons = EXCLUDED if audit else {}
        missing = sorted(wanted - self._ran)
        return {
            "checked": sorted(wanted & self._ran),
            "excluded": {name: reasons[name] for name in missing if name in reasons},
            "unchecked": [name for name in missing if name not in reasons],
        }
