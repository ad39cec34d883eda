"""The cases of a registered op as ordinary test functions, to which fixtures and marks apply."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import pytest

from gradcheck.errors import UsageError
from gradcheck.registry.cases import Case, cases_of, may_be_skipped, run_case
from gradcheck.registry.declaration import Op
from gradcheck.settings import Settings
from gradcheck.text import printable


def tests_of(op: Op, settings: Settings, collector: Any) -> Iterator[pytest.Item]:
    cases, line = cases_of(op, settings), int(op.place.rpartition(":")[2]) - 1
    for case in cases:
        title, test = printable(case.id).replace("::", ":"), _test_function(case, cases)
        setattr(collector.obj, title, test)  # pytest looks a test up in its module
        hook = collector.ihook.pytest_pycollect_makeitem
        for item in hook(collector=collector, name=title, obj=test):
            item.gradcheck_case = {"op": op.name, "check": case.check, "dtype": case.dtype}
            item.gradcheck_case["backend"] = case.backend
            item.reportinfo = functools.partial(tuple, (item.path, line, item.name))
            item.repr_failure = functools.partial(_failure, op)
            yield item


def _test_function(case: Case, siblings: list[Case]) -> Callable[[], None]:
    def test() -> None:
        __tracebackhide__ = True
        result = run_case(case)
        if may_be_skipped(case, result, siblings):
            pytest.skip(str(result.reason))
        result.raise_for_verdict()

    marks = [*getattr(case.op.fn, "pytestmark", ()), pytest.mark.gradcheck.mark]
    if fault := case.known_fault:
        facts = {"versions": fault.versions, "fault_class": fault.fault_class}
        marks.append(pytest.mark.gradcheck_known_fault(fault.reason, **facts).mark)
    vars(test).update(__test__=True, pytestmark=marks)
    return test


def _failure(op: Op, excinfo: pytest.ExceptionInfo[BaseException]) -> Any:
    if hasattr(excinfo.value, "result") or isinstance(excinfo.value, UsageError):
        return f"{excinfo.value}\n\nregistered at {op.place}"
    excinfo.traceback = excinfo.traceback.cut(path=__file__).filter(excinfo)
    return excinfo.getrepr(style="short", tbfilter=False)
