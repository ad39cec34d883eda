"""Faults of the first derivative in reverse mode, which the default audit finds."""

import numpy as np

from gradcheck.audit.faults.record import fault, in_complex, scalar, special

# Complex numbers
NO_CONJUGATE = "wrong", "the complex gradient lacks a conjugate"
IMAGINARY = "wrong", "the output is real, yet the imaginary part of the upstream gradient is passed on"
in_complex("cumprod", NO_CONJUGATE, [1 + 2j, 3 - 1j])
in_complex("xlogy xlog1py", NO_CONJUGATE, [2 + 0j], [1j])
in_complex("xdivy multiply_no_nan", NO_CONJUGATE, [[2 + 0j]], [[1j]])
in_complex("sqrtm", NO_CONJUGATE, [[2, 1j], [-1j, 3]])
in_complex("segment_prod", NO_CONJUGATE, [[1j, 1], [2, 1]], [0, 0])
in_complex("unsorted_segment_prod", NO_CONJUGATE, [[1j, 1], [2, 1]], [0, 0], 3)
in_complex("tridiagonal_solve", NO_CONJUGATE, 5j * np.outer([0, 1, 0], [1, 1, 1]), np.ones((3, 1)))
in_complex("squared_difference", IMAGINARY, [[1 + 0j]], [[0j]])
in_complex("reduce_euclidean_norm", IMAGINARY, [[1 + 0j]])
in_complex("slogdet", IMAGINARY, [[2 + 0j]])

# Gradients that are missing without a word
SILENT = "missing", "no gradient is implemented for this input, and None is returned"
fault("zeta", SILENT, [3.0], [2.0])
fault("betainc", SILENT, [2.0], [3.0], [0.5])
fault("pad_constant", SILENT, [1.0], scalar(2.0))
fault("one_hot_values", SILENT, scalar(1.0), scalar(0.0))
fault("fused_batch_norm_given_statistics", SILENT, [1.0], [4.0])
fault(
    "fused_batch_norm_batch_mean", ("missing", "the returned batch mean has a zero gradient"), np.arange(4.0).reshape(4, 1, 1, 1)
)
fault(
    "keras_RandomHue_training keras_RandomSaturation_training",
    ("missing", "hsv_to_rgb has no gradient, and None is returned"),
    [[[[0.2, 0.5, 0.7]]]],
)
fault("vectorized_map_custom_gradient", ("missing", "vectorized_map drops a custom gradient"), [1.0, 2.0, 3.0])

# Gradients that raise
fault("resize_area", ("raises", "no gradient is registered"), np.ones((1, 3, 4, 1)))
fault("bincount_weights", ("raises", "no gradient is registered"), [1.0], [0])
BAD_SIGNATURE = "raises", "the gradient function takes too few arguments, and raises TypeError"
fault("sparse_maximum sparse_minimum", BAD_SIGNATURE, [1.0, 2.0, 3.0, 4.0], [4.0, -3.0, 2.0, -1.0])
fault("QuantizeAndDequantizeV4Grad", BAD_SIGNATURE, [1.0, 2.0, 3.0])

# Mended in later versions
BEFORE_2_22 = {"versions": "tensorflow<2.22"}
special("xlogy xlog1py", ("wrong", "at x = 0 the gradient to x is dropped"), **BEFORE_2_22)
special("cumprod cumprod_exclusive", ("wrong", "the gradient to a zero factor is dropped"), **BEFORE_2_22)

# Wrong formulas
fault(
    "tensor_scatter_nd_update",
    ("wrong", "an update that a repeated index overwrites still gets a gradient"),
    [[0.0]],
    [[0], [0]],
    [[4.0], [5.0]],
)
fault(
    "list_gather",
    ("wrong", "a repeated index overwrites its gradient instead of adding to it"),
    np.ones((3, 2)),
    np.zeros(2, np.int32),
)
fault(
    "crop_boxes_nearest",
    ("documented", "nearest sampling gets bilinear sampling's box gradient, the only one that the op's docs offer"),
    [0.1, 0.1, 0.9, 0.9],
)
fault(
    "projective_shear"
    + "".join(f" keras_Random{kind}_training" for kind in ("Rotation", "Zoom", "Shear", "Translation", "Perspective")),
    ("wrong", "the gradient is the inverse warp, which is the transpose only for a shift by whole pixels"),
    np.ones((1, 3, 4, 1)),
)
fault("silu_vector_beta", ("wrong", "the gradient to a vector beta is summed to a scalar"), [[1.0, 2.0]], [1.0, 0.5])
fault("recompute_grad_dropout keras_remat_dropout", ("wrong", "the backward pass draws a new mask"), np.ones(6))
fault(
    "keras_categorical_crossentropy",
    ("documented", "the gradient assumes labels that sum to 1, and the docs ask for one-hot ones"),
    [[0.0, 0.0]],
    [[0.5, 0.5]],
)
fault(
    "BlockLSTMV2",
    ("wrong", "on a CPU the gradient is wrong; that of BlockLSTM is right"),
    np.ones((2, 1, 1)),
    [[0.0]],
    np.zeros((2, 4)),
    [0.0, 1.0, -1.0, 0.0],
)

# Smooth functions that are built from ops which are not
TIE = "wrong", "at a tie, maximum and minimum send the whole gradient to one argument"
special("tnp_logaddexp tnp_logaddexp2 tnp_hypot", TIE, [1.0], [1.0])
special("keras_celu", ("wrong", "at zero, both branches pass their gradient"), [0.0])
special("weighted_cross_entropy", ("wrong", "at zero logits, abs and relu drop their half of the slope"), [0.0], [0.0], 2.0)
special("keras_fmod", ("wrong", "at zero, sign(x) * abs(x) has no slope"), [0.0], [2.0])
special("xdivy", ("wrong", "at x = 0 the slope in x is 1/y, not 0"), [[0.0]], [[2.0]])
special("rgb_to_hsv", ("wrong", "a channel that is exactly zero gets no gradient from the saturation"), [[[0.0, 0.5, 1.0]] * 2])
REPEATED = "wrong", "at repeated eigenvalues or singular values, terms between them are dropped"
special("eigh", REPEATED, 2 * np.eye(2))
special("svd", REPEATED, 2 * np.eye(3, 2))
special("pinv", REPEATED, np.zeros((3, 2)))
NEAR_TIES = "wrong", "in 3D max pooling, every entry within 1e-5 of the maximum gets the gradient"
special("max_pool3d_grad_grad", NEAR_TIES, np.ones((1, 2, 3, 2, 1)))
special("max_pool3d", NEAR_TIES, np.arange(12.0).reshape(1, 2, 3, 2, 1) / 2**20)

# NaN where the function is smooth
special("tnp_vander", ("singular", "NaN at zero, from the power 0 ** 0"), [0.0])
special(
    "keras_BinaryFocalCrossentropy_gamma_0 keras_BinaryFocalCrossentropy_gamma_0.5",
    ("singular", "NaN at a confident logit, where a probability rounds to 1 and 0 is raised to gamma"),
    [20.0, 0.5],
)
special("tnp_sinc", ("singular", "NaN at zero, from the branch that is not taken"), [0.0])
special("where_dead_branch", ("documented", "NaN from the branch that is not taken, as the docs of tf.where warn"), [2.0])
special("clip_by_global_norm", ("singular", "NaN at zero, from the square root in the norm"), [0.0])
special("reduce_std", ("singular", "NaN over a single element, from the square root of zero"), [[1.0]])
special("function_unused_output map_fn_unused_output", ("singular", "NaN from an output that is not used"), [0.0, 1.0, 1.0])
fault(
    "ssim_multiscale",
    ("singular", "NaN where a negative score is clamped to zero"),
    (np.arange(16.0) * 7 % 16).reshape(1, 4, 4, 1) / 16,
)

# Lost digits
special(
    "CTCLoss",
    ("precision", "in float64 the gradient has only float32's digits"),
    np.reshape([12.0, -7, 22, -16, -8, 11, 1, 24, 2], (3, 1, 3)),
    dtype="float64",
)
