"""Finds registered ops, and chooses which tests run."""

from __future__ import annotations

import atexit
import gc
import traceback
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from gradcheck.errors import UsageError, first_line
from gradcheck.settings import Settings

if TYPE_CHECKING:
    from gradcheck.registry.declaration import Op


class Collection:
    """The hooks that decide which tests there are, and which of them this run takes."""

    def __init__(self, settings: Settings, shard: tuple[int, int] | None) -> None:
        self._settings, self._shard = settings, shard
        self._ops: dict[str, Op] = {}

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, Any, Any]:
        """Searching TensorFlow for garbage, as it loads and at exit, costs a worker a second."""
        if not session.config.getoption("gradcheck_command"):
            return (yield)
        atexit.register(gc.freeze)
        gc.disable()
        try:
            return (yield)
        finally:
            gc.enable()

    @pytest.hookimpl(wrapper=True)
    def pytest_collect_file(self, file_path: Path, parent: Any) -> Generator[None, Any, Any]:
        """The commands also take the modules that register ops. Nothing else is imported."""
        found = yield
        other = file_path.suffix == ".py" and file_path.name != "conftest.py"
        if other and parent.config.getoption("gradcheck_command"):
            # The collector of doctests is a Module too, and collects nothing else.
            modules = (c for c in found if isinstance(c, pytest.Module))
            taken = any("Doctest" not in type(module).__name__ for module in modules)
            text = file_path.read_bytes()
            if not taken and b"gradcheck" in text and b"register" in text:
                found.append(pytest.Module.from_parent(parent, path=file_path))
        return found

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, collector: Any, name: str, obj: Any) -> list[Any] | None:
        if name != "__gradcheck_ops__":
            return None
        from gradcheck.plugin.op_tests import tests_of
        from gradcheck.registry.declaration import duplicate_message

        items: list[Any] = []
        for op in obj.values():
            if (first := self._ops.setdefault(op.name, op)).place != op.place:
                raise UsageError(f"{op.place}: {duplicate_message(op, first)}")
            items += tests_of(op, self._settings, collector)
        return items

    def pytest_exception_interact(self, node: Any, call: Any, report: Any) -> None:
        """Puts a collection error on one line, with its place."""
        error = call.excinfo.value
        if isinstance(error, pytest.Collector.CollectError):
            error = error.__cause__ or error
        ours = isinstance(error, UsageError) or node.config.getoption("gradcheck_command")
        if isinstance(report, pytest.CollectReport) and ours:
            report.longrepr = _one_line(error, node.path)

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, config: pytest.Config, items: list[pytest.Item]
    ) -> Generator[None]:
        command = config.getoption("gradcheck_command")
        if command and command.startswith("paths:") and not session.testsfailed:
            for path in map(Path, command.removeprefix("paths:").split("\n")):
                if not any(item.path.is_relative_to(path) for item in items):
                    problem = f"{path}: holds no tests and no registered ops"
                    report = pytest.CollectReport(str(path), "failed", problem, [])
                    config.hook.pytest_collectreport(report=report)
        if command and session.testsfailed:
            items.clear()  # pytest-xdist would run the rest
        yield
        if self._shard:
            number, count = self._shard
            chosen = set(sorted(item.nodeid for item in items)[number - 1 :: count])
            config.hook.pytest_deselected(items=[i for i in items if i.nodeid not in chosen])
            items[:] = [item for item in items if item.nodeid in chosen]


def _one_line(error: BaseException, path: Path) -> str:
    if isinstance(error, SyntaxError):
        return f"{error.filename}:{error.lineno}: SyntaxError: {error.msg}"
    lines = [
        f.lineno for f in traceback.extract_tb(error.__traceback__) if Path(f.filename) == path
    ]
    place = f"{path}:{lines[-1]}" if lines else str(path)
    if isinstance(error, UsageError):
        return str(error) if str(error).startswith(str(path)) else f"{place}: {error}"
    return f"{place}: {first_line(error)}"
