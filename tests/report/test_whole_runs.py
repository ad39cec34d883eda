"""What the report of a real run says: its ops, its culprits and its tolerances."""

import functools
import json

import jax.numpy as jnp
import pytest
import tensorflow as tf

from commands import python, write_module
from gradcheck.frameworks.op_names import op_name

MODULE = """
from gradcheck import KnownFault, array

X = np.float32([[1, 2, 300], [1, 2, 3]])
gradcheck.register(tf.tanh, name="tanh", inputs=[array("b n")], examples=12)

@gradcheck.register(inputs=[array("n")], examples=2)
@tf.custom_gradient
def half_square(x):
    return x * x, lambda dy: dy * x

@gradcheck.register(inputs=[array("n")], dtypes=["float32"], backends=["eager"], examples=0)
def shared_cache(x):
    return remembering(tf.sin(x))

@tf.custom_gradient
def remembering(x):
    remembering.x = x
    return x * x, lambda dy: dy * 2 * remembering.x

def norm(x):
    squares = x * x
    return x * tf.math.rsqrt(tf.reduce_mean(squares, -1, keepdims=True))

def test_softmax():
    gradcheck.assert_gradients(lambda x: tf.nn.softmax(x / 1, 0), X / 300)

def test_direct():
    gradcheck.assert_gradients(lambda x: half_square(x), X)

def test_precision():
    gradcheck.check_precision(norm, X).raise_for_verdict()

def test_values():
    gradcheck.check_values(np.isfinite(X), np.ones_like(X, bool)).raise_for_verdict()

@pytest.mark.gradcheck_known_fault("one fault in two ops")
@pytest.mark.parametrize("name", ["first", "second"])
def test_known(name):
    gradcheck.check_values(X, X + 1, name=name).raise_for_verdict()
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    lines = write_module(folder / "test_ops.py", MODULE).read_text().splitlines()
    ran = python("-m", "pytest", "--gradcheck-report=out", cwd=folder)
    files = {path.suffix[1:]: path.read_text() for path in (folder / "out").iterdir()}

    def line(text):
        return f"test_ops.py:{1 + next(k for k, each in enumerate(lines) if text in each)}"

    return json.loads(files["json"]), files, ran.stdout, line


def test_every_failure_of_a_function_names_its_culprit_and_line(run):
    report, files, printed, line = run
    expected = {
        "half_square": ("half_square", line("examples=2")),
        "shared_cache": ("remembering", line("def remembering")[:-2]),
        "norm": ("Mul", line("squares = ")),
    }
    failures = [e for e in report["results"] if e["verdict"] == "fail" and e["check"] != "values"]
    assert {e["op"] for e in failures} == expected.keys()
    assert {"gradient", "search", "contexts", "precision"} == {e["check"] for e in failures}
    for entry in failures:
        (culprit,), (name, place) = entry["culprits"], expected[entry["op"]]
        assert culprit["name"] == name and place in culprit["source"]
        assert place in files["md"] and place in files["html"]
    assert "culprit  custom gradient 'half_square' at " in printed


def test_a_registered_test_names_its_culprit_with_no_report(tmp_path):
    write_module(tmp_path / "test_ops.py", MODULE)
    ran = python("-m", "pytest", "-k", "half_square and float64-eager", cwd=tmp_path)
    assert "3 failed" in ran.stdout
    assert ran.stdout.partition("short test")[0].count("custom gradient 'half_square' at") == 3


def test_rows_go_by_the_op(run):
    report, files, *_ = run
    assert not [entry["op"] for entry in report["results"] if entry["op"].startswith("test_")]
    assert files["md"].count("one fault in two ops") == 1 and "| first, second |" in files["md"]
    matrix = files["html"].partition('id="matrix"')[2].partition("</section>")[0]
    assert "float16" in matrix and "bool" not in matrix


def test_the_recommendations_say_what_they_answer_and_leave_out_what_failed(run):
    report, files, *_ = run
    softmax, tanh = report["recommendations"]
    assert (softmax["op"], tanh["op"]) == ("softmax(x / 1, 0)", "tanh")
    assert (tanh["framework"], tanh["backends"]) == ("tensorflow", ["eager", "function"])
    assert tanh["dtype"] == "float32" and tanh["shapes"] == {"x": [3, 4]}
    assert 1e-7 < tanh["rtol"] < 1e-5 and tanh["ranges"]["x"][1] < 5  # the search goes to 1e6
    for text in files.values():
        assert "does assert_allclose hold" in text and "gradient in float64" in text
    pasted = f"rtol={tanh['rtol']:.0e}, atol={tanh['atol']:.0e}".replace("e-0", "e-")
    assert f"`{pasted}`" in files["md"] and f">{pasted}</code>" in files["html"]


def swish(x):
    return x * tf.sigmoid(x)


@pytest.mark.parametrize(
    ("fn", "name"),
    [
        (swish, "swish"),
        (lambda x: swish(x), "swish"),
        (lambda x: tf.nn.softmax(x, axis=-1), "softmax"),
        (lambda x, op=jnp.cumsum: op(x), "cumsum"),
        (lambda x: x * tf.sin(x), "x * sin(x)"),
        (lambda x: swish(x).sum(), "swish(x).sum()"),
        (functools.partial(lambda k, x: x**k, 3), "x ** k"),
        (tf.function(lambda x: swish(x)), "swish"),
        (eval("lambda x: x"), "<lambda>"),
    ],
)
def test_a_lambda_goes_by_what_it_calls(fn, name):
    assert op_name(fn) == name
