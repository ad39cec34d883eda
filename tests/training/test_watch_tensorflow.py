"""`watch` on `fit` and on loops that are written by hand in TensorFlow."""

import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from gradcheck.suites.models import transformer

import gradcheck
from inputs import normal
from planted import spoiled_layer
from watched import assert_rule_is_judged, causes, right_and_wrong, watched

layers = keras.layers
X, Y = normal(48, 4, dtype="float32"), normal(48, 2, dtype="float32", seed=1)
compiling = pytest.mark.parametrize(
    "wrap",
    [lambda step: step, tf.function, tf.function(jit_compile=True)],
    ids=["eager", "graph", "xla"],
)


def steeper(factor):
    @tf.custom_gradient
    def sloped(x):
        return tf.identity(x), lambda dy: factor * dy

    return sloped


def network(factor=1.0, outputs=2, kind=keras.Sequential, dropout=0.2, **options):
    stack = [layers.Dense(5, "tanh", **options), layers.Lambda(steeper(factor))]
    stack += [layers.BatchNormalization(), layers.Dropout(dropout), layers.Dense(outputs)]
    return kind([keras.Input((4,)), *stack])


def batches():
    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(8)


def fit(model, optimizer="adam", **options):
    model.compile(optimizer, "mse", metrics=["mae"], **options)
    return lambda: model.fit(X, Y, 8, 2, verbose=0, shuffle=False)


@right_and_wrong
@pytest.mark.parametrize(
    "options",
    [{}, {"run_eagerly": True}, {"jit_compile": True}, {"steps_per_execution": 2}],
    ids=str,
)
def test_fit(factor, options):
    model = network(factor, kernel_regularizer="l2", activity_regularizer="l2")
    assert_rule_is_judged(watched(fit(model, **options)), factor, "sloped")


@right_and_wrong
@pytest.mark.parametrize("skip", [0, 1])
def test_fit_in_mixed_precision_with_a_scale_that_overflows(factor, skip):
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), 2.0**18)
    result = watched(fit(network(factor, dtype="mixed_float16"), optimizer), skip=skip)
    assert_rule_is_judged(result, factor, "sloped")


def test_a_model_that_was_traced_before_gives_the_same_weights_as_if_it_were_not_watched():
    class Stop(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.stop_training = batch == 2

    twins = [network(dropout=0), network(dropout=0)]
    twins[1].set_weights(twins[0].get_weights())
    first, second = map(fit, twins)
    first(), second()
    assert watched(first, skip=3)
    twins[1].fit(X, Y, 8, verbose=0, shuffle=False, callbacks=[Stop()])
    np.testing.assert_equal(*([w.numpy() for w in twin.trainable_weights] for twin in twins))


def loop(model, wrap=lambda step: step, change=list, loss_of=None):
    optimizer = keras.optimizers.Adam()

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = (
                loss_of(model, x, y)
                if loss_of
                else tf.reduce_mean((model(x, training=True) - y) ** 2)
            )
        gradients = change(tape.gradient(loss, model.trainable_weights))
        optimizer.apply_gradients(zip(gradients, model.trainable_weights, strict=True))
        return loss

    step = wrap(step)
    return lambda: [float(step(x, y)) for x, y in batches()]


@right_and_wrong
@compiling
def test_a_loop_that_clips(factor, wrap):
    result = watched(loop(network(factor), wrap, lambda g: tf.clip_by_global_norm(g, 0.1)[0]))
    assert_rule_is_judged(result, factor, "sloped")
    assert result.intended == ["clip_by_global_norm"]


def penalised(model, x, y):
    with tf.GradientTape() as inner:
        inner.watch(x)
        predicted = model(x)
    return tf.reduce_mean((predicted - y) ** 2) + tf.reduce_mean(inner.gradient(predicted, x) ** 2)


def logged(model, x, y):
    loss = keras.losses.Huber()(y, model(x + tf.random.normal(x.shape)))
    assert np.isfinite(loss.numpy())
    return 0.3 * loss + 1e-3 * tf.add_n([tf.nn.l2_loss(w) for w in model.trainable_weights])


def test_a_python_op_in_the_loop_itself():
    def loss_of(model, x, y):
        return tf.reduce_mean(tf.py_function(tf.sin, [model(x)], tf.float32) * y)

    assert watched(loop(keras.Sequential([keras.Input((4,)), layers.Dense(2)]), loss_of=loss_of))


@right_and_wrong
@pytest.mark.parametrize("loss_of", [penalised, logged])
def test_however_the_loss_is_computed(loss_of, factor):
    assert_rule_is_judged(watched(loop(network(factor), loss_of=loss_of)), factor, "sloped")


@right_and_wrong
@compiling
def test_plain_variables_and_a_rule_in_the_step_itself(factor, wrap):
    table, bias = tf.Variable(X[:6, :2], name="table"), tf.Variable([0.1, 0.2], name="bias")
    optimizer, rule = keras.optimizers.SGD(), steeper(factor)

    @wrap
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((rule(tf.gather(table, tf.argmax(x, 1)) + bias) - y) ** 2)
        optimizer.apply(tape.gradient(loss, [table, bias]), [table, bias])

    assert_rule_is_judged(watched(lambda: [step(*batch) for batch in batches()]), factor, "sloped")


def test_a_rule_that_is_wrong_only_in_a_graph():
    @tf.custom_gradient
    def fickle(x):
        return tf.identity(x), lambda dy: dy * (1.0 if tf.executing_eagerly() else 1.02)

    def loss_of(model, x, y):
        return tf.reduce_mean(fickle(model(x)) * y)

    assert watched(loop(network(), loss_of=loss_of))
    assert watched(loop(network(), tf.function, loss_of=loss_of)).verdict == "fail"


def test_a_number_that_may_have_come_back_is_never_a_pass():
    def loss_of(model, x, y):
        loss = tf.reduce_mean((model(x) - y) ** 2)
        return loss / np.sqrt(loss.numpy())

    assert watched(loop(network(), loss_of=loss_of)).verdict == "inconclusive"


@compiling
def test_a_negated_gradient(wrap):
    assert causes(watched(loop(network(), wrap, lambda g: [-x for x in g]))) == {"sign"}


def accumulating(model, clears=True):
    optimizer, calls = keras.optimizers.SGD(), tf.Variable(0)
    optimizer.build(weights := model.trainable_weights)
    sums = [tf.Variable(tf.zeros(weight.shape), trainable=False) for weight in weights]

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x, training=True) - y) ** 2)
        for total, gradient in zip(sums, tape.gradient(loss, weights), strict=True):
            total.assign_add(gradient / 2)
        if calls.assign_add(1) % 2 == 0:
            optimizer.apply([total.read_value() for total in sums], weights)
            for total in sums if clears else ():
                total.assign(tf.zeros_like(total))
        return loss

    return step


@pytest.mark.parametrize("wrap", [lambda step: step, tf.function], ids=["eager", "graph"])
@pytest.mark.parametrize("clears", [True, False])
def test_accumulation_across_calls(wrap, clears):
    step = wrap(accumulating(network(), clears))
    expected = set() if clears else {"not_cleared"}
    result = watched(lambda: [step(*batch) for batch in batches()])
    assert causes(result) == expected and bool(result) == clears
    step(X[:8], Y[:8])  # an accumulation is then under way
    result = gradcheck.check_train_step(step, batches())
    assert causes(result) == expected and bool(result) == clears


class Gan(keras.Model):
    def __init__(self, factor):
        super().__init__()
        self.generator, self.critic = network(factor, 4), network(outputs=1)
        self.compile()
        self.optimizers = [keras.optimizers.Adam(), keras.optimizers.Adam()]
        self.built = True

    def train_step(self, real):
        with tf.GradientTape() as for_g, tf.GradientTape() as for_c:
            fake = self.critic(self.generator(tf.random.normal((8, 4)), training=True))
            fooling = tf.reduce_mean(tf.nn.softplus(-fake))
            telling = tf.reduce_mean(tf.nn.softplus(fake) + tf.nn.softplus(-self.critic(real)))
        halves = (for_g, fooling, self.generator), (for_c, telling, self.critic)
        for optimizer, (tape, loss, half) in zip(self.optimizers, halves, strict=True):
            optimizer.apply(tape.gradient(loss, half.trainable_weights), half.trainable_weights)
        return {"g_loss": fooling, "d_loss": telling}


@right_and_wrong
def test_each_loss_of_a_gan_goes_with_its_optimizer(factor):
    gan = Gan(factor)
    for result in (
        gradcheck.check_train_step(gan, X[:8]),
        gradcheck.check_train_step(gan.train_step, X[:8]),
        watched(lambda: gan.fit(X, batch_size=8, verbose=0)),
    ):
        assert_rule_is_judged(result, factor, "sloped")
        assert len(result.right) + len(result.findings) == 12


class OwnStep(keras.Sequential):
    extra = 0.0

    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            predicted = self(x, training=True)
            loss = tf.reduce_mean((predicted - y) ** 2 + self.extra * predicted**4)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


def test_a_train_step_is_held_to_its_compiled_loss_only_for_a_known_mistake():
    assert watched(fit(network(kind=OwnStep))).notes == []
    assert causes(watched(fit(network(kind=OwnStep, kernel_regularizer="l2")))) == {"regularizers"}
    (model := network(kind=OwnStep)).extra = 0.1
    assert (result := watched(fit(model))) and "another loss" in str(result)


@right_and_wrong
def test_under_a_strategy(factor):
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        model, optimizer = network(factor), keras.optimizers.SGD()
        train = fit(network(factor))

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.nn.compute_average_loss(tf.reduce_mean((model(x, training=True) - y) ** 2, 1))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    spread, data = tf.function(lambda batch: strategy.run(step, batch)), batches()
    by_hand = watched(lambda: list(map(spread, strategy.experimental_distribute_dataset(data))))
    assert_rule_is_judged(by_hand, factor, "sloped")
    assert_rule_is_judged(watched(train), factor, "sloped")


def test_a_target_from_outside_the_tape():
    online, lagged, optimizer = network(dropout=0), network(), keras.optimizers.SGD()

    def step(x, y, target=lagged):
        goal = y + 0.9 * target(x[::-1])
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((online(x) - goal) ** 2)
        optimizer.apply(tape.gradient(loss, online.trainable_weights), online.trainable_weights)
        return loss

    assert gradcheck.check_train_step(step, X, Y)
    result = gradcheck.check_train_step(step, args=(X, Y, online))
    assert result.verdict == "fail" and 'intended=["stop_gradient"]' in str(result)
    assert gradcheck.check_train_step(step, args=(X, Y, online), intended=["stop_gradient"])


def test_a_tensor_that_takes_a_hidden_way_is_no_false_alarm():
    hidden = threading.local()

    def keep(x):
        hidden.features = x
        return x

    def loss_of(model, x, y):
        return tf.reduce_mean((model(x) - y) ** 2) + tf.reduce_mean(hidden.features**2)

    model = keras.Sequential([keras.Input((4,)), layers.Dense(2), layers.Lambda(keep)])
    model.add(layers.Dense(2))
    assert watched(loop(model, loss_of=loss_of)).verdict != "fail"


@right_and_wrong
def test_faint_weights_just_after_their_first_update(factor):
    """A bias that was zero is now tiny, and so are the steps that it is probed with."""
    model, tokens = transformer(seed=2027)
    model.compile("adam", "mse", run_eagerly=True)
    targets = normal(*tokens.shape, 100, dtype="float32")
    with spoiled_layer(model.layers[2].query_dense, factor):
        result = watched(lambda: model.fit(tokens, targets, 8, 2, verbose=0))
    assert result.verdict == ("pass" if factor == 1 else "fail"), result
