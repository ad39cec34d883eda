"""A script needs nothing but the framework that failed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import gradcheck
from commands import python


class Steep(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(context, dy):
        return 2 * dy * context.saved_tensors[0].cos()


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.norm = torch.nn.GRU(3, 4), torch.nn.BatchNorm1d(4)

    def forward(self, x):
        return Steep.apply(torch.nn.functional.dropout(self.norm(self.cell(x.mul_(2))[0]), 0.3))


@jax.custom_vjp
def steep(x):
    return jnp.sin(x)


steep.defvjp(lambda x: (steep(x), x), lambda x, dy: (2 * dy * jnp.cos(x),))


@jax.jit
def noisy(weights, key):
    return jax.vmap(steep)(weights["w"] * jax.random.uniform(key, (3,)))


def doubled(x):
    return 2 * x - x.detach()


X = np.linspace(0.1, 1.2, 12).reshape(4, 3)
FAILURES = {
    "module": lambda: gradcheck.check(Net().double(), X, wrt="cell.weight_hh_l0"),
    "forward": lambda: gradcheck.check(doubled, torch.tensor(X).bfloat16(), modes=["forward"]),
    "jax": lambda: gradcheck.check(noisy, ({"w": X}, jax.random.key(1)), backend="jit"),
}


@pytest.mark.parametrize("name", FAILURES)
def test_it_shows_the_fault(name, tmp_path, with_extras):
    torch.manual_seed(0)
    script = FAILURES[name]().write_script(tmp_path / "fault.py")
    assert "gradcheck" not in script.read_text() and "tensorflow" not in script.read_text()
    ran = python(script, cwd=tmp_path)
    assert ran.returncode == 0, ran.stderr
    true, found = (float(line.split()[-1]) for line in ran.stdout.splitlines()[-2:])
    assert found == pytest.approx(2 * true, rel=1e-2) and true
