"""Iterators, mappings, distributions and sets among the arguments and outputs."""

import collections

import pytest
import torch
from torch import nn

import gradcheck
from torch_kernels import RIGHT_AND_WRONG, function_of, tensor


@RIGHT_AND_WRONG
def test_every_run_gets_the_items_of_an_iterator(is_right, verdict):
    model = nn.Linear(5, 2)

    def loss(weights, x):
        return model(x).sum() + sum((w if is_right else w.detach()).square().sum() for w in weights)

    assert gradcheck.check(loss, (model.parameters(), tensor(4, 5))).verdict == verdict


def test_a_captured_iterator_that_is_used_up_gets_no_verdict():
    model = nn.Linear(5, 2)
    weights = model.parameters()
    result = gradcheck.check(lambda x: model(x) + sum(w.detach().sum() for w in weights), tensor(5))
    assert result.reason_code == "random" and "first run" in result.reason


class Output(collections.OrderedDict):
    def update(self, *args, **kwargs):
        raise RuntimeError("it cannot be updated")

    __setitem__ = update

    @classmethod
    def of(cls, **items):
        built = cls()
        for key, value in items.items():
            collections.OrderedDict.__setitem__(built, key, value)
            setattr(built, key, value)
        return built


def test_a_mapping_that_cannot_be_written_to_is_an_argument_and_an_output():
    def fn(batch):
        return Output.of(logits=batch.x.sin() * batch["x"])

    assert gradcheck.check(fn, (Output.of(x=tensor(3)),)).right == ["batch['x']"]


def test_a_distribution_among_the_outputs_is_opened():
    def head(x):
        return x.sin(), torch.distributions.Normal(x, x.detach().exp())

    assert gradcheck.check(head, tensor(3)).findings[0].output == "output[1].scale"


@RIGHT_AND_WRONG
def test_the_values_of_a_mapping_are_an_argument_and_an_output(is_right, verdict):
    copy = function_of(torch.clone, lambda _, dy, x: dy if is_right else -dy)
    x, rows = tensor(3), {"a": tensor(3, seed=1)}.values()
    assert gradcheck.check(lambda x: (x.sin(), {"a": copy(x)}.values()), x).verdict == verdict
    assert gradcheck.check(lambda x, rows: x * copy(*rows), (x, rows)).verdict == verdict


def test_a_set_of_tensors_is_refused():
    with pytest.raises(gradcheck.UsageError, match=r"output\[1\] is a set"):
        gradcheck.check(lambda x: (x.sin(), {x.cos()}), tensor(3))
    with pytest.raises(gradcheck.UsageError, match="rows is a set"):
        gradcheck.check(lambda x, rows: x * sum(rows), (tensor(3), {tensor(3)}))
