"""What may import what."""

import ast
import collections
import graphlib
import inspect
import os
import re
from pathlib import Path

import pytest

import gradcheck
from commands import python
from gradcheck.frameworks.loading import load
from gradcheck.frameworks.protocol import Framework

PACKAGE = Path(gradcheck.__file__).parent
SOURCES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}
FRAMEWORKS = {"tensorflow", "keras", "tf_keras", "torch", "jax"}


# From the bottom. Each may import only from those before it. "" is `gradcheck` itself.
LAYERS = [
    *(
        "text",
        "errors",
        "fatal",
        "versions",
        "clock",
        "watchdog",
        "counting",
        "settings",
        "report",
        "results",
    ),
    *(
        "numerics",
        "program",
        "frameworks",
        "memory",
        "judge",
        "calls",
        "observing",
        "twin",
        "explain",
    ),
    *("adapters", "reproduce", "pipeline", "training", "checks", "registry", "v1", "", "testcase"),
    *("dropin", "audit", "plugin", "runner", "watching", "cli", "__main__"),
]


def imports_of(path, for_types=False):
    """Those inside functions too, and if `for_types` those that only the type checker reads."""
    tree = ast.parse(path.read_text())
    if not for_types:
        guards = [
            n for n in tree.body if isinstance(n, ast.If) and "TYPE_CHECKING" in ast.dump(n.test)
        ]
        tree.body = [node for node in tree.body if node not in guards]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            named = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in SOURCES else node.module for name in named)


def own_imports():
    """Each pair of a module and one that it imports, even if only for its types."""
    for name, path in SOURCES.items():
        # The package's own names load on first use, so it imports them for the type checker alone.
        used = set(imports_of(path, for_types=name != "gradcheck")) & SOURCES.keys()
        yield from ((name, other) for other in sorted(used - {name}))


def layer_of(module):
    return [*module.split("."), ""][1]


def test_a_framework_is_imported_in_its_own_folder_alone():
    for name, path in SOURCES.items():
        used = {module.partition(".")[0] for module in imports_of(path)} & FRAMEWORKS
        _, folder, own, *_ = *name.split("."), "", ""
        allowed = {own} if folder in ("adapters", "dropin") else set()
        if allowed == {"tensorflow"}:
            allowed.add("keras")
        assert folder == "audit" or used <= allowed, name


def test_imports_have_no_circles():
    graph = {
        name: set(imports_of(path)) & SOURCES.keys() - {name} for name, path in SOURCES.items()
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCES)


def test_each_layer_imports_only_from_those_below_it():
    assert set(map(layer_of, SOURCES)) == set(LAYERS)
    upwards = [
        (name, other)
        for name, other in own_imports()
        if LAYERS.index(layer_of(other)) > LAYERS.index(layer_of(name))
    ]
    assert upwards == []


def test_the_packages_within_a_layer_import_in_one_direction_too():
    graph = collections.defaultdict(set)
    for pair in own_imports():
        # Each import counts between the two parts of the innermost package that holds both.
        one, two = (module.split(".") for module in pair)
        depth = len(os.path.commonprefix([one, two])) + 1
        importer, imported = ".".join(one[:depth]), ".".join(two[:depth])
        both_are_files = all(SOURCES[m].name != "__init__.py" for m in (importer, imported))
        if not both_are_files or pair[1] in imports_of(SOURCES[pair[0]]):
            graph[importer].add(imported)
    assert "gradcheck.adapters.torch.binding" in graph["gradcheck.adapters.torch.recording"]
    graphlib.TopologicalSorter(graph).prepare()


def test_the_judge_knows_no_program_and_no_framework():
    used = {layer_of(other) for name, other in own_imports() if layer_of(name) == "judge"}
    assert used == {"judge", "numerics", "clock"}


def test_no_method_of_the_protocol_serves_one_framework_alone():
    adapters = [type(load(name)) for name in ("tensorflow", "torch", "jax")]
    methods = [name for name, _ in inspect.getmembers(Framework, inspect.isfunction)]
    own = {
        name: sum(getattr(adapter, name) is not getattr(Framework, name) for adapter in adapters)
        for name in methods
    }
    assert own and [name for name, count in own.items() if count < 2] == []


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
    others = {"tensorflow", "torch"} - {own}
    if own == "torch":  # TensorFlow and Keras themselves import JAX if it is there
        others.add("jax")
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
