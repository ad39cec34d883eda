"""A custom gradient with a planted mistake. Run it to see the failure and the culprit."""

import numpy as np
import tensorflow as tf

import gradcheck


@tf.custom_gradient
def add_bias(x, bias):
    def backward(dy):
        return dy, tf.reduce_mean(dy, axis=0)  # the mistake: it should be a sum

    return x + bias, backward


def layer(x, gain, bias):
    return add_bias(tf.tanh(x) * gain, bias)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    print(gradcheck.blame(layer, (rng.normal(size=(4, 6)), rng.normal(size=6), rng.normal(size=6))))
