"""Runs under torchrun, for test_ranks.py. Each case prints one line with its outcome."""

import contextlib
import json
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import all_gather
from torch.distributed.nn import functional

import gradcheck
from gradcheck.adapters.torch.observing import ranks
from torch_training import net_with


def gather_layer(factor):
    class GatherLayer(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            all_gather(parts := [torch.zeros_like(x) for _ in range(2)], x)
            return tuple(parts)

        @staticmethod
        def backward(ctx, *cotangents):
            dist.all_reduce(total := torch.stack(cotangents))
            return factor * total[dist.get_rank()]

    return GatherLayer.apply


def without_gradient(x, keeps_its_own=False):
    all_gather(parts := [torch.zeros_like(x) for _ in range(2)], x)
    if keeps_its_own:
        parts[dist.get_rank()] = x
    return parts


def contrastive(gather, rows=lambda own, every: own):
    def loss(model, x):
        every = torch.cat(gather(own := model(x)))
        return (rows(own, every) @ every.T).logsumexp(1).mean()

    return loss


def plain(model, x):
    return model(x).square().mean()


def step_with(loss_of=plain, factor=1.0, syncs=True, wrap=nn.parallel.DistributedDataParallel):
    torch.manual_seed(0)
    model = wrap(net_with(factor))
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(1 + dist.get_rank())

    def step(x):
        optimizer.zero_grad()
        total = 0
        for part, is_last in zip(x.chunk(2), (False, syncs), strict=True):
            holds = hasattr(model, "no_sync") and not is_last
            with model.no_sync() if holds else contextlib.nullcontext():
                (loss := loss_of(model, part) / 2).backward()
            total += loss.detach() / 2
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        dist.all_reduce(total)
        return total.item()

    return step


class Split(torch.autograd.Function):
    """As tensor parallelism copies an input to each rank."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, dy):
        dist.all_reduce(total := dy.clone())
        return total


def sharded(net):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(net, mesh=dist.init_device_mesh("cpu", (2,)))


def piped(model, x):
    if dist.get_rank():
        dist.recv(x, 0)
    else:
        dist.send(x, 1)
    return plain(model, x)


CASES = {
    "plain": {},
    "wrong rule": {"factor": 1.02},
    "unused weights allowed": {
        "wrap": lambda net: nn.parallel.DistributedDataParallel(net, find_unused_parameters=True)
    },
    "past the wrapper": {"loss_of": lambda model, x: plain(model.module, x)},
    "never synchronised": {"syncs": False},
    "gather": {"loss_of": contrastive(functional.all_gather)},
    "gather, wrong rule": {"loss_of": contrastive(functional.all_gather), "factor": 1.02},
    "own gather": {"loss_of": contrastive(gather_layer(1.0))},
    "own wrong gather": {"loss_of": contrastive(gather_layer(1.02))},
    "gather with no gradient": {"loss_of": contrastive(without_gradient)},
    "whole loss on each rank": {
        "loss_of": contrastive(lambda x: without_gradient(x, True), lambda own, every: every)
    },
    "pipeline": {"loss_of": piped},
    "split": {"loss_of": lambda model, x: Split.apply(model(x)).square().mean()},
    "fsdp": {"wrap": sharded},
}


def watched(step):
    with gradcheck.watch() as seen:
        for _ in range(4):
            step(torch.randn(6, 4))
    return seen.result


def checked(step):
    return gradcheck.check_train_step(step, torch.randn(6, 4))


def outcome(check, step):
    try:
        result = check(step)
    except gradcheck.UsageError as error:
        return ["refused", str(error)]
    causes = {finding.cause for finding in result.findings} if not result.culprits else ()
    return [result.verdict, *causes, *(culprit.name for culprit in result.culprits)]


if __name__ == "__main__":
    dist.init_process_group("gloo")
    outcomes = {
        f"{name}, {check.__name__}": outcome(check, step_with(**options))
        for name, options in CASES.items()
        for check in (watched, checked)
    }
    ranks._SECONDS_FOR_OTHER_RANKS = 1
    step = step_with()
    if dist.get_rank() == 0:
        outcomes["alone"] = outcome(watched, step)
    else:
        step(torch.randn(6, 4))
        with contextlib.suppress(RuntimeError):  # the other rank leaves in the middle of this one
            step(torch.randn(6, 4))
    with open(f"rank{dist.get_rank()}.json", "w") as file:
        json.dump(outcomes, file)
    os._exit(0)  # the last case has broken the group, whose threads may abort an orderly exit
