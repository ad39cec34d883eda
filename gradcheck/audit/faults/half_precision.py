"""Faults in float16 and bfloat16, which `--half` finds."""

import functools

import numpy as np

from gradcheck.audit.faults.record import fault

narrow = functools.partial(fault, check="precision")
ONES = np.ones((1, 3, 4, 1))

narrow("resize_bicubic", ("missing", "the gradient is None for a 16-bit image"), ONES)
narrow("resize_lanczos3 resize_gaussian", ("raises", "the gradient raises unless the image is float32"), ONES)
narrow("projective_shift", ("raises", "the gradient function refuses bfloat16, which the op takes"), ONES, dtype="bfloat16")
narrow(
    "rgb_to_hsv",
    ("singular", "NaN where two channels are close, from an overflow in a branch not taken"),
    [[0.252, 0.75, 0.25]],
    dtype="float16",
)
narrow(
    "reduce_max_of_many",
    ("precision", "the count of ties overflows in float16, and the gradient is divided by it"),
    [1.0],
    dtype="float16",
)
