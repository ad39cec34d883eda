"""Turns registered ops into tests, and chooses which tests run."""

from __future__ import annotations

import traceback
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from gradcheck.errors import UsageError, first_line
from gradcheck.recording import unrecorded
from gradcheck.settings import Settings
from gradcheck.text import printable

if TYPE_CHECKING:
    from gradcheck.registry.cases import Case
    from gradcheck.registry.declaration import Op


class OpItem(pytest.Item):
    def __init__(self, *, case: Case, siblings: list[Case], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.case, self._siblings = case, siblings
        self.add_marker("gradcheck")
        if fault := case.known_fault:
            self.add_marker(
                pytest.mark.gradcheck_known_fault(fault.reason, versions=fault.versions)
            )

    def runtest(self) -> None:
        from gradcheck.registry.cases import run_case

        __tracebackhide__ = True
        result = run_case(self.case)
        if result.reason_code == "unsupported":
            others = (c for c in self._siblings if c is not self.case and c.check != "no_gradient")
            with unrecorded():
                if any(map(_can_run, others)):
                    pytest.skip(str(result.reason))
        result.raise_for_verdict()

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if hasattr(excinfo.value, "result") or isinstance(excinfo.value, UsageError):
            return f"{excinfo.value}\n\nregistered at {self.case.op.place}"
        excinfo.traceback = excinfo.traceback.cut(path=__file__).filter(excinfo)
        return excinfo.getrepr(style="short", tbfilter=False)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, int(self.case.op.place.rpartition(":")[2]) - 1, self.name


def _can_run(case: Case) -> bool:
    from gradcheck.registry.cases import run_case

    try:
        return run_case(case).reason_code != "unsupported"
    except Exception:  # that case reports its own error
        return True


class Collection:
    def __init__(self, settings: Settings, shard: tuple[int, int] | None) -> None:
        self._settings, self._shard = settings, shard
        self._ops: dict[str, Op] = {}

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, collector: Any, name: str, obj: Any) -> list[OpItem] | None:
        if name != "__gradcheck_ops__":
            return None
        from gradcheck.registry.cases import cases_of
        from gradcheck.registry.declaration import duplicate_message

        items = []
        for op in obj.values():
            if (first := self._ops.setdefault(op.name, op)).place != op.place:
                raise UsageError(f"{op.place}: {duplicate_message(op, first)}")
            cases = cases_of(op, self._settings)
            for case in cases:
                title = printable(case.id).replace("::", ":")
                items.append(OpItem.from_parent(collector, name=title, case=case, siblings=cases))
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
