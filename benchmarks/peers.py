"""TensorFlow's checker as `verdict(fn, x, seed)`."""

import numpy as np
import tensorflow as tf


def compute_gradient(fn, x, seed):
    (analytic,), (numeric,) = tf.test.compute_gradient(fn, [x])
    return "pass" if np.abs(analytic - numeric).max() <= 1e-3 else "fail"


CHECKERS = {"`tf.test.compute_gradient`": compute_gradient}
