"""`check_train_step` on loops written by hand, on later steps, and on all that `fit` runs."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import gradcheck
from gradcheck import UsageError, check_train_step
from inputs import normal
from planted import spoiled_layer

layers = keras.layers
X, Y = normal(8, 4, dtype="float32"), normal(8, 2, dtype="float32", seed=1)


def network(*stack, kind=keras.Sequential, optimizer="sgd", loss="mse"):
    model = kind([keras.Input((4,)), *(stack or [layers.Dense(5, "tanh")]), layers.Dense(2)])
    model.compile(optimizer, loss)
    return model


def loop(model, update, penalty=0.0):
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x, training=True) - y) ** 2)
        update(
            list(
                zip(
                    tape.gradient(loss, model.trainable_weights),
                    model.trainable_weights,
                    strict=True,
                )
            )
        )
        return loss + penalty * tf.reduce_sum(model.weights[0] ** 2)

    return step


def by_hand(rate):
    return lambda pairs: [weight.assign_sub(rate * gradient) for gradient, weight in pairs]


@pytest.mark.parametrize("wrap", [lambda step: step, tf.function], ids=["plain", "traced"])
def test_two_optimizers_and_their_state(wrap):
    model, first, second = network(), keras.optimizers.Adam(), keras.optimizers.SGD(momentum=0.9)

    def update(pairs):
        first.apply_gradients(pairs[:2])
        second.apply_gradients(pairs[2:])

    (step := wrap(loop(model, update)))(X, Y)
    variables = [*model.weights, *first.variables, *second.variables]
    before = [variable.numpy() for variable in variables]
    assert check_train_step(step, X, Y)
    assert check_train_step(wrap(loop(model, update, penalty=0.1)), X, Y).verdict == "fail"
    with pytest.raises(UsageError, match="check_train_step"):
        gradcheck.check(step, (X, Y))
    np.testing.assert_equal([variable.numpy() for variable in variables], before)


def test_an_update_by_hand_must_descend():
    assert check_train_step(loop(network(), by_hand(0.05)), X, Y)
    assert check_train_step(loop(network(), by_hand(-0.05)), X, Y).findings[0].cause == "sign"


@pytest.mark.parametrize("frozen", [False, True])
def test_a_moving_average_beside_an_update_by_hand(frozen):
    model, average = network(), network()
    average.trainable, before = not frozen, average.get_weights()

    def step(update):
        def both(pairs):
            update(pairs)
            for mean, weight in zip(average.weights, model.weights, strict=True):
                mean.assign(0.9 * mean + 0.1 * weight)

        return loop(model, both)

    assert check_train_step(step(by_hand(0.05)), X, Y)
    assert {f.cause for f in check_train_step(step(by_hand(-0.05)), X, Y).findings} == {"sign"}
    with pytest.raises(UsageError, match="hands no gradient"):
        check_train_step(step(len), X, Y)
    np.testing.assert_equal(average.get_weights(), before)


@pytest.mark.parametrize("wrap", [lambda step: step, tf.function], ids=["plain", "traced"])
@pytest.mark.parametrize("factor", [1.0, 1.02])
def test_a_frozen_teacher_that_follows_its_student(wrap, factor):
    student, teacher, optimizer = network(), network(), keras.optimizers.Adam()
    teacher.trainable, before = False, teacher.get_weights()

    def update(pairs):
        optimizer.apply_gradients([(factor * gradient, weight) for gradient, weight in pairs])
        for mean, weight in zip(teacher.weights, student.weights, strict=True):
            mean.assign(0.9 * mean + 0.1 * weight)

    result = check_train_step(wrap(lambda x: loop(student, update)(x, teacher(x))), X)
    assert result.verdict == ("pass" if factor == 1 else "fail")
    assert not any(finding.input.startswith(f"{teacher.name}/") for finding in result.findings)
    np.testing.assert_equal(teacher.get_weights(), before)


def test_a_weight_behind_a_stop_is_not_taken_for_a_moving_average():
    slope, offset = tf.Variable(tf.ones(4)), tf.Variable(tf.ones(4))

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((x * slope + tf.stop_gradient(offset)) ** 2)
        slope.assign_sub(0.1 * tape.gradient(loss, slope))
        offset.assign(0.9 * offset)
        return loss

    assert check_train_step(step, X).verdict == "fail"


def test_a_step_need_not_return_its_loss_but_must_update():
    model = network()
    assert check_train_step(lambda x, y: loop(model, by_hand(0.1))(x, y) is None, X, Y)
    with pytest.raises(UsageError, match="hands no gradient"):
        check_train_step(loop(model, len), X, Y)


@pytest.mark.parametrize("cleared", [True, False])
def test_sums_that_are_never_cleared(cleared):
    model = network()
    sums = [tf.Variable(tf.zeros(weight.shape), trainable=False) for weight in model.weights]

    def update(pairs):
        totals = [
            total.assign_add(gradient) + 0 for total, (gradient, _) in zip(sums, pairs, strict=True)
        ]
        model.optimizer.apply(totals, model.weights)
        for total in sums * cleared:
            total.assign(0 * total)

    result = check_train_step(loop(model, update), X, Y)
    assert {finding.cause for finding in result.findings} == (set() if cleared else {"not_cleared"})
    assert bool(result) == cleared and result.rounding is not None  # so it has a twin


@pytest.mark.parametrize("start, never", [("glorot_uniform", False), ("zeros", True)])
def test_low_rank_factors_that_never_train(start, never):
    x = keras.Input((4,))
    down = layers.Dense(1, use_bias=False, kernel_initializer=start)(x)
    up = layers.Dense(2, use_bias=False, kernel_initializer="zeros")(down)
    model = keras.Model(x, layers.Dense(2)(x) + up)
    model.compile("sgd", "mse")
    result = check_train_step(model, X, Y)
    assert result and ("never train" in str(result)) == never


def test_a_wrong_layer_gives_its_own_cause_and_culprit():
    model = network()
    with spoiled_layer(model.layers[0], 1.5):
        result = check_train_step(model, X, Y)
    assert {finding.cause for finding in result.findings} == {"scale"}
    assert [culprit.name for culprit in result.culprits] == [model.layers[0].name]
    assert check_train_step(model, X, Y, wrt=[model.layers[1]]).right == [
        w.path for w in model.weights[2:]
    ]


class Penalised(keras.Sequential):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=False):
        return tf.reduce_mean((y - y_pred) ** 2 + training * y_pred**4)


class NeedsAGraph(keras.Sequential):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return tf.reduce_mean(tf.gradients(y_pred, x)[0] ** 2) + tf.reduce_mean(abs(y - y_pred))


class InHalves(keras.Sequential):
    def train_step(self, data):
        for half in (slice(4), slice(4, None)):
            super().train_step([part[half] for part in data])
        return {}


class Range(layers.Layer):
    def build(self, _):
        self.largest = self.add_weight((), "zeros", overwrite_with_gradient=True)

    def call(self, x):
        noted = tf.custom_gradient(lambda x, _: (x + 0, lambda dy: (dy, tf.reduce_max(x))))
        return noted(x, self.largest + 0)


def in_groups():
    return layers.Reshape((1, 4)), layers.Conv1D(4, 1, groups=2), layers.Flatten()


def gathering():
    inner = keras.optimizers.SGD(gradient_accumulation_steps=2)
    if not hasattr(keras.optimizers, "MultiOptimizer"):
        return inner
    return keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(inner))


AS_KERAS_RUNS_THEM = {
    "grouped_convolution": lambda: network(*in_groups()),
    "training_flag_of_the_loss": lambda: network(kind=Penalised, loss=None),
    "needs_a_graph": lambda: network(kind=NeedsAGraph, loss=None),
    "overwrite_with_gradient": lambda: network(layers.Dense(3), Range()),
    "accumulation": lambda: network(kind=InHalves, optimizer=gathering()),
}


@pytest.mark.parametrize("name", AS_KERAS_RUNS_THEM)
def test_what_fit_runs_is_judged(name):
    assert check_train_step(model := AS_KERAS_RUNS_THEM[name](), X, Y)
    with spoiled_layer(model.layers[-1], 1.02):
        assert check_train_step(model, X, Y).verdict == "fail"


def test_a_dataset_gives_its_first_batch():
    assert check_train_step(network(), tf.data.Dataset.from_tensor_slices((X, Y)).batch(5))


class NotAveraged(keras.Sequential):
    def train_step(self, data):
        return {"loss": loop(self, self.optimizer.apply_gradients)(*data)}


@pytest.mark.parametrize("inside", [False, True])
def test_a_model_under_a_strategy(inside):
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        right, wrong = network(layers.Dense(3, kernel_regularizer="l2")), network(kind=NotAveraged)
    with strategy.scope() if inside else tf.name_scope("outside"):
        assert check_train_step(right, X, Y)
        assert {finding.cause for finding in check_train_step(wrong, X, Y).findings} == {"replicas"}


def test_a_model_from_a_strategy_can_be_saved():
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        model = network()
    assert gradcheck.check_contexts(model, X[:2], contexts=["saved_model"])


@pytest.mark.parametrize(
    "returned",
    [
        lambda error, total, y: (y, total),
        lambda error, total, y: {"mse": error, "total_loss": total},
    ],
    ids=["after the predictions", "among several scalars"],
)
def test_a_step_that_returns_more_than_its_loss(returned):
    model = network()

    def step(x, y):
        with tf.GradientTape() as tape:
            error = tf.reduce_mean(((predicted := model(x)) - y) ** 2)
            total = error + 0.1 * tf.reduce_mean(predicted**2)
        model.optimizer.apply(tape.gradient(total, model.weights), model.weights)
        return returned(error, total, predicted)

    assert check_train_step(step, X, Y)


@pytest.mark.parametrize("steps_back", [True, False])
def test_a_sharpness_aware_step(steps_back):
    class Sharp(keras.Sequential):
        def gradients(self, x, y):
            with tf.GradientTape() as tape:
                loss = self.compute_loss(x, y, self(x, training=True))
            return tape.gradient(loss, self.trainable_weights)

        def train_step(self, data):
            moves = list(zip(self.gradients(*data), self.trainable_weights, strict=True))
            by_hand(-0.1)(moves)
            gradients = self.gradients(*data)
            by_hand(0.1)(moves if steps_back else [])
            self.optimizer.apply(gradients, self.trainable_weights)
            return {}

    model = network(layers.Dense(5, "tanh"), layers.Dropout(0.2), kind=Sharp)
    before, result = model.get_weights(), check_train_step(model, X, Y)
    assert result and ("overwrites" in str(result)) != steps_back
    np.testing.assert_equal(model.get_weights(), before)


def test_tensors_in_float64_are_cast_as_fit_casts_them():
    x, y = (tf.constant(part, tf.float64) for part in (X, Y))
    assert check_train_step(network(kind=Penalised, loss=None), x, y)


def test_gradients_that_are_written_by_hand_are_held_to_the_returned_loss():
    weight, optimizer = keras.Variable(np.float32([1, -2, 3, 4])), keras.optimizers.SGD()

    def step(x, factor):
        optimizer.apply([factor * tf.reduce_sum(x * x * weight, 0)], [weight])
        return tf.reduce_sum((x * weight) ** 2)

    assert check_train_step(step, args=(X, 2.0))
    assert check_train_step(step, args=(X, 2.04)).findings[0].cause == "scale"


def test_a_layer_that_assigns_to_its_weight_before_it_reads_it():
    assert check_train_step(network(layers.SpectralNormalization(layers.Dense(3))), X, Y)
