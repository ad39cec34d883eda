"""Whole modules: verdicts in every type, culprits, and the state that a check must leave alone."""

import copy

import pytest
import torch
from torch import nn

import gradcheck
from dialects import dialect
from inputs import normal

xp = dialect("torch")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Steeper(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        if self.factor == 1:
            return x
        return xp.with_backward(torch.clone, lambda _, dy, x: dy * self.factor)(x)


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.cell = kind(8, 6, 2, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.cell(x)[0]


def build(kind, factor=1.0):
    spoil = Steeper(factor)
    if kind == "convolution":
        stem = [nn.Conv2d(4, 8, 3, groups=2), nn.BatchNorm2d(8), nn.ReLU(inplace=True), spoil]
        head = [nn.MaxPool2d(2), nn.Dropout(0.2), nn.Flatten(), nn.Linear(72, 3)]
        return nn.Sequential(*stem, *head), normal(4, 4, 8, 8)
    if kind == "transformer":
        blocks = [nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)]
        return nn.Sequential(nn.Linear(8, 8), *blocks, spoil, nn.Linear(8, 3)), normal(2, 5, 8)
    return nn.Sequential(nn.Linear(8, 8), spoil, Recurrent(getattr(nn, kind))), normal(2, 4, 8)


@pytest.mark.parametrize("setting", ["float32", "bfloat16", "float16", "autocast", "eval"])
@pytest.mark.parametrize("kind", ["convolution", "transformer", "LSTM", "GRU"])
@pytest.mark.one_in(2)
def test_a_right_model_passes_and_a_wrong_one_is_blamed(kind, setting):
    dtype = setting if "float" in setting else "float32"
    results = []
    for factor in (1.0, 1.02):
        model, x = build(kind, factor)
        model.to(getattr(torch, dtype)).train(setting != "eval")
        with torch.autocast("cpu", torch.bfloat16, enabled=setting == "autocast"):
            results.append(gradcheck.blame(model, xp.array(x, dtype)))
    right, wrong = results
    assert right and right.dtype == ("bfloat16" if setting == "autocast" else dtype)
    (culprit,) = wrong.culprits
    assert (culprit.name, culprit.cause) == ("planted", "scale") and "Steeper" in culprit.detail


def test_everything_is_left_as_it_was():
    model, x = build("convolution")
    x = xp.array(x, "float32")
    model(x).sum().backward()
    before, gradients = copy.deepcopy(model.state_dict()), [p.grad for p in model.parameters()]
    values, stream = [g.clone() for g in gradients], torch.get_rng_state()
    for check in (gradcheck.check, gradcheck.check_determinism, gradcheck.check_precision):
        assert check(model, x).verdict == "pass"
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(p.grad is g for p, g in zip(model.parameters(), gradients, strict=True))
    torch.testing.assert_close(gradients, values, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), stream)


def test_state_outside_any_buffer_is_put_back():
    seen, generator = torch.zeros(10), torch.Generator().manual_seed(1)

    class Counting(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += 1
            seen[2:4] += 1
            return super().forward(x) * self.calls * seen[2] * torch.rand(1, generator=generator)

    model, start = Counting(3, 2), generator.get_state()
    assert gradcheck.check(model, torch.ones(1, 3))
    assert not model.calls and not seen.any() and torch.equal(generator.get_state(), start)


def test_state_that_is_first_written_after_other_tensors_were_freed():
    counters = [torch.zeros(()) for _ in range(50)]

    def fn(x):
        total = torch.stack([x * k for k in range(100)]).sum(0)
        for counter in counters:
            counter.add_(1)
        return total * sum(counters)

    assert gradcheck.check(fn, torch.ones(3))
    assert not any(counters)


def test_weights_go_by_their_names_and_wrt_takes_modules():
    model = nn.Sequential(nn.LazyLinear(3), nn.Tanh(), nn.Linear(3, 2))
    x = torch.randn(4, 5)
    assert gradcheck.check(model, x).right == ["input", "0.weight", "0.bias", "2.weight", "2.bias"]
    assert gradcheck.check(model, x, wrt=[model[2]]).right == ["2.weight", "2.bias"]
    model[0].requires_grad_(False)
    assert gradcheck.check(model, x, wrt=[model[0].bias]) and not model[0].bias.requires_grad


@pytest.mark.parametrize("options", [{"order": 2}, {"modes": ["reverse", "forward"], "order": 2}])
def test_other_derivatives_of_weights(options):
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    assert gradcheck.check(model, torch.randn(2, 3), **options)


def test_a_sparse_gradient_and_tied_weights():
    table = nn.Embedding(7, 4, sparse=True)
    assert gradcheck.check(lambda ids: table(ids).tanh(), torch.tensor([1, 1, 5]))
    tied = nn.Embedding(7, 4)
    assert gradcheck.check(lambda ids: tied(ids) @ tied.weight.T, torch.tensor([1, 1, 5]))


def test_a_weight_that_is_clamped_before_it_is_read():
    class Clamped(nn.Linear):
        def forward(self, x):
            self.weight.data.clamp_(-0.2, 0.2)
            return super().forward(x)

    model = Clamped(4, 3)
    before = model.weight.clone()
    assert gradcheck.check(model, torch.randn(2, 4)) and torch.equal(model.weight, before)


def test_a_module_is_blamed_for_a_cut_and_can_be_intended():
    class Quantise(nn.Module):
        def forward(self, x):
            return x + (x.round() - x).detach()

    model, x = nn.Sequential(nn.Linear(4, 6), Quantise(), nn.Linear(6, 2)), 3 * torch.randn(5, 4)
    (culprit,) = gradcheck.blame(model, x).culprits
    assert (culprit.name, culprit.path, culprit.kind) == ("Quantise", "1", "module")
    for item in (model[1], Quantise, "Quantise", "stop_gradient"):
        assert gradcheck.check(model, x, intended=[item])


def test_a_module_is_the_reference_of_a_keras_port():
    import keras

    original, x = nn.Linear(4, 3), normal(2, 4, dtype="float32")
    port = keras.layers.Dense(3)
    port.build((None, 4))
    port.set_weights([original.weight.numpy(force=True).T, original.bias.numpy(force=True)])
    assert gradcheck.check(port, x, reference=original)
    assert gradcheck.check(original, x, reference=port)
    port.kernel.assign(port.kernel * 1.01)
    assert gradcheck.check(port, x, reference=original).verdict == "fail"


def test_the_state_of_keras_on_another_back_end_is_not_pytorchs():
    import keras

    keras.random.normal((2,))  # which makes its global generator
    assert gradcheck.check(nn.Linear(4, 3), normal(2, 4, dtype="float32"))
