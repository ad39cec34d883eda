"""What a GPU adds around its kernels, as far as a CPU can play its part."""

import itertools
import os

import numpy as np
import pytest
import torch

import gradcheck
from commands import python
from gradcheck.adapters.torch.binding import draws, state
from gradcheck.adapters.torch.binding.memory import free_on
from gradcheck.adapters.torch.recording import groups
from torch_kernels import function_of, tensor

TF32 = """
import torch, gradcheck
backends = torch.backends
{setting}

def settings():
    older = []
    for read in (lambda: backends.cudnn.allow_tf32, torch.get_float32_matmul_precision):
        try:
            older.append(read())
        except RuntimeError:
            older.append("mixed")
    parts = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul
    return older, [part.fp32_precision for part in parts]

def fn(x):
    with backends.cudnn.flags(enabled=False):
        pass
    older, newer = settings()
    assert older == [False, "highest"] and "tf32" not in newer
    return x.sin()

before = settings()
assert gradcheck.check(fn, torch.ones(2))
assert settings() == before, (before, settings())
"""


@pytest.mark.parametrize(
    "setting",
    [
        "",
        "torch.set_float32_matmul_precision('high'); backends.cudnn.allow_tf32 = False",
        "backends.cuda.matmul.fp32_precision = 'tf32'; backends.cudnn.conv.fp32_precision = 'ieee'",
        "backends.cuda.matmul.allow_tf32 = True; backends.disable_global_flags()",
    ],
)
def test_tensor_float_32_is_off_in_both_of_its_settings_and_is_put_back(setting, tmp_path):
    ran = python("-c", TF32.format(setting=setting), cwd=tmp_path)
    assert ran.returncode == 0, ran.stderr


def test_the_stream_of_a_device_that_starts_inside_the_function(monkeypatch):
    generator = torch.Generator().manual_seed(7)
    monkeypatch.setenv("DEVICE_HAS_STARTED", "")  # out of the reach of what a check puts back

    def generators():
        return [torch.default_generator, *[generator] * bool(os.environ["DEVICE_HAS_STARTED"])]

    def noisy(x):
        os.environ["DEVICE_HAS_STARTED"] = "yes"
        return x * torch.rand(3, generator=draws.default_generators()[1])

    monkeypatch.setattr(draws, "default_generators", generators)
    assert gradcheck.check(noisy, tensor(3)).rounding is not None
    assert torch.equal(generator.get_state(), torch.Generator().manual_seed(7).get_state())


def test_a_hook_is_run_again_on_its_own_device():
    like, seen = torch.ones(2, 3, device="meta"), []
    assert groups.hooked(seen.append, like)(torch.ones(2, 3))[0].is_meta
    groups.hook_alone(seen.append, like)(None, torch.ones(2, 3))
    assert seen[0].is_meta


def test_a_check_that_would_not_fit_on_the_device(monkeypatch):
    model, x = torch.nn.Linear(64, 1 << 12), torch.randn(512, 64)
    monkeypatch.setattr(state, "free_on", lambda _: 60_000_000)
    result = gradcheck.check(model, x)
    assert result.reason_code == "memory" and "GB of device memory, and 0.1 GB" in result.reason


def test_memory_that_pytorch_has_reserved_counts_as_free(monkeypatch):
    figures = {"get_memory_info": (10, 80), "memory_reserved": 50, "memory_allocated": 20}
    for name, figure in figures.items():
        monkeypatch.setattr(torch.accelerator, name, lambda _, figure=figure: figure)
    assert free_on(map(torch.device, ["cpu", "cuda:0"])) == 40
    assert free_on([torch.device("cpu")]) is None


@pytest.mark.parametrize("leak, verdict", [(0.0, "pass"), (0.01, "fail")])
def test_a_kernel_that_sums_in_any_order_keeps_its_twin(leak, verdict):
    next_seed = itertools.count().__next__

    def summed(values):
        """As atomic additions do. A check cannot put back the count that gives the order."""
        order = np.random.default_rng(next_seed()).permutation(len(values))
        return torch.from_numpy(np.cumsum(values.detach().numpy()[order], 0)[-1])

    hidden = {}
    total = function_of(
        lambda x: summed(x) + leak * hidden["w"], lambda _, dy, x: dy.expand_as(x).clone()
    )

    def model(x, w):
        hidden["w"] = torch.from_numpy(w.detach().numpy().copy())
        return total(x) * w

    result = gradcheck.check(model, (tensor(64, 16), tensor(16, seed=1)))
    assert result.verdict == verdict and (result.rounding is None) == bool(leak)
