"""`watch` and `check_train_step` on steps that are written in JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradcheck
from inputs import normal
from watched import assert_rule_is_judged, causes, right_and_wrong, watched

optax = pytest.importorskip("optax", reason="`make field` installs it")
X, Y = (jnp.asarray(normal(6, 8, n, seed=n), "float32") for n in (4, 2))


def steeper(factor):
    @jax.custom_vjp
    def sloped(x):
        return x

    sloped.defvjp(lambda x: (x, None), lambda _, dy: (factor * dy,))
    return sloped


def weights(dtype="float32"):
    return {"first": jnp.asarray(normal(4, 5), dtype), "last": jnp.asarray(normal(5, 2), dtype)}


def loss_with(factor):
    rule = steeper(factor)
    return lambda w, x, y: jnp.mean((jnp.tanh(rule(x @ w["first"])) @ w["last"] - y) ** 2)


def step_with(optimizer, factor=1.0, gradient=None):
    gradient = gradient or jax.value_and_grad(loss_with(factor))

    def step(state, batch):
        loss, gradients = gradient(state[0], *batch)
        updates, moments = optimizer.update(gradients, state[1], state[0])
        return (optax.apply_updates(state[0], updates), moments), loss

    return jax.jit(step, donate_argnums=0)


def train(step, optimizer, history=None, dtype="float32"):
    state = weights(dtype), optimizer.init(weights(dtype))
    for batch in zip(X, Y, strict=True):
        state, _ = step(state, batch)
        if history is not None:
            history.append(np.array(state[0]["last"]))


OPTIMIZERS = {
    "adam": lambda: optax.adam(1e-2),
    "chain": lambda: optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(1e-2)),
    "gathering": lambda: optax.MultiSteps(optax.sgd(0.1), 2),
}


@right_and_wrong
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_jitted_pure_step(name, factor):
    step = step_with(optimizer := OPTIMIZERS[name](), factor)
    assert_rule_is_judged(watched(train, step, optimizer), factor, "sloped")
    state = weights(), optimizer.init(weights())
    assert_rule_is_judged(gradcheck.check_train_step(step, state, (X[0], Y[0])), factor, "sloped")
    np.testing.assert_array_equal(state[0]["last"], weights()["last"])


def test_a_step_that_was_compiled_before_gives_the_same_weights_as_if_it_were_not_watched():
    step, expected, found = step_with(optimizer := optax.adam(1e-2)), [], []
    train(step, optimizer, expected)
    assert watched(train, step, optimizer, found, skip=3).right == ["first", "last"]
    np.testing.assert_array_equal(found, expected[:3])
    train(step, optimizer, found := [])
    np.testing.assert_array_equal(found, expected)


@right_and_wrong
def test_accumulation_in_a_scan(factor):
    def gathered(w, x, y):
        def add(total, part):
            loss, gradients = jax.value_and_grad(loss_with(factor))(w, *part)
            return jax.tree.map(lambda t, g: t + g / 2, total, gradients), loss

        parts = x.reshape(2, 4, 4), y.reshape(2, 4, 2)
        total, losses = jax.lax.scan(add, jax.tree.map(jnp.zeros_like, w), parts)
        return losses.mean(), total

    step = step_with(optimizer := optax.adam(1e-2), gradient=gathered)
    assert_rule_is_judged(watched(train, step, optimizer), factor, "sloped")


def test_a_negated_gradient():
    def negated(*given):
        loss, gradients = jax.value_and_grad(loss_with(1.0))(*given)
        return loss, jax.tree.map(jnp.negative, gradients)

    step = step_with(optimizer := optax.adam(1e-2), gradient=negated)
    assert causes(watched(train, step, optimizer)) == {"sign"}


def test_a_note_on_updates_that_16_bits_cannot_hold():
    step = step_with(optimizer := optax.adam(1e-5))
    assert "half an ulp" in str(watched(train, step, optimizer, None, "bfloat16"))


@pytest.mark.parametrize("rate, found", [(0.1, set()), (-0.1, {"sign"})])
def test_an_update_by_hand(rate, found):
    @jax.jit
    def step(w, x, y):
        return jax.tree.map(lambda w, g: w - rate * g, w, jax.grad(loss_with(1.0))(w, x, y))

    result = gradcheck.check_train_step(step, args=(weights(), X[0], Y[0]))
    assert causes(result) == found and bool(result) == (not found)


def test_gradients_of_single_examples_are_inconclusive():
    def each(w, x, y):
        losses, gradients = jax.vmap(jax.value_and_grad(loss_with(1.0)), (None, 0, 0))(w, x, y)
        return losses.mean(), jax.tree.map(lambda g: g.mean(0), gradients)

    step = step_with(optimizer := optax.adam(1e-2), gradient=each)
    assert "vmap" in watched(train, step, optimizer).reason


def test_pmap_is_refused_by_name():
    optimizer = optax.sgd(0.1)
    step = jax.pmap(step_with(optimizer), devices=jax.devices()[:1])

    def loop():
        state = jax.tree.map(lambda w: w[None], (weights(), optimizer.init(weights())))
        for x, y in zip(X, Y, strict=True):
            state, _ = step(state, (x[None], y[None]))

    with pytest.raises(gradcheck.UsageError, match="pmap"):
        watched(loop)


@right_and_wrong
def test_an_nnx_step(factor):
    nnx, rule = pytest.importorskip("flax.nnx", reason="`make field` installs it"), steeper(factor)

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.first, self.last = nnx.Linear(4, 5, rngs=rngs), nnx.Linear(5, 2, rngs=rngs)
            self.norm, self.drop = nnx.BatchNorm(5, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)

        def __call__(self, x):
            return self.last(self.drop(self.norm(jnp.tanh(rule(self.first(x))))))

    @nnx.jit
    def step(model, optimizer, x, y):
        loss, gradients = nnx.value_and_grad(lambda m: jnp.mean((m(x) - y) ** 2))(model)
        optimizer.update(model, gradients)
        return loss

    model = Net(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
    before = str(nnx.state((model, optimizer)).to_pure_dict())
    result = gradcheck.check_train_step(step, args=(model, optimizer, X[0], Y[0]))
    assert_rule_is_judged(result, factor, "sloped")
    assert "last.kernel" in result.right
    assert str(nnx.state((model, optimizer)).to_pure_dict()) == before
    result = watched(lambda: [step(model, optimizer, x, y) for x, y in zip(X, Y, strict=True)])
    assert_rule_is_judged(result, factor, "sloped")
    assert int(optimizer.step[...]) == 1
