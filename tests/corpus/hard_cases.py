"""Ordinary inputs on which a verdict is hard to reach, for any framework. They are model-labelled.

A case takes a dialect and gives a right function, a wrong one, and their argument.
"""

import numpy as np

from inputs import normal

CASES = {}


def case(build):
    CASES[build.__name__] = build
    return build


def single(*shape, seed=0):
    return normal(*shape, dtype="float32", seed=seed)


def behind(xp, fn, x, factor=1.03):
    """The fault lies between the argument and the function."""
    return fn, lambda v: fn(xp.steeper(v, factor)), x


def network(xp, spoil, seed=0):
    def model(x):
        for depth in range(4):
            x = x @ xp.like(x, normal(16, 16, seed=seed + depth) / 4)
            x = xp.gelu(xp.layer_norm(spoil(x) if depth == 2 else x))
        return x

    return model


def in_16_bits(xp, dtype, factor):
    # The product is taken in float32, as 1.003 is no bfloat16.
    def rule(pull, dy, x):
        return xp.cast(xp.cast(dy, xp.float32) * factor, dy.dtype)

    spoil = xp.with_backward(lambda x: x * 1, rule)
    return network(xp, lambda x: x), network(xp, spoil), xp.array(normal(6, 16), dtype)


@case
def two_percent_in_bfloat16(xp):
    return in_16_bits(xp, "bfloat16", 1.02)


@case
def three_thousandths_in_float16(xp):
    return in_16_bits(xp, "float16", 1.003)


def among_small_tensors(xp, dtype, factor):
    """Both passes read the same few numbers, which arrive in 16 bits."""
    x, gain, bias = (xp.array(normal(5, seed=seed), dtype) for seed in range(3))
    return behind(xp, lambda x: (x * gain + bias) * bias, x, factor)


@case
def two_percent_among_small_tensors_of_bfloat16(xp):
    return among_small_tensors(xp, "bfloat16", 1.02)


@case
def three_thousandths_among_small_tensors_of_float16(xp):
    return among_small_tensors(xp, "float16", 1.003)


@case
def a_dead_row_beside_a_feature_in_the_hundred_thousands(xp):
    table = normal(24, 50) * np.r_[1e5, np.ones(49)] + np.r_[1e6, np.zeros(49)]

    def dense(kernel):
        return xp.like(kernel, table) @ kernel

    return dense, xp.dropped(dense, (50, 12), 37), single(50, 12, seed=1) / 8


@case
def the_last_of_a_million_logits(xp):
    def loss(logits):
        return xp.mean(xp.cross_entropy(logits, list(range(25))))

    return loss, xp.dropped(loss, (25, 40_001), (..., -1)), single(25, 40_001)


@case
def a_gradient_of_one_in_a_trillion(xp):
    return behind(xp, lambda z: xp.mean(xp.softplus(-z)), single(5, 3) + 26, -1.0)


@case
def the_entropy_of_a_saturated_softmax(xp):
    def entropy(x):
        return -xp.sum(xp.softmax(x * 100) * xp.log_softmax(x * 100), -1)

    return behind(xp, entropy, single(7, 9, seed=2), -1.0)


@case
def a_maximum_that_counts_ties_twice(xp):
    def maximum(shared):
        def rule(_, dy, x):
            winners = xp.cast(x == xp.max(x, -1, True), x.dtype)
            return dy[:, None] * (winners / xp.sum(winners, -1, True) if shared else winners)

        return xp.with_backward(lambda x: xp.max(x, -1), rule)

    return maximum(True), maximum(False), np.round(single(9, 5))


@case
def a_rule_that_only_zeros_reach(xp):
    def adapted(factor):
        return lambda x: xp.tanh(x + xp.scaled(xp.sin, factor)(x) @ xp.like(x, np.zeros((6, 6))))

    return adapted(1.0), adapted(-1.0), single(4, 6)


@case
def logits_masked_with_minus_infinity(xp):
    allowed = np.tri(5, 7, 1, dtype=bool)

    def policy(z):
        return xp.log_softmax(xp.where(xp.tensor(allowed), z, xp.like(z, -np.inf)))

    return behind(xp, policy, single(5, 7))


@case
def scaling_by_a_tied_maximum(xp):
    pixels = np.minimum(np.abs(single(3, 2000)) / 2, 1)
    return behind(xp, lambda x: x / xp.max(x, 1, True), pixels)


@case
def sorting_the_zeros_of_a_relu(xp):
    return behind(xp, xp.sort, np.maximum(single(3, 600), 0))


@case
def sorting_whole_numbers(xp):
    scores = np.round(3 * single(6, 150))
    scores[0] = single(150, seed=1)
    return behind(xp, xp.sort, scores)


@case
def a_relu_with_half_a_slope_at_zero(xp):
    relu = xp.with_backward(xp.relu, lambda _, dy, x: dy * (xp.sign(x) + 1) / 2)

    def model(x):
        padded = x @ xp.like(x, np.eye(6, 10))
        return xp.sin(relu(padded) + 1)

    return behind(xp, model, single(30, 6))


@case
def a_draw_from_numpys_global_stream(xp):
    return behind(xp, lambda x: xp.sin(x * np.random.uniform(1, 2)), single(3, 4))


@case
def the_root_of_a_sum_of_squares_at_zero(xp):
    def guarded(x):
        return xp.sqrt(xp.sum(x * x, 1) + 1e-6)

    rows = single(4, 3) * np.float32([[1], [0], [1], [1]])
    return guarded, lambda x: xp.sqrt(xp.sum(x * x, 1)), rows


@case
def a_rule_that_branches_on_its_type(xp):
    def rule(pull, dy, x):
        return pull(dy) * (1 if "64" in str(dy.dtype) else 1.02)

    return xp.tanh, xp.with_backward(xp.tanh, rule), single(6)


@case
def numpy_inside_a_backward_pass(xp):
    def sine(factor):
        def rule(_, dy, x):
            return xp.like(x, factor * xp.numbers(dy) * np.cos(xp.numbers(x)))

        custom = xp.with_backward(xp.sin, rule)
        return lambda x: xp.tanh(custom(2 * x))

    return sine(1.0), sine(1.02), single(5, 8)


@case
def a_stop_inside_a_product(xp):
    return lambda x: x * xp.tanh(x), lambda x: x * xp.stop(xp.tanh(x)), single(40, 30)
