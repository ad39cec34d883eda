"""The commands as a gate in CI: exit status 0, and "complete", must mean that all is well."""

import copy
import html
import json
import os
import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

GRADCHECK = Path(sys.executable).with_name("gradcheck")


PASSING_TEST = "def test_fine():\n    pass\n"


FAILING_TEST = "def test_broken():\n    assert False\n"


STATUSES = {
    "pass": {},
    "fail": {"verdict": "fail", "test_outcome": "failed"},
    "known_fault": {
        "verdict": "fail",
        "test_outcome": "xfailed",
        "known_fault": "a tie goes to one side",
    },
    "expected": {"verdict": "fail", "test_outcome": "passed"},
    "skipped": {"verdict": "inconclusive", "test_outcome": "skipped", "reason_code": "unsupported"},
    "inconclusive": {"verdict": "inconclusive", "test_outcome": "failed", "reason_code": "noise"},
}


def run(folder, *command, timeout=150, **variables):
    """Runs a command to its end. If time runs out, stops it with its workers and fails the test."""
    env = {
        k: v for k, v in os.environ.items() if not k.startswith(("PYTEST_", "HYPOTHESIS_"))
    } | variables
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=folder, env=env, process_group=0, **pipes) as process:
        try:
            out, err = process.communicate(timeout=timeout)
            return subprocess.CompletedProcess(command, process.returncode, out, err)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
    pytest.fail(f"still running after {timeout} seconds")


def write(folder, files):
    """Writes a project, whose own pytest.ini keeps out the settings of the folders above it."""
    for name, text in {"pytest.ini": "[pytest]\n", **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))


def read(folder):
    return json.loads((folder / "report.json").read_text())


def save(folder, name, report, **changes):
    (folder / name).write_text(json.dumps(report | changes))
    return name


def edited(report, **changes):
    """The report, with other fields in its first result."""
    report = copy.deepcopy(report)
    report["results"][0] |= changes
    return report


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """A real report of two passing checks."""
    folder = tmp_path_factory.mktemp("real")
    source = """
        import numpy as np
        import tensorflow as tf

        import gradcheck


        def test_waves():
            gradcheck.assert_gradients(tf.sin, np.array([0.5, 2.0]))
            gradcheck.assert_gradients(tf.cos, np.array([0.5, 2.0]))
    """
    write(folder, {"test_waves.py": source})
    assert run(folder, GRADCHECK, "run", "test_waves.py", "--report", "out").returncode == 0
    return read(folder / "out")


@pytest.mark.parametrize(
    "before, after, status",
    [
        ("known_fault", "fail", 1),
        ("expected", "fail", 1),
        ("skipped", "inconclusive", 1),
        ("pass", "fail", 1),
        ("pass", "pass", 0),
        ("known_fault", "known_fault", 0),
        ("skipped", "skipped", 0),
        ("fail", "known_fault", 0),
        ("fail", "pass", 0),
    ],
)
def test_diff_follows_the_status_of_a_case(tmp_path, report, before, after, status):
    """A case that used to let the run pass and now breaks it is a regression, and the reverse is
    not.
    """
    old = save(tmp_path, "old.json", edited(report, **STATUSES[before]))
    new = save(tmp_path, "new.json", edited(report, **STATUSES[after]))
    assert run(tmp_path, GRADCHECK, "diff", old, new).returncode == status


def test_diff_does_not_accept_an_empty_incomplete_report(tmp_path, report):
    """A new run that died before its first result does not get exit status 0."""
    old = save(tmp_path, "old.json", report)
    new = save(tmp_path, "new.json", report, results=[], complete=False)
    assert run(tmp_path, GRADCHECK, "diff", old, new).returncode in (1, 2)


@pytest.mark.parametrize("given, complete", [([1], False), ([1, 2], True)], ids=["one", "both"])
def test_a_report_is_complete_only_with_every_shard(tmp_path, report, given, complete):
    """Shard 1/2 alone makes an incomplete report, and both shards make a complete one."""
    parts = {k: {"shards": [f"{k}/2"], "results": [report["results"][k - 1]]} for k in given}
    shards = [save(tmp_path, f"{k}.json", report, **part) for k, part in parts.items()]
    run(tmp_path, GRADCHECK, "report", *shards, "--out", "merged")
    assert read(tmp_path / "merged")["complete"] is complete


@pytest.mark.parametrize(
    "changes",
    [{"left_out": 10**400}, {"details": {"largest_error": 10**400}}, {"error": 10**400}],
    ids=["left_out", "details", "error"],
)
def test_a_huge_number_in_a_report_is_bad_input(tmp_path, report, changes):
    """A number that no float can hold gives exit status 2 and one line, wherever it is."""
    name = save(tmp_path, "huge.json", edited(report, **changes))
    done = run(tmp_path, GRADCHECK, "report", name, "--out", "out")
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)


def test_a_numbered_id_is_no_issue_link(tmp_path, report):
    """GitHub links "#2" even after a backslash, so outside code the two must not end up side by
    side.
    """
    failing = edited(report, id="test_waves.py::test_waves #2", **STATUSES["fail"])
    name = save(tmp_path, "failing.json", failing, results=failing["results"][:1])
    assert run(tmp_path, GRADCHECK, "report", name, "--out", "out").returncode == 0
    shown = html.unescape((tmp_path / "out/report.md").read_text().replace("\\", ""))
    assert re.search(r"test_waves[^|\n]*2", shown)
    assert not re.search(r"#\d", re.sub(r"(`+).*?\1|<code>.*?</code>", "", shown))


@pytest.mark.parametrize(
    "test, status", [(PASSING_TEST, 0), (FAILING_TEST, 1)], ids=["passing", "failing"]
)
def test_run_takes_the_files_that_python_files_names(tmp_path, test, status):
    """A test module that pytest's python_files setting names is run."""
    ini = "[pytest]\npython_files = test_*.py check_*.py\n"
    write(tmp_path, {"pytest.ini": ini, "tests/test_a.py": PASSING_TEST, "tests/check_b.py": test})
    assert run(tmp_path, GRADCHECK, "run", "tests").returncode == status


@pytest.mark.parametrize(
    "ignored, status", [(["test_old.py"], 0), ([], 1)], ids=["ignored", "not_ignored"]
)
def test_run_leaves_out_what_collect_ignore_names(tmp_path, ignored, status):
    """A test module that conftest.py lists in collect_ignore is not run."""
    files = {"tests/test_a.py": PASSING_TEST, "tests/test_old.py": FAILING_TEST}
    write(tmp_path, {"tests/conftest.py": f"collect_ignore = {ignored}\n", **files})
    assert run(tmp_path, GRADCHECK, "run", "tests").returncode == status


def test_a_module_that_aborts_at_import_ends_the_run(tmp_path):
    """The run ends within a minute with a non-zero status, and leaves no report that says
    complete."""
    source = """
        import os
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.abort()
    """
    write(tmp_path, {"tests/test_a.py": PASSING_TEST, "tests/test_aborts.py": source})
    assert run(tmp_path, GRADCHECK, "run", "tests", "--report", "out", timeout=60).returncode != 0
    assert not (tmp_path / "out/report.json").exists() or not read(tmp_path / "out")["complete"]


def test_autouse_fixtures_run_for_registered_ops(tmp_path):
    """The cases of a registered op see what an autouse fixture in conftest.py sets up."""
    conftest = """
        import pytest


        @pytest.fixture(autouse=True)
        def slope(monkeypatch):
            monkeypatch.setenv("OP_SLOPE", "3")
    """
    ops = """
        import os

        import numpy as np
        import tensorflow as tf

        import gradcheck

        register = gradcheck.register(inputs=[np.array([0.5, 2.0])], dtypes="float64",
                                      backends="eager")


        @tf.custom_gradient
        def identity(x):
            return tf.identity(x), lambda dy: dy * float(os.environ.get("OP_SLOPE", "1"))


        @register
        def wrong_with_the_fixture(x):
            return identity(x)


        @register
        def right_with_the_fixture(x):
            return identity(x) + tf.stop_gradient(2 * x)
    """
    write(tmp_path, {"conftest.py": conftest, "test_ops.py": ops})
    done = run(tmp_path, GRADCHECK, "run", "test_ops.py", "--report", "out")
    verdicts = {
        r["op"]: r["verdict"] for r in read(tmp_path / "out")["results"] if r["check"] == "gradient"
    }
    assert verdicts == {"wrong_with_the_fixture": "fail", "right_with_the_fixture": "pass"}
    assert done.returncode == 1


@pytest.fixture(scope="module")
def searches(tmp_path_factory):
    """A project, and the examples that one op's own strategy gave in three runs."""
    folder = tmp_path_factory.mktemp("searches")
    ops = """
        import os

        import numpy as np
        import tensorflow as tf
        from hypothesis import strategies as st

        import gradcheck


        def logged(values):
            with open(os.environ["EXAMPLES_LOG"], "a") as log:
                print(values, file=log)
            return (np.array(values),)


        inputs = st.lists(st.floats(-5, 5), min_size=4, max_size=4).map(logged)
        gradcheck.register(tf.sin, inputs=inputs, dtypes="float64", backends="eager", examples=40)
    """
    constants = f"SEVENTHS = {[k / 7 for k in range(1, 30)]}\n"  # Hypothesis borrows such literals
    other = f"import constants\n\n\n{PASSING_TEST}"
    write(folder, {"ops.py": ops, "constants.py": constants, "test_other.py": other})

    def examples(name, seed, *paths):
        log = tmp_path_factory.mktemp(name) / "log"
        done = run(folder, GRADCHECK, "run", *paths, "--seed", seed, EXAMPLES_LOG=str(log))
        assert done.returncode == 0, done.stdout
        return log.read_text().splitlines()

    return folder, {
        "alone": examples("alone", "5", "ops.py"),
        "in_company": examples("in_company", "5", "ops.py", "test_other.py"),
        "other_seed": examples("other_seed", "6", "ops.py"),
    }


def test_a_search_leaves_nothing_in_the_working_folder(searches):
    """No .hypothesis folder is left behind."""
    assert not (searches[0] / ".hypothesis").exists()


def test_one_seed_gives_a_strategy_the_same_examples(searches):
    """The examples of a user's strategy do not depend on which other modules are in the run."""
    assert searches[1]["alone"] == searches[1]["in_company"]


def test_another_seed_gives_a_strategy_other_examples(searches):
    """--seed reaches a user's strategy."""
    assert searches[1]["alone"] != searches[1]["other_seed"]


@pytest.mark.parametrize(
    "settings",
    ["addopts = --doctest-modules", "addopts = --failed-first --strict-config\ncache_dir = c"],
)
def test_a_wrong_op_fails_under_any_settings_of_pytest(tmp_path, settings):
    op = """
        import gradcheck, torch
        gradcheck.register(lambda x: x * x.detach(), name="op", inputs=[torch.ones(2)])
    """
    write(
        tmp_path, {"pytest.ini": f"[pytest]\n{settings}\n", "test_a.py": PASSING_TEST, "ops.py": op}
    )
    assert run(tmp_path, GRADCHECK, "run", ".").returncode == 1


def test_each_failed_subtest_has_an_id_of_its_own(tmp_path):
    source = """
        def test_parts(subtests):
            for k in range(2):
                with subtests.test(k=k):
                    assert k < 0
    """
    write(tmp_path, {"test_a.py": source})
    run(tmp_path, GRADCHECK, "run", ".", "--report", "out")
    ids = [
        entry["id"] for entry in json.loads((tmp_path / "out/report.json").read_text())["results"]
    ]
    assert len(set(ids)) == len(ids) >= 2 and sum("(k=" in each for each in ids) == 2
