"""Culprits that are no plain op of the forward pass: hooks, checkpoints, inner rules and casts."""

import jax
import jax.numpy as jnp
import keras
import pytest
import tensorflow as tf
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from dialects import dialect
from gradcheck import UsageError, blame, check
from in_jax import tanh_with_slope_times
from inputs import normal

X = torch.tensor(normal(3, 4, dtype="float32"))


def names(result):
    return [culprit.name for culprit in result.culprits]


def test_a_rule_that_adds_the_gradient_of_a_side_loss():
    class SideLoss(torch.autograd.Function):
        @staticmethod
        def forward(context, y, extra):
            return y.clone()

        @staticmethod
        def backward(context, dy):
            return dy, dy.new_ones(())

    def loss(x):
        shares = x.softmax(-1)
        return (SideLoss.apply(shares, shares.mean(0).square().sum()) * x).sum()

    assert names(blame(loss, X)) == ["SideLoss"] and check(loss, X, intended=[SideLoss])


def halve(gradient):
    return gradient / 2


def halve_first(module, gradients, *_):
    return (gradients[0] / 2,)


@pytest.mark.parametrize(
    "place, name",
    [
        (lambda model: model[0].weight.register_hook(halve), "halve"),
        (lambda model: model[1].register_full_backward_hook(halve_first), "halve_first"),
        (lambda model: model[1].register_full_backward_pre_hook(halve_first), "halve_first"),
    ],
    ids=["weight", "module", "before_a_module"],
)
def test_a_hook_from_before_the_check(place, name):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
    model[2].weight.register_hook(lambda gradient: 1 * gradient)
    place(model)
    result = blame(model, X)
    assert names(result) == [name] and __file__ in result.culprits[0].source
    assert check(model, X, intended=[name]).intended == [name] and check(model, X, intended=[name])
    assert check(model, X).verdict == "fail"  # the hook is still there


def test_a_reentrant_checkpoint_of_inputs_that_need_no_gradient():
    block, head = nn.Linear(4, 4), nn.Linear(4, 2)

    def model(reentrant=True):
        return head(checkpoint(block, X, use_reentrant=reentrant))

    with pytest.warns(UserWarning, match="None of the inputs"):
        (culprit,) = blame(model).culprits
        assert check(model, intended=[culprit.name])
    assert culprit.name == "checkpoint" and "use_reentrant=False" in culprit.detail
    assert check(model, (False,))


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_that_draws_anew(reentrant):
    block = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.5), nn.Linear(16, 4))

    def model(x, preserves):
        return checkpoint(block, x, use_reentrant=reentrant, preserve_rng_state=preserves)

    result = blame(model, (X.clone().requires_grad_(), False))
    assert names(result) == ["checkpoint"] and __file__ in result.culprits[0].source
    assert "preserve_rng_state" in str(result) and "keras" not in str(result)
    assert check(model, (X.clone().requires_grad_(), True))
    assert check(model, (X.clone().requires_grad_(), False), intended=["checkpoint"])


def test_the_same_in_tensorflow():
    block = tf.recompute_grad(lambda x: tf.nn.dropout(x, 0.5))
    assert check(block, normal(30), intended=["checkpoint"])
    result = blame(block, normal(30))
    assert names(result) == ["checkpoint"] and __file__ in result.culprits[0].source


def test_a_rule_with_the_name_of_tensorflows_checkpoint_is_no_checkpoint():
    @tf.custom_gradient
    def inner(x):
        return tf.sin(x), lambda upstream: upstream

    assert check(lambda x: inner(x) ** 2, normal(4), intended=[inner]).intended == ["inner"]
    with pytest.raises(UsageError, match="'checkpoint', which matches no op that ran"):
        check(lambda x: inner(x) ** 2, normal(4), intended=["checkpoint"])


def test_a_rule_inside_a_checkpoint_of_tensorflow():
    wrong = dialect("tensorflow").scaled(tf.sin, 0.9)
    result = blame(tf.recompute_grad(lambda x: wrong(2 * x) ** 2), normal(4))
    assert names(result) == names(blame(wrong, normal(4)))


@pytest.mark.parametrize("factor, culprits", [(1.0, []), (0.8, ["squash"])])
def test_a_rule_inside_the_rule_of_a_solver(factor, culprits):
    squash = tanh_with_slope_times(factor)

    def solve(f, x):
        return jax.lax.fori_loop(0, 30, lambda _, x: x - f(x) / 2, x)

    def root(a):
        def tangent_solve(g, y):
            return y / g(jnp.ones_like(y))

        return jax.lax.custom_root(lambda x: squash(x) + x - a, 0 * a, solve, tangent_solve)

    result = blame(jax.jit(root), jnp.array([0.3, -0.6]))
    assert names(result) == culprits and bool(result) == (not culprits)


def test_a_rule_inside_a_loop_that_has_only_forward_mode():
    squash = tanh_with_slope_times(0.8)

    def loop(x):
        return jax.lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, squash(s[1])), (0, x))[1]

    assert names(blame(loop, jnp.array([0.3, -0.6]), modes="forward")) == ["squash"]


def test_a_cast_to_integers_that_cuts_off_every_weight():
    def bar(ends):
        ends, pixels = tf.cast(ends, tf.int32), tf.range(8)
        return tf.cast((pixels >= ends[:, :1]) & (pixels < ends[:, 1:] + 4), tf.float32)

    painter = keras.layers.Lambda(bar, output_shape=(8,), name="painter")
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2), painter])
    for run in (check, blame):
        result = run(model, normal(4, 3, dtype="float32"))
        assert result.verdict == "inconclusive" and "saturated" not in str(result)
        assert "painter" in result.reason and "'Cast'" in result.reason


@pytest.mark.parametrize("name", ["round", "sign"])
def test_whole_numbers_in_a_float_type_cut_them_off_too(name):
    layer = nn.Linear(4, 2)
    assert f"op '{name}'" in check(lambda: getattr(torch, name)(layer(X))).reason


def test_one_that_cuts_off_some_weights_is_named_in_a_pass():
    chooser, table = nn.Linear(4, 5), nn.Embedding(5, 2)
    result = check(lambda: table(chooser(X).argmax(-1)))
    assert result and "'argmax'" in result.notes[-1] and "Linear.weight" in result.notes[-1]
    assert not check(lambda: table(chooser(X).argmax(-1)) * chooser(X)[:, :2]).notes


def test_a_fault_inside_a_tensor_list_still_gets_a_culprit():
    def gathered(x):
        """The built-in rule overwrites the gradient of a repeated index."""
        rows = tf.raw_ops.TensorListFromTensor(tensor=x, element_shape=[2])
        options = {"element_shape": [2], "element_dtype": x.dtype}
        return tf.raw_ops.TensorListGather(input_handle=rows, indices=[1, 0, 1], **options)

    result = blame(gathered, tf.reshape(tf.range(6, dtype="float64"), (3, 2)))
    assert result.verdict == "fail" and __file__ in result.culprits[0].source
