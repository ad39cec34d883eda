"""Real faults and non-faults of TensorFlow 2.22 and Keras 3.16 on a CPU.

The verdicts are model-labelled, from closed forms and finite differences.
"""

import keras
import numpy as np
import tensorflow as tf

tnp = tf.experimental.numpy
F32 = np.float32


def symmetric(a):
    return (a + tf.transpose(a)) / 2


def recompose(a):
    values, vectors = tf.linalg.eigh(symmetric(a))
    return (vectors * values) @ tf.transpose(vectors)


def batch_mean(x):
    return tf.compat.v1.nn.fused_batch_norm(x[:, None, None, None], [1.0], [0.0])[1]


def frozen_norm(mean, variance):
    given = {"mean": mean, "variance": variance, "is_training": False}
    return tf.compat.v1.nn.fused_batch_norm([[[[3.0]]]], [1.0], [0.0], **given)[0]


def nearest_crop(box):
    ramp = np.arange(9, dtype=F32).reshape(1, 3, 3, 1)
    return tf.image.crop_and_resize(ramp, [box], [0], (2, 2), "nearest")


def recomputed_mask():
    generator = tf.random.Generator.from_seed(5)
    return tf.recompute_grad(lambda x: x * tf.cast(generator.uniform(x.shape) > 0.5, x.dtype))


@tf.custom_gradient
def hidden_square(x):
    return tf.square(tf.stop_gradient(x)), lambda dy: dy * x * 2


def with_diagnostic(x):
    return x * 2, tf.math.log(tf.square(x))


traced_diagnostic = tf.function(with_diagnostic, autograph=False)


def shifted_cube(x):
    shifted = x + 1
    return shifted * shifted * shifted


def anticorrelated_ssim(x):
    return tf.image.ssim_multiscale(x, 1 - x, 1.0, (0.4, 0.6), filter_size=2)


def unlabelled_entropy(z):
    return keras.losses.categorical_crossentropy(
        0 * tf.stop_gradient(z), keras.activations.softmax(z)
    )


def soft_label_entropy(a, z):
    return tf.nn.softmax_cross_entropy_with_logits(tf.nn.softmax(a), z)


def repeated_gather(x):
    copies = tf.gather(tf.square(x), [0] * 1024)
    return tf.cast(tf.reduce_sum(tf.cast(copies, tf.float64)), x.dtype)


PICTURE = F32([1, 14, 3, 12, 9, 5, 15, 2, 7, 11, 4, 13, 10, 6, 8, 0.5]).reshape(1, 4, 4, 1) / 16
SECOND = {"order": 2}

# name: (function, arguments, options)
WRONG = {
    "tnp_logaddexp_tie": (tnp.logaddexp, [[1.0], [1.0]], {}),
    "tnp_vander_zero": (lambda x: tnp.vander(x, 3), [[0.0]], {}),
    "scatter_update_duplicates": (
        lambda u: tf.tensor_scatter_nd_update(np.zeros(1), [[0], [0]], u),
        [[4.0, 5.0]],
        {},
    ),
    "eigh_repeated_values": (recompose, [2 * np.eye(2)], {}),
    "fused_bn_batch_mean": (batch_mean, [F32([1, 2, 4, 5])], {}),
    "fused_bn_inference_stats": (frozen_norm, [F32([1]), F32([4])], {}),
    "where_dead_branch": (lambda x: tf.where(x > 0, 3 * x, 1 / (x - 2)), [[2.0]], {}),
    "keras_xent_zero_labels": (unlabelled_entropy, [[[0.5, 0.5]]], {}),
    "zeta_exponent": (lambda s: tf.math.zeta(s, np.array([2.0])), [[3.0]], {}),
    "ms_ssim_clamped": (anticorrelated_ssim, [PICTURE], {}),
    "recompute_grad_dropout": (recomputed_mask(), [np.arange(1.0, 7.0)], {}),
    "clip_by_global_norm_zero": (
        lambda x: tf.clip_by_global_norm([x], 1.0)[0][0],
        [[0.0, 0.0]],
        {},
    ),
    "crop_nearest_boxes": (nearest_crop, [F32([0.1, 0.1, 0.9, 0.9])], {}),
    "cumprod_complex": (tf.math.cumprod, [[1 + 2j, 3 - 1j]], {}),
    "xlogy_complex": (tf.math.xlogy, [[2 + 0j], [1j]], {}),
    "sqrtm_complex": (tf.linalg.sqrtm, [[[3 + 4j]]], {}),
    "vectorized_map_custom_gradient": (
        tf.function(lambda x: tf.vectorized_map(hidden_square, x), autograph=False),
        [[1.0, 2.0]],
        {},
    ),
    "function_unused_output": (lambda x: traced_diagnostic(x)[0], [[0.0]], {}),
    "segment_mean_empty_segment": (
        lambda x: tf.math.segment_mean(x, [0, 2, 2]),
        [[1.0, 2.0, 4.0]],
        {"modes": ["forward"]},
    ),
    "nested_forward_reuse": (shifted_cube, [[1.0]], {"order": 2, "modes": ["forward"]}),
    "pow_zero_base": (lambda x: x ** np.array([1.0, 2.0]), [[0.0, 0.0]], SECOND),
    "softmax_xent_label_mixed_partial": (soft_label_entropy, [[[0.0, 0.0]], [[0.5, -1.0]]], SECOND),
    "cumprod_two_zeros": (tf.math.cumprod, [[0.0, 0.0]], SECOND),
    "norm_squared_zero": (lambda x: tf.square(tf.norm(x)), [[0.0, 0.0]], SECOND),
    "det_complex_hessian": (tf.linalg.det, [[[1 + 2j, 0.5], [1j, 3 - 1j]]], SECOND),
    "xla_standardize_flat_image": (
        tf.image.per_image_standardization,
        [np.ones((2, 2, 1))],
        {"backend": "xla"},
    ),
    "graph_map_fn_unused_output": (
        lambda x: tf.map_fn(with_diagnostic, x, fn_output_signature=(x.dtype, x.dtype))[0],
        [[0.0, 1.0]],
        {"backend": "graph"},
    ),
}
# name: (function, arguments, dtype, cause)
WRONG_IN_16_BITS = {
    "f16_atan2_small": (tf.atan2, [[2.0**-9], [2.0**-10]], "float16", "overflow"),
    "f16_mean_of_many": (
        lambda x: tf.reduce_mean(tf.pad(x, [[0, 65535]])) * 1024,
        [[0.0]],
        "float16",
        "overflow",
    ),
    "bf16_gather_duplicates": (repeated_gather, [[0.5]], "bfloat16", "stalled_sum"),
}
CORRECT = {
    "dynamic_stitch_duplicates": (
        lambda a, b: tf.dynamic_stitch([[0, 1], [1, 2]], [a, b]),
        [[1.0, 2.0], [3.0, 4.0]],
        {},
    ),
    "clip_by_norm_zero": (lambda x: tf.clip_by_norm(x, 1.0), [[0.0, 0.0]], {}),
    "keras_logaddexp_tie": (keras.ops.logaddexp, [[1.0], [1.0]], {}),
    "gather_batch_dims": (
        lambda x: tf.gather(x, [2, 0], axis=2, batch_dims=1),
        [np.arange(12.0).reshape(2, 2, 3)],
        {},
    ),
    "einsum_complex": (lambda a, b: tf.einsum("i,i->", a, b), [[1 + 2j], [3 - 1j]], {}),
    "elu_second_derivative": (lambda x: tf.nn.elu(x) * 3, [[-0.5]], SECOND),
    "sparse_xent_hessian": (
        lambda z: tf.nn.sparse_softmax_cross_entropy_with_logits([1], z),
        [[[0.5, -1.0]]],
        SECOND,
    ),
    "l2_normalize_zero": (tf.nn.l2_normalize, [[0.0, 0.0]], {}),
    "float32_linear_large_value": (lambda x: x * 3, [F32([1e5])], {}),
    "cholesky_symmetric": (
        lambda a: tf.linalg.cholesky(symmetric(a)),
        [[[2.0, 0.5], [0.5, 1.0]]],
        {},
    ),
    "tensor_array_stack": (
        lambda x: tf.TensorArray(x.dtype, 1).write(0, x).stack(),
        [[1.0, 2.0]],
        {},
    ),
}
KINKS = {
    "relu_zero": (tf.nn.relu, [[0.0]], {}),
    "floor_integer": (tf.floor, [[3.0]], {}),
    "divide_no_nan_pole": (tf.math.divide_no_nan, [[3.0], [0.0]], {}),
    "median_of_ties": (lambda x: tf.sort(x)[1], [[1.0, 1.0, 1.0]], {}),
}
