"""A transformer in plain JAX with random weights. Its key biases have a gradient of zero."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np

import gradcheck
from dialects import dialect
from measuring import costs

WORDS, WIDTH, HEADS, DEPTH, TOKENS = 32000, 768, 12, 12, 128
SHAPES = {
    "qkv": (WIDTH, 3 * WIDTH),
    "key_bias": (WIDTH,),
    "out": (WIDTH, WIDTH),
    "up": (WIDTH, 4 * WIDTH),
    "down": (4 * WIDTH, WIDTH),
    "gain": (2, WIDTH),
}


def loss(params, tokens, spoiled_depth=None):
    x = params["words"][tokens]
    for depth, block in enumerate(params["blocks"]):
        q, k, v = jnp.split(jax.nn.standardize(x) * (1 + block["gain"][0]) @ block["qkv"], 3, -1)
        heads = (each.reshape(TOKENS, HEADS, -1) for each in (q, k + block["key_bias"], v))
        x += jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape) @ block["out"]
        hidden = jax.nn.standardize(x) * (1 + block["gain"][1]) @ block["up"]
        if depth == spoiled_depth:
            hidden = dialect("jax").steeper(hidden, 1.02)
        x += jax.nn.gelu(hidden) @ block["down"]
    scores = jax.nn.log_softmax(x @ params["words"].T)
    return -scores[jnp.arange(TOKENS - 1), tokens[1:]].mean()


def transformer(seed):
    rng = np.random.default_rng(seed)

    def drawn(shape):
        return jnp.asarray(0.02 * rng.standard_normal(shape, "float32"))

    blocks = [{name: drawn(shape) for name, shape in SHAPES.items()} for _ in range(DEPTH)]
    params = {"words": drawn((WORDS, WIDTH)), "blocks": blocks}
    args = params, jnp.asarray(rng.integers(WORDS, size=TOKENS))
    gradcheck.check(jnp.sin, jnp.ones(2))
    return costs(
        lambda: jax.block_until_ready(jax.grad(loss)(*args)),
        lambda: gradcheck.check(loss, args, seed=seed),
        lambda: gradcheck.blame(
            functools.partial(loss, spoiled_depth=seed % DEPTH), args, seed=seed
        ),
        contextlib.nullcontext(),
        lambda culprit: culprit.name == "planted",
        sum(weight.size for weight in jax.tree.leaves(params)),
    )
