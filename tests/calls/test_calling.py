"""How a call is written: batches as keywords, prefixes in `wrt`, and containers of any kind."""

import collections
import types

import keras
import numpy as np
import pytest
import tensorflow as tf

import gradcheck
from inputs import normal
from pairs import right_and_wrong
from planted import steeper


@pytest.mark.parametrize(
    "name",
    ["check", "assert_gradients", "blame", "check_precision", "check_determinism"]
    + ["check_backends", "check_replicas", "check_contexts"],
)
@pytest.mark.one_in(2)
def test_a_mapping_is_passed_as_keywords(name):
    check, x = getattr(gradcheck, name), normal(4, 3, dtype="float32")
    assert check(lambda x, gain=1: tf.sin(x) * gain, collections.UserDict(x=x)).kwargs.keys() == {
        "x"
    }
    assert check(lambda x: tf.sin(x), kwargs={"x": x})


def test_args_may_be_left_out():
    weight = tf.Variable(normal(3), name="w")
    assert gradcheck.check(lambda: tf.sin(weight)).right == ["w"]
    assert gradcheck.TestCase().assertGradients(lambda: tf.sin(weight)).right == ["w"]
    assert gradcheck.check(lambda: steeper(tf.sin(weight), 2)).verdict == "fail"


@pytest.mark.parametrize(
    "fn, batch, kwargs, words",
    [
        (lambda batch: batch["x"], {"x": normal(2)}, None, r"write \(batch,\)"),
        (keras.layers.Dense(2), {"x": normal(2, 2)}, None, r"write \(batch,\)"),
        (lambda batch: batch[0], {0: normal(2)}, None, "a key that is no string"),
        (lambda x: x, {"x": normal(2)}, {"x": normal(2)}, "both hold x"),
    ],
)
def test_a_mapping_that_does_not_fit_is_refused(fn, batch, kwargs, words):
    with pytest.raises(gradcheck.UsageError, match=words):
        gradcheck.check(fn, batch, kwargs=kwargs)


def test_wrt_takes_the_start_of_a_name():
    first, second = (keras.layers.Dense(2, name=name) for name in ("dense", "dense2"))

    def apply(variables, x):
        return second(first(x * variables["params"]["gain"] - variables["stats"]["mean"]))

    args = {"params": {"gain": normal(3)}, "stats": {"mean": normal(3)}}, normal(4, 3)

    def checked(*wrt):
        return gradcheck.check(apply, args, wrt=wrt).right

    assert checked("variables['params']") == ["variables['params']['gain']"]
    assert checked("dense") == checked("dense/") == ["dense/kernel", "dense/bias"]
    with pytest.raises(gradcheck.UsageError, match="wrt names var, which is no"):
        checked("var")


def test_wrt_takes_the_position_of_a_module():
    layer, other = keras.layers.Dense(2, name="own"), keras.layers.Dense(2)
    result = gradcheck.check(lambda layer, x: other(layer(x)), (layer, normal(4, 3)), wrt=[0])
    assert result.right == ["own/kernel", "own/bias"]


class Rows(list):
    label = "rows"


class Pair(tuple):
    def __new__(cls, first, second):
        return super().__new__(cls, (first, second))


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


@right_and_wrong(2)
@pytest.mark.parametrize(
    "wrap, read",
    [
        (lambda x: Rows([x]), lambda box: box[len(box.label) - 4]),
        (lambda x: Pair(1, x), lambda box: box[1]),
        (lambda x: Attributes(x=x), lambda box: box.x),
        (lambda x: collections.UserDict(x=x), lambda box: box.data["x"]),
        (lambda x: types.MappingProxyType({"x": x}), lambda box: box["x"]),
        (lambda x: collections.defaultdict(int, x=x), lambda box: box["x"] + box["absent"]),
        (lambda x: collections.deque([x], 1), lambda box: box[box.maxlen - 1]),
    ],
    ids=["list", "tuple", "attributes", "user_dict", "proxy", "default", "deque"],
)
def test_a_container_keeps_its_kind(wrap, read, factor, verdict):
    box = wrap(normal(3))

    def fn(given):
        assert type(given) is type(box)
        return tf.sin(steeper(read(given), factor))

    assert gradcheck.check(fn, (box,)).verdict == verdict


def test_an_iterator_that_can_be_copied_keeps_its_items():
    powers = iter([2, 3])
    assert gradcheck.check(lambda x, powers: [x**k for k in powers], (normal(3), powers))
    assert list(powers) == [2, 3]


def test_an_object_among_the_arguments_is_put_back():
    class Cache:
        def __init__(self):
            self.rows = []

    def attend(x, cache):
        cache.rows.append(x)
        return tf.concat(cache.rows, 0) ** 2

    cache = Cache()
    assert gradcheck.check(attend, (normal(3), cache)) and cache.rows == []


def test_a_tensor_that_is_passed_twice_is_one_input():
    x = tf.constant(normal(3))
    result = gradcheck.check(lambda a, b: a * b + (1 if a is b else np.nan), (x, x))
    assert result.right == ["a"]
    assert gradcheck.check(lambda a, b: a * b, (x, x), wrt=["b"]).right == ["a"]


def test_a_right_model_runs_once_as_it_was_given():
    layer, x = keras.layers.Dense(2), normal(4, 3)
    layer.build(x.shape)
    assert gradcheck.check(layer, x).runs["as_given"] == 1
    assert "as_given" not in gradcheck.check(tf.sin, x).runs
