"""The table of `gradcheck diff`, completeness, workers in each mode, and the example workflow."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from test_ci_gate import PASSING_TEST, STATUSES, edited, read, save, write

from commands import ROOT, gradcheck_command, write_module
from gradcheck.cli import main
from gradcheck.report.files import read_report
from gradcheck.report.markdown import escaped

RELEASED = ROOT / "tests/data/report-of-3546aa1.json"


@pytest.fixture
def report(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    whole = read_report(RELEASED)
    return whole | {"results": [e for e in whole["results"] if e["verdict"] == "pass"][:2]}


def cells():
    page = (ROOT / "docs/reports.md").read_text()
    header, _, *rows = re.search(r"^\| Before.*?\n\n", page, re.S | re.M)[0].strip().split("\n")
    after = [name.strip() for name in header.split("|")[2:-1]]
    for row in rows:
        before, *marks = (cell.strip() for cell in row.split("|")[1:-1])
        yield from ((before, name, int(mark)) for name, mark in zip(after, marks, strict=True))


def test_the_table_has_every_cell():
    assert len({cell[:2] for cell in cells()}) == len(STATUSES) ** 2


@pytest.mark.parametrize(("before", "after", "status"), list(cells()))
def test_each_cell_of_the_table(tmp_path, report, before, after, status):
    old, new = (edited(report, **STATUSES[name.replace(" ", "_")]) for name in (before, after))
    assert (
        main(["diff", save(tmp_path, "old.json", old), save(tmp_path, "new.json", new)]) == status
    )


def test_a_vanished_case_is_listed_and_fails_on_request(tmp_path, report, capsys):
    files = (
        save(tmp_path, "old.json", report),
        save(tmp_path, "new.json", report, results=report["results"][:1]),
    )
    assert (main(["diff", *files]), main(["diff", *files, "--fail-on-vanished"])) == (0, 1)
    assert "vanished cases (1)" in capsys.readouterr().out


def test_one_shard_that_a_release_called_complete_is_not(tmp_path, report):
    shard = save(tmp_path, "shard.json", report, shards=["1/2"])
    assert main(["diff", shard, shard]) == 1 and main(["report", shard, "--out", "out"]) == 0
    assert "Incomplete" in (tmp_path / "out/report.md").read_text().split("\n")[2]
    assert "Incomplete" in (tmp_path / "out/report.html").read_text().partition("</header>")[0]


def test_the_released_commits_report_opens_whole(tmp_path):
    assert main(["report", str(RELEASED), "--out", str(tmp_path)]) == 0
    original, again = json.loads(RELEASED.read_text()), read(tmp_path)
    assert {key: again[key] for key in original} == original


@pytest.mark.parametrize("number", ["1e999", "-3", "1" + "0" * 5000])
def test_an_absurd_number_is_bad_input(tmp_path, report, number, capsys):
    text = json.dumps(edited(report, evaluations="here")).replace('"here"', number)
    (tmp_path / "absurd.json").write_text(text)
    assert main(["diff", "absurd.json", "absurd.json"]) == 2
    assert capsys.readouterr().err.count("\n") == 1


@pytest.mark.parametrize("text", ["a #2", "@name", "GH-12", "user/repo#3", ":tada:"])
def test_github_finds_no_reference_in_an_id(text):
    assert "&#8203;" in escaped(text) and text not in escaped(text)


@pytest.mark.parametrize("module", ["import os; os._exit(3)", "import nowhere"])
def test_a_module_that_cannot_be_imported_is_named_and_replaces_a_stale_report(tmp_path, module):
    write(
        tmp_path,
        {
            "tests/test_a.py": PASSING_TEST,
            "tests/test_b.py": module,
            "out/report.json": RELEASED.read_text(),
        },
    )
    ran = gradcheck_command("run", "tests", "-n", 2, "--report", "out", cwd=tmp_path)
    assert (
        ran.returncode == 2 and "test_b.py" in ran.stderr and not read(tmp_path / "out")["complete"]
    )


def test_pytest_chooses_the_files_and_takes_the_arguments_after_two_dashes(tmp_path):
    broken = "def test_broken():\n    assert False\n"
    files = {
        "tests/test_a.py": broken + PASSING_TEST,
        "tests/old/ops.py": "import gradcheck.register",
    }
    write(tmp_path, {"pytest.ini": "[pytest]\nnorecursedirs = old\n", **files})
    assert (
        gradcheck_command(
            "run", "tests", "--", "--deselect", "tests/test_a.py::test_broken", cwd=tmp_path
        ).returncode
        == 0
    )
    assert (
        gradcheck_command(
            "run", "tests", "--report=out", "--", "--setup-only", cwd=tmp_path
        ).returncode
        == 1
    )
    assert not read(tmp_path / "out")["complete"]


LOGGED = """
    import os
    import pytest
    import gradcheck.plugin.renewal as renewal

    renewal.maps_are_running_out = lambda: {retire}

    def log(line):
        with open("log", "a") as file:
            print(line, file=file)

    @pytest.fixture(scope="session", autouse=True)
    def resource():
        log("open")
        yield
        log("close")

    @pytest.mark.parametrize("number", range({count}))
    def test_it(number):
        log(number)
        if number == {crash}:
            os._exit(1)
"""


MODES = ["load", "worksteal", "loadscope", "loadfile", "loadgroup", "each"]


def run_logged(folder, mode, count=4, **behaviour):
    write(folder, {"test_it.py": LOGGED.format(count=count, **behaviour)})
    workers = 1 if mode == "each" else 2
    ran = gradcheck_command(
        "run", ".", "-n", workers, "--report=out", "--", "--dist", mode, cwd=folder
    )
    lines = (folder / "log").read_text().split()
    return ran, lines, sorted(line for line in lines if line.isdigit())


@pytest.mark.parametrize("mode", MODES)
def test_renewal_loses_and_repeats_nothing(tmp_path, mode):
    ran, lines, numbers = run_logged(tmp_path, mode, retire=True, crash=None)
    assert ran.returncode == 0 and read(tmp_path / "out")["complete"] and numbers == list("0123")
    assert lines.count("open") == lines.count("close")
    assert (lines.count("open") == 4) == (mode in ("load", "worksteal"))


@pytest.mark.parametrize("mode", MODES)
def test_a_crash_is_blamed_on_its_own_case_once(tmp_path, mode):
    ran, _, numbers = run_logged(tmp_path, mode, retire=True, crash=1)
    report = read(tmp_path / "out")
    assert ran.returncode == 1 and not report["complete"] and len(numbers) == len(set(numbers))
    assert [entry["id"] for entry in report["results"]] == ["test_it.py::test_it[1]"]
    assert len(numbers) == 4 or mode not in ("load", "worksteal")


LATE_NEWS = """
    import time
    from xdist.workermanage import WorkerController

    WorkerController.shutting_down = property(lambda node: node._shutdown_sent)

    def pytest_runtest_logreport(report):
        if hasattr(report, "node") and report.nodeid.endswith("[0]"):
            time.sleep(0.3)
"""


def test_cases_sent_to_a_worker_that_has_just_died_run_on_another(tmp_path):
    write(tmp_path, {"conftest.py": LATE_NEWS})
    ran, _, numbers = run_logged(tmp_path, "load", count=60, retire=False, crash=1)
    assert ran.returncode == 1 and sorted(map(int, numbers)) == list(range(60))


IN_ORDER = """
    import os, time, pytest
    from pathlib import Path

    WORKER, begun = os.environ.get("PYTEST_XDIST_WORKER"), []

    def wait(worker, *events):
        deadline = time.monotonic() + 30
        while worker == WORKER and not all(map(os.path.exists, events)):
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def pytest_testnodeready(node):
        Path(f"{node.gateway.id} ready").touch()

    def pytest_testnodedown(node):
        Path(f"{node.gateway.id} down").touch()
"""


LATE_WORKER = """
    def pytest_configure():
        wait("gw2", "gw0 down", "gw1 down")
        wait("gw3", "gw2 retiring")

    def pytest_collection_modifyitems():
        wait("gw3", "gw2 down")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(item):
        if begun:
            Path(f"{WORKER} retiring").touch()
            wait("gw2", "gw3 ready")
        begun.append(item)
        return (yield)
"""


def test_a_worker_that_starts_as_the_last_one_retires_does_not_end_the_run(tmp_path):
    write(tmp_path, {"conftest.py": IN_ORDER + LATE_WORKER})
    ran, _, numbers = run_logged(tmp_path, "worksteal", retire=True, crash=None)
    assert ran.returncode == 0 and read(tmp_path / "out")["complete"] and numbers == list("0123")


LATE_COLLECTOR = """
    def pytest_configure():
        wait("gw1", "gw0 ready")  # so that gw0 gets the first tests

    def pytest_configure_node(node):
        shutdown = node.shutdown
        node.shutdown = lambda: (shutdown(), Path(f"{node.gateway.id} dismissed").touch())

    def pytest_collection_modifyitems():
        wait("gw2", "gw2 dismissed")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(item):
        wait("gw1", "gw2 ready")
        if begun:
            wait("gw1", "gw2 down")
        begun.append(item)
        return (yield)
"""


def test_a_crash_in_a_worker_that_collected_late_is_not_put_down_to_an_import(tmp_path):
    write(tmp_path, {"conftest.py": IN_ORDER + LATE_COLLECTOR})
    ran, _, numbers = run_logged(tmp_path, "worksteal", retire=True, crash=1)
    assert ran.returncode == 1 and numbers == list("0123"), ran.stderr
    assert [entry["id"] for entry in read(tmp_path / "out")["results"]] == [
        "test_it.py::test_it[1]"
    ]


FAKE_GH = """#!/bin/sh
if [ "$2" = list ]; then [ -d main ] && echo 7; exit 0; fi
cp -r main baseline
"""


def test_the_example_workflow_runs_in_its_order(tmp_path):
    jobs = yaml.safe_load((ROOT / "examples/github-workflow.yml").read_text())["jobs"]
    write(tmp_path, {"bin/gh": FAKE_GH})
    (tmp_path / "bin/gh").chmod(0o755)
    (tmp_path / "tests").mkdir()
    write_module(tmp_path / "tests/ops.py", "gradcheck.register(tf.sin, inputs=[np.ones(2)])")
    path = os.pathsep.join([str(tmp_path / "bin"), str(Path(sys.executable).parent), os.defpath])
    env = {**os.environ, "PATH": path, "GITHUB_STEP_SUMMARY": "summary.md"}

    def passes(job, shard=""):
        scripts = [s["run"] for s in jobs[job]["steps"] if "run" in s and s["name"] != "Install"]
        script = "\n".join(scripts).replace("${{ matrix.shard }}", str(shard))
        script = script.replace("${{ needs.shard.result }}", "success")
        return not subprocess.run(
            ["bash", "-ec", script], cwd=tmp_path, env=env, check=False
        ).returncode

    assert all(passes("shard", shard) for shard in jobs["shard"]["strategy"]["matrix"]["shard"])
    assert not read(tmp_path / "shards/1")["complete"]
    assert passes("report") and "6 results: 6 pass" in (tmp_path / "summary.md").read_text()
    (tmp_path / "baseline").rename(tmp_path / "main")
    assert passes("report")
    shutil.rmtree(tmp_path / "shards/2")
    assert not passes("report")
