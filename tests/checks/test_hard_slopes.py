import keras
import numpy as np
import pytest
import tensorflow as tf

from gradcheck import check
from inputs import normal
from planted import scaled


def ctc_loss(logits):
    """Its float64 kernel adds probabilities in float32."""
    labels = {"labels_indices": [[0, 0]], "labels_values": [1], "sequence_length": [3]}
    return tf.raw_ops.CTCLoss(inputs=logits, **labels).loss


def soft_entropy(a, z):
    return tf.nn.softmax_cross_entropy_with_logits(tf.nn.softmax(a), z)


def squared_by_eig(a):
    values, vectors = tf.linalg.eig(a)
    return (vectors * values**2) @ tf.linalg.inv(vectors)


def triangle(a):
    return tf.linalg.qr(a + 5 * np.eye(2)).r


HARD = {
    "a_real_staircase": (tf.floor, [[-280.25]]),
    "a_sawtooth": (lambda y: tf.math.floormod(np.float64(7.7e-4), y), [[2.17e-5, 1e-3, 1e-3]]),
    "poles_between_step_sizes": (tf.math.digamma, [[-347131.49]]),
    "chaos_within_an_ulp": (lambda x: tf.sin(tf.sin(tf.sin(x) * x) * x) * x, [[640422.65]]),
    "float32_inside_a_kernel": (ctc_loss, [normal(3, 1, 3)]),
    "a_staircase_on_a_curve": (tf.math.log1p, [[2.63e-7 - 4.42e-7j]]),
    "negligible_beside_its_column": (tf.nn.log_softmax, [[15.87, -29.94]]),
    "a_saturated_tail": (soft_entropy, [[[125.7, -132.1]], [[640.4, 104.9]]]),
    "a_saturated_complex_tail": (tf.tanh, [[61.2 - 76.7j]]),
    "cancellation_in_autodiff": (tf.math.special.dawsn, [[125730.22]]),
    "rounded_at_another_outputs_scale": (squared_by_eig, [[[0, 0], [-0.15, -0.13]]]),
    "a_period_of_a_few_ulps": (tf.sin, [normal(10, dtype="float32") * 1e6]),
    "rounding_that_drifts": (lambda x: tf.sqrt(1 - x * x), [np.float32([1 - 1.93e-4])]),
    "kinks_at_every_step_size": (tf.sort, [normal(5000, dtype="float32")]),
    "a_singular_matrix": (tf.linalg.det, [np.full((3, 3), 2.0)]),
    "a_sign_that_flips_with_any_move": (
        lambda a: tf.linalg.qr(a + 5 * np.eye(3, 2)).r,
        [np.zeros((3, 2))],
    ),
    "a_jump_in_the_curvature": (
        lambda x: tf.reduce_mean(tf.nn.relu(x + 1) ** 2) + 4 / 3,
        [-np.ones(3)],
    ),
    "a_complex_part_rounded_at_the_others_scale": (tf.math.expm1, [[-280.25 + 0j]]),
    "a_jump_in_another_output": (triangle, [np.zeros((2, 2))]),
}
# No step size sees a slope at these points, so they cannot pass. All the others must.
UNDECIDED = {
    "poles_between_step_sizes": "kink",
    "chaos_within_an_ulp": "kink",
    "chaos_that_grows_far_out": "kink",
    "outside_the_domain": "non_finite",
    "a_jump_that_needs_two_entries": "kink",
    "an_iterative_kernel_at_zero": "kink",
}


def assert_verdict(name, result):
    meant = ("inconclusive", UNDECIDED[name]) if name in UNDECIDED else ("pass", None)
    assert (result.verdict, result.reason_code) == meant


@pytest.mark.parametrize("name", HARD)
def test_no_false_alarm(name):
    fn, args = HARD[name]
    assert_verdict(name, check(fn, [np.asarray(arg) for arg in args]))


SECOND_ORDER = {
    "chaos_that_grows_far_out": (HARD["chaos_within_an_ulp"][0], [125730.2210933933]),
    "rounding_set_by_the_upstream": (tf.math.cumulative_logsumexp, [102.96768001436126]),
    "outside_the_domain": (tf.reduce_logsumexp, np.zeros((0, 2))),
    "a_first_derivative_on_a_kink": (
        lambda a: tf.linalg.svd(a, compute_uv=False),
        [[-1.5, 0], [0.23, 0], [1.37 - 0.39j, 0]],
    ),
    "a_sawtooth_in_autodiff": (tf.math.special.dawsn, [-280.2535553958334]),
    "a_first_derivative_lost_in_rounding": (tf.tanh, [125.7302210933933 - 132.10486329130188j]),
}


@pytest.mark.parametrize("name", SECOND_ORDER)
def test_no_false_alarm_at_second_order(name):
    fn, arg = SECOND_ORDER[name]
    assert_verdict(name, check(fn, np.array(arg), order=2))


def test_the_jumps_in_the_gradient_of_sorting_are_not_taken_for_noise():
    assert check(tf.sort, normal(4), order=2)


COMPILED = {
    "a_jump_that_needs_two_entries": (tf.math.igammac, [np.zeros(1), np.zeros(1)]),
    "an_iterative_kernel_at_zero": (lambda a: tf.linalg.svd(a, compute_uv=False), np.zeros((2, 2))),
}


@pytest.mark.parametrize("name", COMPILED)
def test_no_false_alarm_under_xla(name):
    assert_verdict(name, check(*COMPILED[name], backend="xla"))


def test_a_staircase_that_starts_far_out_on_a_faint_slope():
    x = np.float32([1.3e-6])
    assert check(lambda x: tf.cos(3 * x) - 1 + 1e-13 * x, x).verdict == "pass"


def test_a_staircase_beside_a_far_kink():
    labels = np.array([3.193648038344254e-4, 7.104781982476845e-4, 3.926845061229226e-5])
    x = np.array([7.828136812092505e-5, 9.50500929102179e-4, 9.486287533346006e-4])

    def loss(x):
        return tf.keras.losses.binary_focal_crossentropy(labels, x)

    assert check(loss, x)
    assert check(scaled(loss, 1.001), x).verdict == "fail"


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("offset", "lead"), [(0, 45), (0, 400), (-800, 163)])
def test_a_loss_that_has_saturated_at_zero(dtype, offset, lead):
    def loss(z):
        return tf.nn.sparse_softmax_cross_entropy_with_logits([1], z)

    @tf.custom_gradient
    def leaky(z):
        return loss(z), lambda dy: dy * tf.ones_like(z) * 1e-3

    logits = np.array([[offset - lead, offset]], dtype)
    assert check(loss, logits)
    assert check(leaky, logits).verdict == "fail"


def test_the_entropy_of_a_saturated_softmax():
    def entropy(z):
        return -tf.reduce_sum(tf.nn.softmax(z) * tf.nn.log_softmax(z))

    assert check(entropy, np.array([60.3, 0.7])).verdict == "pass"


def test_two_staircases_on_a_faint_slope():
    x = np.float32([3.8861063e-7, -8.5879407e-8, -1.7535411e-6, 7.2580389e-7])
    x = np.append(x, np.float32([-4.823448e-8, 5.0613892e-7, -1.2042863e-6, -6.5406425e-8]))

    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.compat.v1.nn.fused_batch_norm(x, [1.5, 0.5], [0.0, 1.0], epsilon=0.1)[0]
            loss = tf.reduce_sum(tf.sin(y))
        return tape.gradient(loss, x)

    assert check(gradient, x.reshape(1, 2, 2, 2), backend="xla")


def test_float32_rounding_inside_a_float64_kernel():
    logits = [
        [1.025783017595525, 40.79242620929885, 36.74163235757797],
        [-15.309212303630025, -8.939085333193413, -15.821525791002756],
        [17.091790727158802, -1.6819331713685277, 22.40656848769632],
    ]
    labels = {"labels_indices": [[0, 0]], "labels_values": [1], "sequence_length": [3]}
    loss = lambda z: tf.raw_ops.CTCLoss(inputs=z[:, None], **labels).loss  # noqa: E731
    assert check(loss, np.array(logits)).verdict == "pass"
    assert check(scaled(loss, 1.01), np.array(logits)).verdict == "fail"


def test_slopes_near_underflow_are_no_false_alarm():
    x = normal(4, dtype="float32")
    assert check(lambda x: tf.sin(x * 1e10) * 1e-20 * 1e-20 * 1e4, x / 1e10).verdict == "pass"


@pytest.mark.parametrize(
    "name", ["a_sawtooth", "float32_inside_a_kernel", "negligible_beside_its_column"]
)
def test_a_fault_there_still_shows(name):
    fn, (arg,) = HARD[name]
    assert check(scaled(fn, 1.01), np.asarray(arg)).verdict == "fail"


@pytest.mark.parametrize("size", [1e-19, 1e19])
@pytest.mark.parametrize("factor", [0, 1.00001])
def test_faults_show_at_any_scale(size, factor):
    assert check(scaled(lambda x: size * tf.sin(x), factor), normal(3)).verdict == "fail"


def test_strong_coupling_between_entries_is_no_kink():
    x = 1 + normal(300, dtype="float32") / 20
    assert check(scaled(tf.reduce_prod, 1.005), x).verdict == "fail"


def test_a_straight_through_gradient_fails_far_from_zero():
    assert (
        check(lambda x: x + tf.stop_gradient(tf.floor(x) - x), np.array([-280.25])).verdict
        == "fail"
    )


def test_no_registered_gradient_inside_a_tf_function():
    area = tf.function(lambda x: tf.image.resize(x, (2, 2), "area"), autograph=False)
    assert check(area, normal(1, 3, 3, 1)).findings[0].cause == "missing"


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("size", [241, 2000])
def test_long_sums_that_cancel_round_at_their_own_scale(size, seed):
    def gap(a):
        return tf.reduce_mean(a[0]) - tf.reduce_mean(a[1])

    def overlap(a, b):
        return 2 * tf.reduce_sum(a * b) / tf.reduce_sum(a + b) - 1.05

    pair = np.random.default_rng(seed).uniform(0.1, 2, (2, size, 2))
    assert check(gap, pair, seed=seed).verdict == "pass"
    assert check(overlap, tuple(pair), seed=seed).verdict == "pass"
    assert check(scaled(gap, 1.00001), pair, seed=seed).verdict == "fail"


def test_one_tooth_of_an_inner_rounding_is_not_the_slope():
    def divergence(a):
        p, q = a[:, 0] / 9, a[:, 1] / 9
        return tf.reduce_sum(tf.nn.softmax(p) * (tf.nn.log_softmax(p) - tf.nn.log_softmax(q)))

    x = np.random.default_rng(52).uniform(0.1, 2, (30, 2))
    assert check(divergence, x, seed=2).verdict == "pass"
    assert check(scaled(divergence, 1.0001), x, seed=2).verdict == "fail"


def test_a_stationary_point_between_equal_inputs():
    assert (
        check(keras.losses.mean_squared_logarithmic_error, [np.array([4.0])] * 2).verdict == "pass"
    )
    assert check(tf.linalg.det, np.full((3, 3), 2.0)).verdict == "pass"
