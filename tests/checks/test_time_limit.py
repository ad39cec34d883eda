"""`time_limit`, and progress on a terminal. The clock is a fake one, so nothing here is timed."""

import io
import itertools
import types

import keras
import numpy as np
import pytest
import tensorflow as tf

import gradcheck
from commands import gradcheck_command, write_module
from gradcheck import clock
from inputs import normal
from planted import dense_stack, steeper
from step_faults import stock_with_regularisers

X = normal(4, 3, dtype="float32")


@pytest.fixture
def ticking(monkeypatch):
    """Each look at the clock takes a second."""
    monkeypatch.setattr(clock, "time", types.SimpleNamespace(monotonic=itertools.count().__next__))


def train_step(**limit):
    model, data = stock_with_regularisers()
    return gradcheck.check_train_step(model, **data, **limit)


CHECKS = {
    "search": lambda **limit: gradcheck.search(tf.sin, [gradcheck.array("n")], **limit),
    "check_reversible": lambda **limit: gradcheck.check_reversible(tf.exp, tf.math.log, X, **limit),
    "check_train_step": train_step,
}


for name in [
    "check",
    "blame",
    "check_precision",
    "check_determinism",
    "check_backends",
    "check_replicas",
    "check_contexts",
]:
    CHECKS[name] = lambda name=name, **limit: getattr(gradcheck, name)(tf.sin, X, **limit)


@pytest.mark.parametrize("name", CHECKS)
def test_every_check_stops_in_good_order(ticking, name):
    late = CHECKS[name](time_limit=1.5)
    assert (late.verdict, late.reason_code) == ("inconclusive", "time")
    assert CHECKS[name](time_limit=1e9)


def test_at_every_moment_the_verdict_is_sound_and_the_weights_are_restored(ticking):
    model, weights = dense_stack(2, 4, spoil={1: lambda w: steeper(w, 2.0)})
    before, seen = [weight.numpy() for weight in weights], set()
    for limit in [1, 2, 4, 8, 30, 60, 120, 240, 480, 960, 1e9]:
        result = gradcheck.check(model, normal(2, 4, dtype="float32"), time_limit=limit)
        seen.add(result.reason_code or result.verdict)
        assert [finding.input for finding in result.findings] in ([], ["w1"])
        np.testing.assert_equal([weight.numpy() for weight in weights], before)
    assert seen == {"time", "fail"}


def test_a_search_that_runs_out_of_time_says_how_far_it_came(ticking):
    for limit in range(50, 90, 3):
        result = CHECKS["search"](time_limit=limit)
        assert result.reason_code == "time" and "examples were checked" in result.reason


def test_a_search_keeps_a_fault_that_it_found_in_time(ticking):
    def wrong_when_long(x):
        return tf.sin(steeper(x, 2.0) if len(x) > 16 else x)

    def finds_it(limit):
        result = gradcheck.search(wrong_when_long, [gradcheck.array("n")], time_limit=limit)
        return result.verdict == "fail"

    found = list(map(finds_it, [2**k for k in range(4, 20, 2)]))
    assert found == sorted(found) and found[-1]


@pytest.mark.parametrize("limit", [0, -1, "3", float("nan"), True])
def test_a_senseless_limit_is_refused(limit):
    with pytest.raises(gradcheck.UsageError, match="time_limit"):
        gradcheck.check(tf.sin, X, time_limit=limit)


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_on_a_terminal_alone(ticking, monkeypatch, terminal):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr("sys.stderr", stream)
    assert gradcheck.check(keras.layers.Dense(2), X)
    shown = stream.getvalue()
    assert ("gradcheck dense" in shown and shown.endswith("\r\x1b[K")) if terminal else not shown


def test_the_flag_limits_registered_ops_and_direct_checks(tmp_path):
    source = """
        gradcheck.register(tf.sin, inputs=[gradcheck.array("n")],
                           dtypes="float64", backends="eager")

        def test_direct():
            gradcheck.assert_gradients(tf.sin, np.ones(2))
    """
    write_module(tmp_path / "test_ops.py", source)
    ran = gradcheck_command("run", "test_ops.py", "--time-limit", "1e-9", cwd=tmp_path)
    assert ran.returncode == 1 and "5 results: 5 inconclusive" in ran.stdout
    assert ran.stdout.count("time: the time limit was reached") == 5


def test_the_limit_ends_a_loop_of_short_ops(ticking):
    def endless(x):
        while True:
            x = -x

    assert gradcheck.check(endless, X, time_limit=100).reason_code == "time"
