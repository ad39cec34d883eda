"""The examples in the docs, and those in examples/, run as written."""

import linecache
import re
import runpy
import shlex
import shutil
import unittest
import zipfile

import numpy as np
import pytest

import gradcheck
from commands import ROOT, gradcheck_command, python

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return "\n\n".join(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if blocks(p, "python") and p.stem != "registering"],
    ids=lambda p: p.name,
)
def test_python_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    linecache.clearcache()  # each page has the same name
    (tmp_path / "page.py").write_text(blocks(page, "python"))
    for value in runpy.run_path("page.py").values():
        if isinstance(value, type) and issubclass(value, unittest.TestCase):
            assert (
                unittest.defaultTestLoader.loadTestsFromTestCase(value)
                .run(unittest.TestResult())
                .wasSuccessful()
            )


def test_the_registering_guide_and_the_ci_recipe(tmp_path):
    guide = ROOT / "docs/registering.md"
    (tmp_path / "ops.py").write_text(blocks(guide, "python"))
    (tmp_path / "pyproject.toml").write_text(blocks(guide, "toml"))
    for line in blocks(ROOT / "docs/ci.md", "sh").splitlines():
        if "baseline" in line:
            shutil.copytree(tmp_path / "merged", tmp_path / "baseline")
        ran = gradcheck_command(*shlex.split(line)[1:], cwd=tmp_path)
        assert ran.returncode == 0, ran.stdout + ran.stderr
    assert "1 known fault" in (tmp_path / "merged/report.md").read_text()


def test_the_readme_shows_a_real_failure():
    printed = python("examples/custom_gradient.py", cwd=ROOT).stdout.replace(f"{ROOT}/", "")
    shown = blocks(ROOT / "README.md", "text")
    assert [line for line in printed.splitlines() if "worst" not in line] == [
        line for line in shown.splitlines() if "worst" not in line
    ]


@pytest.mark.parametrize(
    "example, culprit",
    [
        ("torch_function", "'Swish'"),
        ("jax_rule", "'softsign'"),
        ("nan_in_fit", "layer '.*log_features"),
    ],
)
def test_each_example_names_its_culprit(example, culprit, capsys):
    runpy.run_path(str(ROOT / f"examples/{example}.py"), run_name="__main__")
    assert re.search(f"culprit .*{culprit}.* at .*{example}.py", capsys.readouterr().out)


def test_the_watched_example_names_its_culprit():
    ran = gradcheck_command("watch", "examples/train.py", cwd=ROOT)
    assert ran.returncode == 1 and re.search("culprit .*'Softplus' at .*train.py", ran.stdout)


def test_the_worked_example_has_its_true_numbers():
    x, v, step = np.array([0.5, 1.0]), np.array([1.0, -1.0]), 2.0**-26
    measured = (np.tanh((x + step * v) ** 2).sum() - np.tanh((x - step * v) ** 2).sum()) / (
        2 * step
    )
    claimed = (2 * x / np.cosh(x * x) ** 2) @ v
    page = (ROOT / "docs/method.md").read_text()
    assert all(f"| {value:.8f} |" in page for value in (measured, claimed, claimed / 2))


@pytest.mark.skipif(shutil.which("g++") is None, reason="needs g++")
def test_the_cpp_op(tmp_path):
    shutil.copytree(ROOT / "examples/cpp_op", tmp_path / "op")
    ran = gradcheck_command("run", "op", "--coverage", cwd=tmp_path)
    assert (
        ran.returncode == 0
        and "7 pass" in ran.stdout
        and "1 of 1 registered gradients" in ran.stdout
    )


@pytest.mark.long
def test_a_published_library(tmp_path, with_extras):
    example = ROOT / "examples/probability_ops.py"
    ran = gradcheck_command("run", example, "--examples", 8, cwd=tmp_path)
    summary = "56 results: (56 pass|1 known fault, 55 pass)"  # the known fault is a race
    assert ran.returncode == 0 and re.search(summary, ran.stdout), ran.stdout


def test_links_and_public_names():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
    interface = (ROOT / "docs/interface.md").read_text()
    assert [
        name for name in gradcheck.__all__ if name not in interface or not getattr(gradcheck, name)
    ] == []


def test_the_suites_run_from_a_wheel(tmp_path):
    pytest.importorskip("build", reason="needs the dev extra")
    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)
    assert (
        python("-m", "build", "--wheel", "--no-isolation", "source", cwd=tmp_path).returncode == 0
    )
    with zipfile.ZipFile(next(tmp_path.glob("source/dist/*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        assert "gradcheck/py.typed" in wheel.namelist()
        assert {name.split("/")[0] for name in wheel.namelist() if "dist-info" not in name} == {
            "gradcheck"
        }
    selection = "fused_gradients and NHWC-training-eager or builders and one"
    ran = gradcheck_command(
        "run", "-k", selection, "-n", 1, "--report", "out", cwd=tmp_path / "site"
    )
    assert ran.returncode == 0 and "test_batch_norm.py::test_fused_gradients" in ran.stdout
