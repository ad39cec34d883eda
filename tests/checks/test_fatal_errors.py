"""Errors that end a check, and are never taken for something that a framework cannot run."""

import jax
import jax.numpy as jnp
import pytest
import torch

import gradcheck
from gradcheck.adapters.jax import private
from gradcheck.adapters.torch.recording import recorder
from torch_kernels import function_of, tensor


def summed(x):
    return jax.lax.scan(lambda total, entry: (jnp.tanh(total + entry), None), 0.0, x)[0]


def test_a_parameter_that_a_new_release_has_renamed(monkeypatch):
    assert gradcheck.check(summed, jnp.arange(3.0)).rounding is not None
    parts = private.parts_of_scan
    monkeypatch.setattr(private, "parts_of_scan", lambda _, inputs: parts({}, inputs))
    result = gradcheck.check(summed, jnp.arange(3.0))
    assert (result.verdict, result.reason_code) == ("inconclusive", "internal")
    assert "KeyError: 'num_consts'" in result.reason and f"jax {jax.__version__}" in result.reason


def test_the_same_error_in_the_users_rule_is_a_fault():
    rule = function_of(torch.sin, lambda _, dy, x: {}["slope"] * dy)
    assert [finding.cause for finding in gradcheck.check(rule, tensor(3)).findings] == ["error"]


def test_a_twin_is_never_lost_without_a_word(monkeypatch):
    def refuse(*_):
        raise NotImplementedError("no such op")

    monkeypatch.setattr(recorder._Recorder, "listening", refuse)
    result = gradcheck.check(torch.sin, tensor(3))
    assert result and "without a float64 twin, as recording it raises NotImplemented" in str(result)


@pytest.mark.parametrize(
    "message, reason", [("CUDA error: device-side assert triggered", "device"), ("x > 1", None)]
)
def test_a_device_side_assert_at_a_probe_is_no_edge_of_the_domain(message, reason):
    def guarded(x):
        if x.abs().max() > 1:
            raise torch.AcceleratorError(message)
        return x.sin()

    near_the_edge = torch.tensor([0.9999, -0.9999] * 8).double()
    assert gradcheck.check(guarded, near_the_edge).reason_code == reason
