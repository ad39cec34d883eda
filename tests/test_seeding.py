"""A test builds the same weights in every run, whatever ran before it."""

import random

import keras
import numpy as np
import pytest


def kernel():
    layer = keras.layers.Dense(3)
    layer.build((None, 2))
    return layer.kernel.numpy()


@pytest.mark.parametrize("turn", range(2))
def test_each_test_starts_from_the_same_weights(turn):
    first = kernel()
    random.seed(0)
    np.testing.assert_array_equal(first, kernel())
