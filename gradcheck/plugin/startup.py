"""Ends a run whose worker dies while it imports the tests, as each new worker would too."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import pytest


class Announcing:
    """In a worker: leaves the name of the module that it is about to import."""

    def __init__(self, note: str) -> None:
        self._note = Path(note)

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        self._note.write_bytes(bytes(collector.path))


class Watching:
    """In the controller."""

    def __init__(self, config: pytest.Config) -> None:
        self._config, self._folder = config, tempfile.TemporaryDirectory()
        self._starting: dict[Any, Path] = {}
        config.add_cleanup(self._folder.cleanup)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        self._starting[node] = note = Path(self._folder.name, node.gateway.id)
        note.write_text("a plugin or conftest.py")
        node.workerinput["gradcheck_note"] = str(note)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, node: Any) -> None:
        self._starting.pop(node, None)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: Any) -> None:
        if error is not None and node in self._starting:
            module = self._starting[node].read_text(errors="replace")
            problem = f"{module}: the process died while importing it"
            self._config.hook.pytest_collectreport(
                report=pytest.CollectReport(module, "failed", problem, [])
            )
            pytest.exit(problem, pytest.ExitCode.INTERRUPTED)
