"""Replaces a worker before it runs out of memory maps.

XLA keeps every function that it ever compiled, at some 25 maps each. At Linux's limit the process
aborts, and whichever case was running would take the blame.

Only the "load" and "worksteal" modes of pytest-xdist can hand a test to another worker. In the
others no worker retires, and none that crashed is replaced, as it would get the same test again.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest


def maps_are_running_out() -> bool:
    try:
        limit = int(Path("/proc/sys/vm/max_map_count").read_bytes())
        return Path("/proc/self/maps").read_bytes().count(b"\n") > limit / 2
    except OSError:  # not Linux
        return False


class Retiring:
    """In a worker: gives notice on a test's last report, and exits in place of the next test."""

    def __init__(self) -> None:
        self._gave_notice = False

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> None:
        if maps_are_running_out():
            self._gave_notice = True
            runner: Any = item.config.pluginmanager.get_plugin("runner")
            runner.pytest_runtest_teardown(item, None)  # the fixtures of module and session too

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, Any]:
        report = yield
        if self._gave_notice:
            report.gradcheck_retiring = True
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self) -> None:
        if self._gave_notice:
            os._exit(0)


class Rescheduling:
    """In the controller: hands that next test to another worker."""

    def __init__(self, config: pytest.Config) -> None:
        self._retiring: set[Any] = set()
        self._scheduler: Any = None
        self._possible = config.getoption("dist", "no") in ("load", "worksteal")
        if not self._possible:
            config.option.maxworkerrestart = "0"

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["gradcheck_may_retire"] = self._possible
        send = node.sendcommand

        def send_unless_dead(name: str, **arguments: object) -> None:
            # A worker can die before the scheduler hears of it. Its tests are handed on then.
            with contextlib.suppress(OSError):
                send(name, **arguments)

        node.sendcommand = send_unless_dead

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, node: Any) -> None:
        # xdist dismisses a worker that starts during the last test. If that test then comes back,
        # it takes the worker for one of its own, and aborts the run unless the scheduler knows it.
        if self._scheduler is not None and node not in self._scheduler.nodes:
            self._scheduler.add_node(node)

    def pytest_runtest_logreport(self, report: Any) -> None:
        if getattr(report, "gradcheck_retiring", False):
            self._retiring.add(report.node)

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str, report: Any, sched: Any) -> None:
        self._scheduler = sched
        if report.node in self._retiring:
            report.outcome = "rerun"
            sched.mark_test_pending(crashitem)
