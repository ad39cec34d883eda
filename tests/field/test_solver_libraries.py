"""The adaptive solvers of torchdiffeq and diffrax, at their defaults."""

import jax.numpy as jnp
import pytest
import torch

import gradcheck
from dialects import dialect
from inputs import normal

REASON = "`make field` installs it"
torchdiffeq = pytest.importorskip("torchdiffeq", reason=REASON)
diffrax = pytest.importorskip("diffrax", reason=REASON)

right_and_wrong = pytest.mark.parametrize("factor, verdict", [(1.0, "pass"), (1.05, "fail")])


class Field(torch.nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor
        self.net = torch.nn.Sequential(
            torch.nn.Linear(2, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2)
        )

    def forward(self, _, y):
        return (
            self.net(y) if self.factor == 1 else dialect("torch").steeper(self.net(y), self.factor)
        )


@right_and_wrong
@pytest.mark.parametrize("solver, seed", [("odeint_adjoint", 0), ("odeint", 1)])
def test_torchdiffeq(factor, verdict, solver, seed):
    torch.manual_seed(seed)
    field, times, solve = Field(factor), torch.tensor([0.0, 0.5, 1.0]), getattr(torchdiffeq, solver)
    assert gradcheck.check(lambda y: solve(field, y, times), torch.randn(3, 2)).verdict == verdict


@right_and_wrong
def test_diffrax_without_jit(factor, verdict):
    squash = dialect("jax").scaled(jnp.tanh, factor)

    def solve(y, w):
        term, steps = (
            diffrax.ODETerm(lambda _, y, w: squash(w @ y)),
            diffrax.PIDController(1e-5, 1e-5),
        )
        return diffrax.diffeqsolve(
            term, diffrax.Tsit5(), 0, 1, 0.1, y, w, stepsize_controller=steps
        ).ys

    args = normal(2, dtype="float32"), normal(2, 2, seed=1, dtype="float32")
    assert gradcheck.check(solve, args).verdict == verdict
