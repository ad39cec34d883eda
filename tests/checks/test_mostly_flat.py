"""Points at which much of a function is flat, masked or on kinks, and a verdict is still due."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
import torch
from jax.scipy.special import i0e
from torch.nn import functional

from costs import cost
from dialects import NAMES, dialect
from gradcheck import check
from inputs import normal

right_and_wrong = pytest.mark.parametrize("factor, verdict", [(1.0, "pass"), (1.02, "fail")])


@pytest.mark.parametrize("d", [dialect(name) for name in NAMES], ids=NAMES)
@pytest.mark.parametrize("size", [float(np.finfo("float32").min), -1e9])
@right_and_wrong
def test_left_padding(d, size, factor, verdict):
    mask = np.where(np.tri(8, dtype=bool) & (np.arange(8) >= 3), 0, size)

    def attend(x, *weights):
        for w in weights:
            scores = d.steeper(x @ w @ d.transpose(x) / 6, factor)
            x = x + d.softmax(scores + d.like(x, mask)) @ x / 2
        return d.mean(x * x)

    arrays = [normal(8, 32), *(normal(32, 32, seed=k) / 6 for k in range(1, 4))]
    result = check(attend, [d.array(array, "float32") for array in arrays])
    assert result.verdict == verdict and "a mask covers 3 rows" in str(result)
    assert not result or cost(result) < 40


@right_and_wrong
@pytest.mark.parametrize("how", ["multi_head", "subtracted", "checked_too"])
def test_other_ways_to_apply_such_a_mask(how, factor, verdict):
    mask, attention = torch.zeros(6, 6), torch.nn.MultiheadAttention(8, 2)
    mask[:2] = torch.finfo(torch.float32).min
    ways = {
        "multi_head": lambda x: attention(x, x, x, attn_mask=mask)[0],
        "subtracted": lambda x: (x @ x.T / 4 - 1e30 * (mask < 0)).softmax(-1) @ x,
        "checked_too": lambda x, mask: (x @ x.T / 4 + mask[None]).softmax(-1) @ x,
    }
    args = torch.tensor(normal(6, 8, dtype="float32")), *[mask][: how == "checked_too"]
    result = check(lambda *args: dialect("torch").steeper(ways[how](*args), factor), args)
    assert result.verdict == verdict and (not result or cost(result) < 2000)


def test_a_large_constant_that_is_no_mask_stays():
    d = dialect("torch")
    clipped = d.with_backward(lambda x: 2 * x, lambda _, dy, x: 2 * dy * (x > -1000))
    x = torch.tensor(normal(3, 4))
    assert check(lambda x: clipped(x + torch.full((4,), -5000.0)), x).verdict == "fail"


def peaks(heat):
    return heat * (functional.max_pool2d(heat, 3, 1, 1) == heat)


@pytest.mark.parametrize("side, budget", [(20, 2000), (64, 300)])
@right_and_wrong
def test_non_maximum_suppression_of_a_quantised_image(side, budget, factor, verdict):
    image = torch.tensor(np.random.default_rng(0).integers(9, size=(1, 1, side, side)) / 8).float()
    result = check(lambda x: peaks(dialect("torch").steeper(x, factor)), image)
    assert result.verdict == verdict and (not result or cost(result) < budget)


@right_and_wrong
def test_a_sort_in_which_every_entry_is_tied(factor, verdict):
    x = torch.tensor(np.round(2 * normal(2000)).clip(-3, 3))
    assert check(lambda x: dialect("torch").steeper(x, factor).sort()[0], x).verdict == verdict


@right_and_wrong
def test_a_kernel_that_only_chooses_costs_no_precision(factor, verdict):
    def kept_boxes(boxes, scores):
        kept = tf.image.non_max_suppression(boxes, scores, 10, 0.3)
        boxes = dialect("tensorflow").steeper(boxes, factor)
        return tf.gather(boxes, kept) * tf.gather(scores, kept)[:, None]

    corners, scores = np.split(np.random.default_rng(0).random((40, 3), "float32"), [2], 1)
    result = check(kept_boxes, (np.hstack([corners, corners + 0.5]), scores[:, 0]))
    assert result.verdict == verdict and (not result or cost(result) < 800)


@pytest.mark.parametrize("shift", [lambda t: t - 0.5, lambda t: 4 * t - 2, lambda t: t * t - 0.25])
def test_a_wrong_gradient_at_a_minimum_behind_a_shift(shift):
    def bessel(x):  # it is smooth and even, but its factors take other sides of their kinks at 0
        return jnp.exp(jnp.where(x >= 0, x, -x)) * i0e(x)

    t = jnp.array([0.5, 0.2])
    assert check(lambda t: bessel(shift(t)), t).verdict == "fail"
    assert check(lambda t: jnp.abs(shift(t)) + jnp.cosh(shift(t)), t)


def root_by_newton(h, target):
    def solve(f, start):
        def step(x):
            return x - jnp.linalg.solve(jax.jacfwd(f)(x), f(x))

        return jax.lax.while_loop(lambda x: jnp.linalg.norm(f(x)) > 1e-5, step, start)

    def tangent_solve(g, y):
        return jnp.linalg.solve(jax.jacobian(g)(y), y)

    return jax.lax.custom_root(lambda x: h(x) - target, jnp.ones(3), solve, tangent_solve)


def test_a_second_derivative_that_a_solver_leaves_near_zero():
    def cubic(x):
        return x**3 + x

    @jax.custom_jvp
    def careless(x):
        return cubic(x)

    careless.defjvp(lambda x, dx: (cubic(x[0]), dx[0] * jax.lax.stop_gradient(3 * x[0] ** 2 + 1)))
    options = {"args": jnp.array([0.9, 1.4, 0.5]), "order": 2, "modes": "forward"}
    assert check(lambda a: root_by_newton(cubic, cubic(a)), **options)
    assert check(lambda a: root_by_newton(cubic, careless(a)), **options).verdict == "fail"
