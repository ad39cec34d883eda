"""Quantisation-aware training with torchao, set up as its tutorial does it."""

import pytest
import torch
from torch import nn

import gradcheck
from dialects import dialect

REASON = "`make field` installs it"
quantization = pytest.importorskip("torchao.quantization", reason=REASON)
qat = pytest.importorskip("torchao.quantization.qat", reason=REASON)


def prepared():
    model = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 4))
    config = qat.QATConfig(
        activation_config=qat.IntxFakeQuantizeConfig(torch.int8, "per_token", is_symmetric=False),
        weight_config=qat.IntxFakeQuantizeConfig(torch.int4, group_size=16),
        step="prepare",
    )
    quantization.quantize_(model, config)
    return model


def test_the_message_says_what_to_list_and_the_rest_is_still_judged():
    model, x = prepared(), torch.randn(3, 32)
    intended = gradcheck.check(model, x).details["intended"]
    assert sorted(intended) == ["_Round", "stop_gradient"]
    assert gradcheck.check(model, x, intended=intended)
    model[1].register_forward_hook(lambda _, __, y: dialect("torch").steeper(y, 1.02))
    result = gradcheck.blame(model, x, intended=intended)
    assert [culprit.name for culprit in result.culprits] == ["planted"]
