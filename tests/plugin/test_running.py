"""The pytest plugin and the command line, end to end."""

import json
import signal
import subprocess
import sys
import time

import pytest

from commands import ROOT, gradcheck_command, python, write_module

OPS = """
    @gradcheck.register(inputs=[gradcheck.array("b n"), gradcheck.array("n", low=0.5, high=2)])
    def gained(x, gain):
        return tf.tanh(x) * gain

    @tf.custom_gradient
    def halved(x):
        return x * x, lambda dy: dy * x

    gradcheck.register(halved, name="known", inputs=[np.ones(2)], known_faults=["it is halved"])
    gradcheck.register(tf.sin, inputs=[np.ones(2)], known_faults=["long fixed"])
    gradcheck.register(tf.nn.lrn, name="lrn", inputs=[np.ones((1, 1, 1, 2))])

    def test_direct():
        gradcheck.assert_gradients(tf.cos, np.ones(2))
"""


def results(folder):
    return {
        entry["id"]: entry for entry in json.loads((folder / "report.json").read_text())["results"]
    }


def test_pytest_workers_and_shards_give_the_same_results(tmp_path):
    write_module(tmp_path / "test_ops.py", OPS)
    (tmp_path / "pyproject.toml").write_text(
        '[tool.gradcheck]\nbackends = ["eager"]\nexamples = 4\n'
    )
    alone = python("-m", "pytest", "--gradcheck-report=alone", cwd=tmp_path)
    assert alone.returncode == 0 and "13 passed, 2 skipped, 3 xfailed" in alone.stdout
    assert "known fault in known: it is halved" in alone.stdout
    assert "sin: a known fault did not reproduce" in alone.stdout
    known = results(tmp_path / "alone")["test_ops.py::known[gradient-float64-eager]"]
    assert (known["verdict"], known["known_fault"]) == ("fail", "it is halved")

    for shard in (1, 2):
        ran = gradcheck_command(
            "run", ".", "-n", shard, "--shard", f"{shard}/2", "--report", shard, cwd=tmp_path
        )
        assert ran.returncode == 0 and not ran.stderr and "\x1b" not in ran.stdout
        assert ran.stdout.splitlines()[-1].endswith("report.html") and "[9/9]" in ran.stdout
    assert (
        gradcheck_command("report", "1/report.json", "2", "--out", "all", cwd=tmp_path).returncode
        == 0
    )
    errors = [
        {k: e["error"] for k, e in results(tmp_path / name).items()} for name in ("alone", "all")
    ]
    assert errors[0] == errors[1] and "test_ops.py::test_direct" in errors[0]
    compared = gradcheck_command("diff", "alone/report.json", "all/report.json", cwd=tmp_path)
    assert (compared.returncode, compared.stdout) == (0, "no changes in 18 results\n")


def test_failures_an_abort_and_coverage(tmp_path):
    source = """
        import os
        tf.RegisterGradient("NeverRun")(lambda op, dy: dy)
        gradcheck.register(lambda x: x * tf.stop_gradient(x), name="detached", inputs=[np.ones(2)])
        gradcheck.register(lambda x: os.abort(), name="aborts", inputs=[np.ones(2)])
        gradcheck.register(lambda x: tf.numpy_function(np.sin, [x], x.dtype), name="opaque",
                           inputs=[np.ones(2)], dtypes="float32", backends="xla")
        gradcheck.register(tf.sin, inputs=[np.ones(2)])
    """
    write_module(tmp_path / "ops.py", source)
    selection = "gradient-float32-eager or opaque and gradient"
    ran = gradcheck_command(
        "run", "ops", "-k", selection, "--report=out", "--coverage", cwd=tmp_path
    )
    assert (
        ran.returncode == 1
        and "1/2 of the true value" in ran.stdout
        and "never ran: NeverRun" in ran.stdout
    )
    verdicts = {entry["op"]: entry["verdict"] for entry in results(tmp_path / "out").values()}
    assert verdicts == {
        "detached": "fail",
        "aborts": "fail",
        "opaque": "inconclusive",
        "sin": "pass",
    }
    assert (
        results(tmp_path / "out")["ops.py::opaque[gradient-float32-xla]"]["test_outcome"]
        == "failed"
    )
    assert json.loads((tmp_path / "out/report.json").read_text())["complete"] is False


def test_a_worker_that_runs_short_of_memory_maps_is_replaced_and_no_case_is_blamed(tmp_path):
    source = """
        import os
        import gradcheck.plugin.renewal as renewal
        def test_a():
            assert not renewal.maps_are_running_out()
            renewal.maps_are_running_out = lambda: True
            open("first", "w").write(str(os.getpid()))
        def test_b():
            assert open("first").read() != str(os.getpid())
            gradcheck.assert_gradients(tf.sin, np.ones(1))
    """
    write_module(tmp_path / "test_it.py", source)
    ran = gradcheck_command("run", "test_it.py", "--report=out", cwd=tmp_path)
    assert ran.returncode == 0, ran.stdout
    assert [entry["verdict"] for entry in results(tmp_path / "out").values()] == ["pass"]
    assert json.loads((tmp_path / "out/report.json").read_text())["complete"]


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_leaves_what_finished(tmp_path, how):
    source = """
        import pathlib, time
        def test_first():
            gradcheck.assert_gradients(tf.sin, np.ones(1))
        def test_second():
            pathlib.Path("waiting").touch()
            time.sleep(300)
    """
    write_module(tmp_path / "test_slow.py", source)
    command = [sys.executable, "-m", "pytest", "--gradcheck-report=out"]
    hear = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(
        command, cwd=tmp_path, stdout=subprocess.DEVNULL, preexec_fn=hear
    ) as process:
        while not (tmp_path / "waiting").exists() and process.poll() is None:
            time.sleep(0.1)
        process.send_signal(how)
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert not report["complete"] and [entry["verdict"] for entry in report["results"]] == ["pass"]


def test_the_traceback_ends_at_the_users_line(tmp_path):
    source = """
        def test_wrong():
            gradcheck.assert_gradients(tf.stop_gradient, np.ones(1))
    """
    write_module(tmp_path / "test_one.py", source)
    output = python("-m", "pytest", cwd=tmp_path).stdout
    assert "test_one.py:4: GradientError" in output and "result.py" not in output


def test_list(tmp_path):
    write_module(tmp_path / "ops.py", OPS)
    listed = gradcheck_command(
        "list", "ops.py", "-k", "gained and function", cwd=tmp_path
    ).stdout.split()
    assert listed == [
        f"ops.py::gained[gradient-{dtype}-function]" for dtype in ("float32", "float64")
    ]


TWICE = "import gradcheck\n" + "gradcheck.register(abs, inputs=[gradcheck.array(1)])\n" * 2


@pytest.mark.parametrize(
    ("source", "args", "message"),
    [
        (TWICE, [], "ops.py:3: duplicate name 'abs'"),
        ("\nimport nowhere", [], "ops.py:2: ModuleNotFoundError"),
        ("def broken(:", [], "ops.py:1: SyntaxError"),
        ("x = 1", [], "ops.py: holds no tests and no registered ops"),
        ("def test_a(): pass", ["-k", "b"], "no case matches"),
        ("def test_a(): pass", ["-k", "("], "Wrong expression"),
        ("def test_a(): pass", ["absent.py"], "absent.py: no such file"),
        ("def test_a(): pass", ["--shard", "3/2"], "shard '3/2'"),
        ("def test_a(): pass", ["--report", "ops.py/out"], "cannot write a report"),
        ("def test_a(): pass", ["--seed", "x"], "not a whole number"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(tmp_path, source, args, message):
    (tmp_path / "ops.py").write_text(source)
    ran = gradcheck_command("run", "ops.py", *args, cwd=tmp_path)
    assert ran.returncode == 2 and ran.stderr.count("\n") == 1 and message in ran.stderr


def test_an_unrelated_test_run_is_left_alone(tmp_path):
    (tmp_path / "test_a.py").write_text(
        "import sys\ndef test_a():\n assert 'tensorflow' not in sys.modules"
    )
    ran = python("-m", "pytest", "-q", cwd=tmp_path)
    assert ran.returncode == 0 and "gradcheck" not in ran.stdout


@pytest.mark.parametrize("command", ["--help", "diff {0} {0}", "report {0} --out out"])
def test_light_commands_do_not_import_tensorflow(tmp_path, command):
    args = [word.format(ROOT / "tests/data/report-format-1.json") for word in command.split()]
    ran = python("-X", "importtime", "-m", "gradcheck", *args, cwd=tmp_path)
    assert ran.returncode == 0 and "tensorflow" not in ran.stderr


def test_marks_and_fixtures_with_parameters_apply_to_registered_ops(tmp_path):
    source = """
        @pytest.fixture(autouse=True, params=["one", "other"])
        def setting(request):
            return request.param

        register = gradcheck.register(inputs=[np.ones(2)], dtypes="float64", backends="eager")

        @pytest.mark.skip(reason="not yet")
        @register
        def unfinished(x):
            raise NotImplementedError

        @register
        @pytest.mark.xfail(strict=True)
        def detached(x):
            return tf.stop_gradient(x)
    """
    write_module(tmp_path / "test_ops.py", source)
    ran = gradcheck_command("run", "test_ops.py", "-k", "gradient", "--report=out", cwd=tmp_path)
    assert ran.returncode == 0 and "4 results: 2 expected, 2 skipped" in ran.stdout
    assert json.loads((tmp_path / "out/report.json").read_text())["complete"]
