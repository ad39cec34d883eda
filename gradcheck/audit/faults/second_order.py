"""Faults of the second derivative, which `--second-order` finds."""

import functools

import numpy as np

from gradcheck.audit.faults.record import fault

everywhere = functools.partial(fault, check=("second_order", "search_second_order"))
in_complex = functools.partial(everywhere, dtype="complex128")
special = functools.partial(fault, check="search_second_order")

# Terms that are missing without a word
OPAQUE = "missing", "the backward pass counts as a constant"
everywhere("py_function", ("documented", "tf.py_function is differentiable only once, as its docs say"), [1.0, 2.0, 3.0])
everywhere("resize_bilinear", OPAQUE, np.ones((1, 3, 4, 1)))
everywhere("sparse_add", OPAQUE, np.ones(4), np.ones(4))
everywhere("fake_quant_args fake_quant_vars fake_quant_per_channel", OPAQUE, [0.5])
everywhere(
    "softmax_cross_entropy", ("missing", "the gradient to the logits has no slope in the labels"), [[0.0, 0.0]], [[0.5, -1.0]]
)
everywhere(
    "FusedBatchNormGrad FusedBatchNormGradV2 FusedBatchNormGradV3",
    ("wrong", "batch norm's third derivative treats the mean as a constant in the variance"),
    np.reshape([0.0, 0, -1, 0.5, -1, 2, 3, 2], (1, 2, 2, 2)),
)

# Complex numbers
SQUARE = [[1 + 2j, 0.5], [1j, 3 - 1j]]
in_complex("det", ("wrong", "the complex second derivative, which goes through an SVD, is wrong"), SQUARE)
in_complex("svd", ("wrong", "the complex second derivative is wrong"), [*SQUARE, [1, 1j]])
in_complex("reduce_prod", ("wrong", "the complex gradient lacks a conjugate"), [[1, 1j, 2]])

# Special points
BY_SVD = "wrong", "the gradient goes through an SVD, which drops terms at repeated singular values"
special("det slogdet logdet", BY_SVD, 2 * np.eye(2))
DAMPED = "precision", "a damping constant of 1e-20 swamps small singular values"
special("singular_values l2_matrix_norm", DAMPED, [[2e-6, 0], [0, 1e-6]])
TWO_ZEROS = "wrong", "terms between two zero factors are dropped"
special("cumprod", TWO_ZEROS, [0.0, 0.0])
special("cumprod_exclusive", TWO_ZEROS, [0.0, 0.0, 0.0])
special("segment_prod", TWO_ZEROS, np.zeros((2, 1)), [0, 0])
special("xlogy xlog1py", ("wrong", "at x = 0 the mixed derivative is dropped"), [0.0], [1.0])
special(
    "max_pool3d_grad max_pool3d_grad_grad",
    ("wrong", "at a tie, one gradient op serves every maximum and its transpose only the first"),
    np.ones((1, 2, 3, 2, 1)),
)

# NaN where the function is smooth
EMPTY_SEGMENT = "singular", "NaN from a division by zero in an empty segment"
everywhere("segment_mean segment_max segment_min", EMPTY_SEGMENT, [[1.0]], [1])
everywhere("unsorted_segment_max unsorted_segment_min", EMPTY_SEGMENT, [[1.0]], [1], 2)
everywhere("ctc_loss_dense", ("singular", "NaN at ordinary logits"), np.zeros((3, 1, 3)))
special("unsorted_segment_prod", ("singular", "NaN at a zero factor"), [[0.0]], [0], 1)
special("integer_pow", ("singular", "NaN at zero, from the power 0 ** -1"), [0.0])
special("complex_square", ("singular", "NaN at zero, from the complex power 0 ** 0"), [0j])
special("spence", ("singular", "NaN at one, from the branch that is not taken"), [1.0])
special("per_image_standardization", ("singular", "NaN on a flat image, from the square root of zero"), np.zeros((2, 2, 1)))
special("SoftplusGrad", ("singular", "NaN for large arguments, where exp overflows"), [1.0], [1000.0])
special("tan", ("singular", "NaN far from the real axis, where cos overflows"), [1 + 1000j], dtype="complex128")
