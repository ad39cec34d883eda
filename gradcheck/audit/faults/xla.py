"""Faults that only compiled code has, which `--xla` finds."""

import functools

import numpy as np

from gradcheck.audit.faults.record import fault, special

in_complex = functools.partial(fault, backend="xla", dtype="complex128")
in_double = functools.partial(fault, backend="xla", dtype="float64")

NO_CONJUGATE = "wrong", "the compiled kernel of the gradient op lacks a conjugate"
in_complex("reciprocal inv_op sqrt rsqrt", NO_CONJUGATE, [1 + 1j])
in_complex("ReciprocalGrad SqrtGrad RsqrtGrad", NO_CONJUGATE, [1 + 1j], [1 + 0j])
in_complex(
    "eigvalsh", ("wrong", "the values themselves are garbage: real eigenvalues are read as complex ones"), [[2, 1j], [-1j, 3]]
)

COARSE = "precision", "the gradient has only about six digits, from the iterative decomposition behind it"
in_double("det slogdet", COARSE, [[0.91, 0.07, 0], [0.9, 0.1, 0.81], [-0.9, 0.02, -0.61]])
in_double("logdet", COARSE)
in_double("eigvalsh", COARSE, [[-0.5, -1.5, -3], [-1.5, 0, -1], [-3, -1, -0.5]])

special("per_image_standardization", ("singular", "NaN on a flat image, unlike eager mode"), np.zeros((2, 2, 1)), backend="xla")
special("strided_slice", ("wrong", "the gradient of an empty input has entries (counted here)"), np.zeros((0, 2)), backend="xla")
