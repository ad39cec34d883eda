"""Variables, streams and settings are held during a check, and left as they were."""

import random
import re
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf

import gradcheck
from gradcheck import check, memory
from inputs import normal
from planted import scaled, steeper, with_backward

WORDS, LABELS = normal(200, 8, dtype="float32"), np.arange(6)[:, None]


DRAWN = {
    "sampled_softmax": lambda x: tf.nn.sampled_softmax_loss(
        tf.constant(WORDS), tf.zeros(200), LABELS, x, 10, 200
    ),
    "mixup": lambda x: tf.tanh(x + tf.gather(x, tf.random.shuffle(tf.range(6)))),
    "counts": lambda x: tf.sin(x * tf.random.poisson((6, 8), 3.0)),
}


@pytest.mark.parametrize("fn", DRAWN.values(), ids=DRAWN)
def test_drawn_classes_orders_and_counts_are_held(fn):
    x = normal(6, 8, dtype="float32")
    assert check(fn, x).verdict == "pass"
    assert check(lambda x: fn(scaled(tf.identity, 1.01)(x)), x).verdict == "fail"


def test_shuffled_values_are_not_held_as_if_they_were_constants():
    result = check(lambda x: tf.stop_gradient(tf.random.shuffle(x)) + x, normal(30))
    assert result.reason_code == "random"


def test_a_mutable_hash_table_is_restored():
    """A table that fn writes to is left as it was found."""
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float64, default_value=0.0)
    keys = tf.constant([7], tf.int64)

    def fn(x):
        table.insert(keys, tf.reduce_sum(x, keepdims=True))
        return x * x

    assert gradcheck.check(fn, normal(3)).verdict == "pass"
    assert int(table.size()) == 0


def test_global_streams_repeat_and_are_left_as_they_were():
    generator = tf.random.get_global_generator()
    generator.reset_from_seed(0)

    def noisy(x):
        return tf.sin(
            x * generator.uniform(x.shape, 1, 2, x.dtype) + np.random.rand() + random.random()
        )

    def streams():
        return generator.state.numpy().tolist(), np.random.get_state()[2], random.getstate()

    before = streams()
    assert gradcheck.check(noisy, np.ones(3)) and streams() == before
    assert gradcheck.check(lambda x: noisy(steeper(x, 1.01)), np.ones(3)).verdict == "fail"


def test_a_weight_that_a_check_makes_follows_the_users_seed():
    def made_under(seed):
        weights = []

        def lazy(x):
            weights.extend([] if weights else [tf.Variable(tf.random.uniform([2], dtype=x.dtype))])
            return x * weights[0]

        tf.random.set_seed(seed)
        try:
            assert gradcheck.check(lazy, np.ones(2))
        finally:
            tf.random.set_seed(None)
        return weights[0].numpy().tolist()

    assert made_under(1) == made_under(1) != made_under(2)


def test_checks_in_two_threads_leave_a_model_and_the_settings_as_they_were():
    model, x = (
        keras.Sequential([keras.Input((3,)), keras.layers.BatchNormalization()]),
        normal(5, 3),
    )
    before = model.get_weights()
    with ThreadPoolExecutor(2) as pool:
        checks = [
            pool.submit(gradcheck.blame, model, x, kwargs={"training": True}) for _ in range(4)
        ]
        assert all(check.result() for check in checks)
    np.testing.assert_equal(model.get_weights(), before)
    assert not tf.config.functions_run_eagerly()


def test_another_thread_computes_what_it_would_without_a_check():
    traced, seen = tf.function(lambda: tf.executing_eagerly(), autograph=False), []

    def fn(x):
        with ThreadPoolExecutor(1) as pool:
            seen.append(
                pool.submit(lambda: (bool(traced()), float(tf.random.uniform(())))).result()
            )
        return tf.sin(steeper(x, 2.0))

    assert gradcheck.blame(fn, np.ones(2)).culprits
    eagerly, draws = zip(*seen, strict=True)
    assert not any(eagerly) and len(set(draws)) == len(draws)


def test_running_out_of_memory_is_no_verdict():
    def exhausted(pull, dy, x):
        raise tf.errors.ResourceExhaustedError(None, None, "no room for a tensor")

    assert gradcheck.check(with_backward(tf.sin, exhausted), np.ones(3)).reason_code == "memory"


def test_a_check_that_will_not_fit_names_a_batch_size_that_would(monkeypatch):
    monkeypatch.setattr(memory, "available", lambda: 100 << 20)
    x = np.ones((1000, 2000), np.float32)
    result = gradcheck.check(tf.sin, x)
    assert result.reason_code == "memory" and result.evaluations <= 1
    assert gradcheck.check(tf.sin, x[: int(re.search(r"batch size of (\d+)", result.reason)[1])])


def test_blame_keeps_its_verdict_when_memory_runs_out(monkeypatch):
    def exhausted(*_):
        raise MemoryError

    monkeypatch.setattr("gradcheck.pipeline.culprits.find_culprits", exhausted)
    result = gradcheck.blame(lambda x: steeper(x, 2.0), np.ones(2))
    assert result.verdict == "fail" and "memory ran out before a culprit" in str(result)
