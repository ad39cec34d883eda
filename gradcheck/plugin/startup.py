"""Ends a run whose worker dies while it imports the tests, as each new worker would too."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import pytest


class Announcing:
    """In a worker: leaves the name of the module that it is about to import, until it is done."""

    def __init__(self, note: str) -> None:
        self._note = Path(note)

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        self._note.write_bytes(bytes(collector.path))

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self) -> None:
        # The controller cannot tell: xdist drops that news once the last tests are handed out.
        self._note.unlink()


class Watching:
    """In the controller."""

    def __init__(self, config: pytest.Config) -> None:
        self._config, self._folder = config, tempfile.TemporaryDirectory()
        self._notes: dict[Any, Path] = {}
        config.add_cleanup(self._folder.cleanup)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        self._notes[node] = note = Path(self._folder.name, node.gateway.id)
        note.write_text("a plugin or conftest.py")
        node.workerinput["gradcheck_note"] = str(note)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: Any) -> None:
        if error is not None and self._notes[node].exists():
            module = self._notes[node].read_text(errors="replace")
            problem = f"{module}: the process died while importing it"
            self._config.hook.pytest_collectreport(
                report=pytest.CollectReport(module, "failed", problem, [])
            )
            pytest.exit(problem, pytest.ExitCode.INTERRUPTED)
