"""The solvers of torchdiffeq, diffrax and optimistix, and rules that are written with equinox."""

import jax
import jax.numpy as jnp
import pytest
import torch

import gradcheck
from dialects import dialect
from in_jax import tanh_with_slope_times
from inputs import normal

REASON = "`make field` installs it"
torchdiffeq = pytest.importorskip("torchdiffeq", reason=REASON)
diffrax = pytest.importorskip("diffrax", reason=REASON)
optimistix = pytest.importorskip("optimistix", reason=REASON)
lineax = pytest.importorskip("lineax", reason=REASON)  # optimistix depends on it
equinox = pytest.importorskip("equinox", reason=REASON)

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


def by_diffrax(adjoint):
    def solve(squash, y):
        term = diffrax.ODETerm(lambda _, y, __: squash(y))
        options = {"max_steps": 4, "adjoint": adjoint}
        return diffrax.diffeqsolve(term, diffrax.Heun(), 0.0, 1.0, 0.25, y, **options).ys

    return solve


def by_newton(squash, a):
    solver = optimistix.Newton(1e-6, 1e-6)
    return optimistix.root_find(lambda y, a: squash(y) + y - a, solver, jnp.zeros(2), a).value


def by_bfgs(squash, a):
    def loss(y, a):
        return jnp.sum((squash(y) + y - a) ** 2 + 0.3 * y**2)

    return optimistix.minimise(loss, optimistix.BFGS(1e-6, 1e-6), jnp.zeros(2), a).value


SOLVERS = {
    "checkpointed": by_diffrax(diffrax.RecursiveCheckpointAdjoint()),
    "direct": by_diffrax(diffrax.DirectAdjoint()),
    "newton": by_newton,
    "bfgs": by_bfgs,
}


@pytest.mark.parametrize("factor, culprits", [(1.0, []), (0.8, ["squash"])])
@pytest.mark.parametrize("solver", SOLVERS)
def test_a_rule_inside_a_solver_is_named(solver, factor, culprits):
    squash = tanh_with_slope_times(factor)
    result = gradcheck.blame(jax.jit(lambda y: SOLVERS[solver](squash, y)), jnp.array([0.3, -0.6]))
    assert [culprit.name for culprit in result.culprits] == culprits
    assert bool(result) == (not culprits)
    assert all("in_jax.py" in culprit.source for culprit in result.culprits)


@pytest.mark.parametrize("solver", ["checkpointed", "newton"])
def test_and_can_be_listed(solver):
    squash = tanh_with_slope_times(0.8)
    y = jnp.array([0.3, -0.6])
    assert gradcheck.check(lambda y: SOLVERS[solver](squash, y), y, intended=["squash"])


@pytest.mark.parametrize("factor, culprits", [(1.0, []), (0.95, ["squash"])])
def test_an_op_that_raises_only_when_alone_is_no_culprit(factor, culprits):
    squash = tanh_with_slope_times(factor)

    def solve(matrix, y):
        operator = lineax.MatrixLinearOperator(squash(matrix) + 3 * jnp.eye(3))
        return lineax.linear_solve(operator, y).value

    result = gradcheck.blame(solve, (jnp.float32(normal(3, 3)), jnp.float32(normal(3))))
    assert [culprit.name for culprit in result.culprits] == culprits
    assert bool(result) == (not culprits)


def test_a_rule_inside_the_adjoint_of_torchdiffeq_is_named():
    field, times = Field(1.1), torch.tensor([0.0, 1.0])
    options = {"method": "rk4", "options": {"step_size": 0.25}}

    def solve(y):
        return torchdiffeq.odeint_adjoint(field, y, times, **options)

    assert [c.name for c in gradcheck.blame(solve, torch.randn(3, 2)).culprits] == ["planted"]


@pytest.mark.parametrize("mode", ["vjp", "jvp"])
def test_a_rule_of_equinox_goes_by_its_own_name(mode):
    def wave(x):
        return jnp.sin(x)

    if mode == "vjp":
        rule = equinox.filter_custom_vjp(wave)
        rule.def_fwd(lambda _, x: (jnp.sin(x), jnp.cos(x)))
        rule.def_bwd(lambda slope, dy, *_: 2 * dy * slope)
    else:
        rule = equinox.filter_custom_jvp(wave)
        rule.def_jvp(lambda x, dx: (jnp.sin(x[0]), 2 * dx[0] * jnp.cos(x[0])))
    x = jnp.array([0.3, -0.6])
    (culprit,) = gradcheck.blame(lambda x: rule(x) ** 2, x).culprits
    assert culprit.name == "wave" and __file__ in culprit.source
    for item in (rule, "wave"):
        assert gradcheck.check(lambda x: rule(x) ** 2, x, intended=[item])
