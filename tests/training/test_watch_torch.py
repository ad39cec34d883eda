"""`watch` on PyTorch loops that are written by hand."""

import copy
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.utils.checkpoint import checkpoint

import gradcheck
from torch_kernels import NEEDS_TORCHSCRIPT
from torch_training import compiler, loader, net_with, steeper
from watched import assert_rule_is_judged, causes, right_and_wrong, watched

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


def plain(net, x, y):
    return mse_loss(net(x), y)


def train(net, loss_of=plain, before_step=None, every=1, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(net.parameters())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
    device = next(net.parameters()).device
    for k, (x, y) in enumerate(loader(), 1):
        loss = loss_of(net, x.to(device), y.to(device))
        (loss / every).backward()
        if k % every == 0:
            if before_step:
                before_step(list(net.parameters()))
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()


@right_and_wrong
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("clip", [clip_grad_norm_, clip_grad_value_])
def test_accumulation_and_clipping(factor, clip, device):
    result = watched(train, net_with(factor).to(device), plain, lambda w: clip(w, 0.1), 3)
    assert_rule_is_judged(result, factor)
    assert result.intended == [clip.__name__]


def logged(net, x, y):
    loss = plain(net, x, y)
    if not math.isfinite(loss.item()) or f"{loss:.3f}" == "":
        raise ValueError
    return 0.3 * loss


def in_place(net, x, y):
    total, rows = torch.zeros(()), torch.zeros(2, 4, 2)
    x /= 2
    for k in range(2):
        rows[k] = net(x + k)
        total += rows[k].sub(y).square().mean()
    (padded := torch.ones(6, 2))[1:5].copy_(rows[0])
    return total + rows.abs().mean() + padded.square().mean()


def penalised(net, x, y):
    (slope,) = torch.autograd.grad(net(x.requires_grad_())[:, 0].sum(), x, create_graph=True)
    return plain(net, x, y) + slope.square().mean()


def with_a_hook_of_features(net, x, y):
    if not hasattr(net, "features"):
        net.features = features = []
        net.first.register_forward_hook(lambda _, __, h: features.append(h))
    return plain(net, x, y) + net.features.pop().square().mean()


def in_both_modes(net, x, y):
    noisy = net.train()(x)
    return mse_loss(noisy, y) + mse_loss(net.eval()(x), noisy)


def under_autocast(net, x, y):
    with torch.autocast("cpu", torch.bfloat16):
        return plain(net, x, y)


def functional(net, x, y):
    halved = {name: weight / 2 for name, weight in net.named_parameters()}
    return mse_loss(torch.func.functional_call(net, halved, x), y)


LOSSES = {
    "logged before the backward pass": logged,
    "in place": in_place,
    "gradient penalty": penalised,
    "features from a hook": with_a_hook_of_features,
    "train and eval": in_both_modes,
    "autocast": under_autocast,
    "functional call": functional,
    "noise": lambda net, x, y: mse_loss(net(x + torch.randn_like(x)) + torch.randn(4, 2), y),
    "sampled": lambda net, x, y: torch.distributions.Normal(net(x), 1).rsample().square().mean(),
    "weight decay": lambda net, *b: (
        plain(net, *b) + sum(w.square().sum() for w in net.parameters())
    ),
    "checkpoint": lambda net, x, y: mse_loss(checkpoint(net, x, use_reentrant=False), y),
    "reentrant checkpoint": lambda net, x, y: mse_loss(
        checkpoint(net, x.requires_grad_(), use_reentrant=True), y
    ),
}


@right_and_wrong
@pytest.mark.parametrize("name", LOSSES)
def test_however_the_loss_is_computed(name, factor):
    assert_rule_is_judged(watched(train, net_with(factor), LOSSES[name], None, 2), factor)


@right_and_wrong
def test_a_rule_in_the_loop_itself(factor):
    rule = steeper(factor)
    result = watched(train, net_with(), lambda net, x, y: mse_loss(rule.apply(net(x)), y))
    assert_rule_is_judged(result, factor)


def test_a_lazy_module_is_judged_once_it_is_built():
    assert watched(train, nn.LazyLinear(2), skip=0)


@NEEDS_TORCHSCRIPT
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_what_is_scripted_or_mapped_in_the_loop_itself():
    traced = torch.jit.trace(mse_loss, (torch.ones(4, 2), torch.ones(4, 2)))
    assert watched(train, nn.Linear(4, 2), lambda net, x, y: traced(torch.vmap(net)(x), y))


def test_a_loss_that_cannot_be_computed_again_is_inconclusive():
    net, allowed = net_with(), iter(range(2))
    net.last.register_forward_hook(lambda _, __, y: y * (1 + next(allowed)))
    result = watched(train, net)
    assert result.verdict == "inconclusive" and "computed again" in result.reason


def test_a_hook_in_the_loop_itself():
    def hooked(net, x, y):
        loss = mse_loss(predicted := net(x), y)
        predicted.register_hook(lambda gradient: 1.02 * gradient)
        return loss

    assert watched(train, net_with(), hooked).verdict == "fail"


def test_a_stop_in_the_loop_is_named_with_its_line_and_can_be_listed():
    def bootstrapped(net, x, y):
        with torch.no_grad():
            target = y + 0.9 * net(x.flip(0))
        return mse_loss(net(x), target) + net(x).detach().mean() * net(x).mean()

    result = watched(train, net_with(), bootstrapped)
    assert result.verdict == "fail" and 'intended=["stop_gradient"]' in str(result)
    assert any(__file__ in culprit.source for culprit in result.culprits)
    assert watched(train, net_with(), bootstrapped, intended=["stop_gradient"])


def test_a_number_that_comes_back_is_followed():
    def balanced(net, x, y):
        loss = plain(net, x, y)
        return loss + net(x).square().mean() / (1 + loss.item())

    assert watched(train, net_with(), balanced).verdict == "fail"


@pytest.mark.parametrize(
    "leak", [lambda t: math.sqrt(t.item()), lambda t: torch.from_numpy(np.sqrt([t.item()]))]
)
def test_a_number_that_may_have_come_back_is_never_a_pass(leak):
    def balanced(net, x, y):
        loss = plain(net, x, y)
        return (loss / leak(loss)).sum()

    result = watched(train, net_with(), balanced)
    assert result.verdict == "inconclusive" and __file__ in result.reason


def test_a_number_that_leaves_inside_a_module_is_found_by_calling_that_again():
    net = net_with()
    net.last.register_forward_hook(lambda _, __, y: y / math.sqrt(y.square().sum().item()))
    assert watched(train, net).verdict == "fail"


@right_and_wrong
def test_a_hidden_state_that_is_carried_over(factor):
    cell, rule = nn.GRUCell(4, 2), steeper(factor)
    state = [torch.zeros(4, 2)]

    def recurrent(cell, x, y):
        state[0] = rule.apply(cell(x, cell(x, state[0].detach())))
        return mse_loss(state[0], y)

    assert_rule_is_judged(watched(train, cell, recurrent, None, 3), factor)


@right_and_wrong
def test_buffers_that_each_call_moves(factor):
    spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
    net = nn.Sequential(spectral, nn.BatchNorm1d(4), net_with(factor))
    assert_rule_is_judged(watched(train, net, plain, None, 2), factor)


def scaled(net, device="cpu", unscales=True, scale=2.0**20, limit=lambda _: 0.5, **options):
    optimizer = torch.optim.Adam(net.to(device).parameters(), **options)
    scaler = torch.amp.GradScaler(device, scale)
    for x, y in loader(120):
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = plain(net, x.to(device), y.to(device))
        scaler.scale(loss).backward()
        if unscales:
            scaler.unscale_(optimizer)
        clip_grad_norm_(net.parameters(), limit(scaler))
        scaler.step(optimizer)
        scaler.update()


@right_and_wrong
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("skip, fused", [(0, False), (1, False), (0, True), (1, True)])
def test_a_scaler_that_backs_off(factor, device, skip, fused):
    result = watched(lambda: scaled(net_with(factor), device, fused=fused), skip=skip)
    assert_rule_is_judged(result, factor)


def test_a_run_that_only_overflows_has_no_verdict():
    with pytest.raises(gradcheck.UsageError, match="overflowed"):
        watched(scaled, net_with(), "cpu", True, 2.0**70, skip=0)


def test_an_optimizer_that_has_nothing_to_do():
    spare = torch.optim.SGD(nn.Linear(1, 1).parameters())
    result = watched(train, net_with(), plain, lambda _: spare.step(), skip=2)
    assert result and "no gradient" in str(result)


def test_clipping_before_unscaling():
    result = watched(scaled, net_with(), "cpu", False, 256.0)
    assert causes(result) == {"clipped_before_unscaling"} and __file__ in str(result)
    assert watched(scaled, net_with(), "cpu", False, 256.0, lambda s: 0.5 * s.get_scale())


def editing(change):
    def before_step(weights):
        for weight in weights:
            weight.grad = change(weight.grad)

    return before_step


def test_a_negated_gradient():
    assert causes(watched(train, net_with(), plain, editing(torch.neg))) == {"sign"}


def test_gradients_that_the_loop_edits_fail_unless_that_is_listed():
    noisy = editing(lambda gradient: gradient + 0.02 * gradient.std() * torch.randn_like(gradient))
    assert causes(watched(train, net_with(), plain, noisy)) == {"unknown"}
    assert watched(train, net_with(), plain, noisy, intended=["edited_gradients"])


def test_one_positive_factor_and_clipping_by_hand_get_a_note():
    result = watched(train, net_with(), plain, editing(lambda gradient: gradient / 7))
    assert result and "0.1429" in str(result)
    result = watched(train, net_with(), plain, editing(lambda g: g.minimum(torch.tensor(0.1))))
    assert result and "by hand" in str(result)


@pytest.mark.parametrize("clip", [False, True])
def test_gradients_that_are_never_cleared(clip):
    net = net_with()
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    optimizer.zero_grad = lambda: None
    before_step = (lambda weights: clip_grad_norm_(weights, 1.0)) if clip else None
    assert causes(watched(train, net, plain, before_step, 1, optimizer)) == {"not_cleared"}


def test_gradients_that_are_cleared_for_each_micro_batch():
    def clearing(net, x, y):
        net.zero_grad()
        return plain(net, x, y)

    result = watched(train, net_with(), clearing, None, 3)
    assert causes(result) == {"missing"} and "2 of the 3" in str(result)


@right_and_wrong
def test_an_attack_and_a_sharpness_aware_step_use_gradients_that_they_clear(factor):
    def attacked(net, x, y):
        plain(net, x.requires_grad_(), y).backward()
        net.zero_grad()
        return plain(net, (x + 0.1 * x.grad.sign()).detach(), y)

    def sharp(net):
        optimizer, weights = torch.optim.SGD(net.parameters(), 0.1), list(net.parameters())
        for x, y in loader():
            for sign in (1, -1):
                optimizer.zero_grad()
                plain(net, x, y).backward()
                moves = [0.05 * w.grad for w in weights] if sign > 0 else moves  # noqa: F821
                with torch.no_grad():
                    for weight, move in zip(weights, moves, strict=True):
                        weight.add_(sign * move)
            optimizer.step()

    assert_rule_is_judged(watched(train, net_with(factor), attacked), factor)
    assert_rule_is_judged(result := watched(sharp, net_with(factor)), factor)
    assert "overwrites" not in str(result)


def gan(factor, critic_steps=1, clears_late=False):
    generator, critic = net_with(factor, outputs=4), net_with(outputs=1)
    for_g, for_c = (torch.optim.Adam(net.parameters()) for net in (generator, critic))
    for k, (real, _) in enumerate(loader(80), 1):
        if not clears_late:
            for_c.zero_grad()
        fake = generator(torch.randn(4, 4))
        critic(fake.detach()).sigmoid().mean().backward()
        (-critic(real).sigmoid().mean()).backward()
        for_c.step()
        for_c.zero_grad()
        if k % critic_steps == 0:
            for_g.zero_grad()
            (-critic(fake).sigmoid().mean()).backward()
            for_g.step()


@right_and_wrong
@pytest.mark.parametrize("skip, critic_steps", [(0, 1), (1, 1), (1, 5), (2, 1)])
def test_each_loss_of_a_gan_goes_with_its_optimizer(factor, skip, critic_steps):
    assert_rule_is_judged(result := watched(gan, factor, critic_steps, skip=skip), factor)
    assert len(result.right) + len(result.findings) == 8


def test_the_generators_gradient_is_left_in_the_critic():
    assert causes(watched(gan, 1.0, 1, True)) == {"not_cleared"}


@right_and_wrong
def test_optimizers_that_run_in_the_backward_pass(factor):
    net = net_with(factor)
    optimizers = {weight: torch.optim.SGD([weight], 0.1) for weight in net.parameters()}

    def step(weight):
        optimizers[weight].step()
        optimizers[weight].zero_grad()

    def loop():
        for weight in optimizers:
            weight.register_post_accumulate_grad_hook(step)
        for x, y in loader():
            plain(net, x, y).backward()

    assert_rule_is_judged(watched(loop), factor)


def compiled_loop(net, what, backend):
    torch.compiler.reset()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    model = torch.compile(net, backend=backend) if what == "model" else net
    loss_of = torch.compile(plain, backend=backend) if what == "loss" else plain

    update = (
        torch.compile(optimizer.step, backend=backend) if what == "optimizer" else optimizer.step
    )

    def step(x, y):
        optimizer.zero_grad()
        (loss := loss_of(model, x, y)).backward()
        update()
        return loss

    step = torch.compile(step, backend=backend) if what == "step" else step
    return lambda: [step(*batch) for batch in loader()]


@right_and_wrong
@pytest.mark.parametrize("what", ["model", "loss", "step", "optimizer"])
def test_what_is_compiled(what, factor):
    assert_rule_is_judged(watched(compiled_loop(net_with(factor), what, "aot_eager")), factor)


@pytest.mark.parametrize("what", ["model", "loss", "step"])
def test_a_wrong_compiled_backward_pass(what):
    result = watched(compiled_loop(net_with(), what, compiler(lambda gradient: 1.02 * gradient)))
    assert causes(result) == {"compiled"}, result


@pytest.mark.long
@right_and_wrong
@pytest.mark.parametrize("what", ["model", "loss", "step"])
def test_inductor_which_draws_its_own_dropout(what, factor):
    assert_rule_is_judged(watched(compiled_loop(net_with(factor), what, "inductor")), factor)


def test_notes_on_weights_that_do_not_train_or_are_overwritten():
    net = net_with()
    net.spare = nn.Linear(1, 1)

    def clamped(net, x, y):
        net.last.weight.data.clamp_(-0.01, 0.01)
        return plain(net, x, y)

    optimizer = torch.optim.SGD([w for w in net.parameters() if w is not net.first.bias], 0.5)
    result = watched(train, net, clamped, None, 1, optimizer)
    lists = {note.rpartition(": ")[2]: note for note in result.notes}
    assert result and "no gradient" in lists["spare.weight, spare.bias"]
    assert "no optimizer" in lists["first.bias"] and "overwrites" in lists["last.weight"]


@pytest.mark.parametrize("rate, is_lost", [(1e-5, True), (1e-2, False)])
def test_a_note_on_updates_that_16_bits_cannot_hold(rate, is_lost):
    net = net_with().bfloat16()
    optimizer = torch.optim.Adam(net.parameters(), rate)
    narrow = lambda net, x, y: mse_loss(net(x.bfloat16()).float(), y)  # noqa: E731
    result = watched(train, net, narrow, None, 1, optimizer)
    assert result and ("half an ulp" in str(result)) == is_lost


@pytest.mark.parametrize("skip", [0, 1, 3])
def test_the_updates_that_go_by_are_those_of_a_run_that_is_not_watched(skip):
    def history(net):
        torch.manual_seed(1)
        states = []
        train(net, plain, lambda _: states.append(copy.deepcopy(net.state_dict())), 2)
        return states

    net = net_with()
    expected = history(copy.deepcopy(net))[skip]
    assert watched(history, net, skip=skip)
    torch.testing.assert_close(net.state_dict(), expected, rtol=0, atol=0)
