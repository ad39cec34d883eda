"""`check_train_step`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gradcheck.suites.models import seeded

import gradcheck
from inputs import normal
from planted import spoiled_layer
from step_faults import (
    STEP_FAULTS,
    STOCK_STEPS,
    batch,
    compiled,
    descend,
    loss_not_scaled,
    padding_counted,
    regulariser_left_out,
    sample_weights_ignored,
    stock_with_batch_norm_and_dropout,
    thawed_layer_left_out,
    training_flag_forgotten,
    two_layers,
    whole_loss,
)


@pytest.mark.parametrize("build", STEP_FAULTS)
def test_a_wrong_step_fails(build):
    """The gradients that reach the optimizer are not the slope of the loss."""
    model, data = build(wrong=True)
    result = gradcheck.check_train_step(model, **data)
    assert result.verdict == "fail", result
    assert any(finding.kind == "weight" for finding in result.findings)


@pytest.mark.parametrize("build", STEP_FAULTS)
def test_the_mended_step_passes(build):
    """The same model and data pass once the step is right."""
    model, data = build(wrong=False)
    assert gradcheck.check_train_step(model, **data)


@pytest.mark.parametrize("build", STOCK_STEPS)
def test_the_stock_step_passes(build):
    """Keras's own step raises no false alarm."""
    model, data = build()
    assert gradcheck.check_train_step(model, **data)


def test_only_the_wrong_weights_are_named():
    """A lost kernel regulariser spoils the kernels, and not the biases."""
    model, data = regulariser_left_out(wrong=True)
    names = [finding.input for finding in gradcheck.check_train_step(model, **data).findings]
    assert len(names) == 2
    assert all("kernel" in name for name in names)


def state(model):
    return [
        v.numpy() for v in (*model.variables, *model.optimizer.variables, *model.metrics_variables)
    ]


def test_a_model_in_training_is_left_as_it_was():
    """Weights, statistics, seeds, the optimizer's moments and the metrics are all put back."""
    model, data = stock_with_batch_norm_and_dropout()
    model.train_on_batch(**data)
    before = state(model)
    assert gradcheck.check_train_step(model, **data)
    np.testing.assert_equal(state(model), before)


def test_a_check_does_not_change_later_training():
    """A new model that was checked trains exactly as one that was not."""
    (checked, data), (other, _) = (
        stock_with_batch_norm_and_dropout(),
        stock_with_batch_norm_and_dropout(),
    )
    assert gradcheck.check_train_step(checked, **data)
    for _ in range(2):
        assert checked.train_on_batch(**data) == pytest.approx(other.train_on_batch(**data))
    for weight, expected in zip(checked.get_weights(), other.get_weights(), strict=True):
        np.testing.assert_allclose(weight, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (regulariser_left_out, "regularizers"),
        (sample_weights_ignored, "sample_weight"),
        (training_flag_forgotten, "training_flag"),
        (loss_not_scaled, "loss_scale"),
        (thawed_layer_left_out, "missing"),
        (padding_counted, "mask"),
    ],
)
def test_the_cause_is_named(build, cause):
    model, data = build(wrong=True)
    assert {f.cause for f in gradcheck.check_train_step(model, **data).findings} == {cause}


def stepping_with(change, **options):
    def step(model, x, y, _):
        with tf.GradientTape() as tape:
            value = whole_loss(model, x, y)
        model.optimizer.apply(
            change(tape.gradient(value, model.trainable_weights)), model.trainable_weights
        )

    data = batch()
    return compiled(two_layers(), data["x"], step, **options), data


OWN_CLIPS = {
    "clip_by_global_norm": lambda gradients: tf.clip_by_global_norm(gradients, 0.1)[0],
    "clip_by_norm": lambda gradients: [tf.clip_by_norm(g, 0.1) for g in gradients],
    "clip_by_value": lambda gradients: [tf.clip_by_value(g, -0.05, 0.05) for g in gradients],
}
CLIPS = {
    "global_norm": lambda gradients: [
        0.1 * g / tf.linalg.global_norm(gradients) for g in gradients
    ],
    "norm": lambda gradients: [g * tf.minimum(0.1 / tf.norm(g), 1) for g in gradients],
    "value": lambda gradients: [tf.maximum(tf.minimum(g, 0.05), -0.05) for g in gradients],
}


@pytest.mark.parametrize("name", OWN_CLIPS)
def test_the_frameworks_own_clipping_is_taken_as_meant(name):
    model, data = stepping_with(OWN_CLIPS[name])
    result = gradcheck.check_train_step(model, **data)
    assert result and result.intended == [name]
    assert gradcheck.check_train_step(model, **data, clip=OWN_CLIPS[name])
    with spoiled_layer(model.stack.layers[0], 1.02):
        assert gradcheck.check_train_step(model, **data).verdict == "fail"


def test_a_step_that_does_not_clip_as_declared_is_shown_with_its_own_numbers():
    model, data = stepping_with(list)
    finding = gradcheck.check_train_step(model, **data, clip=CLIPS["value"]).findings[0]
    with tf.GradientTape() as tape:
        value = whole_loss(model, *data.values())
    handed = tape.gradient(value, model.trainable_weights[0])[finding.input_index]
    assert finding.cause == "clipped" and finding.analytic == pytest.approx(float(handed))


@pytest.mark.parametrize("clip", CLIPS.values(), ids=CLIPS)
def test_clipping_by_hand_is_named_and_can_be_declared(clip):
    model, data = stepping_with(clip)
    result = gradcheck.check_train_step(model, **data)
    result = gradcheck.check_train_step(model, **data)
    assert {finding.cause for finding in result.findings} == {"clipped"} and "clip=" in str(result)
    assert gradcheck.check_train_step(model, **data, clip=clip)
    with spoiled_layer(model.stack.layers[0], -1.0):
        assert gradcheck.check_train_step(model, **data, clip=clip).verdict == "fail"


def test_a_constant_factor_is_not_taken_for_clipping():
    model, data = stepping_with(lambda gradients: [g / 2 for g in gradients])
    assert {f.cause for f in gradcheck.check_train_step(model, **data).findings} == {"scale"}


class Gan(keras.Model):
    """Each half draws its own noise, and the critic has dropout."""

    def __init__(self, wrong):
        super().__init__()
        self.wrong, self.generator = wrong, keras.Sequential([keras.Input((2,)), *two_layers(3)])
        self.critic = keras.Sequential(
            [keras.Input((3,)), keras.layers.Dropout(0.2), *two_layers(1)]
        )
        self.compile()
        self.optimizers = [keras.optimizers.Adam(), keras.optimizers.Adam()]

    def generator_loss(self):
        fake = self.generator(tf.random.normal((8, 2)))
        return tf.reduce_mean(tf.nn.softplus(-self.critic(fake, training=True)))

    def critic_loss(self, real):
        fake = self.critic(self.generator(tf.random.normal((8, 2))), training=True)
        return tf.reduce_mean(
            tf.nn.softplus(fake) + tf.nn.softplus(-self.critic(real, training=True))
        )

    def train_step(self, real):
        sign = -1 if self.wrong else 1
        halves = [
            (self.critic, lambda: self.critic_loss(real)),
            (self.generator, lambda: sign * self.generator_loss()),
        ]
        for optimizer, (half, loss) in zip(self.optimizers, halves, strict=True):
            with tf.GradientTape() as tape:
                value = loss()
            optimizer.apply(tape.gradient(value, half.trainable_weights), half.trainable_weights)
        return {}


@pytest.mark.parametrize(("wrong", "verdict"), [(False, "pass"), (True, "fail")])
def test_each_half_of_a_gan(wrong, verdict):
    with seeded(0):
        gan, real = Gan(wrong), tf.constant(batch()["x"])
    critic = {"loss": lambda: gan.critic_loss(real), "wrt": gan.critic.trainable_weights}
    assert gradcheck.check_train_step(gan, real, **critic)
    generator = {"loss": gan.generator_loss, "wrt": gan.generator}
    assert gradcheck.check_train_step(gan, real, **generator).verdict == verdict
    assert not any(optimizer.built for optimizer in gan.optimizers)


def test_several_inputs_and_outputs():
    with seeded(0):
        inputs = {"a": keras.Input((3,)), "b": keras.Input((2,))}
        hidden = keras.layers.Dense(4, "tanh")(keras.layers.Concatenate()(list(inputs.values())))
        model = keras.Model(inputs, [keras.layers.Dense(2)(hidden), keras.layers.Dense(1)(hidden)])
    model.compile("adam", ["mse", "huber"], loss_weights=[1.0, 0.3], metrics=[["mae"], ["mae"]])
    x, y = {"a": normal(8, 3), "b": normal(8, 2)}, [normal(8, 2, seed=1), normal(8, 1)]
    assert gradcheck.check_train_step(model, x, y)
    with spoiled_layer(model.layers[-1], 1.05):
        assert gradcheck.check_train_step(model, x, y).verdict == "fail"


def test_a_loss_scale_that_overflows_backs_off_as_the_optimizer_would():
    data = {**batch(), "y": 30 * batch()["y"]}
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD())
    model = compiled(two_layers(dtype="mixed_float16"), data["x"], optimizer=optimizer)
    assert gradcheck.check_train_step(model, **data)


def in_two_halves(model, x, y, _):
    for half in (slice(4), slice(4, 8)):
        descend(model, lambda half=half: whole_loss(model, x[half], y[half]))


def test_micro_batches_that_the_optimizer_gathers():
    data, optimizer = batch(), keras.optimizers.SGD(gradient_accumulation_steps=2)
    assert gradcheck.check_train_step(
        compiled(two_layers(), data["x"], in_two_halves, optimizer), **data
    )
    model = compiled(
        [keras.layers.Dropout(0.25, seed=1), *two_layers()], data["x"], in_two_halves, optimizer
    )
    assert gradcheck.check_train_step(model, **data).reason_code == "random"

    def loss():
        x, y = data.values()
        return (whole_loss(model, x[:4], y[:4]) + whole_loss(model, x[4:], y[4:])) / 2

    assert gradcheck.check_train_step(model, **data, loss=loss)


@pytest.mark.parametrize("error", [KeyboardInterrupt, NameError])
def test_an_interrupted_check_leaves_the_model_as_it_was(error):
    def step(model, x, y, _):
        descend(model, lambda: whole_loss(model, x, y))
        raise error

    data = batch()
    model = compiled(
        [keras.layers.BatchNormalization(), *two_layers()], data["x"], step, metrics=["mae"]
    )
    before = state(model)
    with pytest.raises(error):
        gradcheck.check_train_step(model, **data)
    np.testing.assert_equal(state(model), before)
    descend(model, lambda: whole_loss(model, *data.values()))
    assert int(model.optimizer.iterations) == 1


def test_a_new_model_gains_no_variables():
    model, data = stock_with_batch_norm_and_dropout()
    before = state(model)
    assert gradcheck.check_train_step(model, **data)
    np.testing.assert_equal(state(model), before)


def test_what_cannot_be_checked_gets_a_clear_error():
    data = batch()
    for model, message in [
        (keras.Sequential(two_layers()), "not compiled"),
        (keras.layers.Dense(2), "pass a compiled Keras model"),
        (compiled(two_layers(), data["x"], lambda *_: None), "hands no gradient"),
        (compiled(two_layers(), data["x"], loss=None), "no compiled loss"),
    ]:
        with pytest.raises(gradcheck.UsageError, match=message):
            gradcheck.check_train_step(model, **data)


@pytest.mark.parametrize("factor, verdict", [(1.0, "pass"), (1.01, "fail")])
def test_dropout_in_a_call_that_xla_compiles(factor, verdict):
    """From one seed, XLA and an eager kernel draw different masks."""

    def step(model, x, y, _):
        descend(model, lambda: factor * whole_loss(model, x, y))

    data = batch()
    model = compiled([keras.layers.Dropout(0.5, seed=1), *two_layers()], data["x"], step)
    model.stack.call = tf.function(model.stack.call, jit_compile=True, autograph=False)
    assert gradcheck.check_train_step(model, **data).verdict == verdict
