"""A `custom_vjp` that has lost a factor, inside a `scan`. Run it to see the culprit."""

import jax
import jax.numpy as jnp

import gradcheck


@jax.custom_vjp
def softsign(x):
    return x / (1 + abs(x))


def backward(x, dy):
    return (dy / (1 + abs(x)),)  # the mistake: the divisor should be squared


softsign.defvjp(lambda x: (softsign(x), x), backward)


def recurrent(kernel, inputs):
    def step(state, row):
        return (softsign(state @ kernel + row),) * 2

    return jax.lax.scan(step, jnp.zeros(3), inputs)[1]


if __name__ == "__main__":
    kernel, inputs = jnp.split(jax.random.normal(jax.random.key(0), (8, 3)), [3])
    print(gradcheck.blame(recurrent, (kernel, inputs)))
