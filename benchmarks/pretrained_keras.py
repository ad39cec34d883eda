"""Pretrained networks as Keras models. Each builder returns a model and a batch."""

import keras
import numpy as np
from keras import layers

from hub import GPT, MINILM, RESNET, tokens_for, weights_of


def applied(layer, weights, *inputs, **options):
    output = layer(*inputs, **options)
    layer.set_weights([w.reshape(v.shape) for w, v in zip(weights, layer.weights, strict=True)])
    return output


def embedded(tokens, words, places):
    positions = layers.Lambda(lambda t: keras.ops.cumsum(keras.ops.ones_like(t), 1) - 1)(tokens)
    parts = [
        applied(layers.Embedding(*words.shape, mask_zero=True), [words], tokens),
        applied(layers.Embedding(*places.shape), [places], positions),
    ]
    return layers.Add()(parts)


def dense(x, kernel, bias, activation=None):
    return applied(layers.Dense(len(bias), activation), [kernel, bias], x)


def minilm():
    saved, batch = weights_of(MINILM), tokens_for(MINILM)

    def pair(name):
        return [saved[f"{name}.weight"].T, saved[f"{name}.bias"]]

    def norm(x, name):
        return applied(layers.LayerNormalization(epsilon=1e-12), pair(f"{name}.LayerNorm"), x)

    words, places, kinds = (
        saved[f"embeddings.{n}_embeddings.weight"] for n in ("word", "position", "token_type")
    )
    x = norm(
        embedded(tokens := keras.Input(batch.shape[1:], dtype="int32"), words, places + kinds[0]),
        "embeddings",
    )
    for block in (f"encoder.layer.{k}" for k in range(6)):
        parts = ("self.query", "self.key", "self.value", "output.dense")
        own = [w for part in parts for w in pair(f"{block}.attention.{part}")]
        attended = applied(layers.MultiHeadAttention(12, 32, dropout=0.1), own, x, x)
        x = norm(layers.Add()([x, attended]), f"{block}.attention.output")
        hidden = dense(
            dense(x, *pair(f"{block}.intermediate.dense"), "gelu"), *pair(f"{block}.output.dense")
        )
        x = norm(layers.Add()([x, hidden]), f"{block}.output")
    return keras.Model(tokens, layers.GlobalAveragePooling1D()(x)), batch


def distilgpt2():
    """Up to its last hidden states."""
    saved, batch = weights_of(GPT), tokens_for(GPT)

    def pair(name):
        return [saved[f"transformer.{name}.{part}"] for part in ("weight", "bias")]

    def norm(x, name):
        return applied(layers.LayerNormalization(epsilon=1e-5), pair(name), x)

    tokens = keras.Input(batch.shape[1:], dtype="int32")
    x = embedded(tokens, saved["transformer.wte.weight"], saved["transformer.wpe.weight"])
    for block in (f"h.{k}" for k in range(6)):
        thirds = zip(*(np.split(w, 3, -1) for w in pair(f"{block}.attn.c_attn")), strict=True)
        own, h = [*sum(thirds, ()), *pair(f"{block}.attn.c_proj")], norm(x, f"{block}.ln_1")
        x = layers.Add()(
            [x, applied(layers.MultiHeadAttention(12, 64), own, h, h, use_causal_mask=True)]
        )
        h = dense(
            norm(x, f"{block}.ln_2"), *pair(f"{block}.mlp.c_fc"), lambda h: keras.ops.gelu(h, True)
        )
        x = layers.Add()([x, dense(h, *pair(f"{block}.mlp.c_proj"))])
    return keras.Model(tokens, norm(x, "ln_f")), batch


def resnet18():
    saved = weights_of(RESNET)

    def normed(x, conv, norm, stride=1):
        kernel = saved[f"{conv}.weight"].transpose(2, 3, 1, 0)
        x = layers.ZeroPadding2D(len(kernel) // 2)(x)
        x = applied(
            layers.Conv2D(kernel.shape[-1], len(kernel), stride, use_bias=False), [kernel], x
        )
        own = [
            saved[f"{norm}.{part}"] for part in ("weight", "bias", "running_mean", "running_var")
        ]
        return applied(layers.BatchNormalization(epsilon=1e-5), own, x)

    x = layers.ReLU()(normed(images := keras.Input((64, 64, 3)), "conv1", "bn1", 2))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for block in (f"layer{stage}.{k}" for stage in range(1, 5) for k in range(2)):
        stride = 1 + (f"{block}.downsample.0.weight" in saved)
        h = layers.ReLU()(normed(x, f"{block}.conv1", f"{block}.bn1", stride))
        x = normed(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if stride == 2 else x
        x = layers.ReLU()(x + normed(h, f"{block}.conv2", f"{block}.bn2"))
    logits = dense(layers.GlobalAveragePooling2D()(x), saved["fc.weight"].T, saved["fc.bias"])
    return keras.Model(images, logits), np.random.default_rng(0).normal(size=(4, 64, 64, 3)).astype(
        "float32"
    )
