"""The install without TensorFlow that docs/install.md gives."""

import json
import re
import shlex
import tomllib

import pytest

from commands import ROOT, gradcheck_command, python

ADVICE = "is not installed: run pip install tensorflow"


@pytest.fixture(autouse=True)
def without_tensorflow(tmp_path, monkeypatch, with_extras):
    """New processes find neither TensorFlow nor Keras."""
    (folder := tmp_path / "hiding").mkdir()
    hiding = "import sys; sys.modules.update(tensorflow=None, keras=None, tf_keras=None)"
    (folder / "sitecustomize.py").write_text(hiding)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=":")


def test_the_commands_list_every_other_dependency():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    names = {re.split("[<>]", item)[0] for item in declared} - {"tensorflow", "keras"}
    for page in ("docs/install.md", "Makefile"):
        text = (ROOT / page).read_text().replace("\\\n", " ")
        listed = shlex.split(re.search(r"install (?:--quiet )?(\S*absl-py.*)", text)[1])
        assert {re.split("[<>]", item)[0] for item in listed} == names, page


def test_pytorch_and_jax_run_with_a_report(tmp_path):
    (tmp_path / "test_ops.py").write_text("""
import jax, jax.test_util, numpy as np, torch
from gradcheck import *

register(torch.tanh, inputs=[array("n")], examples=2)
register(jax.nn.softplus, inputs=[array("n")], examples=2)

def test_a_function_that_does_not_tell():
    assert check(lambda x: x * x, np.ones(2)).framework == "torch"

def test_the_frameworks_own_checkers():
    torch.autograd.gradcheck(torch.sin, torch.ones(2, dtype=torch.float64, requires_grad=True))
    jax.test_util.check_grads(jax.nn.gelu, (1.0,), 1)

class Assertions(TestCase):
    def test_it(self):
        self.assertGradients(torch.nn.Linear(2, 2), torch.ones(2))
""")
    ran = gradcheck_command(
        "run", ".", "--report", "out", "--", "--gradcheck-replace", cwd=tmp_path
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
    rows = json.loads((tmp_path / "out/report.json").read_text())["recommendations"]
    assert {row["op"] for row in rows} == {"tanh", "softplus", "gelu", "Linear"}
    ran = gradcheck_command("watch", ROOT / "examples/train.py", cwd=tmp_path)
    assert ran.returncode == 1 and "Softplus" in ran.stdout


@pytest.mark.parametrize("command", ["run", "list", "audit", "scripts out", "run . --coverage"])
def test_a_command_that_needs_it_says_what_to_install(tmp_path, command):
    ran = gradcheck_command(*command.split(), cwd=tmp_path)
    assert ran.returncode == 2 and ADVICE in ran.stderr and ran.stderr.count("\n") == 1


def test_a_name_that_needs_it_says_what_to_install(tmp_path):
    (tmp_path / "uses.py").write_text("""
import numpy, gradcheck
for use in (
    gradcheck.BlameOnNaN,
    gradcheck.AbstractGradientTape,
    gradcheck.use_logical_cpus,
    lambda: gradcheck.v1.compute_gradient_error(0, (), 0, ()),
    lambda: gradcheck.check(abs, numpy.ones(1), framework="tensorflow"),
    lambda: __import__("gradcheck.fixtures.layers"),
):
    try:
        use()
    except gradcheck.UsageError as error:
        print(error)
""")
    assert python("uses.py", cwd=tmp_path).stdout.count(ADVICE) == 6
