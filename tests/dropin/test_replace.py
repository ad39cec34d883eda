"""`pytest --gradcheck-replace`, on suites that know nothing of gradcheck."""

import json
import textwrap

import pytest

from commands import python

CONFTEST = """
    import functools
    from torch.autograd.gradcheck import gradcheck

    strict = functools.partial(gradcheck, check_batched_grad=True)
"""
TORCH = """
    import pytest, torch
    from conftest import strict
    from torch.autograd import gradcheck as by_name, gradgradcheck

    CHECKERS = {"name": by_name, "partial": strict, "path": lambda *a: torch.autograd.gradcheck(*a)}

    @pytest.mark.parametrize("how", CHECKERS)
    def test_right(how):
        assert CHECKERS[how](torch.exp, (torch.linspace(2, 5, 4, requires_grad=True),))

    @pytest.mark.parametrize("how", CHECKERS)
    def test_wrong(how):
        x = torch.linspace(2, 5, 4, dtype=torch.float64, requires_grad=True)
        assert CHECKERS[how](lambda x: x + 5e-4 * x.detach(), (x,))

    def test_right_twice():
        assert gradgradcheck(torch.exp, torch.linspace(2, 5, 4, requires_grad=True))
"""
JAX = """
    def test_right():
        import jax.numpy as jnp
        from jax.test_util import check_grads

        check_grads(jnp.square, (1e4,), order=1)

    def test_wrong():
        import jax
        from jax._src import test_util

        test_util.check_grads(lambda x: x + 5e-4 * jax.lax.stop_gradient(x), (0.1,), 1)
"""
TENSORFLOW = """
    import numpy as np, tensorflow as tf
    from tensorflow.python.ops import gradient_checker_v2

    def test_right():
        jacobians = tf.test.compute_gradient(lambda x: 3 * x, [np.float32([1e5, 2e5])])
        assert gradient_checker_v2.max_error(*jacobians) < 1e-3

    def test_wrong():
        f = lambda x: x + 5e-4 * tf.stop_gradient(x)
        jacobians = gradient_checker_v2.compute_gradient(f, [np.ones(2)])
        assert gradient_checker_v2.max_error(*jacobians) < 1e-3

    def test_in_a_graph():
        with tf.Graph().as_default(), tf.compat.v1.Session():
            x = tf.compat.v1.placeholder(tf.float64, (2,))
            assert tf.compat.v1.test.compute_gradient_error(x, (2,), tf.tanh(x), (2,)) < 1e-6
            jacobians = tf.test.compute_gradient(tf.tanh, [np.ones(2)])
            assert gradient_checker_v2.max_error(*jacobians) < 1e-6
"""


def failed_tests(ran):
    lines = (line for line in ran.stdout.splitlines() if line.startswith("FAILED"))
    return {line.split("::")[1].split("[")[0].split()[0].removesuffix("_twice") for line in lines}


@pytest.mark.parametrize(
    "suite, count, options",
    [(TORCH, 7, ["-n", 1]), (JAX, 2, []), (TENSORFLOW, 2, [])],
    ids=["torch", "jax", "tensorflow"],
)
def test_a_suite_gets_our_verdicts_and_a_report(suite, count, options, tmp_path, with_extras):
    (tmp_path / "conftest.py").write_text(textwrap.dedent(CONFTEST if suite is TORCH else ""))
    (tmp_path / "test_theirs.py").write_text(textwrap.dedent(suite))
    assert failed_tests(python("-m", "pytest", cwd=tmp_path)) == {"test_right"}
    flags = "--gradcheck-replace", "--gradcheck-report=out", *options
    ran = python("-m", "pytest", *flags, cwd=tmp_path)
    assert ran.returncode == 1 and failed_tests(ran) == {"test_wrong"}, ran.stdout
    rows = json.loads((tmp_path / "out/report.json").read_text())["results"]
    assert [row["verdict"] for row in rows] == [
        "pass" if "right" in row["id"] else "fail" for row in rows
    ]
    assert len(rows) == count


def test_the_checker_is_put_back_and_no_framework_is_imported_for_nothing(tmp_path):
    (tmp_path / "test_none.py").write_text("def test_nothing(): assert True")
    program = """
        import pytest, sys

        assert pytest.main(["--gradcheck-replace"]) == 0 and "torch" not in sys.modules
        import torch
        code = torch.autograd.gradcheck.__code__
        assert pytest.main(["--gradcheck-replace"]) == 0
        assert torch.autograd.gradcheck.__code__ is code and code.co_name == "gradcheck"
    """
    ran = python("-c", textwrap.dedent(program), cwd=tmp_path)
    assert ran.returncode == 0, ran.stderr
