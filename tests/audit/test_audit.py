import inspect
import json
import re
import subprocess
import sys

import keras
import pytest
import tensorflow as tf

from commands import ROOT, gradcheck_command
from gradcheck.adapters.tensorflow.private import registered_gradients
from gradcheck.audit import keras_layers
from gradcheck.audit.catalogue import audited_ops, fault_cases
from gradcheck.audit.excluded import EXCLUDED
from gradcheck.audit.faults import FAULTS
from gradcheck.registry.cases import run_case
from second_method import causes, worst_entry

CASES = [case for _, case in fault_cases()]


pytestmark = pytest.mark.skipif(
    not tf.__version__.startswith("2.22."),
    reason="the audit's faults were settled on TensorFlow 2.22",
)


def by_length(case):
    is_long = case.op.name.startswith("max_pool3d_grad")
    return pytest.param(case, id=case.id, marks=[pytest.mark.long] if is_long else [])


@pytest.mark.parametrize("case", list(map(by_length, CASES)))
@pytest.mark.one_in(4)
def test_each_known_fault_shows_by_two_methods(case):
    assert run_case(case).verdict == "fail"
    *_, right, wrong, spread = worst_entry(case)
    assert spread < 0.01 * max(abs(right), 1)  # so the slope exists
    least = 3e-8 if case.dtype in ("float64", "complex128") else 0.01
    least = min(least, abs(right) / 2) or least
    assert isinstance(wrong, Exception) or not abs(wrong - right) < least + 10 * spread


def test_each_known_fault_has_an_op_and_is_in_the_docs():
    page = (ROOT / "docs/tensorflow-faults.md").read_text()
    assert {case.op.name for case in CASES} == set(FAULTS)
    assert all(
        f"`{case.op.name}` ({case.dtype}) | {case.known_fault.reason}" in page for case in CASES
    )


def test_the_headline_counts_distinct_causes_that_are_not_documented():
    assert all(fault.fault_class for op in audited_ops() for fault in op.known_faults)
    count = sum(len(reasons) for name, reasons in causes().items() if name != "documented")
    for page in ("README.md", "docs/tensorflow-faults.md"):
        assert f"{count} distinct causes" in (ROOT / page).read_text()


def test_exclusions_name_real_gradients():
    assert set(EXCLUDED) <= set(registered_gradients())


def test_a_seeded_sample(tmp_path):
    ran = gradcheck_command("audit", "--shard", "7/29", "-n", 1, "--report", "out", cwd=tmp_path)
    assert ran.returncode == 0, ran.stdout
    coverage = json.loads((tmp_path / "out/report.json").read_text())["coverage"]
    assert len(coverage["checked"]) > 50 and coverage["excluded"]["AllToAll"] == "TPU only"
    assert sum(map(len, coverage.values())) == 416


def test_every_keras_layer_activation_and_loss_is_covered_or_has_a_reason():
    def own(module, test):
        return {
            name for name, value in vars(module).items() if test(value) and value.__name__ == name
        }

    excused = " ".join(keras_layers.NOT_COVERED.values()).split()
    layers = own(
        keras.layers, lambda value: inspect.isclass(value) and issubclass(value, keras.Layer)
    )
    assert layers - keras_layers.COVERED == set(excused)
    functions = own(keras.activations, inspect.isfunction) | own(keras.losses, inspect.isfunction)
    names = {op.name.removeprefix("keras_") for op in audited_ops()}
    assert functions - names == {
        "get",
        "serialize",
        "deserialize",
        "sparse_categorical_crossentropy",
    }
    assert "sparse_crossentropy" in names


def test_every_keras_layer_can_be_made_without_optional_packages():
    factories = [
        op.fn for op in audited_ops() if getattr(op.fn, "func", None) is keras_layers._make
    ]
    made = {type(factory("float32")).__name__ for factory in factories}
    assert made >= keras_layers.COVERED - {"Pipeline", "StackedRNNCells"}


RUN_WITHOUT_GRADCHECK = """
import pathlib, runpy, sys
sys.modules["gradcheck"] = None
for path in pathlib.Path("scripts").iterdir():
    print("\\nscript", path.name)
    runpy.run_path(str(path))
"""


@pytest.mark.long
def test_each_cause_has_a_short_script_that_shows_it(tmp_path):
    wrote = gradcheck_command("scripts", "scripts", cwd=tmp_path)
    assert wrote.returncode == 0, wrote.stderr
    texts = [path.read_text() for path in (tmp_path / "scripts").iterdir()]
    titles = [f"# {name}: {reason}" for name, reasons in causes().items() for reason in reasons]
    assert sorted(text.splitlines()[0] for text in texts) == sorted(titles)
    assert max(len(text.splitlines()) for text in texts) <= 50

    command = [sys.executable, "-c", RUN_WITHOUT_GRADCHECK]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    shown = re.findall(r"script (.*)\ntrue: (.*)\nobserved: (.*)", ran.stdout)
    assert len(shown) == len(texts)
    for name, true, observed in shown:
        assert "nan" not in true and true != observed, name
        if re.fullmatch(r"[-+.e\d]+", observed):
            least = 1e-7 if name.startswith("precision") else 1e-2
            assert abs(float(observed) - float(true)) > least * abs(float(true)), name


def test_scripts_never_overwrite(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    ran = gradcheck_command("scripts", ".", cwd=tmp_path)
    assert ran.returncode == 2 and "not empty" in ran.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
