"""A rejection sampler's gradient is right on average, and is not the slope of a single draw."""

import jax
import pytest
import tensorflow as tf
import torch

import gradcheck
from dialects import dialect
from inputs import normal


def with_dropout(family):
    return lambda x: torch.nn.functional.dropout(family(x.exp(), 2.0).rsample(), 0.25)


torch_gamma = with_dropout(torch.distributions.Gamma)
EACH = pytest.mark.parametrize(
    ("framework", "draw"),
    [
        ("tensorflow", lambda x: tf.random.stateless_gamma(x.shape, [1, 2], tf.exp(x))),
        ("jax", lambda x: jax.random.beta(jax.random.key(0), 2**x, 2.0)),
        ("torch", torch_gamma),
        ("torch", with_dropout(torch.distributions.Beta)),
    ],
    ids=["tensorflow", "jax", "torch_gamma", "torch_beta"],
)
X = normal(3, 4)


@EACH
def test_a_sampler_is_taken_at_its_word(framework, draw):
    xp = dialect(framework)
    result = gradcheck.check(lambda x: xp.steeper(draw(x), 1.0), xp.array(X, "float32"))
    assert result and len(result.intended) == 1


@EACH
@pytest.mark.parametrize("before", [True, False])
def test_a_fault_on_either_side_of_a_sampler_is_named(framework, draw, before):
    xp = dialect(framework)

    def faulty(x):
        return draw(xp.steeper(x, 1.02)) if before else xp.steeper(draw(x), 1.02)

    result = gradcheck.blame(faulty, xp.array(X, "float32"))
    assert [culprit.name for culprit in result.culprits] == ["planted"]


@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "pass"), (1.02, "fail")])
def test_a_training_step_that_samples(factor, verdict):
    xp = dialect("torch")
    weight = xp.array(X, "float32").requires_grad_()
    optimizer = torch.optim.SGD([weight])

    def step(x):
        optimizer.zero_grad()
        (loss := torch_gamma(xp.steeper(weight * x, factor)).square().mean()).backward()
        optimizer.step()
        return loss

    assert gradcheck.check_train_step(step, xp.array(X / 2, "float32")).verdict == verdict
