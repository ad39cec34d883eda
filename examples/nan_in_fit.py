"""A run that goes NaN at its 35th batch. `BlameOnNaN` undoes that step, and names the line."""

import keras
import numpy as np

import gradcheck


class LogFeatures(keras.layers.Layer):
    def call(self, x):
        return keras.ops.log(x)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    prices, targets = rng.uniform(1, 100, (400, 3)), rng.normal(size=400)
    prices[275, 1] = -1  # a missing value, as some tables write it
    model = keras.Sequential([LogFeatures(), keras.layers.Dense(8, "relu"), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    model.fit(prices, targets, 8, shuffle=False, verbose=0, callbacks=[gradcheck.BlameOnNaN()])
