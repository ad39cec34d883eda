"""`check_train_step` on loops written for PyTorch."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

import gradcheck
from dialects import dialect
from torch_training import compiler

X, Y = torch.randn(2, 8, 4, generator=torch.Generator().manual_seed(0))


class Loop:
    def __init__(self, optimizer=torch.optim.Adam, **options):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, 6), nn.Dropout(0.2), nn.Tanh(), nn.Linear(6, 4))
        self.optimizer = optimizer(self.model.parameters(), **options)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)

    def plain(self, x, y, clear=True, result=lambda loss: loss):
        if clear:
            self.optimizer.zero_grad()
        loss = mse_loss(self.model(x), y)
        loss.backward()
        self.optimizer.step()
        self.scheduler.step()
        return result(loss)

    def accumulating(self, x, y, divisor=2, number=torch.Tensor.item):
        total = 0
        for part, target in zip(x.chunk(2), y.chunk(2), strict=True):
            loss = mse_loss(self.model(part), target)
            (loss / divisor).backward()
            total += number(loss)
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=False)
        return total / 2

    def scaled(self, x, y, through_scaler=True):
        self.optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = mse_loss(self.model(x), y)
        self.scaler.scale(loss).backward()
        if through_scaler:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            self.optimizer.step()
        return loss

    def with_closure(self, x, y):
        def closure():
            self.optimizer.zero_grad()
            (loss := mse_loss(self.model(x), y)).backward()
            return loss

        return self.optimizer.step(closure)

    def by_hand(self, x, y, update):
        self.model.zero_grad()
        (loss := mse_loss(self.model(x), y)).backward()
        with torch.no_grad():
            for weight in self.model.parameters():
                update(weight)
        return loss


def checked(step, **options):
    return gradcheck.check_train_step(lambda x, y: step(x, y, **options), X, Y)


@pytest.mark.parametrize(
    "result", [lambda t: t, torch.Tensor.item, float, torch.Tensor.detach, str]
)
@pytest.mark.filterwarnings("ignore:Converting a tensor")
def test_a_right_loop_passes_however_it_returns_its_loss(result):
    assert checked(Loop().plain, result=result)


def test_all_state_is_left_as_it_was():
    loop = Loop()
    loop.scaled(X, Y)
    loop.plain(X, Y)
    parts = loop.model, loop.optimizer, loop.scheduler, loop.scaler

    def state():
        gradients = [weight.grad for weight in loop.model.parameters()]
        return str(copy.deepcopy([*(p.state_dict() for p in parts), gradients, torch.rand(1)]))

    with torch.random.fork_rng():
        before = state()
    assert checked(loop.plain) and checked(loop.scaled)
    assert state() == before


def test_a_forgotten_zero_grad_is_named():
    result = checked(Loop().plain, clear=False)
    assert {finding.cause for finding in result.findings} == {"not_cleared"}
    assert "zero_grad" in str(result)


@pytest.mark.parametrize("mistake", ["cleared too late", "no backward pass", "another model"])
def test_an_optimizer_that_gets_no_gradient_at_all(mistake):
    loop = Loop()
    optimizer = (Loop() if mistake == "another model" else loop).optimizer

    def step(x, y):
        loss = mse_loss(loop.model(x), y)
        if mistake != "no backward pass":
            loss.backward()
        optimizer.zero_grad()
        optimizer.step()
        return loss

    assert [finding.cause for finding in checked(step).findings] == ["missing"] * 4


@pytest.mark.parametrize("number", [torch.Tensor.item, torch.Tensor.detach])
def test_accumulation(number):
    assert checked(Loop().accumulating, number=number)
    assert checked(Loop().accumulating, divisor=1, number=number).findings[0].cause == "scale"


@pytest.mark.parametrize("options", [{}, {"fused": True}], ids=str)
def test_a_scaler_backs_off_and_is_taken_out(options):
    result = checked(Loop(**options).scaled)
    assert result and result.dtype == "float16"


def averaging(loop, step):
    average = copy.deepcopy(loop.model)

    def both(x, y, **options):
        loss = step(x, y, **options)
        with torch.no_grad():
            for mean, weight in zip(average.parameters(), loop.model.parameters(), strict=True):
                mean.lerp_(weight + 1, 0.1)
        return loss

    return both


@pytest.mark.parametrize("factor", [1.0, 1.05])
def test_a_moving_average_is_not_taken_for_the_update(factor):
    loop = Loop()
    loop.model[2].forward = dialect("torch").scaled(torch.tanh, factor)
    skipped = checked(averaging(loop, loop.scaled))
    by_hand = checked(averaging(loop, loop.by_hand), update=lambda w: w.sub_(0.1 * w.grad))
    assert skipped.verdict == by_hand.verdict == ("pass" if factor == 1 else "fail")


@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_that_skips_one_optimizer_and_that_clipping_hides(fused):
    small, large = weights = [torch.ones(4, requires_grad=True) for _ in range(2)]
    optimizers = [torch.optim.Adam([weight], fused=fused) for weight in weights]
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**17)

    def step(x):
        small.grad = large.grad = None
        loss = (x * small).sum() / 1000 + (large.half() * 0.75).float().sum() / 2
        scaler.scale(loss).backward()
        for weight, optimizer in zip(weights, optimizers, strict=True):
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_value_(weight, 10)
            scaler.step(optimizer)
        scaler.update()
        return loss

    assert gradcheck.check_train_step(step, X)


def test_a_nan_that_no_scale_cures_fails():
    loop = Loop()
    loop.model[2].forward = lambda x: x + (0 * x).square().sum().sqrt()
    assert {finding.cause for finding in checked(loop.scaled).findings} == {"non_finite"}


def test_gradients_that_stay_scaled():
    assert checked(Loop().scaled, through_scaler=False).findings[0].cause == "loss_scale"


def test_a_closure():
    assert checked(Loop(torch.optim.LBFGS).with_closure)


UPDATES = {
    "in_place": lambda weight, rate: weight.sub_(rate * weight.grad),
    "data": lambda weight, rate: weight.data.add_(weight.grad, alpha=-rate),
    "copy": lambda weight, rate: weight.copy_(weight - rate * weight.grad),
    "swap": lambda weight, rate: setattr(weight, "data", weight - rate * weight.grad),
}


@pytest.mark.parametrize("name", UPDATES)
def test_an_update_by_hand(name):
    loop = Loop()
    before = copy.deepcopy(loop.model.state_dict())
    assert checked(loop.by_hand, update=lambda weight: UPDATES[name](weight, 0.1))
    assert (
        checked(loop.by_hand, update=lambda weight: UPDATES[name](weight, -0.1)).verdict == "fail"
    )
    torch.testing.assert_close(loop.model.state_dict(), before, rtol=0, atol=0)


def test_a_wrong_rule_is_the_culprit():
    loop = Loop()
    loop.model[2].forward = dialect("torch").scaled(torch.tanh, 1.05)
    result = checked(loop.plain, result=torch.Tensor.item)
    assert [(culprit.name, culprit.cause) for culprit in result.culprits] == [("planted", "scale")]


def test_a_weight_that_the_optimizer_lacks():
    loop = Loop()
    del loop.optimizer.param_groups[0]["params"][0]
    (finding,) = checked(loop.plain).findings
    assert (finding.input, finding.cause) == ("0.weight", "missing")


def test_a_loader_gives_its_first_batch():
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(X, Y), 4, shuffle=True)
    assert gradcheck.check_train_step(Loop().plain, loader)


def test_refusals():
    loop = Loop()
    with pytest.raises(gradcheck.UsageError, match="check_train_step"):
        gradcheck.check(loop.plain, (X, Y))
    with pytest.raises(gradcheck.UsageError, match="has no training step"):
        gradcheck.check_train_step(loop.model, X, Y)
    assert all(weight.grad is None for weight in loop.model.parameters())


def test_an_error_in_the_step_reaches_the_user():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        gradcheck.check_train_step(Loop().plain, X[:, :-1], Y)


def sgd_step(model, loss_of):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x):
        optimizer.zero_grad()
        (loss := loss_of(x)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        return loss.item()

    return step


@pytest.mark.parametrize("divisor", [1, 4])
def test_accumulation_across_calls_takes_the_next_batches(divisor):
    loop, seen = Loop(), []

    def step(x, mask, y):
        seen.append(x)
        ((loss := mse_loss(loop.model(x * mask), y)) / divisor).backward()
        if len(seen) % 4 == 0:
            loop.optimizer.step()
            loop.optimizer.zero_grad()
        return loss.item()

    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(X, X > 0, Y), 2)
    assert gradcheck.check_train_step(step, loader)
    assert torch.equal(torch.cat(seen), X.repeat(2, 1))


def test_a_batch_is_handed_over_as_the_signature_asks():
    loop = Loop()
    rows = [{"x": x, "y": y} for x, y in zip(X, Y, strict=True)]
    of_pairs = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(X, Y), 4)
    assert gradcheck.check_train_step(lambda batch: loop.plain(*batch), of_pairs)
    assert gradcheck.check_train_step(Loop.plain, args=(loop, of_pairs))
    for step in (loop.plain, lambda batch: loop.plain(**batch)):
        assert gradcheck.check_train_step(step, torch.utils.data.DataLoader(rows, 4))
    assert gradcheck.check_train_step(loop.plain, args={"x": X, "y": Y})
    with pytest.raises(gradcheck.UsageError, match="do not fit"):
        gradcheck.check_train_step(lambda a, b, c: loop.plain(a, b), of_pairs)


def test_a_gradient_from_before_the_check_is_no_fault_and_stays():
    loop = Loop()
    mse_loss(loop.model(X), Y).backward()
    before = loop.model[0].bias.grad.clone()
    assert checked(loop.accumulating) and torch.equal(loop.model[0].bias.grad, before)


def test_a_module_that_keeps_a_side_loss():
    class Router(nn.Linear):
        def forward(self, x):
            shares = super().forward(x).softmax(-1)
            self.balance = shares.mean(0).square().sum()
            return shares

    router = Router(4, 4)
    (step := sgd_step(router, lambda x: (router(x) * x).mean() + router.balance))(X)
    assert gradcheck.check_train_step(step, X)
    cut = sgd_step(router, lambda x: (router(x) * x).mean() + router.balance.detach())
    assert gradcheck.check_train_step(cut, X).verdict == "fail"


def test_a_rule_that_injects_a_gradient_can_be_listed():
    class SideLoss(torch.autograd.Function):
        @staticmethod
        def forward(ctx, y, extra):
            return y.clone()

        @staticmethod
        def backward(ctx, dy):
            return dy, dy.new_ones(())

    layer = nn.Linear(4, 4)
    step = sgd_step(layer, lambda x: (SideLoss.apply(y := layer(x), y.square().mean()) * x).sum())
    assert [culprit.name for culprit in gradcheck.check_train_step(step, X).culprits] == [
        "SideLoss"
    ]
    assert gradcheck.check_train_step(step, X, intended=[SideLoss])


def test_an_optimizer_of_the_users_never_runs():
    class Refusing(torch.optim.Optimizer):
        def step(self):
            raise AssertionError

    loop = Loop(lambda weights: Refusing(weights, {"lr": 0.1}))
    loop.scheduler.step = lambda: None
    assert checked(loop.plain)


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("change", [torch.clone, torch.neg])
def test_a_compiled_step(whole, change):
    torch.compiler.reset()
    layer, backend = nn.Linear(4, 4), compiler(change)
    block = layer if whole else torch.compile(lambda x: layer(x).sin(), backend=backend)
    step = sgd_step(layer, lambda x: block(x).square().mean())
    result = gradcheck.check_train_step(torch.compile(step, backend=backend) if whole else step, X)
    assert {f.cause for f in result.findings} == ({"compiled"} if change is torch.neg else set())
    assert bool(result) == (change is torch.clone)


def test_a_penalty_that_is_returned_and_not_descended():
    loop = Loop()
    weight = loop.model[0].weight
    assert checked(loop.plain, result=lambda loss: (loss, weight.norm(), loss.detach() * 2))
    result = checked(loop.plain, result=lambda loss: loss.item() + weight.square().sum().item())
    assert [finding.input for finding in result.findings] == ["0.weight"]
