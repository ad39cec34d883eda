"""`Result.runs`."""

import numpy as np
import pytest

import gradcheck
from dialects import NAMES, dialect
from gradcheck.report.html import render_html
from gradcheck.results.entry import entry_of
from inputs import normal

X = normal(4096, dtype="float32")


@pytest.fixture(params=NAMES)
def xp(request):
    return dialect(request.param)


def test_a_right_check_makes_the_runs_that_the_architecture_page_lists(xp):
    result = gradcheck.check(lambda x: xp.tanh(x * x), xp.tensor(X))
    real_runs = 1 if xp.name == "tensorflow" else 2  # elsewhere the recorded run is a stand-in
    stages = {"bind": 1, "record": real_runs, "prove": 1, "validate": 1, "twin": 2, "compare": 3}
    if xp.name == "torch":  # elsewhere a copy of a tensor is as good as the tensor
        stages["as_given"] = 1
    assert result and list(result.runs.items()) == list(stages.items())
    assert result.evaluations == 2 + real_runs + stages.get("as_given", 0)


def test_blame_adds_its_own_stages_to_those_of_the_check(xp):
    def wrong(x):
        return xp.tanh(xp.steeper(x * x, 1.02))

    checked, blamed = (each(wrong, xp.tensor(X)) for each in (gradcheck.check, gradcheck.blame))
    assert checked.runs["diagnose"] and "blame" not in checked.runs
    assert blamed.runs.pop("blame") == 5 and blamed.runs.pop("op_alone") > 100
    assert blamed.runs == checked.runs


def test_with_no_twin_every_run_is_an_evaluation():
    xp = dialect("tensorflow")
    result = gradcheck.check(lambda x: x * x.numpy(), xp.tensor(X[:4]))
    assert "twin" not in result.runs and sum(result.runs.values()) == result.evaluations


def test_a_search_counts_the_runs_of_all_its_examples():
    result = gradcheck.search(dialect("tensorflow").tanh, [gradcheck.array((3,))], examples=4)
    assert result.runs["record"] == sum(result.details["examples"].values()) == 4


def test_a_comparison_of_runs_counts_each():
    result = gradcheck.check_determinism(dialect("tensorflow").tanh, np.ones(2), runs=3)
    assert result.runs == {"bind": 1, "compare": 3}


def test_a_report_has_the_counts():
    result = gradcheck.check(dialect("tensorflow").tanh, X)
    entry = entry_of(result, "a test", "tanh")
    assert entry["runs"] == result.runs
    assert "runs: bind 1, record 1" in render_html({"environment": {}, "results": [entry]})
