"""A published library, registered as it is: `gradcheck run examples/probability_ops.py`.

It needs `pip install tensorflow-probability tf-keras`.
"""

import functools

import tensorflow_probability as tfp

import gradcheck
from gradcheck import KnownFault, array

bijectors, kernels = tfp.bijectors, tfp.math.psd_kernels
register = functools.partial(gradcheck.register, dtypes="float64", backends="eager")
ROWS, POSITIVE = array("b n"), array("n", low=0.1, high=20)

register(bijectors.Softplus(), inputs=[ROWS])
register(bijectors.Softplus().inverse, name="softplus_inverse", inputs=[POSITIVE])
register(bijectors.IteratedSigmoidCentered(), inputs=[ROWS])
register(
    bijectors.IteratedSigmoidCentered().inverse,
    name="stick_breaking_inverse",
    inputs=[array((2, 4), structure="simplex")],
)
register(
    bijectors.Tanh().forward_log_det_jacobian,
    name="tanh_log_det",
    inputs=[ROWS],
    kwargs={"event_ndims": 1},
)
register(
    bijectors.Ascending().inverse, name="ascending_inverse", inputs=[array(4, structure="sorted")]
)
register(bijectors.CorrelationCholesky(), inputs=[array(3)])
register(
    bijectors.CholeskyOuterProduct().inverse,
    name="cholesky",
    inputs=[array((3, 3), structure="positive_definite")],
)
register(kernels.ExponentiatedQuadratic().matrix, name="rbf", inputs=[array("m 2"), array("n 2")])
register(tfp.math.log1mexp, inputs=[POSITIVE], order=3)
register(tfp.math.lambertw, inputs=[POSITIVE])
RACE = "with the graph's arithmetic optimised, the last bit varies in an occasional run"
register(
    tfp.math.lbeta,
    inputs=[POSITIVE, POSITIVE],
    known_faults=[KnownFault(RACE, check="determinism")],
)

# A Keras 2 layer: its class takes `dtype`, so it serves as the factory.
register(
    functools.partial(bijectors.AutoregressiveNetwork, 2, hidden_units=[4], activation="tanh"),
    name="autoregressive_network",
    inputs=[array("b 3")],
)
