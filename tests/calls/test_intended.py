"""`intended=` on the surrogates that people really train with."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gradcheck.suites.models import seeded

import gradcheck
from inputs import normal
from planted import spoiled_layer

layers = keras.layers
X = normal(6, 5, dtype="float32")


class Codebook(layers.Layer):
    def build(self, shape):
        self.codes = self.add_weight((7, shape[-1]), "random_normal")

    def call(self, z):
        nearest = tf.argmin(tf.norm(z[:, None] - self.codes, axis=-1), 1)
        chosen = tf.gather(self.codes, nearest)
        self.add_loss(tf.reduce_mean((tf.stop_gradient(z) - chosen) ** 2))
        self.add_loss(tf.reduce_mean((z - tf.stop_gradient(chosen)) ** 2) / 4)
        return z + tf.stop_gradient(chosen - z)


class SharedTarget(layers.Layer):
    def build(self, shape):
        self.value = self.add_weight((shape[-1], shape[-1]))

    def call(self, state):
        return state @ self.value - 0.9 * tf.stop_gradient(tf.sin(state) @ self.value)


@tf.custom_gradient
def spike(potential):
    return tf.cast(potential > 0, potential.dtype), lambda dy: dy / (1 + abs(potential)) ** 2


def spiking(current):
    potential = count = 0 * current
    for _ in range(3):
        fired = spike(potential + current - 0.3)
        potential, count = (potential + current) * (1 - fired), count + fired
    return count + potential


def fake_quantised(x):
    return tf.quantization.fake_quant_with_min_max_args(x, -1, 1, 4)


SURROGATES = {
    "vq_vae": (Codebook, "stop_gradient"),
    "target_network": (SharedTarget, tf.stop_gradient),
    "spiking": (lambda: layers.Lambda(spiking, lambda shape: shape), spike),
    "quantisation_aware": (lambda: layers.Lambda(fake_quantised), "FakeQuantWithMinMaxArgs"),
    "as_a_layer": (lambda: layers.Lambda(fake_quantised), layers.Lambda),
}


def around(surrogate):
    with seeded(0):
        return keras.Sequential(
            [keras.Input((5,)), layers.Dense(4, "tanh"), surrogate(), layers.Dense(3)]
        )


@pytest.mark.parametrize("name", SURROGATES)
def test_it_passes_with_the_option_and_a_fault_on_either_side_is_blamed_alone(name):
    model, intended = around(SURROGATES[name][0]), [SURROGATES[name][1]]
    assert gradcheck.check(model, X).verdict == "fail"
    assert gradcheck.check(model, X, intended=intended).raise_for_verdict().intended
    for layer in model.layers[::2]:
        with spoiled_layer(layer):
            assert [c.name for c in gradcheck.blame(model, X, intended=intended).culprits] == [
                layer.name
            ]


@pytest.mark.parametrize("name", ["vq_vae", "spiking", "quantisation_aware"])
def test_what_the_message_offers_works(name):
    result = gradcheck.blame(model := around(SURROGATES[name][0]), X)
    assert "all else is right" in str(result) and __file__ in result.notes[-1]
    assert gradcheck.check(model, X, intended=result.details["intended"])


def test_every_check_that_takes_it():
    model, options = around(Codebook), {"intended": ["stop_gradient"]}
    model.compile("sgd", "mse")
    assert gradcheck.check_train_step(model, X, X[:, :3], **options)
    assert gradcheck.check_train_step(model, X, X[:, :3]).verdict == "fail"
    assert gradcheck.check(model, X, backend="function", **options)
    options = {"intended": [spike]}
    found = gradcheck.check_contexts(lambda x: tf.sin(x) * spike(x), np.array([0.5, 2]), **options)
    assert {f.mode for f in found.findings} == {"vectorized"}  # which drops a custom gradient
    found = gradcheck.search(
        lambda x: tf.sin(x) * spike(x), [gradcheck.array(2)], examples=6, **options
    )
    assert found and found.intended == ["spike"]
