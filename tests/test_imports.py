"""What may import what."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import gradcheck
from commands import python

PACKAGE = Path(gradcheck.__file__).parent
SOURCES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}
FRAMEWORKS = {"tensorflow", "keras", "tf_keras", "torch", "jax"}


def imports_of(path):
    """Those inside functions too, but not those for the type checker alone."""
    tree = ast.parse(path.read_text())
    tree.body = [
        n for n in tree.body if not (isinstance(n, ast.If) and "TYPE_CHECKING" in ast.dump(n.test))
    ]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            named = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in SOURCES else node.module for name in named)


def test_a_framework_is_imported_in_its_own_folder_alone():
    for name, path in SOURCES.items():
        used = {module.partition(".")[0] for module in imports_of(path)} & FRAMEWORKS
        _, folder, own, *_ = *name.split("."), "", ""
        allowed = {own, *["keras"] * (own == "tensorflow")} if folder == "frameworks" else set()
        assert folder == "audit" or used <= allowed, name


def test_imports_have_no_circles():
    graph = {
        name: set(imports_of(path)) & SOURCES.keys() - {name} for name, path in SOURCES.items()
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCES)


def test_the_judge_knows_no_program_and_no_framework():
    for name, path in SOURCES.items():
        if name.startswith(("gradcheck.judge", "gradcheck.numerics")):
            used = {module.split(".")[1] for module in imports_of(path) if "gradcheck." in module}
            assert used <= {"judge", "numerics", "clock"}, name


def test_private_names_are_kept_in_one_module_of_each_framework():
    private = re.compile(r"tensorflow\.python|keras\.src|torch\._C|torch\.utils\._|jax\._src")
    assert {path.name for path in SOURCES.values() if private.search(path.read_text())} == {
        "private.py"
    }


@pytest.mark.parametrize(
    "own, check",
    [
        ("tensorflow", "tensorflow.sin, numpy.ones(2)"),
        ("torch", "torch.nn.Linear(2, 2), torch.ones(2)"),
        ("jax", "jax.numpy.sin, numpy.ones(2)"),
    ],
)
def test_a_check_imports_its_own_framework_alone(tmp_path, with_extras, own, check):
    # TensorFlow and Keras themselves import JAX if it is there.
    others = {"tensorflow", "torch", *["jax"] * (own == "torch")} - {own}
    program = f"import sys, numpy, gradcheck, {own}; assert gradcheck.blame({check})"
    ran = python("-c", f"{program}; assert not {others} & sys.modules.keys()", cwd=tmp_path)
    assert ran.returncode == 0, ran.stderr


@pytest.mark.parametrize("name", ["torch", "jax"])
def test_a_missing_extra_is_named(tmp_path, name):
    program = f"import sys, numpy, gradcheck; sys.modules[{name!r}] = None; "
    ran = python(
        "-c", f"{program}gradcheck.check(abs, numpy.ones(1), framework={name!r})", cwd=tmp_path
    )
    assert "UsageError" in ran.stderr and f'pip install "gradcheck[{name}]"' in ran.stderr
