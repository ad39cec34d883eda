"""An embedding's padding row, which is defined to get no gradient."""

import pytest
import torch
from torch import nn

import gradcheck
from torch_kernels import NEEDS_TORCHSCRIPT, RIGHT_AND_WRONG


@pytest.mark.parametrize("modes", [["reverse"], ["forward"]])
def test_a_padding_row_is_taken_at_its_word_and_the_others_are_judged(modes):
    table, ids = nn.Embedding(6, 3, padding_idx=0), torch.tensor([[3, 1, 0, 0]])
    assert gradcheck.check(table, ids, modes=modes).raise_for_verdict().intended == ["padding_idx"]
    assert gradcheck.check(table, ids + 1, modes=modes).intended == []
    assert gradcheck.check(lambda ids: table(ids) @ table.weight.T, ids, modes=modes)
    assert gradcheck.check(table, ids, reference=lambda ids: 1 * table(ids))
    table.weight.register_hook(lambda gradient: 1.02 * gradient)
    assert gradcheck.check(table, ids).verdict == "fail"


def optimised_script(model, ids):
    script = torch.jit.script(model)
    for _ in range(4):
        script(ids).sum().backward()
    return script


@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(optimised_script, id="script", marks=NEEDS_TORCHSCRIPT),
        pytest.param(lambda *given: torch.jit.trace(*given), id="trace", marks=NEEDS_TORCHSCRIPT),
        pytest.param(lambda model, ids: torch.export.export(model, (ids,)).module(), id="export"),
        pytest.param(lambda model, _: torch.vmap(model), id="vmap"),
    ],
)
@RIGHT_AND_WRONG
def test_a_padding_row_is_taken_at_its_word_however_it_is_looked_up(convert, is_right, verdict):
    model = nn.Sequential(nn.Embedding(6, 3, padding_idx=0), nn.Linear(3, 2), nn.Tanh())
    ids = torch.tensor([[3, 1, 0, 0]])
    converted = convert(model, ids)
    model[0].weight.register_hook(lambda gradient: gradient if is_right else 1.02 * gradient)
    result = gradcheck.check(converted, ids)
    assert (result.verdict, result.intended) == (verdict, ["padding_idx"])


def test_the_padding_row_of_a_frozen_table_needs_no_exception():
    table = nn.Embedding(6, 3, padding_idx=0).requires_grad_(False)
    result = gradcheck.check(nn.Sequential(table, nn.Linear(3, 2)), torch.tensor([3, 0]))
    assert (result.verdict, result.intended) == ("pass", [])
