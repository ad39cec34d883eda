"""How a watched block begins and ends."""

import sys

import pytest
import torch

import gradcheck
from gradcheck import UsageError
from gradcheck.frameworks import patching
from torch_training import loader, net_with
from watched import watched


def steps(net=None, rows=48):
    net = net or net_with()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)

    def step(x, y):
        optimizer.zero_grad()
        (net(x) - y).square().mean().backward()
        optimizer.step()

    return [lambda batch=batch: step(*batch) for batch in loader(rows)]


def run(calls):
    for call in calls:
        call()


def hooks():
    optimizers = sys.modules["torch.optim.optimizer"]
    modes = torch.overrides._get_current_function_mode_stack()
    own = optimizers._global_optimizer_pre_hooks, optimizers._global_optimizer_post_hooks
    return len(modes), *map(len, own), len(patching._patches), len(sys.meta_path)


@pytest.mark.parametrize("count, skip", [(0, 1), (1, 1), (2, 5), (0, 0)])
def test_a_block_that_ends_too_soon_says_how_many_updates_it_saw(count, skip):
    with pytest.raises(UsageError, match=f"after {count} update"):
        watched(run, steps()[:count], skip=skip)


def test_the_block_is_left_at_the_update_that_is_judged():
    calls, done = steps(), []
    with gradcheck.watch(skip=2) as seen:
        for call in calls:
            call()
            done.append(call)
    assert seen.result and seen.result.check == "watch" and len(done) == 2


@pytest.mark.parametrize("kind", [Exception, BaseException])
def test_a_handler_in_the_loop_changes_neither_the_verdict_nor_the_weights(kind):
    calls, caught = steps(net := net_with()), []
    with gradcheck.watch() as seen:
        calls[0]()
        before = net.last.bias.clone()
        for call in calls[1:]:
            try:
                call()
            except kind as error:
                caught.append(error)
    assert seen.result and torch.equal(net.last.bias, before)
    assert bool(caught) == (kind is BaseException)


@pytest.mark.parametrize("error", [None, KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize("at_call", [1, 2, 4], ids=["let through", "observed", "judged"])
def test_every_hook_is_gone_afterwards(error, at_call):
    net, count = net_with(), [0]

    def fail(*_):
        count[0] += 1
        if error and count[0] == at_call:
            raise error

    net.last.register_forward_hook(fail)
    calls = steps(net)
    watched(run, steps())  # which imports whatever adds a finder
    before = hooks()
    try:
        assert watched(run, calls) is not None
    except (KeyboardInterrupt, ZeroDivisionError) as raised:
        assert type(raised) is error
    else:
        assert error is None or at_call == 4
    weight = net.last.bias.clone()
    calls[-1]()
    assert hooks() == before and not torch.equal(net.last.bias, weight)


def test_the_time_limit_holds():
    assert watched(run, steps(), time_limit=1e-6).reason_code == "time"


def test_bad_options_are_named():
    for options, name in [({"skip": -1}, "skip"), ({"time_limit": "1"}, "time_limit")]:
        with pytest.raises(UsageError, match=name):
            gradcheck.watch(**options)
    with pytest.raises(UsageError, match="matches no op"):
        watched(run, steps(), intended=["Steper"])
    with pytest.raises(UsageError, match="no result"):
        print(gradcheck.watch().result)


def test_gradients_that_no_backward_pass_has_made_are_inconclusive():
    weight = torch.ones(3, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.1)

    def loop():
        for _ in range(5):
            weight.grad = 2 * weight.detach()
            optimizer.step()

    assert watched(loop).verdict == "inconclusive"
