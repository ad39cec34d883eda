"""A recording shows what the tape would do, and no more."""

import numpy as np
import pytest
import tensorflow as tf

from gradcheck import check, compute_gradient
from gradcheck.adapters.tensorflow import private
from gradcheck.calls.bind import bind
from gradcheck.calls.engine import Engine
from gradcheck.twin.validate import trace
from inputs import normal
from planted import layer_norm, scaled, with_backward


def test_the_tape_of_the_recorded_run_misses_what_the_users_would():
    def paused(x):
        with private.record.stop_recording():
            sine = tf.sin(x)
        return x * sine

    assert check(paused, normal(4)).verdict == "fail"


def test_a_graph_keeps_its_own_gradient_though_the_recorder_opens_it():
    @tf.function(autograph=False)
    def wrong_when_traced(x):
        return tf.sin(x) if tf.executing_eagerly() else scaled(tf.sin, 1.01)(x)

    assert check(wrong_when_traced, normal(4)).verdict == "fail"


def test_a_recorded_backward_pass_gives_the_tapes_own_gradient():
    def fn(x):
        return tf.gather(layer_norm(x), [3, 0, 3]) @ tf.transpose(x)

    with bind(fn, normal(4, 6, dtype="float32")) as call:
        traced = trace(Engine(call), seed=0)
        upstream = 3 * traced.real.y
        (recorded,), (real,) = (
            problem.vjp(upstream, problem.inputs.blocks)
            for problem in (traced.twin.in_own_types(), traced.real)
        )
        np.testing.assert_array_equal(recorded[1], real[1])


@pytest.mark.parametrize(
    "rule, verdict",
    [
        (lambda dy: dy + dy.numpy(), "pass"),
        (lambda dy: 2 * dy if tf.reduce_max(abs(dy)) < 2 else dy, "fail"),
        (tf.function(lambda dy: 2 * dy).get_concrete_function(tf.ones(2)), "pass"),
    ],
    ids=["numpy", "branch", "graph"],
)
def test_a_backward_pass_that_goes_past_the_recorder(rule, verdict):
    doubled = with_backward(lambda x: 2 * x, lambda _, dy, x: rule(dy))
    assert check(doubled, normal(2, dtype="float32")).verdict == verdict


@pytest.mark.parametrize("limit, verdict", [(np.inf, "pass"), (100.0, "fail")])
def test_a_users_rule_for_a_built_in_op_runs_every_time(monkeypatch, limit, verdict):
    def clipping(op, dy):
        return dy * tf.cos(op.inputs[0]) * min(1.0, limit / np.abs(dy.numpy()).max())

    monkeypatch.setitem(private.ops.gradient_registry._registry["Sin"], "type", clipping)
    assert check(tf.sin, normal(4)).verdict == verdict


def test_a_proved_recording_stands_in_for_the_function_bit_for_bit():
    weight = tf.Variable(normal(2, dtype="float32"))

    def fn(x):
        return tf.image.resize(x * weight, (4, 5), "bicubic")

    with bind(fn, normal(1, 3, 3, 2, dtype="float32")) as call:
        traced = trace(Engine(call), seed=0)
        before, move = call.evaluations, traced.real.x * 0.25
        moved = traced.twin.in_own_types().moved(move).y
        assert call.evaluations == before
        np.testing.assert_array_equal(moved, traced.real.run(move))


def test_a_backward_pass_that_uses_up_what_it_saved_gets_a_forward_pass_each_time():
    @tf.custom_gradient
    def sine(x):
        saved = [tf.cos(x)]
        return tf.sin(x), lambda dy: dy * saved.pop()

    x = normal(4)
    assert check(sine, x)
    np.testing.assert_allclose(compute_gradient(sine, [x])[0][0], np.diag(np.cos(x)))
    assert check(scaled(sine, 1.01), x).verdict == "fail"


def test_a_custom_gradient_is_not_taken_for_the_op_whose_name_it_has():
    def Identity(x):
        return tf.constant(np.sin(x.numpy())), lambda dy: dy * tf.cos(x)

    assert check(tf.custom_gradient(Identity), normal(4))
    assert check(scaled(tf.custom_gradient(Identity), 1.01), normal(4)).verdict == "fail"
