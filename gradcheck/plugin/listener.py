"""Collects the checks that each test makes, and puts them on the test's report.

Reports are all that travels from a pytest-xdist worker, so everything rides on them as JSON.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Generator
from typing import Any

import pytest

from gradcheck.checks import announcing
from gradcheck.checks.origin import origin_of
from gradcheck.errors import UsageError
from gradcheck.report.entries import Entry, entry_of_skip
from gradcheck.results.entry import entry_of
from gradcheck.results.result import GradientError, Result
from gradcheck.settings import FAULT_CLASSES, Settings
from gradcheck.versions import are_installed


class Listener:
    """The hooks that run around each test, in the process that runs it."""

    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        self._time_limit = settings.time_limit
        self._measure_coverage = config.getoption("gradcheck_coverage")
        self._is_reporting = bool(settings.report)
        self._entries: list[Entry] = []
        self._ran: set[str] = set()
        self._count = 0
        self._described: set[str] | None = None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        def note(result: Result) -> None:
            self._count += 1
            suffix = f" #{self._count}" if self._count > 1 else ""
            self._entries.append(entry_of(result, item.nodeid + suffix, _op_of(result)))

        self._count = 0
        with contextlib.ExitStack() as stack:
            announcing.listeners.append(note)
            stack.callback(announcing.listeners.remove, note)
            announcing.default_time_limit.append(self._time_limit)
            stack.callback(announcing.default_time_limit.pop)
            if self._is_reporting:
                from gradcheck.checks.for_reports import for_a_report  # it imports all of the core

                announcing.completers.append(for_a_report)
                stack.callback(announcing.completers.pop)
            if self._measure_coverage:
                from gradcheck.adapters.tensorflow.coverage import listening_to_gradients

                stack.enter_context(listening_to_gradients(self._ran.add))
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: Any) -> Generator[None, Any, Any]:
        report = yield
        entries, self._entries = self._entries, []
        marker = item.get_closest_marker("gradcheck_known_fault") if call.when == "call" else None
        if marker is not None:
            _apply_known_fault(marker, call, report, entries)
        if report.skipped and not self._count and (case := getattr(item, "gradcheck_case", None)):
            why = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.wasxfail
            entries.append(entry_of_skip(item.nodeid, case, why))
        for entry in entries:
            entry["test_outcome"] = "xfailed" if hasattr(report, "wasxfail") else report.outcome
        if entries:
            report.gradcheck = json.dumps({"results": entries, **self._extras(entries)})
        return report

    def _extras(self, entries: list[Entry]) -> dict[str, Any]:
        from gradcheck.frameworks import loading  # a run with no check needs no NumPy

        extras: dict[str, Any] = {}
        if self._described != set(loading.loaded):
            extras["environment"], self._described = loading.environment(), set(loading.loaded)
            if self._measure_coverage:
                from gradcheck.adapters.tensorflow.coverage import authors_of_gradients

                extras["registered"] = authors_of_gradients()
        if any(entry["verdict"] != "inconclusive" for entry in entries):
            extras["ran"] = sorted(self._ran)
        self._ran.clear()
        return extras


def _op_of(result: Result) -> str:
    from gradcheck.frameworks.op_names import op_name  # it imports NumPy

    origin = origin_of(result)
    return op_name(origin.call.fn) if origin and result.name == "<lambda>" else result.name


def _apply_known_fault(marker: pytest.Mark, call: Any, report: Any, entries: list[Entry]) -> None:
    reason = marker.args[0] if marker.args else marker.kwargs.get("reason")
    if not isinstance(reason, str) or not reason.strip():
        report.outcome, report.longrepr = "failed", "gradcheck_known_fault needs a reason"
        return
    if (fault_class := marker.kwargs.get("fault_class")) not in (None, *FAULT_CLASSES):
        problem = f"fault_class={fault_class!r} is unknown: use one of {', '.join(FAULT_CLASSES)}"
        report.outcome, report.longrepr = "failed", problem
        return
    versions = marker.kwargs.get("versions") or ""
    try:
        if not are_installed(versions):
            return
    except UsageError as error:
        report.outcome, report.longrepr = "failed", str(error)
        return
    if versions:
        reason += f" (seen in {versions})"
    reproduced = call.excinfo is not None and call.excinfo.errisinstance(GradientError)
    if reproduced:
        report.outcome, report.wasxfail = "skipped", f"known fault: {reason}"
    for entry in entries:
        if reproduced and entry["verdict"] == "fail":
            entry["known_fault"] = reason
            entry |= {"fault_class": fault_class} if fault_class else {}
        elif report.passed:
            entry["unseen_fault"] = reason
