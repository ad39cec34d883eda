"""Fused kernels as people write them in Triton, each with the faults that can be planted in it.

`fault` is None for the right kernel. All of them load in the tensor's type and work in float32.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def _norm(x, gain, y, inverse, width, BLOCK: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * width + at, at < width, 0).to(tl.float32)
    factor = 1 / tl.sqrt(tl.sum(values * values) / width + 1e-6)
    gains = tl.load(gain + at, at < width, 0).to(tl.float32)
    tl.store(y + row * width + at, values * factor * gains, at < width)
    tl.store(inverse + row, factor)


@triton.jit
def _norm_backward(x, gain, inverse, dy, dx, dgain, width, share, BLOCK: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    places, factor = row * width + at, tl.load(inverse + row)
    normal = tl.load(x + places, at < width, 0).to(tl.float32) * factor
    upstream = tl.load(dy + places, at < width, 0).to(tl.float32)
    scaled = upstream * tl.load(gain + at, at < width, 0).to(tl.float32)
    along = share * tl.sum(scaled * normal) / width
    tl.store(dx + places, factor * (scaled - normal * along), at < width)
    tl.store(dgain + places, upstream * normal, at < width)


def rms_norm(fault=None):
    workspace = {}

    class Norm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, gain):
            x = x if fault == "strided_inputs" else x.contiguous()
            gain, (rows, width) = gain.contiguous(), x.shape
            y, inverse = x.new_empty(x.shape), x.new_empty(rows, dtype=torch.float32)
            _norm[(rows,)](x, gain, y, inverse, width, triton.next_power_of_2(width))
            ctx.save_for_backward(x, gain, inverse)
            workspace["inverse"] = inverse
            return y

        @staticmethod
        def backward(ctx, dy):
            x, gain, inverse = ctx.saved_tensors
            if fault == "frozen_inputs" and not all(ctx.needs_input_grad):
                return None, None
            inverse = workspace["inverse"] if fault == "reuse" else inverse
            dy = dy if fault == "strided_upstream" else dy.contiguous()
            dx, dgain = x.new_empty(x.shape), x.new_empty(x.shape, dtype=torch.float32)
            rows, width = x.shape
            share, block = 0.8 if fault == "wrong" else 1.0, triton.next_power_of_2(width)
            _norm_backward[(rows,)](x, gain, inverse, dy, dx, dgain, width, share, block)
            return dx, dgain.sum(0).to(gain.dtype)

    return Norm.apply


@triton.jit
def _cross_entropy(logits, labels, losses, width, smoothing, BLOCK: tl.constexpr):
    """It leaves the gradient in the place of the logits."""
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    scores = tl.load(logits + row * width + at, at < width, 0).to(tl.float32)
    scores = tl.where(at < width, scores - tl.max(scores), -float("inf"))
    total, is_label = tl.sum(tl.exp(scores)), at == tl.load(labels + row)
    tl.store(losses + row, tl.log(total) - tl.sum(tl.where(is_label, scores, 0.0)))
    gradient = tl.exp(scores) / total - tl.where(is_label, 1.0 - smoothing, 0.0)
    tl.store(logits + row * width + at, gradient, at < width)


@triton.jit
def _scale_rows(x, factors, y, width, BLOCK: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * width + at, at < width, 0).to(tl.float32)
    tl.store(y + row * width + at, values * tl.load(factors + row), at < width)


def cross_entropy(fault=None):
    class CrossEntropy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, logits, labels):
            logits, (rows, width) = logits.contiguous(), logits.shape
            losses = logits.new_empty(rows, dtype=torch.float32)
            smoothing, block = 0.05 if fault == "wrong" else 0.0, triton.next_power_of_2(width)
            _cross_entropy[(rows,)](logits, labels.contiguous(), losses, width, smoothing, block)
            ctx.save_for_backward(logits.detach())
            return losses

        @staticmethod
        def backward(ctx, dy):
            (saved,) = ctx.saved_tensors
            dx = saved if fault == "second_backward" else torch.empty_like(saved)
            rows, width = saved.shape
            _scale_rows[(rows,)](saved, dy.contiguous(), dx, width, triton.next_power_of_2(width))
            return dx, None

    return CrossEntropy.apply


@triton.jit
def _rotate(x, angles, sign, heads, HALF: tl.constexpr):
    """In place, on one head of one token."""
    row, at = tl.program_id(0), tl.arange(0, HALF)
    first, angle = x + row * 2 * HALF + at, sign * tl.load(angles + row // heads * HALF + at)
    a, b = tl.load(first).to(tl.float32), tl.load(first + HALF).to(tl.float32)
    tl.store(first, a * tl.cos(angle) - b * tl.sin(angle))
    tl.store(first + HALF, b * tl.cos(angle) + a * tl.sin(angle))


def rotary(fault=None):
    """Of queries and keys shaped (heads, tokens, width). The kernel wants the tokens first."""

    def rotated(x, sign, in_place=False):
        heads, tokens, width = x.shape
        rates = 100.0 ** -torch.linspace(0, 1, width // 2, device=x.device)
        angles, x = torch.arange(tokens, device=x.device)[:, None] * rates, x.transpose(0, 1)
        x = x.contiguous() if in_place else x.clone(memory_format=torch.contiguous_format)
        _rotate[(tokens * heads,)](x, angles, sign, heads, width // 2)
        return x.transpose(0, 1)

    class Rotary(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k):
            ctx.set_materialize_grads(False)
            return rotated(q, 1.0), rotated(k, 1.0)

        @staticmethod
        def backward(ctx, dq, dk):
            if fault == "unused_output" and (dq is None or dk is None):
                return None, None
            sign, in_place = -0.95 if fault == "wrong" else -1.0, fault == "overwritten"
            return tuple(d if d is None else rotated(d, sign, in_place) for d in (dq, dk))

    return Rotary.apply


@triton.jit
def _rows(tensor, start, tokens, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    rows = start + tl.arange(0, BLOCK)[:, None]
    places = tensor + rows * WIDTH + tl.arange(0, WIDTH)[None, :]
    return tl.load(places, rows < tokens, 0).to(tl.float32)


@triton.jit
def _attend(q, k, v, y, log_sums, tokens, scale, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Causal attention for one block of queries, with a softmax that is updated block by block."""
    start = tl.program_id(0) * BLOCK
    rows, queries = start + tl.arange(0, BLOCK), _rows(q, start, tokens, WIDTH, BLOCK)
    top, total = tl.full([BLOCK], -float("inf"), tl.float32), tl.zeros([BLOCK], tl.float32)
    mixed = tl.zeros([BLOCK, WIDTH], tl.float32)
    for first in range(0, start + 1, BLOCK):
        keys = _rows(k, first, tokens, WIDTH, BLOCK)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        is_seen = first + tl.arange(0, BLOCK)[None, :] <= rows[:, None]
        scores = tl.where(is_seen, scores, -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        shares, decay = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        new = tl.dot(shares, _rows(v, first, tokens, WIDTH, BLOCK), input_precision="ieee")
        top, total, mixed = higher, total * decay + tl.sum(shares, 1), mixed * decay[:, None] + new
    places = y + rows[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    tl.store(places, mixed / total[:, None], rows[:, None] < tokens)
    tl.store(log_sums + rows, top + tl.log(total), rows < tokens)


@triton.jit
def _attend_backward(
    q, k, v, y, log_sums, dy, dq, dk, dv, tokens, scale, dq_scale,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """For one block of keys. All such blocks add to the gradient of the queries."""
    first, axis = tl.program_id(0) * BLOCK, tl.arange(0, WIDTH)[None, :]
    columns = first + tl.arange(0, BLOCK)
    keys, values = _rows(k, first, tokens, WIDTH, BLOCK), _rows(v, first, tokens, WIDTH, BLOCK)
    dkeys, dvalues = tl.zeros([BLOCK, WIDTH], tl.float32), tl.zeros([BLOCK, WIDTH], tl.float32)
    for start in range(first, tokens, BLOCK):
        rows, queries = start + tl.arange(0, BLOCK), _rows(q, start, tokens, WIDTH, BLOCK)
        upstream = _rows(dy, start, tokens, WIDTH, BLOCK)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        shares = tl.exp(scores - tl.load(log_sums + rows, rows < tokens, 0)[:, None])
        shares = tl.where(columns[None, :] <= rows[:, None], shares, 0.0)
        mean = tl.sum(upstream * _rows(y, start, tokens, WIDTH, BLOCK), 1)[:, None]
        dscores = shares * (tl.dot(upstream, tl.trans(values), input_precision="ieee") - mean)
        dvalues += tl.dot(tl.trans(shares), upstream, input_precision="ieee")
        dkeys += tl.dot(tl.trans(dscores), queries, input_precision="ieee") * scale
        dqueries = tl.dot(dscores, keys, input_precision="ieee") * dq_scale
        tl.atomic_add(dq + rows[:, None] * WIDTH + axis, dqueries, rows[:, None] < tokens)
    tl.store(dk + columns[:, None] * WIDTH + axis, dkeys, columns[:, None] < tokens)
    tl.store(dv + columns[:, None] * WIDTH + axis, dvalues, columns[:, None] < tokens)


def attention(fault=None):
    """Of one head, shaped (tokens, width)."""

    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v):
            (tokens, width), (q, k, v) = q.shape, (x.contiguous() for x in (q, k, v))
            y, log_sums = torch.empty_like(q), q.new_empty(tokens, dtype=torch.float32)
            blocks = triton.cdiv(tokens, 16)
            _attend[(blocks,)](q, k, v, y, log_sums, tokens, width**-0.5, width, 16)
            ctx.save_for_backward(q, k, v, y, log_sums)
            return y

        @staticmethod
        def backward(ctx, dy):
            q, k, v, y, log_sums = ctx.saved_tensors
            allocate = torch.empty_like if fault == "unwritten" else torch.zeros_like
            dq, dk, dv = allocate(q, dtype=torch.float32), torch.empty_like(k), torch.empty_like(v)
            (tokens, width), dy = q.shape, dy.contiguous()
            scales = width**-0.5, width**-0.5 * (1.05 if fault == "wrong" else 1)
            kernel = _attend_backward[(triton.cdiv(tokens, 16),)]
            kernel(q, k, v, y, log_sums, dy, dq, dk, dv, tokens, *scales, width, 16)
            return dq.to(q.dtype), dk, dv

    return Attention.apply
