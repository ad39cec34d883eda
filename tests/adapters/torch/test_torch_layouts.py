"""An op is run again on the strides that it really had."""

import pytest
import torch
from torch import nn

from dialects import dialect
from gradcheck import check
from inputs import normal

right_and_wrong = pytest.mark.parametrize("factor, verdict", [(1.0, "pass"), (1.02, "fail")])


@right_and_wrong
@pytest.mark.parametrize("op", [torch.linalg.det, lambda x: torch.linalg.slogdet(x)[1]])
def test_a_determinant_of_a_transposed_matrix(op, factor, verdict):
    x = torch.tensor(normal(2, 4, 4, dtype="float32")).mT
    assert check(lambda x: dialect("torch").steeper(op(x), factor), x).verdict == verdict


@right_and_wrong
def test_group_norm_on_channels_last_memory(factor, verdict):
    x = torch.tensor(normal(2, 3, 3, 4, dtype="float32")).permute(0, 3, 1, 2)
    norm = nn.GroupNorm(2, 4)
    assert check(lambda x: dialect("torch").steeper(norm(x), factor), x).verdict == verdict
