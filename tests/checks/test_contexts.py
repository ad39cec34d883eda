"""`check_contexts`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gradcheck.suites.models import transformer, unet

import gradcheck
from context_faults import (
    CONTEXT_FAULTS,
    rule_dropped_by_vectorized_map,
    sparse_upstream_sliced,
    state_on_self,
    static_batch_size,
)
from gradcheck.registry.cases import cases_of, run_case
from gradcheck.settings import Settings
from inputs import normal

each_context_fault = pytest.mark.parametrize(
    ("build", "context"), CONTEXT_FAULTS, ids=[build.__name__ for build, _ in CONTEXT_FAULTS]
)


@each_context_fault
def test_a_fault_fails_in_its_context(build, context):
    """The context that shows a fault fails alone, and is the mode of every finding."""
    result = gradcheck.check_contexts(*build(wrong=True), contexts=[context])
    assert result.verdict == "fail", result
    assert {finding.mode for finding in result.findings} == {context}
    assert context in str(result)


@each_context_fault
def test_a_fault_is_found_by_default(build, context):
    """Nobody has to guess the context."""
    result = gradcheck.check_contexts(*build(wrong=True))
    assert result.verdict == "fail", result
    assert context in {finding.mode for finding in result.findings}


@each_context_fault
def test_the_right_twin_passes(build, context):
    """The mended function passes in that context, and in all of them."""
    assert gradcheck.check_contexts(*build(wrong=False), contexts=[context])
    assert gradcheck.check_contexts(*build(wrong=False))


def test_only_the_listed_contexts_run():
    """A fault of unknown shapes does not show in other contexts."""
    assert gradcheck.check_contexts(*static_batch_size(wrong=True), contexts=["reuse", "no_tape"])


def test_an_unknown_context_is_refused():
    """The message lists the contexts that exist."""
    with pytest.raises(gradcheck.UsageError, match="dynamic_shapes"):
        gradcheck.check_contexts(tf.tanh, normal(3), contexts=["dynamic"])


def test_a_stock_layer_passes_and_keeps_its_state():
    """Batch norm in training is right in every context, and its statistics are put back."""
    layer, x = keras.layers.BatchNormalization(dtype="float64"), normal(6, 3)
    layer.build(x.shape)
    before = layer.get_weights()
    assert gradcheck.check_contexts(layer, x, kwargs={"training": True})
    np.testing.assert_equal(layer.get_weights(), before)


def recomputed_dropout(wrong):
    """Dropout inside a recomputed block draws another mask for the backward pass."""
    dropout = keras.layers.Dropout(0.5, seed=3, dtype="float64")

    def block(x):
        if wrong:
            return keras.remat(lambda x: dropout(tf.tanh(x), training=True))(x)
        return dropout(keras.remat(tf.tanh)(x), training=True)

    return block, (normal(4, 6),)


def test_dropout_inside_remat_fails():
    """It passes once the dropout is outside the recomputed block."""
    assert gradcheck.check(*recomputed_dropout(wrong=True)).verdict == "fail"
    assert gradcheck.check(*recomputed_dropout(wrong=False))


def test_contexts_that_do_not_apply_are_listed_and_alone_are_no_pass():
    def eager_only(x):
        return tf.sin(x) / x.numpy().size

    result = gradcheck.check_contexts(eager_only, normal(3))
    assert result and "only one float output" in str(result)
    skipped = {name for name, state in result.details["contexts"].items() if state == "not run"}
    assert skipped == {"dynamic_shapes", "unused_output", "frozen_inputs", "saved_model"}
    assert (
        gradcheck.check_contexts(eager_only, normal(3), contexts=sorted(skipped)).verdict
        == "inconclusive"
    )


def test_a_gradient_that_is_wrong_in_every_context_fails():
    result = gradcheck.check_contexts(
        lambda x: x * tf.stop_gradient(x), normal(3), contexts=["reuse"]
    )
    assert [finding.mode for finding in result.findings] == ["reuse"] and "plain call" in str(
        result
    )


class MeanOverTime(keras.layers.Layer):
    def __init__(self, wrong):
        super().__init__()
        self.wrong = wrong

    def call(self, x):
        @tf.custom_gradient
        def mean(x):
            steps = (x.shape[1] or 1) if self.wrong else tf.cast(tf.shape(x)[1], x.dtype)
            return tf.reduce_mean(x, 1), lambda dy: tf.expand_dims(dy, 1) * tf.ones_like(x) / steps

        return mean(x)


@pytest.mark.parametrize(("wrong", "verdict"), [(False, "pass"), (True, "fail")])
def test_the_shapes_of_tokens_are_unknown_too(wrong, verdict):
    model = keras.Sequential(
        [keras.Input((None,), dtype="int32"), keras.layers.Embedding(9, 4), MeanOverTime(wrong)]
    )
    tokens = np.arange(6, dtype="int32").reshape(2, 3)
    assert gradcheck.check_contexts(model, tokens, contexts=["dynamic_shapes"]).verdict == verdict


@pytest.mark.parametrize("build", [lambda: transformer(depth=1), unet], ids=["transformer", "unet"])
def test_real_models_pass_in_every_context(build):
    assert gradcheck.check_contexts(*build(), kwargs={"training": True})


def contexts_case(build, **options):
    fn, args = build(wrong=True)
    gradcheck.register(fn, name="op", inputs=args, dtypes="float64", **options)
    (op,) = globals().pop("__gradcheck_ops__").values()
    (case,) = (case for case in cases_of(op, Settings()) if case.check == "contexts")
    return run_case(case)


def test_a_registered_op_gets_the_quick_contexts_and_may_ask_for_more():
    assert contexts_case(state_on_self).verdict == "fail"
    assert contexts_case(rule_dropped_by_vectorized_map)
    assert contexts_case(rule_dropped_by_vectorized_map, contexts=["vectorized"]).verdict == "fail"


def test_an_exception_fails_a_registered_op_only_in_a_context_that_it_lists():
    by_default = contexts_case(sparse_upstream_sliced)
    assert by_default and "not run: sparse_upstream, as it raises there" in str(by_default)
    assert contexts_case(sparse_upstream_sliced, contexts=["sparse_upstream"]).verdict == "fail"


def test_integers_that_must_stay_in_order_are_no_false_alarm():
    rows = tf.Variable(normal(4, 2))
    ids = np.array([0, 0, 1, 1])
    assert gradcheck.check_contexts(
        lambda ids: tf.math.segment_sum(rows, ids), ids, contexts=["reuse"]
    )
