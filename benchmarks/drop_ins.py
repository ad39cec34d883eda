"""Each drop-in beside its namesake, on right functions and on planted faults."""

import functools
import itertools
import statistics
import warnings
from collections import Counter

import jax
import jax.test_util
import numpy as np
import torch
from torch.autograd.gradcheck import GradcheckError
from torch.testing._internal.common_methods_invocations import op_db

import gradcheck.dropin.jax
import gradcheck.dropin.torch
from measuring import on_every_core, table, timed
from torch_ops import samples_of, spoiled
from verdict_set import functions_in, variants

HEADER = [
    "Checker",
    "Right ones refused: namesake, drop-in",
    "Faults caught: namesake, drop-in",
    "Caught by the namesake alone",
    "Median time over the namesake's",
]
LARGEST = 200  # entries, each of which both checkers move alone


def accepts(checker, *args, **options):
    """None if it raises something else than its exception for a wrong gradient."""
    try:
        checker(*args, **options)
    except (GradcheckError, AssertionError):
        return False
    except (RuntimeError, ValueError, TypeError):
        return None
    return True


def compared(name, checkers, right, wrongs, *args, **options):
    """Counts for one function. The faults are planted only if the namesake can run it."""
    runs = [timed(functools.partial(accepts, each, right, *args, **options)) for each in checkers]
    (theirs, their_time), (ours, our_time) = runs
    if theirs is None:
        return Counter(), []
    counts = Counter(right=1, they_refuse=not theirs, we_refuse=not ours)
    if theirs and not ours:
        print(name, "is refused by the drop-in alone", flush=True)
    for kind, wrong in wrongs.items():
        they_catch, we_catch = (not accepts(each, wrong, *args, **options) for each in checkers)
        alone = bool(theirs) and they_catch and not we_catch
        counts.update(
            wrong=1,
            they_catch=bool(theirs) and they_catch,
            we_catch=bool(ours) and we_catch,
            alone=alone,
        )
        if alone:
            print(name, kind, "is caught by the namesake alone", flush=True)
    return counts, [our_time / their_time]


class Spoiled(torch.autograd.Function):
    """The identity, with a mistake in its backward pass."""

    @staticmethod
    def forward(ctx, x, mistake):
        ctx.mistake, ctx.runs = mistake, itertools.count()
        return x.detach()

    @staticmethod
    def backward(ctx, upstream):
        return ctx.mistake(upstream, next(ctx.runs)), None


def one_entry(upstream, _):
    factors = torch.ones(upstream.numel(), dtype=upstream.dtype)
    factors[-1:] = 1.01
    return upstream * factors.view(upstream.shape)


MISTAKES = {
    "one entry": one_entry,
    "offset": lambda upstream, _: upstream + 1e-4,
    "second backward": lambda upstream, runs: upstream * (1 + min(runs, 1)),
}


def with_mistake(fn, mistake):
    return lambda *tensors: fn(*(Spoiled.apply(tensor, mistake) for tensor in tensors))


def judge_op(task):
    warnings.simplefilter("ignore")
    number, checker, seed = task
    op, counts, ratios = op_db[number], Counter(), []
    checkers = getattr(torch.autograd, checker), getattr(gradcheck.dropin.torch, checker)
    for fn, tensors in samples_of(op, "float64", seed, LARGEST)[:1]:
        wrongs = {"scale": spoiled(fn)}
        if checker == "gradcheck":
            wrongs |= {kind: with_mistake(fn, mistake) for kind, mistake in MISTAKES.items()}
        inputs = [tensor.requires_grad_() for tensor in tensors]
        counts, ratios = compared(op.full_name, checkers, fn, wrongs, inputs)
    return counts, ratios


def judge_function(task):
    number, dtype, seed = task
    function = functions_in("jax")[number]
    x, functions = variants(function, dtype, seed, "jax")
    checkers = jax.test_util.check_grads, gradcheck.dropin.jax.check_grads
    with jax.enable_x64(dtype == "float64"), np.errstate(all="ignore"):
        right, args = functions.pop("right"), (jax.numpy.asarray(x),)
        return compared(function.name, checkers, right, functions, args, 1, modes=["rev"])


def row(title, judge, tasks):
    counts, ratios = zip(*on_every_core(judge, tasks), strict=True)
    total = sum(counts, Counter())
    return [
        title,
        f"{total['they_refuse']}, {total['we_refuse']} of {total['right']}",
        f"{total['they_catch']}, {total['we_catch']} of {total['wrong']}",
        total["alone"],
        f"{statistics.median(itertools.chain(*ratios)):.1f}",
    ]


def run(seed):
    usable = [
        k
        for k, op in enumerate(op_db)
        if op.supports_autograd and torch.float64 in op.supported_backward_dtypes("cpu")
    ]
    twice = [k for k in usable if op_db[k].supports_gradgrad]
    cells = itertools.product(range(len(functions_in("jax"))), ["float32", "float64"])
    yield table(
        HEADER,
        [
            row("`gradcheck`", judge_op, [(k, "gradcheck", seed) for k in usable]),
            row("`gradgradcheck`", judge_op, [(k, "gradgradcheck", seed) for k in twice]),
            row("`check_grads`", judge_function, [(*cell, seed) for cell in cells]),
        ],
    )
