import contextlib
import io
import runpy
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

from commands import python
from gradcheck import UsageError, check
from inputs import normal
from known_cases import WRONG
from planted import dropped, scaled, sine_to_third_order, unsigned_upstream

FACTOR = 3.0


@tf.custom_gradient
def bad_square(x):
    return x * x, lambda dy: dy * x * FACTOR


class BadScale(keras.layers.Layer):
    def __init__(self, offset, **kwargs):
        super().__init__(**kwargs)
        self.offset = offset

    def build(self, shape):
        self.gain = self.add_weight(shape[-1:], "random_normal")

    def call(self, x):
        return x * bad_square(self.gain + self.offset)


def assert_shows(output, finding):
    shown = {words[0]: float(words[-1]) for words in map(str.split, output.splitlines()[-2:])}
    expected = dict(zip(finding.labels, (finding.analytic, finding.numeric), strict=True))
    assert shown == pytest.approx(expected, rel=1e-2, abs=1e-6, nan_ok=True)


class Penalty(keras.layers.Layer):
    def call(self, x):
        self.add_loss(tf.reduce_sum(bad_square(x)))
        return x


@pytest.mark.parametrize(
    ("fn", "order"), [(Penalty(dtype="float64"), 1), (sine_to_third_order(wrong=True), 3)]
)
def test_scripts_for_added_losses_and_third_order(fn, order, tmp_path):
    result = check(fn, normal(3), order=order)
    ran = python(result.write_script(tmp_path / "bug.py"), cwd=tmp_path)
    assert_shows(ran.stdout, result.findings[0])


def test_the_script_runs_alone(tmp_path):
    result = check(lambda x, rows: tf.gather(bad_square(x), rows), (normal(3, 2), np.array([2, 0])))
    path = result.write_script(tmp_path / "bug.py")
    assert "gradcheck" not in path.read_text() and "test_script" not in path.read_text()
    output = subprocess.run(
        [sys.executable, path], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert_shows(output.stdout, result.findings[0])
    with pytest.raises(UsageError, match="exists"):
        result.write_script(path)


def functional():
    start = keras.Input((3,))
    return keras.Model(start, BadScale(1.0)(keras.layers.Dense(2)(start)))


def known(name):
    fn, args, options = WRONG[name]
    return check(fn, [np.asarray(arg) for arg in args], **options)


X = normal(2, 3)


FAILURES = {
    "closure": lambda: check(dropped(tf.exp, (30, 30), (4, 5)), normal(30, 30)),
    "upstream": lambda: check(unsigned_upstream(tf.exp), X),
    "nest": lambda: check(
        lambda d, *, k: {"y": [bad_square(d["a"]) * k]}, ({"a": X},), kwargs={"k": 2}
    ),
    "variable": lambda: check(lambda v: bad_square(v + 1), tf.Variable(X)),
    "layer": lambda: check(BadScale(1.0, dtype="float64"), X),
    "sequential": lambda: check(
        keras.Sequential([keras.layers.Dense(2), BadScale(1.0)]), X.astype("f")
    ),
    "functional": lambda: check(functional(), X.astype("f")),
    "forward": lambda: check(lambda x: x * tf.stop_gradient(x), X, modes=["forward"]),
    "graph": lambda: check(scaled(tf.sin, 2), X, backend="graph"),
    "xla": lambda: check(bad_square, X, backend="xla"),
    "reference": lambda: check(bad_square, X, reference=tf.square),
    "second_order": lambda: known("cumprod_two_zeros"),
    "complex": lambda: known("xlogy_complex"),
    "nan": lambda: known("function_unused_output"),
}


@pytest.mark.parametrize("name", FAILURES)
def test_the_script_shows_the_entry(name, tmp_path):
    result = FAILURES[name]()
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(result.write_script(tmp_path / "bug.py")))
    assert_shows(output.getvalue(), result.findings[0])


def test_a_pass_has_no_script():
    with pytest.raises(UsageError, match="no script"):
        check(tf.sin, X).script()
