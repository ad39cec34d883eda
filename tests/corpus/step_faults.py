"""Training steps that go astray, and their right twins.

Each builder returns a compiled model and the arguments of `check_train_step`.
"""

import keras
import numpy as np
import tensorflow as tf

from inputs import normal


class Stepped(keras.Model):
    """A stack of layers, trained by `step(model, x, y, sample_weight)`."""

    def __init__(self, stack, step):
        super().__init__()
        self.stack, self.step = stack, step

    def call(self, x, training=False):
        return self.stack(x, training=training)

    def train_step(self, data):
        self.step(self, *keras.utils.unpack_x_y_sample_weight(data))
        return {}


def compiled(layers, x, step=None, optimizer=None, loss="mse", **options):
    """A built model with repeatable weights. Without `step` it has Keras's own `train_step`."""
    stack = keras.Sequential(layers)
    model = Stepped(stack, step) if step else stack
    model(x)
    for number, weight in enumerate(model.trainable_weights):
        weight.assign(0.6 * normal(*weight.shape, seed=10 + number, dtype=weight.dtype))
    model.compile(optimizer=optimizer or keras.optimizers.SGD(0.1), loss=loss, **options)
    return model


def batch(outputs=2):
    dtype = keras.config.floatx()
    return {"x": normal(8, 3, seed=1, dtype=dtype), "y": normal(8, outputs, seed=2, dtype=dtype)}


def two_layers(outputs=2, **options):
    return [keras.layers.Dense(4, "tanh", **options), keras.layers.Dense(outputs, **options)]


def descend(model, objective, weights=None):
    weights = weights or model.trainable_weights
    with tf.GradientTape() as tape:
        value = objective()
    model.optimizer.apply_gradients(zip(tape.gradient(value, weights), weights, strict=True))


def whole_loss(model, x, y, sample_weight=None):
    return model.compute_loss(x, y, model(x, training=True), sample_weight)


def regulariser_left_out(wrong):
    def step(model, x, y, _):
        def objective():
            fit = tf.reduce_mean((model(x, training=True) - y) ** 2)
            return fit if wrong else fit + tf.add_n(model.losses)

        descend(model, objective)

    data = batch()
    return compiled(
        two_layers(kernel_regularizer=keras.regularizers.L2(0.02)), data["x"], step
    ), data


def sample_weights_ignored(wrong):
    def step(model, x, y, sample_weight):
        descend(model, lambda: whole_loss(model, x, y, None if wrong else sample_weight))

    data = {**batch(), "sample_weight": np.linspace(0.25, 1.75, 8, dtype=keras.config.floatx())}
    return compiled(two_layers(), data["x"], step), data


def training_flag_forgotten(wrong):
    def step(model, x, y, _):
        descend(
            model, lambda: model.compute_loss(x, y, model(x) if wrong else model(x, training=True))
        )

    data, (first, last) = batch(), two_layers()
    return compiled([first, keras.layers.BatchNormalization(), last], data["x"], step), data


def labels_broadcast(wrong):
    """Labels of shape (8,) meet predictions of shape (8, 1)."""

    def step(model, x, y, _):
        labels = y if wrong else y[:, None]
        descend(model, lambda: tf.reduce_mean((model(x, training=True) - labels) ** 2))

    data = batch(outputs=1)
    return compiled(two_layers(outputs=1), data["x"], step), {**data, "y": data["y"][:, 0]}


def loss_not_scaled(wrong, policy="mixed_float16"):
    """The optimizer divides by a loss scale that the step never applied."""

    def step(model, x, y, _):
        scale = tf.identity if wrong else model.optimizer.scale_loss
        descend(model, lambda: scale(whole_loss(model, x, y)))

    data = batch()
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1), initial_scale=256.0)
    return compiled(two_layers(dtype=policy), data["x"], step, optimizer), data


def uneven_micro_batches(wrong):
    """The means of parts with 5 and 3 examples are averaged as if they were alike."""

    def step(model, x, y, _):
        totals = [tf.zeros_like(weight) for weight in model.trainable_weights]
        for start, stop in ((0, 5), (5, 8)):
            with tf.GradientTape() as tape:
                value = whole_loss(model, x[start:stop], y[start:stop])
            share = 0.5 if wrong else (stop - start) / 8
            parts = tape.gradient(value, model.trainable_weights)
            totals = [total + share * part for total, part in zip(totals, parts, strict=True)]
        model.optimizer.apply(totals, model.trainable_weights)

    data = batch()
    return compiled(two_layers(), data["x"], step), data


def accumulator_not_cleared(wrong):
    """What an earlier step gathered is still in the accumulators."""

    def step(model, x, y, _):
        with tf.GradientTape() as tape:
            value = whole_loss(model, x, y)
        for total, part in zip(
            model.totals, tape.gradient(value, model.trainable_weights), strict=True
        ):
            total.assign_add(part)
        model.optimizer.apply(
            [tf.identity(total) for total in model.totals], model.trainable_weights
        )
        for total in [] if wrong else model.totals:
            total.assign(tf.zeros_like(total))

    data = batch()
    model = compiled(two_layers(), data["x"], step)
    model.totals = tuple(
        tf.Variable(tf.zeros_like(w), trainable=False) for w in model.trainable_weights
    )
    model.train_step((data["x"], data["y"]))
    return model, data


def padding_counted(wrong):
    """An op between the model and the loss drops the Keras mask."""

    def step(model, x, y, _):
        def objective():
            predicted = model(x, training=True)
            return model.compute_loss(x, y, predicted * 1.0 if wrong else predicted)

        descend(model, objective)

    tokens = np.array([[3, 1, 3, 0], [2, 0, 0, 0], [4, 2, 1, 1]], "int32")
    layers = [keras.layers.Embedding(5, 3, mask_zero=True), keras.layers.Dense(2)]
    targets = normal(3, 4, 2, dtype=keras.config.floatx())
    return compiled(layers, tokens, step), {"x": tokens, "y": targets}


def thawed_layer_left_out(wrong):
    """The list of weights was made while the first layer was frozen."""

    def step(model, x, y, _):
        descend(model, lambda: whole_loss(model, x, y), listed if wrong else None)

    data, layers = batch(), two_layers()
    model = compiled(layers, data["x"], step)
    layers[0].trainable = False
    listed = model.trainable_weights
    layers[0].trainable = True
    return model, data


def penalty_off_the_tape(wrong):
    """A critic's gradient penalty counts in the value, and is computed before the tape opens."""

    def penalty(model, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            score = model(x, training=True)
        return tf.reduce_mean((tf.norm(tape.gradient(score, x), axis=1) - 1) ** 2)

    def gap(model, x, y):
        return tf.reduce_mean(model(y, training=True) - model(x, training=True))

    def step(model, x, y, _):
        early = penalty(model, (x + y) / 2)
        descend(model, lambda: gap(model, x, y) + (early if wrong else penalty(model, (x + y) / 2)))

    data = batch(outputs=3)
    real, fake = tf.constant(data["x"]), tf.constant(data["y"])
    layers = [keras.layers.Dense(4, "tanh"), keras.layers.Dense(1, use_bias=False)]
    critic = compiled(layers, real, step, loss=None)
    return critic, {
        **data,
        "loss": lambda: gap(critic, real, fake) + penalty(critic, (real + fake) / 2),
    }


class ActivityPenalty(keras.layers.Layer):
    """Passes its input on and adds a loss, whose gradient lacks a factor of 2 if wrong."""

    def __init__(self, wrong):
        super().__init__()
        self.factor = 1 if wrong else 2

    def call(self, x):
        @tf.custom_gradient
        def energy(x):
            return tf.reduce_sum(x * x), lambda dy: self.factor * x * dy

        self.add_loss(0.05 * energy(x))
        return x


def added_loss_with_a_wrong_rule(wrong):
    data, (first, last) = batch(), two_layers()
    return compiled([first, ActivityPenalty(wrong), last], data["x"]), data


STEP_FAULTS = [
    regulariser_left_out,
    sample_weights_ignored,
    training_flag_forgotten,
    labels_broadcast,
    loss_not_scaled,
    uneven_micro_batches,
    accumulator_not_cleared,
    padding_counted,
    thawed_layer_left_out,
    penalty_off_the_tape,
    added_loss_with_a_wrong_rule,
]


def stock_with_regularisers():
    data = batch()
    layers = two_layers(kernel_regularizer="l2", activity_regularizer="l2")
    return compiled(layers, data["x"]), data


def stock_with_sample_weights():
    data = {**batch(), "sample_weight": np.arange(8, dtype=keras.config.floatx())}
    return compiled(two_layers(), data["x"]), data


def stock_with_batch_norm_and_dropout():
    data, (first, last) = batch(), two_layers()
    layers = [first, keras.layers.BatchNormalization(), keras.layers.Dropout(0.25, seed=5), last]
    return compiled(layers, data["x"], optimizer=keras.optimizers.Adam(), metrics=["mae"]), data


def stock_with_loss_scaling(policy="mixed_float16"):
    data = batch()
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(), initial_scale=512.0)
    return compiled(two_layers(dtype=policy), data["x"], optimizer=optimizer), data


def stock_with_clipping_and_decay():
    """The optimizer's own treatment of a gradient is no part of the step."""
    data = batch()
    optimizer = keras.optimizers.AdamW(weight_decay=0.1, global_clipnorm=0.01)
    return compiled(two_layers(), data["x"], optimizer=optimizer), data


def stock_with_a_frozen_layer():
    data, layers = batch(), two_layers()
    model = compiled(layers, data["x"])
    layers[0].trainable = False
    return model, data


STOCK_STEPS = [
    stock_with_regularisers,
    stock_with_sample_weights,
    stock_with_batch_norm_and_dropout,
    stock_with_loss_scaling,
    stock_with_clipping_and_decay,
    stock_with_a_frozen_layer,
]
