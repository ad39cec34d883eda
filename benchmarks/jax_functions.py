"""The verdict set in JAX, beside JAX's own checker."""

import jax
from jax.test_util import check_grads

from verdicts import compared


def theirs(fn, x, seed):
    try:
        with jax.enable_x64(x.dtype == "float64"):
            check_grads(lambda x: fn(jax.numpy.asarray(x)), (x,), 1, ["rev"])
    except AssertionError:
        return "fail"
    return "pass"


CHECKERS = {"`jax.test_util.check_grads`": theirs}


def run(seed):
    yield compared("jax", "jax_functions", seed)
