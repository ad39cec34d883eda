"""The cost of `watch`, beside `blame` on the same model and batches."""

import contextlib
import itertools
import statistics
import time

import gradcheck
from measuring import alone, peak_memory, table, timed

LET_THROUGH = 12


def gpt2(seed):
    """Gives one update as a function, and `blame` on each of its micro-batches."""
    import torch
    import transformers

    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2").train()
    optimizer, batches = torch.optim.AdamW(model.parameters()), torch.randint(50257, (2, 1, 128))

    def loss(tokens):
        return model(input_ids=tokens, labels=tokens).loss

    def update():
        for tokens in batches:
            (loss(tokens) / 2).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return update, lambda: [gradcheck.blame(loss, tokens) for tokens in batches]


def keras_transformer(seed):
    import numpy as np
    from gradcheck.suites.models import transformer

    model, x = transformer(seed=seed)
    y = np.random.default_rng(seed).normal(size=(len(x), *model.output_shape[1:])).astype("float32")
    model.compile("adam", "mse")

    def loss():
        return model.compute_loss(x, y, model(x, training=True))

    return lambda: model.train_on_batch(x, y), lambda: [gradcheck.blame(loss, backend="function")]


def jax_network(seed):
    import jax
    import jax.numpy as jnp
    import optax

    *keys, last = jax.random.split(jax.random.key(seed), 13)
    weights = [jax.random.normal(key, (1024, 1024)) / 32 for key in keys]
    x, optimizer = jax.random.normal(last, (128, 1024)), optax.adamw(1e-4)
    state = [weights, optimizer.init(weights)]

    def loss(weights):
        hidden = x
        for weight in weights:
            hidden += jax.nn.gelu(hidden @ weight) / 4
        return jnp.mean(hidden**2)

    @jax.jit
    def step(weights, moments):
        updates, moments = optimizer.update(jax.grad(loss)(weights), moments, weights)
        return optax.apply_updates(weights, updates), moments

    def update():
        state[:] = jax.block_until_ready(step(*state))

    return update, lambda: [gradcheck.blame(loss, (state[0],), backend="jit")]


def cost(build, watches, seed):
    update, blame = build(seed)
    update(), update()
    base, start = peak_memory(), time.perf_counter()
    if watches:
        with gradcheck.watch() as seen:
            update()
            start = time.perf_counter()
            update()
    results = [seen.result] if watches else blame()
    verdicts = "/".join(dict.fromkeys(result.verdict for result in results))
    return f"{verdicts}, {time.perf_counter() - start:.1f} s, {peak_memory() - base:.1f} GB"


def overhead(build, seed):
    """Watched and plain updates take turns, so that a drift of the machine meets both."""
    update, times = build(seed)[0], {False: [], True: []}

    class Enough(BaseException):
        pass

    for watches in itertools.islice(itertools.cycle(times), LET_THROUGH):
        try:
            with gradcheck.watch(skip=1000) if watches else contextlib.nullcontext():
                times[watches] += [timed(update)[1] for _ in range(3)][1:]
                raise Enough
        except Enough:
            continue
    plain, watched = map(statistics.median, times.values())
    return f"{1000 * plain:,.0f} ms, {watched / plain - 1:+.0%}"


MODELS = {
    "GPT-2, two micro-batches of 128 tokens, PyTorch": gpt2,
    "The suites' transformer, Keras": keras_transformer,
    "A network of 13 million weights, JAX": jax_network,
}


def run(seed):
    rows = [
        [name, *(alone(cost, build, w, seed) for w in (True, False)), alone(overhead, build, seed)]
        for name, build in MODELS.items()
    ]
    yield table(["Model", "`watch`", "`blame`", "An update that is let through"], rows)
