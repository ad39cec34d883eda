"""A loop that converges at the user's point, and not at some probe, does not hang a check."""

import gc
import threading

import numpy as np
import pytest
import tensorflow as tf
import torch

import gradcheck
from dialects import dialect
from gradcheck import watchdog
from gradcheck.adapters.tensorflow.recording import recorder
from inputs import normal
from planted import scaled

right_and_wrong = pytest.mark.parametrize("factor, verdict", [(1.0, "pass"), (1.02, "fail")])


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    """The loops here that are to be ended never stop, so no verdict depends on a time."""
    monkeypatch.setattr(watchdog, "_HOLD_UP", 0.5)


def in_torch(forward, backward):
    class Solver(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return torch.as_tensor(forward(x.detach()))

        @staticmethod
        def backward(context, dy):
            return torch.as_tensor(backward(context.saved_tensors[0].detach(), dy))

    return Solver.apply


def root_in_numpy(x):
    """Newton's method, which goes on for ever below zero."""
    x, z = np.asarray(x), np.ones(x.shape, "float32")
    while not abs(z * z - x).max() < 1e-6 * abs(x).max():
        z = (z + x / z) / 2
    return z


@right_and_wrong
def test_a_loop_in_numpy_is_ended_outside_its_domain(factor, verdict):
    root = in_torch(root_in_numpy, lambda x, dy: factor * dy / (2 * x.sqrt()))
    threads, callbacks = threading.active_count(), list(gc.callbacks)
    assert gradcheck.check(root, torch.tensor([0.01, 2.0]), exhaustive=True).verdict == verdict
    assert (threading.active_count(), gc.callbacks) == (threads, callbacks)


@right_and_wrong
@pytest.mark.parametrize("convert", [torch.clone, np.array], ids=["torch", "numpy"])
def test_a_solver_in_a_rule_gets_a_usual_cotangent(factor, verdict, convert):
    def third(b):
        """Under a huge `b` it cannot meet its tolerance, and under a tiny one it stops early."""
        x = 0 * (b := convert(b) if convert is torch.clone else b.numpy().copy())
        while abs(b + 1e-7 * x.sum() - 3 * x).max() > 2e-6:
            x = x + 0.2 * (b - 3 * x)
        return x

    solve = in_torch(lambda x: x / 3, lambda _, dy: factor * third(dy))
    assert gradcheck.check(solve, torch.tensor([0.5, -1.0, 2.0])).verdict == verdict


def test_a_rule_that_only_branches_still_gets_a_huge_one():
    def clipped(_, dy):
        return dy * (1e3 / dy.norm()) if dy.norm() > 1e3 else dy

    result = gradcheck.check(in_torch(torch.clone, clipped), torch.ones(3))
    assert [finding.cause for finding in result.findings] == ["upstream"]


def test_the_time_limit_ends_a_loop_that_runs_no_op():
    weight = torch.nn.Parameter(torch.ones(2))

    def spin(x):
        weight.data.add_(1)
        while True:
            try:
                sum(range(1000))
            except Exception:
                continue

    assert gradcheck.check(spin, torch.ones(2), time_limit=0.1).reason_code == "time"
    assert weight.tolist() == [1, 1]


def test_an_interrupt_that_was_swallowed_comes_again():
    def stubborn(x):
        try:
            while True:
                sum(range(1000))
        except BaseException:
            while True:
                sum(range(1000))

    assert gradcheck.check(stubborn, torch.ones(2), time_limit=0.1).reason_code == "time"


@right_and_wrong
def test_a_solver_in_a_graph_is_ended_too(factor, verdict):
    @tf.function
    def newton(x):
        def is_far(z):
            return ~(tf.reduce_max(abs(z * z - x)) < 1e-6 * tf.reduce_max(abs(x)))

        return tf.while_loop(is_far, lambda z: [(z + x / z) / 2], [tf.ones_like(x)])[0]

    def leaky(x):
        """It has no twin, so the real function is swept."""
        return newton(tf.constant(x.numpy())) + factor * (tf.sqrt(x) - tf.sqrt(x.numpy()))

    def root(x):
        return tf.custom_gradient(lambda x: (newton(x), lambda dy: factor * dy / (2 * x**0.5)))(x)

    assert gradcheck.check(root, np.float32([0.01, 2.0])).verdict == verdict
    assert gradcheck.check(leaky, np.float32([2.0])).verdict == verdict


def relaxation(factor, steps):
    squash = scaled(tf.tanh, factor)

    @tf.function
    def relax(b):
        return tf.while_loop(
            lambda k, _: k < steps, lambda k, h: (k + 1, h + (squash(b - h) - h) / 8), (0, 0 * b)
        )[1]

    return relax


@right_and_wrong
def test_a_long_loop_in_a_graph_is_judged_by_the_real_function(factor, verdict, monkeypatch):
    monkeypatch.setattr(recorder, "_MOST_ITERATIONS", 20)
    result = gradcheck.check(relaxation(factor, 60), normal(3, dtype="float32"))
    assert result.verdict == verdict and "twin" not in result.runs and "too long" in str(result)


def test_it_is_unrolled_after_all_if_that_resolves_nothing(monkeypatch):
    monkeypatch.setattr(recorder, "_MOST_ITERATIONS", 20)
    x = tf.constant(normal(3), "bfloat16")
    result = gradcheck.check(relaxation(1.0, 60), x)
    assert result and result.rounding is not None


@pytest.mark.parametrize("limit, verdict", [(float("inf"), "pass"), (100.0, "fail")])
def test_a_rule_that_clips_behind_an_if_beside_a_solver(limit, verdict):
    d = dialect("torch")

    def iterating(_, dy, x):
        dx = dy
        while (dy + dx / 2 - dx).abs().max() > 1e-6:
            dx = dy + dx / 2
        return dx

    def clipping(pull, dy, x):
        return pull(dy / dy.norm() * limit if dy.norm() > limit else dy)

    double, sine = d.with_backward(lambda x: 2 * x, iterating), d.with_backward(d.sin, clipping)
    assert (
        gradcheck.check(lambda x: double(sine(x)), d.array(normal(4), "float32")).verdict == verdict
    )
