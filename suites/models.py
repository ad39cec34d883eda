"""Real architectures with random, repeatable weights. Each builder returns a model and a batch."""

import contextlib
import random

import keras
import numpy as np
from keras import layers


@contextlib.contextmanager
def seeded(seed):
    """Keras seeds its initialisers from Python's stream, which is put back afterwards."""
    before = random.getstate()
    random.seed(seed)
    try:
        yield np.random.default_rng(seed)
    finally:
        random.setstate(before)


def application(name, seed=0):
    with seeded(seed) as rng:
        model = getattr(keras.applications, name)(weights=None, input_shape=(64, 64, 3), classes=10)
        scale = 255 if name.startswith("Efficient") else 1  # it rescales its input itself
        return model, (rng.uniform(0, scale, (4, 64, 64, 3))).astype("float32")


def relu_stack(depth=50, width=64, seed=0):
    with seeded(seed) as rng:
        stack = [layers.Dense(width, "relu", kernel_initializer="he_normal") for _ in range(depth)]
        model = keras.Sequential([keras.Input((width,)), *stack])
        return model, rng.normal(size=(32, width)).astype("float32")


def padded_tokens(rng, batch, length, vocabulary):
    tokens = rng.integers(1, vocabulary, (batch, length)).astype("int32")
    return tokens * (np.arange(length) < rng.integers(length // 2, length + 1, (batch, 1)))


def transformer(depth=6, width=64, seed=0, dtype=None):
    """With padding masks and dropout."""
    with seeded(seed) as rng:
        tokens = keras.Input((24,), dtype="int32")
        x = layers.Embedding(100, width, mask_zero=True, dtype=dtype)(tokens)
        for _ in range(depth):
            attention = layers.MultiHeadAttention(4, width // 4, dropout=0.1, dtype=dtype)(x, x)
            x = layers.LayerNormalization(dtype=dtype)(layers.Add(dtype=dtype)([x, attention]))
            hidden = layers.Dense(4 * width, "gelu", dtype=dtype)(x)
            hidden = layers.Dropout(0.1, dtype=dtype)(layers.Dense(width, dtype=dtype)(hidden))
            x = layers.LayerNormalization(dtype=dtype)(layers.Add(dtype=dtype)([x, hidden]))
        return keras.Model(tokens, layers.Dense(100)(x), name="transformer"), padded_tokens(
            rng, 8, 24, 100
        )


def masked_lstm(seed=0):
    """Its zero padding and zero biases put ReLU inputs exactly on their kinks."""
    with seeded(seed) as rng:
        model = keras.Sequential(
            [
                keras.Input((16, 12)),
                layers.Masking(),
                layers.Dense(32, "relu"),
                layers.LSTM(32, return_sequences=True),
                layers.Dense(32, "relu"),
                layers.LSTM(16),
                layers.Dense(4),
            ]
        )
        present = padded_tokens(rng, 8, 16, 2)[..., None]
        return model, (rng.normal(size=(8, 16, 12)) * present).astype("float32")


def unet(seed=0):
    """With bilinear upsampling, which has no float64 arithmetic."""

    def block(x, filters):
        for _ in range(2):
            x = layers.Conv2D(filters, 3, padding="same", activation="relu")(x)
        return x

    with seeded(seed) as rng:
        x = image = keras.Input((32, 32, 3))
        skips = []
        for filters in (8, 16, 32, 32):
            skips.append(block(x, filters))
            x = layers.MaxPooling2D()(skips[-1])
        x = block(x, 64)
        for skip in reversed(skips):
            x = layers.UpSampling2D(interpolation="bilinear")(x)
            x = block(layers.Concatenate()([x, skip]), skip.shape[-1])
        model = keras.Model(image, layers.Conv2D(2, 1)(x))
        return model, rng.normal(size=(4, 32, 32, 3)).astype("float32")


def fit_statistics(model, x):
    """Sets every batch norm's statistics to those of one batch."""
    norms = [layer for layer in model.layers if isinstance(layer, layers.BatchNormalization)]
    momenta = [norm.momentum for norm in norms]
    for norm in norms:
        norm.momentum = 0.0
    model(x, training=True)
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.momentum = momentum


MODELS = {
    "ResNet50": lambda seed=0: application("ResNet50", seed),
    "MobileNetV2": lambda seed=0: application("MobileNetV2", seed),
    "EfficientNetB0": lambda seed=0: application("EfficientNetB0", seed),
    "relu_stack": relu_stack,
    "transformer": transformer,
    "masked_lstm": masked_lstm,
    "unet": unet,
}
