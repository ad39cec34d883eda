"""Budgets on `Result.runs`, each with a demonstration that it can be exceeded.

A test names the savings that it guards. `make long` runs it a second time with those switched off,
and it must then go over its budget.
"""

import pytest

from gradcheck.judge import built_in, probe, table
from gradcheck.numerics import columns, slopes, thresholds
from gradcheck.numerics.directions import Effort
from gradcheck.pipeline import routes

_efforts = slopes.Differences.efforts.fget
SWITCHES = {
    "grouping": (thresholds, "GROUP_SPREAD_64", 1),
    "one difference": (
        slopes.Differences,
        "efforts",
        property(lambda self: _efforts(self)[1:] or [Effort.QUICK]),
    ),
    "one direction": (probe.Trial, "resolves_each_tensor", False),
    "built-in rules": (built_in, "matches_probe", lambda *_: False),
    "one sweep for flat entries": (columns, "_has_a_slope", lambda *_: True),
    "probing by size": (routes, "_has_a_costly_table", lambda _: False),
    "probing first": (slopes.Differences, "is_expensive", False),
    "measuring columns again": (table._Table, "_measure_columns_again", lambda *_: None),
}


class OverBudgetError(AssertionError):
    pass


def cost(*results):
    """The runs of the function and of its twin."""
    return sum(n for result in results for stage, n in result.runs.items() if stage != "op_alone")


def within(spent, budget):
    if spent > budget:
        raise OverBudgetError(f"{spent} runs, against a budget of {budget}")
    return True


@pytest.fixture
def savings(request, monkeypatch):
    for name in request.param:
        monkeypatch.setattr(*SWITCHES[name])


def guards(*names):
    reason = f"the budget must be exceeded without: {', '.join(names)}"
    exceeds = pytest.mark.xfail(raises=OverBudgetError, strict=True, reason=reason)
    off = pytest.param(names, marks=[pytest.mark.long, exceeds], id="savings off")

    def decorate(test):
        cases = pytest.mark.parametrize("savings", [pytest.param((), id="on"), off], indirect=True)
        return pytest.mark.usefixtures("savings")(cases(test))

    return decorate
