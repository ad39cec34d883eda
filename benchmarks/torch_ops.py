"""The samples of PyTorch's own operator table, each as it is and with a planted fault."""

import contextlib
import functools
import itertools
import statistics
import warnings
from collections import Counter

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import gradcheck
from measuring import on_every_core, table, timed

STRIDED = "float32, not contiguous"
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, STRIDED: torch.float32}
SAMPLES, LARGEST = 2, 2000  # for each op and type; entries
PEER = "`torch.autograd.gradcheck`"


def as_function(op, sample):
    """Of its tensors that need a gradient, wrapped as PyTorch's own gradient tests wrap it."""
    leaves, structure = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    moving = [
        k for k, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor) and leaf.requires_grad
    ]

    def every(*tensors):
        given = dict(zip(moving, tensors, strict=True))
        first, args, kwargs = pytree.tree_unflatten(
            [given.get(k, v) for k, v in enumerate(leaves)], structure
        )
        found = sample.output_process_fn_grad(op.gradcheck_wrapper(op.op, first, *args, **kwargs))
        floats = (y for y in pytree.tree_leaves(found) if isinstance(y, torch.Tensor))
        return tuple(y for y in floats if y.is_floating_point() or y.is_complex())

    # PyTorch's tests skip what an op declares to have no gradient, such as a norm's saved mean.
    kept = [y.requires_grad for y in every(*(leaves[k] for k in moving))]

    def fn(*tensors):
        return tuple(itertools.compress(every(*tensors), kept))

    return fn, [leaves[k].detach() for k in moving]


class Steeper(torch.autograd.Function):
    """The identity, with a backward pass that is 3% too steep."""

    @staticmethod
    def forward(ctx, x):
        # A copy would lose the memory around `x`, which `as_strided` reads.
        return x.detach()

    @staticmethod
    def backward(ctx, upstream):
        return 1.03 * upstream


def spoiled(fn):
    return lambda *tensors: fn(*map(Steeper.apply, tensors))


def theirs(fn, tensors, **options):
    sources = [tensor.clone().requires_grad_() for tensor in tensors]
    try:
        return (
            "pass"
            if torch.autograd.gradcheck(fn, sources, raise_exception=False, **options)
            else "fail"
        )
    except (RuntimeError, ValueError, TypeError):
        return "inconclusive"


def is_confirmed(fn, tensors):
    """By PyTorch's checker in float64, or by a gradient far from that in float64."""
    wide = [tensor.double() for tensor in tensors]
    if theirs(fn, wide, check_undefined_grad=False) == "fail":
        return True

    def gradient(point):
        sources = [tensor.clone().requires_grad_() for tensor in point]
        total = sum(y.real.double().cumsum(0).sum() for y in fn(*sources))
        found = torch.autograd.grad(total, sources, materialize_grads=True)
        return torch.cat([part.double().flatten() for part in found])

    try:
        own, exact = gradient(tensors), gradient(wide)
    except RuntimeError:
        return False
    return not (own - exact).norm() <= exact.norm() / 4


def channels_last(tensor):
    """Its second axis becomes the innermost, as in channels-last memory or a transposed matrix."""
    if not isinstance(tensor, torch.Tensor) or tensor.ndim < 2 or tensor.layout != torch.strided:
        return tensor
    moved = tensor.detach().movedim(min(1, tensor.ndim - 2), -1).contiguous()
    return moved.movedim(-1, min(1, tensor.ndim - 2)).requires_grad_(tensor.requires_grad)


def in_other_layouts(op, samples):
    """With gaps, and with channels last, as far as the op takes that."""
    layouts = (lambda s: s.noncontiguous(), lambda s: s.transform(channels_last))
    for lay_out, sample in itertools.product(layouts, samples):
        with contextlib.suppress(RuntimeError):
            as_function(op, changed := lay_out(sample))
            yield changed


def samples_of(op, name, seed, largest=LARGEST):
    torch.manual_seed(seed)
    samples = list(op.sample_inputs("cpu", DTYPES.get(name, torch.float64), requires_grad=True))
    if name == STRIDED:
        samples = list(in_other_layouts(op, samples))
    order = torch.randperm(len(samples), generator=torch.Generator().manual_seed(seed))
    found = (as_function(op, samples[k]) for k in order)
    found = (pair for pair in found if 0 < sum(tensor.numel() for tensor in pair[1]) <= largest)
    return list(itertools.islice(found, SAMPLES))


def judge(task):
    warnings.simplefilter("ignore")
    number, name, seed = task
    op, counts, real, ratios = op_db[number], Counter(), set(), []
    for fn, tensors in samples_of(op, name, seed):
        check = functools.partial(gradcheck.check, args=tensors, seed=seed, time_limit=20)
        try:
            result, ours = timed(functools.partial(check, fn))
        except gradcheck.UsageError:  # it has no float output
            continue
        if result.findings and is_confirmed(fn, tensors):
            real.add((op.full_name, name, result.findings[0].cause))
            continue
        verdict = theirs(fn, tensors)
        counts.update([("gradcheck", "right", result.verdict), (PEER, "right", verdict)])
        if name == "float32":
            _, seconds = timed(functools.partial(theirs, fn, [t.double() for t in tensors]))
            ratios.append(ours / seconds)
        wrong = check(spoiled(fn)) if result.right else None  # a factor cannot spoil a zero
        if wrong is not None:
            counts.update(
                [
                    ("gradcheck", "wrong", wrong.verdict),
                    (PEER, "wrong", theirs(spoiled(fn), tensors)),
                ]
            )
        if not result or wrong is not None and not wrong.findings:
            print(
                op.full_name,
                name,
                [tuple(t.shape) for t in tensors],
                result.verdict,
                result.reason_code,
                wrong is not None and wrong.verdict,
                flush=True,
            )
    return counts, real, ratios


def row(name, dtype, counts):
    right, wrong = (
        sum(n for key, n in counts.items() if key[:2] == (name, kind))
        for kind in ("right", "wrong")
    )
    doubts = counts[name, "right", "inconclusive"] + counts[name, "wrong", "inconclusive"]
    alarms, misses = counts[name, "right", "fail"], counts[name, "wrong", "pass"]
    return [
        name,
        dtype,
        f"{alarms} of {right}",
        f"{misses} of {wrong}",
        f"{doubts} ({doubts / (right + wrong):.1%})",
    ]


def run(seed):
    rows, real, ratios = [], set(), []
    for name, dtype in DTYPES.items():
        usable = (
            k
            for k, op in enumerate(op_db)
            if op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
        )
        counts, failed, times = zip(
            *on_every_core(judge, [(k, name, seed) for k in usable]), strict=True
        )
        rows += [row(checker, name, sum(counts, Counter())) for checker in ("gradcheck", PEER)]
        real, ratios = real.union(*failed), sum(times, ratios)
    yield table(["Checker", "Type", "False alarms", "Misses", "No verdict"], rows)
    ratio = f"{statistics.median(ratios):.1f} times"
    yield f"The median time in float32 is {ratio} that of PyTorch's full checker in float64.\n"
    yield table(
        ["Op that really fails", "Type", "Cause"],
        ([f"`{op}`", *rest] for op, *rest in sorted(real)),
    )
